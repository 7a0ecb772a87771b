"""The chat template of a merged model (`words --bake`), which reproduces the training prompts in other servers."""

import json
from collections.abc import Mapping

from xprops.xprompt.chat import TEMPLATE_VARIABLES, ChatTemplate, build_date_macro


def build_merged_template(template: ChatTemplate, system_prompt: str | None, expansions: Mapping[str, str]) -> str:
    """Return Jinja source that renders a conversation as `template` does, and requires no variables from the server.

    Args:
        template: The chat template used in training.
        system_prompt: The default system message.
        expansions: The token strings that replace each multi-token word. llama.cpp runs the chat template, but not the
            tokenizer's normalizer.

    Returns:
        The Jinja source, which is the backbone's original template if no change is required.
    """
    original_source = template.hf_tokenizer.get_chat_template()
    # Jinja strips the newline after a block tag, and the trailing newline of a template.
    header = "".join(
        f"{{% set {name} = {json.dumps(value)} %}}\n"
        for name, value in TEMPLATE_VARIABLES.items()
        if name in original_source
    )
    if "strftime_now" in original_source:
        header += build_date_macro()
    if system_prompt:
        header += (
            "{% if messages[0]['role'] != 'system' %}"
            f"{{% set messages = [{{'role': 'system', 'content': {_quote_string(system_prompt)}}}] + messages %}}"
            "{% endif %}\n"
        )
    footer = ""
    if template.prompt_suffix:
        footer += f"{{% if add_generation_prompt %}}{{{{ {_quote_string(template.prompt_suffix)} }}}}{{% endif %}}"
    if expansions:
        filters = "".join(
            f" | replace({_quote_string(word)}, {_quote_string(tokens)})" for word, tokens in expansions.items()
        )
        header += "{% set rendered_conversation %}\n"
        footer += f"{{% endset %}}{{{{ rendered_conversation{filters} }}}}"
    if not footer:
        return header + original_source
    return header + original_source.removesuffix("\n") + footer


def _quote_string(text: str) -> str:
    """Return a Jinja string literal, with only the escapes that llama.cpp's Jinja engine supports."""
    escaped_text = text.translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("\r"): "\\r"})
    return f'"{escaped_text}"'
