"""Restore the long posts of an X archive: tweets.js has a truncated copy, and note-tweet.js the full text."""

import re
from collections import defaultdict
from datetime import datetime

from datamodules.readers.cleaning import normalize_line, remove_urls
from datamodules.readers.tables import Table

PREFIX_LENGTH = 20

_LEADING_MENTIONS = re.compile(r"(?:@\w+ )*")


def restore_long_posts(tweets: Table, notes: list[tuple[str, str]]) -> None:
    """Replace each truncated text in `tweets`, in place.

    The two files share no identifier, so notes are matched by text prefix, and ties by the closest creation time.

    Args:
        tweets: The rows of tweets.js.
        notes: The ISO 8601 creation time and the text of each long post.
    """
    text_index = tweets.find_column("full_text", "text")
    time_index = tweets.find_column("created_at")
    if text_index is None:
        return
    notes_by_prefix = defaultdict(list)
    for note in notes:
        notes_by_prefix[_get_match_key(note[1])[:PREFIX_LENGTH]].append(note)
    for row in tweets.rows:
        text = normalize_line(row[text_index])
        if "…" not in text[-80:]:
            continue
        match_key = _get_match_key(text.rpartition("…")[0])
        candidate_notes = notes_by_prefix[match_key[:PREFIX_LENGTH]]
        matching_notes = [note for note in candidate_notes if _get_match_key(note[1]).startswith(match_key)]
        if matching_notes:
            created_at = "" if time_index is None else row[time_index]
            note = min(matching_notes, key=lambda note: _get_time_difference(created_at, note[0]))
            # The text of a reply in tweets.js starts with its recipients' handles, which note-tweet.js omits.
            mentions = "" if note[1].startswith("@") else text[: len(text) - len(_remove_mentions(text))]
            row[text_index] = mentions + note[1]


def _remove_mentions(text: str) -> str:
    return _LEADING_MENTIONS.sub("", text, count=1)


def _get_match_key(text: str) -> str:
    return re.sub(r"\W", "", _remove_mentions(remove_urls(normalize_line(text))))


def _get_time_difference(post_time: str, note_time: str) -> float:
    try:
        difference = datetime.strptime(post_time, "%a %b %d %H:%M:%S %z %Y") - datetime.fromisoformat(note_time)
    except TypeError, ValueError:
        return float("inf")
    return abs(difference.total_seconds())
