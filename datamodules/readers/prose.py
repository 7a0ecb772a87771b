"""Plain-text prose: its detection, and its paragraphs without audience reactions."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from datamodules.readers.cleaning import DroppedRecord, normalize_line
from datamodules.readers.documents import Document, split_document
from xprops.records import Text
from xprops.sentences import ends_sentence

MAX_WRAP_WIDTH = 120
MIN_WRAPPED_BYTES = 20
MAX_POST_LENGTH = 300
MAX_HEADING_WORDS = 12
MAX_PARAGRAPH_LINES = 20

_WORD = re.compile(r"\w")
_CHAPTER = re.compile(r"(?i:chapter|book|part|volume|canto) (?:\d+|[IVXLC]+)(?:[.:].*)?|[IVXLC]+\.|\[[^\]]*\]|#+ .*")
_AUDIENCE_REACTION = re.compile(
    r"[(\[] ?(?:applause|laughter|cheers|inaudible|see APP note)[^()\[\]]{0,40}[)\]]", re.IGNORECASE
)
_AUDIENCE_TURN = re.compile(
    r"(?i:audience(?: members?)?)[.:] |(?:Rep\.|Representative)(?: [A-Z]\w*\.?){0,3} [A-Z]\w+\. "
)
_PRESIDENT_LABEL = re.compile(r"^(?:The President\.|THE PRESIDENT[.:]) ")


def is_prose(lines: Sequence[str]) -> bool:
    """Return whether `lines` are sentence fragments or paragraphs, as opposed to one text per line."""
    paragraph_length = sum(len(line) for line in lines if len(line) > MAX_POST_LENGTH)
    return 10 * paragraph_length > sum(map(len, lines)) or is_wrapped(lines)


def is_short_document(lines: Sequence[str]) -> bool:
    """Return whether `lines` may be one text, such as a letter: it has paragraph breaks, or only a few lines."""
    block_count = sum(has_text for has_text, _ in groupby(lines, key=lambda line: bool(line.strip())))
    line_count = sum(bool(line.strip()) for line in lines)
    return line_count <= MAX_PARAGRAPH_LINES * block_count


def is_wrapped(lines: Sequence[str]) -> bool:
    """Return whether most line breaks are inside a sentence: at the wrap width or, as in verse, after a clause."""
    lines = [line.strip() for line in lines]
    inner_lines = [line for line, next_line in pairwise(lines) if line and next_line]
    if not inner_lines:
        return False
    wrap_width = sorted(map(len, inner_lines))[len(inner_lines) * 9 // 10]
    mid_sentence_break_count = sum(
        line[-1] in ",;:" or (_reaches_wrap_width(line, wrap_width) and not ends_sentence(line)) for line in inner_lines
    )
    # Require some sentence-final punctuation, or unpunctuated chat would be detected as wrapped prose.
    is_punctuated = 50 * sum(ends_sentence(line) for line in lines) > len(inner_lines)
    return wrap_width <= MAX_WRAP_WIDTH and 2 * mid_sentence_break_count > len(inner_lines) and is_punctuated


def _reaches_wrap_width(line: str, wrap_width: int) -> bool:
    # The minimum length is in bytes, since a Chinese character is wider than a Latin letter.
    return len(line) > 0.6 * wrap_width and len(line.encode(errors="replace")) >= MIN_WRAPPED_BYTES


def parse_prose(lines: Sequence[str], author: str) -> Iterator[Text | DroppedRecord]:
    """Yield a text by `author` for each sentence."""
    return split_document(Document(None, list(parse_paragraphs(lines))), author)


def parse_paragraphs(lines: Sequence[str]) -> Iterator[str | DroppedRecord]:
    """Yield each paragraph of plain text on one line."""
    if is_wrapped(lines):
        lines = [" ".join(block) for _, block in groupby(lines, key=lambda line: not line.strip())]
    for paragraph in filter(None, map(normalize_line, lines)):
        cleaned_paragraph = _remove_audience(paragraph)
        if not cleaned_paragraph:
            yield DroppedRecord("audience")
        elif _is_heading(cleaned_paragraph):
            yield DroppedRecord("heading")
        else:
            yield cleaned_paragraph


def parse_plain_document(lines: Sequence[str]) -> Document:
    """Return plain text as a document. Headings are retained, since they are indistinguishable from sign-offs."""
    paragraphs: list[str | DroppedRecord] = []
    for has_text, block in groupby(map(normalize_line, lines), key=bool):
        if has_text:
            cleaned_lines = list(map(_remove_audience, block))
            paragraphs += [DroppedRecord("audience")] * cleaned_lines.count("")
            paragraphs.append("\n".join(cleaned_lines))
    return Document(None, paragraphs)


def _remove_audience(line: str) -> str:
    """Return `line` without audience reactions, or "" if no other text remains."""
    cleaned_line = " ".join(_AUDIENCE_REACTION.sub(" ", _PRESIDENT_LABEL.sub("", line)).split())
    is_audience_turn = _AUDIENCE_TURN.match(cleaned_line) and len(cleaned_line) < MAX_POST_LENGTH
    return "" if is_audience_turn or not cleaned_line.strip(".") else cleaned_line


def _is_heading(paragraph: str) -> bool:
    if not _WORD.search(paragraph):
        return True
    word_count = len(paragraph.split())
    if paragraph.isupper() or _CHAPTER.fullmatch(paragraph):
        return word_count <= 2 * MAX_HEADING_WORDS and paragraph[-1] not in "!?\"'”’"
    return word_count <= MAX_HEADING_WORDS and paragraph[-1].isalnum() and len(paragraph) <= MAX_WRAP_WIDTH
