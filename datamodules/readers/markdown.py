"""Markdown files: the author in the front matter, and the paragraphs without markup."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

import yaml
lazy from markdown_it import MarkdownIt
lazy from markdown_it.token import Token

from datamodules.readers import files
from datamodules.readers.cleaning import DroppedRecord, normalize_line, normalize_spacing
from datamodules.readers.documents import Document, Heading
from xprops.errors import XPropsError

SUFFIXES = (".md", ".markdown", ".mdx", ".qmd", ".rmd")
# A paragraph that is entirely bold acts as a heading below <h6>.
BOLD_HEADING_LEVEL = 7

_FRONT_MATTER = re.compile(
    r"\s*(?P<fence>---|\+\+\+)[ \t]*\n(?P<fields>\s*(?:#.*\n\s*)*[\w\"'-]+ ?[:=].*\n(?:.*\n)*?)"
    r"(?:(?P=fence)|\.\.\.)[ \t]*\n"
)
_DROPPED_BLOCKS = {
    "heading_open": "heading",
    "hr": "heading",
    "fence": "code",
    "code_block": "code",
    "html_block": "markup",
    "table_open": "table",
    "blockquote_open": "quotation",
}
# Plain text has indented paragraphs too, which CommonMark parses as "code_block".
_PLAIN_TOKENS = {"code_block", "paragraph_open", "paragraph_close", "inline", "text", "softbreak", "hardbreak"}
# Extensions that CommonMark parses as text: Liquid tags, Hugo shortcodes, footnote marks and task list boxes.
_EXTENSION = re.compile(r"\{%[^\n{}]*%\}|\{\{[<%][^\n{}]*[>%]\}\}|\[\^[\w-]+\]:?|^\[[ xX]\] ")


def has_front_matter(lines: Sequence[str]) -> bool:
    return _FRONT_MATTER.match("\n".join([*lines[:200], ""])) is not None


def parse_markdown(lines: Sequence[str], path: Path) -> Document | None:
    """Return the document in `lines`, or None if it has no markup and is therefore plain text."""
    source = normalize_spacing("\n".join([*lines, ""]))
    front_matter = _FRONT_MATTER.match(source)
    body = source[front_matter.end() :] if front_matter else source
    markdown_tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(body)
    token_types = {child.type for token in markdown_tokens for child in (token, *(token.children or ()))}
    if not front_matter and token_types <= _PLAIN_TOKENS:
        return None
    paragraphs, headings, list_markers = _parse_blocks(markdown_tokens)
    authors = _parse_authors(front_matter, path) if front_matter else []
    if len(authors) > 1:
        return Document(", ".join(authors), [DroppedRecord("several authors") for _ in paragraphs])
    return Document(authors[0] if authors else None, paragraphs, headings, list_markers)


def _parse_authors(front_matter: re.Match[str], path: Path) -> list[str]:
    fields: object
    try:
        if front_matter["fence"] == "+++":
            fields = tomllib.loads(front_matter["fields"])
        else:
            # BaseLoader loads scalars as strings, so the authors `007` and `No` are not converted.
            fields = yaml.load(front_matter["fields"], Loader=yaml.BaseLoader)
    except (yaml.YAMLError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise XPropsError(
            f"{path} has invalid front matter ({files.summarize_error(error)}). Quote any value that contains a colon."
        ) from error
    fields = {key.casefold(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    author_field = fields.get("author") or fields.get("authors") or []
    entries = author_field if isinstance(author_field, list) else [author_field]
    names = [entry.get("name") if isinstance(entry, dict) else entry for entry in entries]
    return [normalize_line(name) for name in names if isinstance(name, str) and name.strip()]


def _parse_blocks(
    markdown_tokens: Sequence[Token],
) -> tuple[list[str | DroppedRecord], dict[int, Heading], dict[int, str]]:
    """Return `Document.paragraphs`, `Document.headings` and `Document.list_markers`."""
    paragraphs: list[str | DroppedRecord] = []
    headings = {}
    list_markers = {}
    dropped_level = None
    for index, token in enumerate(markdown_tokens):
        if dropped_level is not None:
            if token.level == dropped_level:
                dropped_level = None
        elif token.type in _DROPPED_BLOCKS:
            if token.type == "heading_open":
                level = int(token.tag.removeprefix("h"))
                headings[len(paragraphs)] = Heading(level, _render_text(markdown_tokens[index + 1]))
            paragraphs.append(DroppedRecord(_DROPPED_BLOCKS[token.type]))
            if token.nesting == 1:
                dropped_level = token.level
        elif token.type == "list_item_open":
            list_markers[len(paragraphs)] = f"{token.info}{token.markup} "
        elif token.type == "inline":
            text = _render_text(token)
            if token.content in (f"**{text}**", f"__{text}__"):
                headings[len(paragraphs)] = Heading(BOLD_HEADING_LEVEL, text)
            paragraphs.append(text or DroppedRecord("markup"))
    return paragraphs, headings, list_markers


def _render_text(inline_token: Token) -> str:
    text = "".join(map(_render_inline, inline_token.children or ()))
    return _EXTENSION.sub("", text).strip()


def _render_inline(token: Token) -> str:
    if token.type in ("softbreak", "hardbreak"):
        return "\n"
    if token.type == "html_inline":
        return "\n" if token.content.lower().startswith("<br") else ""
    return token.content if token.type in ("text", "code_inline") else ""
