"""Author names from paths and account identifiers, and checks that two people are not merged into one author."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from datamodules.caching import dependencies
from datamodules.readers import files, tables
from xprops.errors import XPropsError, format_list
from xprops.grouping import group_by

FileAuthor = Literal["auto", "prefix", "name", "directory"]

SAMPLE_ROW_COUNT = 2000
MAX_NAME_WORDS = 5
MIN_AUTHOR_FILE_BYTES = 20_000
MIN_SHORT_FILE_COUNT = 5

_PERSON_COLUMN = re.compile(
    r"author|user|sender|speaker|writer|person|poster|owner|member|creator|account|nick|^(?:who|from|by)$"
)
_OTHER_PERSON_COLUMN = re.compile(r"reply|retweet|quote|mention|recipient|count$|followers|verified")
_METADATA_COLUMNS = frozenset(
    [
        "lang",
        "language",
        "source",
        "client",
        "device",
        "app",
        "platform",
        "type",
        "kind",
        "split",
        "set",
        "label",
        "class",
        "sentiment",
        "polarity",
        "emotion",
        "topic",
        "category",
        "genre",
        "tags",
        "hashtags",
        "title",
        "subject",
        "date",
        "time",
        "timezone",
        "day",
        "weekday",
        "month",
        "place",
        "location",
        "city",
        "country",
        "status",
        "channel",
    ]
)
# These columns usually contain a client app or a sentiment label, but the author in authorship datasets.
_LABEL_COLUMNS = ("source", "label", "class")
_NON_NAME_VALUE = re.compile(r"^[\[{#]|://|\d[:/-]\d|^(?:true|false|yes|no|none|null|nan|n/a)$", re.IGNORECASE)
_DATED_POST = re.compile(r"\d{4}-\d\d-\d\d-.+-.+")


@dataclass
class AuthorRegistry:
    """Assigns a unique name to each account (an email address, or a Slack or Discord ID)."""

    names: dict[str, str] = field(default_factory=dict)
    used_names: set[str] = field(default_factory=set)

    def get_name(self, account: str, display_name: str) -> str:
        """Return the earliest `display_name` of `account`, with a numeric suffix if another account already uses it."""
        if account not in self.names and display_name:
            unique_name = display_name
            suffix = 1
            while unique_name.casefold() in self.used_names:
                suffix += 1
                unique_name = f"{display_name} {suffix}"
            if suffix > 1:
                dependencies.log_cached_warning(
                    f"Several accounts are named {display_name}. The author of {account} is {unique_name}."
                )
            self.names[account] = unique_name
            self.used_names.add(unique_name.casefold())
        return self.names.get(account, "")


@dataclass
class PathAuthors:
    """Derives the author from the path, for files whose content specifies no author.

    Args:
        root: The corpus directory, as an absolute path.
        rule: The value of `--data.file_author`.
    """

    root: Path
    rule: FileAuthor
    first_paths: dict[str, Path] = field(default_factory=dict)

    def get_author(self, path: Path) -> str:
        """Return the author of `path`. With rule="auto", raise `XPropsError` if the file name is ambiguous."""
        author = self._apply_rule(path)
        if self.rule == "auto" and not _uses_directory(path.absolute().relative_to(self.root)):
            self._validate_unambiguous(path, author)
        return author

    def find_files_with_siblings(self, paths: Sequence[Path]) -> set[Path]:
        """Return the elements of `paths` whose derived author is shared with at least one other path."""
        groups = group_by(paths, lambda path: self._apply_rule(path).casefold()).values()
        return {path for group in groups if len(group) > 1 for path in group}

    def validate_file_names_are_authors(self, files_with_siblings: Collection[Path]) -> None:
        """Raise `XPropsError` if most authors are derived from the names of short files, which are likely titles."""
        short_files = [
            path
            for path in self.first_paths.values()
            if path not in files_with_siblings and files.is_file(path) and not tables.is_table(path)
            if len(files.read_bytes(path)) < MIN_AUTHOR_FILE_BYTES
        ]
        if len(short_files) >= MIN_SHORT_FILE_COUNT and 2 * len(short_files) > len(self.first_paths):
            raise XPropsError(
                f"{len(short_files):,} short files in {self.root} would each be an author, named after the file"
                f" ({format_list((path.name for path in short_files), 3)}). Pass --data.file_author=directory if"
                f" {self.root.resolve().name} wrote them all, or --data.file_author=prefix if their authors differ."
            )

    def _apply_rule(self, path: Path) -> str:
        if self.rule == "name":
            return files.get_format_stem(path)
        if self.rule == "directory":
            return path.resolve().parent.name
        return infer_author_from_path(path.absolute().relative_to(self.root))

    def _validate_unambiguous(self, path: Path, author: str) -> None:
        if files.get_format_suffix(path) == ".md" and _DATED_POST.fullmatch(files.get_format_stem(path)):
            raise XPropsError(
                f"{path} is named by its date and title, and has no author in its front matter. Pass"
                f" --data.file_author=directory for the author {path.resolve().parent.name}, or"
                f" --data.file_author=prefix for {author}."
            )
        first_path = self.first_paths.setdefault(author.casefold(), path)
        if "-".join(_split_name(first_path)).casefold() != "-".join(_split_name(path)).casefold():
            raise XPropsError(
                f"{first_path} and {path.name} would both have the author {author}, the prefix before the hyphen. Pass"
                " --data.file_author=name if they are different people, or --data.file_author=prefix if they are not."
            )


def infer_author_from_path(path: Path) -> str:
    """Return the author of a file whose content specifies no author.

    A text file in a subdirectory takes the subdirectory's name. Otherwise the author is the file stem up to a hyphen,
    without a leading number or a trailing "tweets": 1945-Truman.txt, austen-persuasion.txt, JoeBidenTweets.csv.

    Args:
        path: The file's path, relative to the corpus directory.
    """
    if _uses_directory(path):
        return path.parts[0]
    return next(iter(_split_name(path)), files.get_format_stem(path))


def _uses_directory(path: Path) -> bool:
    return len(path.parts) > 1 and not (_split_name(path) and tables.is_table(path))


def _split_name(path: Path) -> list[str]:
    stem = re.sub(r"[-_ ]?tweets?$", "", files.get_format_stem(path), flags=re.IGNORECASE)
    return [segment for segment in map(str.strip, stem.split("-")) if segment and not segment.isdigit()]


def validate_no_author_column(table: tables.Table, exclude: Collection[int | None]) -> None:
    """Raise `XPropsError` if a column whose index is not in `exclude` may contain several authors' names."""
    sample_rows = table.rows[:: max(1, len(table.rows) // SAMPLE_ROW_COUNT)]
    column_names = [column.casefold() for column in table.columns]
    candidate_indices = [
        index
        for index, column_name in enumerate(column_names)
        if index not in exclude and not _is_metadata(column_name)
    ]
    for index in sorted(candidate_indices, key=lambda index: not _PERSON_COLUMN.search(column_names[index])):
        values = [row[index].strip() for row in sample_rows if row[index].strip()]
        distinct_values = list(dict.fromkeys(values))
        if len(distinct_values) < 2 or 2 * len(values) < len(sample_rows):
            continue
        if column_names[index] in _LABEL_COLUMNS and not all(map(_is_capitalized_name, distinct_values)):
            continue
        if _PERSON_COLUMN.search(column_names[index]) or _is_name_column(distinct_values, len(values)):
            column = table.columns[index]
            sample_values = ", ".join(" ".join(value.split())[:40] for value in distinct_values[:3])
            quoted_column = shlex.quote(column)
            raise XPropsError(
                f"{table.name} has no recognized author column, but {column!r} may name authors ({sample_values}). Pass"
                f" --data.author_column={quoted_column}, or --data.file_author=prefix if one person wrote every row."
            )


def _is_metadata(column: str) -> bool:
    if column in _LABEL_COLUMNS:
        return False
    if _PERSON_COLUMN.search(column):
        return _OTHER_PERSON_COLUMN.search(column.replace("account", "")) is not None
    return re.split(r"[\s_.-]", column)[-1] in _METADATA_COLUMNS or _OTHER_PERSON_COLUMN.search(column) is not None


def _is_capitalized_name(value: str) -> bool:
    return value.istitle() and not value.startswith(("Twitter", "Positive", "Negative", "Neutral"))


def _is_name_column(distinct_values: Sequence[str], row_count: int) -> bool:
    """Return whether values repeat, and at least 80% of `distinct_values` are short and contain a letter."""
    name_count = sum(
        len(value.split()) <= MAX_NAME_WORDS and any(map(str.isalpha, value)) and not _NON_NAME_VALUE.search(value)
        for value in distinct_values
    )
    return 3 * len(distinct_values) <= 2 * row_count and name_count >= 0.8 * len(distinct_values)
