"""Parses BBC article URLs, and removes page boilerplate from article text."""

import re
from pathlib import Path

from datamodules.readers.files import read_lines
from xprops.errors import XPropsError

BBC_URL_PATTERN = re.compile(r"bbc\.(?:co\.uk|com)(?::\d+)?/(\S*)")
ARTICLE_ID_PATTERN = re.compile(r"(?<![^-/])\d{6,}(?![^/?#.])")
# These sections match at any position, because a region can precede them, as in uk-scotland-scotland-politics.
NESTED_TYPES = {"politics": "politics", "election": "politics", "business": "business"}
RENAMED_TYPES = {"in": "pictures"}

BOILERPLATE_PATTERN = re.compile(
    r"""^(?:
        Share\ this\ with\n(?:.{1,20}\n){0,15}?Copy\ this\ link
      | These\ are\ external\ links\ and\ will\ open\ in\ a\ new\ window
      | Media\ playback\ is\ (?:not\ supported\ on\ this|unsupported\ on\ your)\ device
      | \d{1,2}\ \w+\ \d{4}\ Last\ updated\ at\ \d\d:\d\d(?:\ (?:GMT|BST))?
    )(?:\s|\Z)""",
    re.MULTILINE | re.VERBOSE,
)


def remove_boilerplate(text: str) -> str:
    return BOILERPLATE_PATTERN.sub("", text).strip()


def parse_article_id(url: str) -> str | None:
    url_match = BBC_URL_PATTERN.search(url)
    match = ARTICLE_ID_PATTERN.search(url_match[1]) if url_match else None
    return match[0] if match else None


def parse_article_type(url: str) -> str | None:
    """Return the article's section, such as "world", or None for Newsbeat, Newsround, Newyddion and news/<id>."""
    url_match = BBC_URL_PATTERN.search(url)
    section, _, subpath = url_match[1].lower().partition("/") if url_match else ("", "", "")
    if section == "sport":
        return "sports"
    words = re.findall("[a-z]+", re.split("[/?#.]", subpath)[0])
    if section != "news" or not words:
        return None
    return next((NESTED_TYPES[word] for word in words if word in NESTED_TYPES), RENAMED_TYPES.get(words[0], words[0]))


def read_urls(file: Path) -> dict[str, str]:
    """Read a file with one URL per line, and return the URLs by article ID."""
    urls = {article_id: line.strip() for line in read_lines(file) if (article_id := parse_article_id(line))}
    if not urls:
        raise XPropsError(f"{file} lists no BBC article URLs. Pass XSum-WebArxiveUrls.txt with --data.urls.")
    return urls
