"""Tables with a text in each row: tweet exports, Sentiment140, X archives and tabulated transcripts."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from datamodules.readers import authors, files, long_posts, replies, tables
from datamodules.readers.cleaning import DroppedRecord, normalize_line, normalize_paragraphs
from datamodules.readers.tables import Table
from xprops.errors import XPropsError
from xprops.records import Text

# In order of preference. If an earlier column exists, "name" is usually a display name and "line" a line number.
TEXT_COLUMNS = ("text", "full_text", "tweet", "content", "tweet_text", "dialogue", "sentence", "quote", "line")
SPEAKER_COLUMNS = ("speaker", "person_scene", "character")
AUTHOR_COLUMNS = (
    *("author", *SPEAKER_COLUMNS, "username", "screen_name", "handle", "user", "posted_by", "name"),
    *("sender", "sender_name", "author_name"),
)
PROFILE_KEYS = ("screen_name", "username", "handle", "login", "name", "display_name", "nickname", "id")
MIN_ROWS_TO_CHECK = 4
SENTIMENT140_COLUMNS = ("polarity", "id", "date", "query", "user", "text")

_SENTIMENT140_ROW = re.compile(r"[024],\d+,\w{3} \w{3} \d\d [\d:]{8} \w+ \d{4}")
_PROFILE = re.compile(r'\{.*?"(?:screen_name|username)": "(\w+)"')
_RETWEET = re.compile(r"RT @\w")


def read_tweets(
    path: Path, *, expected_columns: Sequence[str], header: Sequence[str] | None, encoding: str | None
) -> Table:
    """Read a table, including the two formats without a header row: X archives and Sentiment140."""
    if is_archive(path):
        return _read_archive(path, encoding)
    table = tables.read_table(path, expected_columns=expected_columns, header=header, encoding=encoding)
    if len(table.columns) == len(SENTIMENT140_COLUMNS) and _SENTIMENT140_ROW.fullmatch(",".join(table.columns[:3])):
        return Table(table.name, list(SENTIMENT140_COLUMNS), [table.columns, *table.rows], table.dropped)
    return table


def is_archive(path: Path) -> bool:
    return (
        files.get_format_suffix(path) == ".js"
        and re.fullmatch(r"tweets?(-part\d+)?", files.get_format_stem(path)) is not None
    )


def is_archive_sidecar(path: Path) -> bool:
    """Return whether `path` is read together with its sibling tweets.js."""
    return re.fullmatch(r"(?:account|note-tweet(?:-part\d+)?)\.js", path.name) is not None


def _read_notes(directory: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    for name in files.list_matching_names(str(directory), "note-tweet*.js"):
        for note in _read_js_items(directory / name, "noteTweet", encoding):
            match note:
                case {"core": {"text": str(text)}}:
                    yield str(note.get("createdAt")), text
                case _:
                    raise XPropsError(f"{directory / name} has a note without core.text. Download the archive again.")


def _read_archive(path: Path, encoding: str | None) -> Table:
    table = _read_js_table(path, "tweet", encoding)
    table.columns = table.columns or ["full_text"]
    if notes := list(_read_notes(path.parent, encoding)):
        long_posts.restore_long_posts(table, notes)
    account_file = path.with_name("account.js")
    if files.is_file(account_file):
        account_table = _read_js_table(account_file, "account", encoding)
        username_index = account_table.find_column("username")
        if username_index is not None:
            table.columns.append("author")
            for row in table.rows:
                row.append(account_table.rows[0][username_index])
    return table


def _read_js_table(path: Path, wrapper_key: str, encoding: str | None) -> Table:
    return tables.build_table_from_records(str(path), _read_js_items(path, wrapper_key, encoding))


def _read_js_items(path: Path, wrapper_key: str, encoding: str | None) -> list[Any]:
    """Parse `window.YTD.tweets.part0 = [{"tweet": {...}}, ...]`. Old archives lack the wrapper object."""
    items = files.parse_json(files.read_text(path, encoding).partition("=")[2], str(path))
    items = items if isinstance(items, list) else [items]
    return [item.get(wrapper_key, item) if isinstance(item, dict) else item for item in items]


def is_retweet(text: str) -> bool:
    return _RETWEET.match(text) is not None


def has_speakers(table: Table) -> bool:
    return table.find_column(*SPEAKER_COLUMNS) is not None


def parse_text_table(
    table: Table,
    *,
    text_column: str | None,
    author_column: str | None,
    get_author: Callable[[], str],
    has_one_author: bool,
    prompt_column: str | None = None,
    multiline: bool = False,
) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each row.

    Args:
        table: The table to parse.
        text_column: The name of the text column, or None to try TEXT_COLUMNS.
        author_column: The name of the author column, or None to try AUTHOR_COLUMNS.
        get_author: Returns the author of a table that has no author column.
        has_one_author: Skip the check for unrecognized author columns.
        prompt_column: The name of the column of messages that the texts reply to, or None to detect it.
        multiline: Keep the line breaks of the texts.
    """
    if not text_column and table.find_column(*TEXT_COLUMNS) is None:
        if conversation_table := replies.flatten_replies(table):
            table = conversation_table
            prompt_column = prompt_column or "prompt"
        elif reply_columns := replies.find_reply_columns(table):
            prompt_column = prompt_column or reply_columns[0]
            text_column = reply_columns[1]
    prompt_index = table.find_column(prompt_column) if prompt_column else None
    # Prefer "full_text": if both columns exist, "text" is truncated.
    text_columns = TEXT_COLUMNS if table.find_column("full_text") is None else ["full_text"]
    author_index = table.find_column(author_column) if author_column else table.find_column(*AUTHOR_COLUMNS)
    text_index = table.require_column(
        text_columns,
        column_name=text_column,
        option="text_column",
        exclude=[index for index in (author_index, prompt_index) if index is not None],
    )
    prompt_index = _find_prompt_column(table, prompt_column, text_index, multiline=multiline)
    if multiline and not text_column and prompt_index is None:
        replies.validate_no_reply_column(table, text_index)
    if author_column:
        author_index = table.require_column((), column_name=author_column, option="author_column", exclude=[text_index])
    # A constant `name` column may contain a channel or product name instead of the author.
    is_constant_name = (
        author_index is not None
        and table.columns[author_index].casefold() == "name"
        and len({row[author_index] for row in table.rows}) == 1
    )
    if (author_index is None or is_constant_name) and not (has_one_author or author_column):
        authors.validate_no_author_column(table, [text_index, prompt_index])
    if not text_column:
        _validate_mostly_nonempty(table, text_index, "text_column")
    if author_index is not None and not author_column:
        _validate_mostly_nonempty(table, author_index, "author_column")
    default_author = get_author() if author_index is None else ""
    # twint marks a retweet in a column, and omits "RT" from its text.
    retweet_index = table.find_column("retweet", "is_retweet")
    normalize_text = normalize_paragraphs if multiline else normalize_line

    yield from map(DroppedRecord, table.dropped.elements())
    for row in table.rows:
        if retweet_index is not None and row[retweet_index].casefold() == "true":
            yield DroppedRecord("retweet")
        else:
            author = default_author if author_index is None else _parse_username(row[author_index])
            prompt = None if prompt_index is None else normalize_paragraphs(row[prompt_index]) or None
            yield Text(author, normalize_text(row[text_index]), prompt=prompt)


