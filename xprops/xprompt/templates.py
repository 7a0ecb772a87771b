"""Templates for training and evaluation (X-Prompt, Tables 5, 11 and 15).

`{slot}` is substituted. A clause in `[brackets]` is omitted if one of its slots is None. Doubled brackets and braces
are literals. A substituted value is never parsed as a template or a word.
"""

import re
from dataclasses import dataclass, field
from functools import cache

from xprops.errors import XPropsError, format_list
from xprops.xprompt.prompts import Prompt, WordReference

TEMPLATE_FIELDS = ("word", "keyword", "author", "examples", "text", "instruction")
_TOKEN_PATTERN = re.compile(r"\{\{|\}\}|\[\[|\]\]|\{\w+\}|[][{}]|[^][{}]+")


@dataclass
class Templates:
    """The prompts of a method. Slots: {word}, {keyword}, {author}, and {examples} for k-shot.

    Args:
        train: For training and, without their keyword clause, for in-distribution scores.
        validation: For out-of-distribution scores on the validation split.
        test: For out-of-distribution scores on the test split, and for samples.
        no_prompt: For the control that is reported with every score.
        rewrite: For style transfer; {text} is the text to rewrite.
        instruct: For open-ended evaluation; {instruction} reads like "criticising the C++ language".
    """

    train: list[str] = field(
        default_factory=lambda: [
            "The style of {word} is clear in the following text[ with keyword {keyword}]:",
            "The style of {word} can be identified in the following text[ mentioning keyword {keyword}]:",
            "An example text[ with keyword {keyword}] in the style of {word} is presented below:",
        ]
    )
    validation: str = "We can easily identify the style of {word} in the following text with keyword {keyword}:"
    test: str = "The following text about {keyword} is in the style of {word}:"
    no_prompt: str = "[The keyword of the following text is {keyword}:]"
    rewrite: str = '"{text}" Above text can be rewritten into the style of {word}:'
    instruct: str = "The style of {word} is clear in the following text {instruction}:"

    def validate(self, *, learns_words: bool) -> None:
        if not self.train:
            raise XPropsError("model.templates.train is empty. Set at least one template.")
        for template in (self.rewrite, self.instruct):
            _parse_template(template)
        for template in (*self.train, self.no_prompt):  # these must also work with no keyword
            render_template(template, word="", author="", examples="")
        for template in (*self.train, self.validation, self.test):
            if learns_words and "word" not in get_template_fields(template):
                raise XPropsError(
                    f"The template {template!r} has no {{word}} slot, which model.word_length > 0 requires. Add it."
                )
            if not learns_words and "word" in get_template_fields(template):
                raise XPropsError(f"The template {template!r} has a {{word}} slot, but model.word_length is 0.")


@dataclass(frozen=True)
class _Field:
    name: str


def get_template_fields(template: str) -> set[str]:
    return {token.name for _, clause in _parse_template(template) for token in clause if isinstance(token, _Field)}


def render_template(template: str, **values: str | WordReference | None) -> Prompt:
    """Substitute `values` into `template`. None omits an optional clause, and is an `XPropsError` elsewhere."""
    elements: list[str | WordReference] = []
    for is_optional, clause in _parse_template(template):
        empty_fields = [token.name for token in clause if isinstance(token, _Field) and values.get(token.name) is None]
        if empty_fields and not is_optional:
            raise XPropsError(
                f"{{{empty_fields[0]}}} has no value in {template!r}. Put its clause in [brackets], or remove it."
            )
        if not empty_fields:
            elements += [values[token.name] or "" if isinstance(token, _Field) else token for token in clause]
    return tuple(elements)


@cache
def _parse_template(template: str) -> list[tuple[bool, list[str | _Field]]]:
    """Split `template` into (is_optional, clause) tuples."""
    clauses: list[tuple[bool, list[str | _Field]]] = [(False, [])]
    for token in _TOKEN_PATTERN.findall(template):
        is_optional, clause = clauses[-1]
        if token == ("]" if is_optional else "["):
            clauses.append((not is_optional, []))
        elif token in ("{{", "}}", "[[", "]]"):
            clause.append(token[0])
        elif token in "[]{}":
            raise XPropsError(f"The template {template!r} has an unmatched {token}. Escape it as {token * 2}.")
        elif token[0] != "{":
            clause.append(token)
        elif token[1:-1] in TEMPLATE_FIELDS:
            clause.append(_Field(token[1:-1]))
        else:
            raise XPropsError(
                f"The template {template!r} has the unknown slot {token}; the slots are {format_list(TEMPLATE_FIELDS)}."
            )
    if clauses[-1][0]:
        raise XPropsError(f"The template {template!r} has an unclosed [. Close it, or escape it as [[.")
    return clauses
