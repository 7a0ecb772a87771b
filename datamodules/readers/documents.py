"""A document as a list of paragraphs by one author, and its conversion to texts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from datamodules.readers.cleaning import DroppedRecord, normalize_line
from xprops.records import Text
from xprops.sentences import ends_sentence, split_sentences

# Editors and mail clients wrap at 60 to 80 columns, so a shorter line ends in a manual line break.
MIN_WRAPPED_LENGTH = 40
# The range of lengths of the longest line in a hard-wrapped paragraph.
WRAP_WIDTHS = range(55, 121)

_LIST_ITEM = re.compile(r"(?:[-*•]|\d+[.)]) ")


class Heading(NamedTuple):
    """A heading's text, and its depth in the outline: 1 for a top-level heading."""

    level: int
    text: str


@dataclass(frozen=True)
class Document:
    """The body of one file or email, without markup.

    Args:
        author: The author that the document specifies, or None.
        paragraphs: In reading order, with their line breaks. A heading, code block or table is a `DroppedRecord`.
        headings: The headings, by index in `paragraphs`.
        list_markers: The bullet or number of each list item, by index in `paragraphs`.
        prompt: The message that the document replies to.
    """

    author: str | None
    paragraphs: list[str | DroppedRecord]
    headings: dict[int, Heading] = field(default_factory=dict)
    list_markers: dict[int, str] = field(default_factory=dict)
    prompt: str | None = None

    def get_lines(self) -> list[str]:
        """Return the lines of the text paragraphs, with a blank line between paragraphs."""
        return "\n\n".join(paragraph for paragraph in self.paragraphs if isinstance(paragraph, str)).split("\n")


def split_document(document: Document, author: str, *, by_line: bool = False) -> Iterator[Text | DroppedRecord]:
    """Yield a text by `author` for each sentence of `document`, or for each line if `by_line` is true."""
    for paragraph in document.paragraphs:
        if isinstance(paragraph, DroppedRecord):
            yield paragraph
            continue
        lines = [line for line in map(normalize_line, paragraph.split("\n")) if line]
        if by_line:
            yield from (Text(author, line) for line in lines)
        else:
            yield from (Text(author, sentence) for line in _unwrap_lines(lines) for sentence in split_sentences(line))


def join_document(document: Document, author: str) -> Iterator[Text | DroppedRecord]:
    """Yield the dropped blocks of `document`, and one text by `author` with its other paragraphs."""
    segments: list[str] = []
    for index, paragraph in enumerate(document.paragraphs):
        if isinstance(paragraph, DroppedRecord):
            yield paragraph
        elif lines := [line for line in map(normalize_line, paragraph.split("\n")) if line]:
            continues_list = index in document.list_markers and index - 1 in document.list_markers
            segments.append("\n" if continues_list else "\n\n")
            segments.append(document.list_markers.get(index, "") + _remove_hard_wraps(lines))
    if segments:
        yield Text(author, "".join(segments[1:]), prompt=document.prompt)
    elif not document.paragraphs:
        yield DroppedRecord("empty")


def _remove_hard_wraps(lines: list[str]) -> str:
    """Join a paragraph's lines, preserving manual line breaks, as in a list or a sign-off."""
    wrap_width = max(map(len, lines))
    wrap_flags = [
        len(line) >= 0.7 * wrap_width and not _LIST_ITEM.match(next_line) for line, next_line in pairwise(lines)
    ]
    breaks_sentence = any(
        is_wrapped and not ends_sentence(line) for line, is_wrapped in zip(lines, wrap_flags, strict=False)
    )
    if wrap_width not in WRAP_WIDTHS or not breaks_sentence:
        return "\n".join(lines)
    separators = [" " if is_wrapped else "\n" for is_wrapped in wrap_flags]
    return "".join(line + separator for line, separator in zip(lines, separators, strict=False)) + lines[-1]


def _unwrap_lines(lines: list[str]) -> list[str]:
    """Join lines, except after a short line with no final punctuation, such as a list item or a name."""
    line_groups: list[list[str]] = []
    joins_next_line = False
    for line in lines:
        if joins_next_line:
            line_groups[-1].append(line)
        else:
            line_groups.append([line])
        joins_next_line = len(line) >= MIN_WRAPPED_LENGTH or line.endswith((",", ";")) or ends_sentence(line)
    return [" ".join(group) for group in line_groups]
