"""The model card of an export: its README.md, derived from the manifest and the run's metrics."""

import json
import re
from collections.abc import Mapping
from typing import Any

from xprops.errors import format_list
from xprops.metrics.groups import split_group_metrics
lazy from xprops.xprompt.prompts import WordReference, parse_prompt  # `push` needs no transformers to copy a card
lazy from xprops.xprompt.templates import render_template

MODEL_CARD_FILENAME = "README.md"
LOCAL_LOAD_CALL = 'xprops.load(".")'
EXAMPLE_KEYWORD = "railways"

MODEL_CARD_TEMPLATE = """\
---
library_name: xprops
{base_model}---

# {title}

Trained with xprops. This holds {parameters:,} trained parameters for the backbone {backbone}, and works with no other.

{description}

{example}
{scores}"""


def build_model_card(manifest: Mapping[str, Any], parameter_count: int, metrics: Mapping[str, float]) -> str:
    """Return the Markdown of a model card, whose example runs in the export's directory.

    Args:
        manifest: The export's manifest, in which a local backbone is named `./DIRECTORY_NAME`.
        parameter_count: The number of trained parameters.
        metrics: The run's metrics, if any.
    """
    backbone_name = manifest["backbone"]["name"]
    config = manifest["settings"]
    if manifest["kind"] == "xprompt":
        title = "LoRA adapters for authors" if "lora_rank" in config else "X-Prompt words"
        word_list = format_list(f"`<{name}>`" for name in _get_word_names(config))
        description = (
            f"Words: {word_list}. Imitating a real person calls for their consent, and for labelling the output as"
            " generated."
        )
    else:
        title = "A PROPS adaptation"
        task_list = format_list(f"`{task['name']}`" for task in config["tasks"])
        description = f"Method: {config['method']['name']}. Tasks: {task_list}."
    return MODEL_CARD_TEMPLATE.format(
        base_model="" if backbone_name.startswith("./") else f"base_model: {_quote_string(backbone_name)}\n",
        title=title,
        parameters=parameter_count,
        backbone=_quote_string(backbone_name),
        description=description,
        example=_format_example(manifest),
        scores=_format_metrics(metrics),
    )


def _format_example(manifest: Mapping[str, Any]) -> str:
    """Return a Markdown code block that loads the export from the working directory and generates one text."""
    format_arguments = _format_xprompt_arguments if manifest["kind"] == "xprompt" else _format_props_arguments
    arguments = format_arguments(manifest["settings"])
    return f"```python\nimport xprops\n\nmodel = {LOCAL_LOAD_CALL}\nprint(model.generate({arguments}))\n```"


def _format_metrics(metrics: Mapping[str, float]) -> str:
    """Return a Markdown section with the overall test metrics, or "" if `metrics` has no test metric."""
    overall_metrics, _ = split_group_metrics(metrics)
    rows = [
        f"| `{name}` | {value:,.{0 if float(value).is_integer() else 2}f} |\n"
        for name, value in overall_metrics.items()
        if name.startswith("test/") and not name.startswith("test/rules/")
    ]
    if not rows:
        return ""
    return (
        "\n## Scores\n\nMeasured on the run's test split. Accuracies and text metrics range from 0 to 100."
        " For perplexity (`ppl`), lower is better.\n\n| Metric | Value |\n|---|---|\n" + "".join(rows)
    )


def _get_word_names(config: Mapping[str, Any]) -> list[str]:
    """Return the imaginary word names that a prompt can contain; [] for an untrained baseline."""
    return [word["name"] for word in config["words"] if word["length"] or "lora_rank" in config]


def _format_xprompt_arguments(config: Mapping[str, Any]) -> str:
    word_names = _get_word_names(config)
    if word_names and config["chat"]:
        return f"{_quote_string(f'Write to me about {EXAMPLE_KEYWORD}.')}, word={_quote_string(word_names[0])}"
    prompt = render_template(
        config["templates"]["test"],
        word=WordReference.from_name(word_names[0]) if word_names else "",
        author=config["words"][0]["author"] if config["words"] else "",
        keyword=EXAMPLE_KEYWORD,
        examples="",
    )
    texts = (_escape_words(element) if isinstance(element, str) else f"<{word_names[0]}>" for element in prompt)
    return _quote_string("".join(texts))


def _escape_words(text: str) -> str:
    """Escape each part of `text` that `generate` would parse as an imaginary word, such as `<br>`."""
    return re.sub(r"<[^<>]+>", lambda match: rf"\{match[0]}" if len(parse_prompt(match[0])) > 1 else match[0], text)


def _format_props_arguments(config: Mapping[str, Any]) -> str:
    task = config["tasks"][0]
    arguments = [_quote_string("your source text")]
    conditions_with_defaults = {*task["constant"], *task["of_source"]}
    conditions = {name: f"your {name}" for name in task["order"] if name not in conditions_with_defaults}
    if conditions:
        arguments.append(json.dumps(conditions, ensure_ascii=False))
    if len(config["tasks"]) > 1:
        arguments.append(f"task={_quote_string(task['name'])}")
    return ", ".join(arguments)


def _quote_string(text: str) -> str:
    """Return a string literal that is valid in both Python and YAML."""
    return json.dumps(text, ensure_ascii=False)
