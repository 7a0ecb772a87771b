"""Reads CNN/DailyMail, and parses or samples the topic of each summary."""

import re
from pathlib import Path

from datamodules.readers.articles import Article, ArticleReader
from datamodules.readers.files import find_files, get_format_stem, read_text
from datamodules.readers.hub import is_hub_name
from datamodules.readers.mentions import contains_phrase, find_shared_mentions, split_news_sentences
from datamodules.readers.sources import InMemoryData
from datamodules.splitting import infer_split_from_path
from xprops.seeding import derive_seed

TOPIC_SEPARATOR = "[SUBTOPIC]"
HUB_CONFIG = "3.0.0"
OUTLET_PATTERNS = {"CNN": re.compile(r"\(CNN\b"), "Daily Mail": re.compile(r"\ABy \. |PUBLISHED: |Daily Mail Reporter")}
BYLINE_SEARCH_LENGTH = 300


def read_cnndm(path: str | InMemoryData, encoding: str | None = None) -> ArticleReader:
    reader = ArticleReader({".story": read_story}, encoding)
    if isinstance(path, InMemoryData):
        reader.read_in_memory(path)
    elif is_hub_name(path):
        reader.read_hub(path, HUB_CONFIG)
    else:
        reader.read_files(find_files(path))
    return reader


def read_story(file: Path, encoding: str | None = None) -> Article:
    text, *highlights = re.split(r"(?m)^@highlight[ \t\r]*$", read_text(file, encoding))
    summary = "\n".join(" ".join(highlight.split()) for highlight in highlights)
    return Article(text, summary, get_format_stem(file), split=infer_split_from_path(file))


def detect_outlet(text: str) -> str | None:
    """Return the outlet named by the dateline or byline, if any."""
    return next(
        (name for name, pattern in OUTLET_PATTERNS.items() if pattern.search(text[:BYLINE_SEARCH_LENGTH])), None
    )


def parse_topic(article: Article) -> tuple[str, Article] | None:
    """Split `topic [SUBTOPIC] article` into topic and article. Return None if either is empty."""
    topic, _, text = (segment.strip() for segment in article.text.partition(TOPIC_SEPARATOR))
    return (topic, Article(text, article.summary)) if topic and text else None


def sample_topic(article: Article, seed: int) -> tuple[str, Article] | None:
    """Sample a name that occurs in both article and highlights, and keep only the highlights that contain it.

    Names that recur in the article have priority, because a name that occurs once is rarely a topic.

    Returns:
        The topic and the article with the filtered summary, or None if there is no such name.
    """
    highlights = article.summary.split("\n") if "\n" in article.summary else split_news_sentences(article.summary)
    mentions = find_shared_mentions(article.text, "\n".join(highlights))
    if not mentions:
        return None
    recurring_mentions = [mention for mention in mentions if article.text.count(mention) > 1]
    topic = min(recurring_mentions or mentions, key=lambda mention: derive_seed(seed, article.summary, mention))
    summary = " ".join(_add_final_period(line) for line in highlights if contains_phrase(line, topic))
    return topic, Article(article.text, summary)


def _add_final_period(highlight: str) -> str:
    """Add a period. Depending on the corpus version, highlights end in " ." or have no final punctuation."""
    text = highlight.removesuffix(" .")
    return text if text.rstrip("\"'”’").endswith((".", "!", "?")) else f"{text}."
