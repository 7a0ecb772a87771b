"""Text cleaning that repairs export and codec artifacts, and preserves the author's style."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import ftfy
from ftfy.badness import is_bad

# Curly quotes, ligatures and full-width letters are part of a style. ftfy's default would also skip HTML entities
# in any text that contains "<", as in "<3".
_FTFY_CONFIG = ftfy.TextFixerConfig(
    unescape_html=True, uncurl_quotes=False, fix_latin_ligatures=False, fix_character_width=False, explain=False
)
_HTML_ENTITY = re.compile(r"&#?\w+;")
_BLANK_LINES = re.compile(r"\n\s*\n")
_CONTROL_CHARACTER = re.compile(r"[^\n\t -~]")
# A URL ends before closing punctuation. The second alternative matches a URL in a truncated tweet.
_URL = re.compile(
    r"\b(?:https?://|www\.|pic\.twitter\.com/)[!#-;=?-~]*(?:…|[\w/=#-])…?|\bhttps?(?::/{0,2})?…",
    re.IGNORECASE | re.ASCII,
)
TWITTER_URL = re.compile(r"\b(?:https?://t\.co|pic\.twitter\.com)/", re.IGNORECASE)

KeepLinks = bool | Literal["auto"]


@dataclass(frozen=True, slots=True)
class DroppedRecord:
    """A reader's placeholder for an excluded record, so that dropped records can be counted by `reason`."""

    reason: str


def fix_text(text: str) -> str:
    """Repair mojibake, unescape HTML entities and remove control characters."""
    return text if _is_clean(text) else ftfy.fix_text(text, _FTFY_CONFIG)


def _is_clean(text: str) -> bool:
    """Return True only if ftfy would not change `text`. Running ftfy on millions of rows takes minutes."""
    if "&" in text and _HTML_ENTITY.search(text):
        return False
    if text.isascii():
        return text.isprintable() or not _CONTROL_CHARACTER.search(text)
    return text.isprintable() and "\ufffc" not in text and unicodedata.is_normalized("NFC", text) and not is_bad(text)


def normalize_line(text: str) -> str:
    """Apply `fix_text` and collapse whitespace."""
    return collapse_whitespace(fix_text(text))


def normalize_paragraphs(text: str) -> str:
    """Apply `normalize_line` to each line, and leave one blank line between paragraphs."""
    return map_lines(collapse_whitespace, fix_text(text))


def map_lines(function: Callable[[str], str], text: str) -> str:
    """Apply `function` to each line. A line that becomes empty is removed, and blank lines are merged."""
    if "\n" not in text:
        return function(text)
    paragraphs = [filter(None, map(function, paragraph.split("\n"))) for paragraph in _BLANK_LINES.split(text)]
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


def collapse_whitespace(text: str) -> str:
    # U+0020 is the only printable whitespace character.
    return text.strip() if "  " not in text and text.isprintable() else " ".join(text.split())


def normalize_spacing(line: str) -> str:
    """Replace no-break spaces, and remove terminal escapes and NUL, which would prevent patterns from matching."""
    line = ftfy.fixes.remove_terminal_escapes(line)
    return line.replace("\u00a0", " ").replace("\u202f", " ").replace("\0", "")


def remove_urls(line: str) -> str:
    lowercase_line = line.lower()
    # Substring checks are faster than the regular expression, and most lines have no URL.
    if "http" in lowercase_line or "www." in lowercase_line or "pic." in lowercase_line:
        line = _URL.sub(" ", line)
    return collapse_whitespace(line)
