"""News articles with summaries, in the layouts that XSum and CNN/DailyMail share."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.readers.cleaning import normalize_line
from datamodules.readers.files import (
    get_format_stem,
    get_format_suffix,
    is_file,
    list_matching_names,
    read_aligned,
    read_json,
)
from datamodules.readers.hub import read_hub_dataset
from datamodules.readers.sources import InMemoryData, read_in_memory_tables
from datamodules.readers.tables import Table, is_table, read_table
from datamodules.splitting import infer_split_from_path, parse_split_name, read_split_column
from xprops.errors import XPropsError, format_list

TEXT_COLUMNS = ("document", "article", "text", "source")
SUMMARY_COLUMNS = ("summary", "highlights", "target")
# The two files of a JSON pair share the name prefix that precedes one of these words.
JSON_PAIR_PATTERN = re.compile(
    r"(?P<prefix>.*?)(?:(?P<texts>article|document)|summar|highlight|(?:human_)?response)", re.I
)


@dataclass(slots=True)
class Article:
    """A news article. `text` and `summary` retain their line breaks, which delimit boilerplate and highlights."""

    text: str
    summary: str
    id: str = ""
    url: str = ""
    split: str | None = None


@dataclass
class ArticleReader:
    """Accumulates articles, counts of dropped records, and notes.

    Args:
        parsers_by_suffix: A parser for each corpus-specific format with one article per file.
        encoding: Text encoding of the files, or None to detect it.
    """

    parsers_by_suffix: Mapping[str, Callable[[Path, str | None], Article]]
    encoding: str | None = None
    articles: list[Article] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def read_hub(self, name: str, config: str | None = None) -> None:
        for split, table in read_hub_dataset(name, config).items():
            self._add_articles(self._parse_table(table, parse_split_name(split)))

    def read_in_memory(self, data: InMemoryData) -> None:
        for split_name, table in read_in_memory_tables(data).items():
            self._add_articles(self._parse_table(table, parse_split_name(split_name or "")))

    def read_files(self, files: list[Path]) -> None:
        skipped_names = []
        paired_files: set[Path] = set()
        for file in files:
            if file in paired_files:
                continue
            suffix = get_format_suffix(file)
            split = infer_split_from_path(file)
            if suffix in self.parsers_by_suffix:
                self._add_articles([self.parsers_by_suffix[suffix](file, self.encoding)])
            elif suffix in (".source", ".target"):
                aligned_files = _find_aligned_files(file)
                paired_files.update(aligned_files)
                lines = read_aligned(aligned_files, self.encoding)
                self._add_articles(Article(text, summary, split=split) for text, summary in lines)
            elif contents_by_file := self._read_json_pair(file):
                paired_files.update(contents_by_file)
                texts, summaries = contents_by_file.values()
                self._add_articles(
                    Article(texts.get(article_id, ""), summaries.get(article_id, ""), article_id, split=split)
                    for article_id in texts | summaries
                )
            elif is_table(file):
                table = read_table(file, expected_columns=TEXT_COLUMNS + SUMMARY_COLUMNS, encoding=self.encoding)
                self._add_articles(self._parse_table(table, split))
            else:
                skipped_names.append(file.name)
        if len(skipped_names) == len(files):
            raise XPropsError(
                f"Found no articles in {format_list(skipped_names, 5)}. Pass tables such as JSONL or CSV, "
                f".source and .target files, or {' or '.join(self.parsers_by_suffix)} files with --data.path."
            )
        if skipped_names:
            self.notes.append(f"Skipped files in unsupported formats: {format_list(skipped_names, 5)}.")

    def _add_articles(self, articles: Iterable[Article]) -> None:
        for article in articles:
            article.text, article.summary = _normalize_text(article.text), _normalize_text(article.summary)
            if article.text and article.summary:
                self.articles.append(article)
            else:
                self.dropped["no summary" if article.text else "no article text"] += 1

    def _parse_table(self, table: Table, split: str | None) -> Iterator[Article]:
        text_index, summary_index = table.find_column(*TEXT_COLUMNS), table.find_column(*SUMMARY_COLUMNS)
        if text_index is None or summary_index is None:
            column_name = TEXT_COLUMNS[0] if text_index is None else SUMMARY_COLUMNS[0]
            raise XPropsError(
                f"{table.name} has no {column_name} column; found {format_list(table.columns)}. "
                f"Rename a column to {column_name}."
            )
        self.dropped += table.dropped
        optional_indices = table.find_column("id"), table.find_column("url")
        for row, row_split in zip(table.rows, read_split_column(table, split), strict=True):
            article_id, url = (
                "" if column_index is None else row[column_index].strip() for column_index in optional_indices
            )
            yield Article(row[text_index], row[summary_index], article_id, url, row_split)

    def _read_json_pair(self, file: Path) -> dict[Path, dict[str, str]]:
        """Read the JSON pair that `file` belongs to.

        Returns:
            The texts by ID, then the summaries by ID, each under its file. Empty if `file` is not part of a pair.
        """
        name_match = JSON_PAIR_PATTERN.match(get_format_stem(file))
        if get_format_suffix(file) != ".json" or not name_match:
            return {}
        content = read_json(file, self.encoding)
        if not isinstance(content, dict):
            return {}
        prefix = name_match["prefix"]
        is_text_file = bool(name_match["texts"])
        matching_files = []
        for sibling in map(file.with_name, list_matching_names(str(file.parent), f"{glob.escape(prefix)}*.json*")):
            sibling_match = JSON_PAIR_PATTERN.match(get_format_stem(sibling))
            if sibling_match and sibling_match["prefix"] == prefix and bool(sibling_match["texts"]) != is_text_file:
                matching_files.append(sibling)
        if len(matching_files) != 1:
            raise XPropsError(
                f"{file} requires exactly one paired file with the same IDs; found {format_list(matching_files)}. "
                f"Put {prefix}articles.json and {prefix}summaries.json in one directory."
            )
        contents = [(file, content), (matching_files[0], read_json(matching_files[0], self.encoding))]
        for path, texts in contents:
            if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
                raise XPropsError(f'{path} does not map IDs to texts. Write it as {{"id": "text", ...}}.')
        return dict(contents if is_text_file else reversed(contents))


def _find_aligned_files(file: Path) -> list[Path]:
    """Return the .source and .target files with the stem of `file`, each optionally gzipped."""
    aligned_files = []
    for suffix in (".source", ".target"):
        path = file.with_name(get_format_stem(file) + suffix)
        matches = [candidate for candidate in (path, Path(f"{path}.gz")) if is_file(candidate)]
        if not matches:
            raise XPropsError(f"{file} has no matching {suffix} file. Put {path.name} in the same directory.")
        aligned_files.append(matches[0])
    return aligned_files


def _normalize_text(text: str) -> str:
    # Per line, so that one non-ASCII character does not trigger the slow mojibake repair for the entire article.
    return "\n".join(line for line in map(normalize_line, text.splitlines()) if line)