def _find_prompt_column(table: Table, prompt_column: str | None, text_index: int, *, multiline: bool) -> int | None:
    """Return the index of `prompt_column`. If it is None, a multiline corpus uses a column named "prompt"."""
    if prompt_column:
        prompt_index = table.require_column((), column_name=prompt_column, option="prompt_column", exclude=[text_index])
        if prompt_index == text_index:
            raise XPropsError(
                f"--data.prompt_column={prompt_column} is also the text column of {table.name}. Name the column of"
                " replies with --data.text_column."
            )
        return prompt_index
    default_index = table.find_column("prompt") if multiline else None
    if default_index is not None and default_index != text_index:
        return default_index
    replies.warn_about_unused_prompts(table, text_index)
    return None


def _validate_mostly_nonempty(table: Table, column_index: int, option: str) -> None:
    """Raise `XPropsError` if the automatically selected column at `column_index` is empty in most rows."""
    empty_count = sum(not row[column_index].strip() for row in table.rows)
    if len(table.rows) >= MIN_ROWS_TO_CHECK and 2 * empty_count > len(table.rows):
        column_name = table.columns[column_index]
        raise XPropsError(
            f"{table.name}: column {column_name!r} is empty in {empty_count:,} of {len(table.rows):,} rows. Name"
            f" another column with --data.{option}, or pass"
            f" --data.{option}={shlex.quote(column_name)} to drop those rows."
        )


def _parse_username(value: str) -> str:
    """Return the author name in `value`, which is a plain name or, in API exports, a JSON profile."""
    if match := _PROFILE.match(value):
        return match[1]
    if not value.startswith('{"'):
        return normalize_line(value)
    try:
        profile = json.loads(value)
    except ValueError, RecursionError:
        return normalize_line(value)
    return normalize_line(next((str(profile[key]) for key in PROFILE_KEYS if profile.get(key)), value))
