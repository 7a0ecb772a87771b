"""Parallel text: line-aligned files, TSV or a hub data set, joined through English where a pair is missing."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations
from pathlib import Path

from datamodules.readers.cleaning import normalize_line
from datamodules.readers.files import find_files, get_format_stem, get_format_suffix, read_aligned, read_lines
from datamodules.readers.hub import is_hub_name, read_hub_dataset
from datamodules.splitting import infer_split_from_path, parse_split_name
from xprops.errors import XPropsError, format_list

LANGUAGES = {
    "bg": "Bulgarian", "cs": "Czech", "da": "Danish", "de": "German", "el": "Greek", "en": "English", "es": "Spanish",
    "et": "Estonian", "fi": "Finnish", "fr": "French", "hu": "Hungarian", "it": "Italian", "lt": "Lithuanian",
    "lv": "Latvian", "nl": "Dutch", "pl": "Polish", "pt": "Portuguese", "ro": "Romanian", "sk": "Slovak",
    "sl": "Slovenian", "sv": "Swedish",
}  # fmt: skip
PIVOT_LANGUAGE = "en"
LANGUAGE_PAIR_PATTERN = re.compile("(?<![a-z])({0})[-_]({0})(?![a-z])".format("|".join(LANGUAGES)))

type Row = tuple[str | None, str, str]
"""(split, sentence, translation). The split is None if the input does not assign one."""


class ParallelCorpusReader:
    """Reads sentence pairs lazily, once per language pair.

    Args:
        path: A hub data set, or a directory or glob of line-aligned or TSV files.
        encoding: Text encoding of the files, or None to detect it.
    """

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.path = path
        self.encoding = encoding
        self.english_by_sentence: dict[str, str] = {}
        """The English translation of each sentence read so far."""
        self.skipped_names: list[str] = []
        self._is_hub_dataset = is_hub_name(path)
        self._row_readers: dict[tuple[str, str], list[Callable[[], Iterable[Row]]]] = {}
        self._cached_rows: dict[tuple[str, str], tuple[list[Row], Counter[str]]] = {}
        if not self._is_hub_dataset:
            self._index_files(find_files(path))

    def validate_direction(self, source: str, target: str) -> None:
        """Raise `XPropsError` if `source`-`target` is unavailable, directly or through English. Reads no file."""
        if not (
            self._has_language_pair(source, target)
            or (self._has_language_pair(source, PIVOT_LANGUAGE) and self._has_language_pair(target, PIVOT_LANGUAGE))
        ):
            raise XPropsError(
                f"{self.path} has no {source}-{target} text, directly or through English; its pairs are "
                f"{format_list(map('-'.join, self._row_readers))}. "
                f"Add files such as corpus.{source} and corpus.{target}, or change --data.directions."
            )

    def read(self, source: str, target: str) -> tuple[list[Row], Counter[str]]:
        """Return the unique sentence pairs of one direction, and counts of dropped lines by reason."""
        if self._has_language_pair(source, target):
            return self._read_direct_pair(source, target)
        rows, dropped_counts = self._read_direct_pair(source, PIVOT_LANGUAGE)
        translations = {
            english_text: text for _, english_text, text in self._read_direct_pair(PIVOT_LANGUAGE, target)[0]
        }
        joined_rows = [
            (split, text, translations[english_text])
            for split, text, english_text in rows
            if english_text in translations
        ]
        return joined_rows, dropped_counts + Counter({"no translation through English": len(rows) - len(joined_rows)})

    def _has_language_pair(self, first_language: str, second_language: str) -> bool:
        return self._is_hub_dataset or _sort_language_pair(first_language, second_language) in self._row_readers

    def _read_direct_pair(self, source: str, target: str) -> tuple[list[Row], Counter[str]]:
        language_pair = _sort_language_pair(source, target)
        if language_pair not in self._cached_rows:
            row_readers = (
                [partial(_read_hub_rows, self.path, language_pair)]
                if self._is_hub_dataset
                else self._row_readers[language_pair]
            )
            self._cached_rows[language_pair] = _normalize_and_deduplicate(
                row for read_rows in row_readers for row in read_rows()
            )
            if PIVOT_LANGUAGE in language_pair:
                for _, first_text, second_text in self._cached_rows[language_pair][0]:
                    english_text, other_text = (
                        (first_text, second_text) if language_pair[0] == PIVOT_LANGUAGE else (second_text, first_text)
                    )
                    self.english_by_sentence.setdefault(other_text, english_text)
        rows, dropped_counts = self._cached_rows[language_pair]
        if language_pair[0] != source:
            rows = [(split, second_text, first_text) for split, first_text, second_text in rows]
        return rows, dropped_counts

    def _index_files(self, files: list[Path]) -> None:
        files_by_stem: dict[Path, dict[str, Path]] = {}
        for file in files:
            pair_match = LANGUAGE_PAIR_PATTERN.search(get_format_stem(file).lower())
            if (language := get_format_suffix(file)[1:]) in LANGUAGES:
                files_by_stem.setdefault(file.with_name(get_format_stem(file)), {})[language] = file
            elif get_format_suffix(file) == ".tsv" and pair_match:
                read_rows = partial(self._read_tsv_rows, file, [pair_match[1], pair_match[2]])
                self._row_readers.setdefault(_sort_language_pair(pair_match[1], pair_match[2]), []).append(read_rows)
            else:
                self.skipped_names.append(file.name)
        for stem_path, file_by_language in files_by_stem.items():
            if len(file_by_language) == 1:
                raise XPropsError(
                    f"{format_list(file_by_language.values())} has no translation named {stem_path.name}.<language>. "
                    "Pass the directory that contains both languages with --data.path."
                )
            for language_pair in combinations(sorted(file_by_language), 2):
                read_rows = partial(self._read_aligned_rows, [file_by_language[language] for language in language_pair])
                self._row_readers.setdefault(language_pair, []).append(read_rows)

    def _read_aligned_rows(self, files: list[Path]) -> Iterator[Row]:
        split = infer_split_from_path(files[0])
        return ((split, first_text, second_text) for first_text, second_text in read_aligned(files, self.encoding))

    def _read_tsv_rows(self, file: Path, languages: list[str]) -> Iterator[Row]:
        # Europarl's TSV uses no quoting, so a CSV parser would merge the lines between two unpaired quotation marks.
        rows = [[*line.split("\t"), ""][:2] for line in read_lines(file, self.encoding)]
        if all(not translation for _, translation in rows):
            raise XPropsError(f"{file} has no second column. Put a tab between each sentence and its translation.")
        header = [cell.strip().lower() for cell in rows[0]]
        if sorted(header) == sorted(languages):
            languages = header
            rows = rows[1:]
        first_index, second_index = (languages.index(language) for language in sorted(languages))
        split = infer_split_from_path(file)
        return ((split, row[first_index], row[second_index]) for row in rows)


def _sort_language_pair(first_language: str, second_language: str) -> tuple[str, str]:
    return min(first_language, second_language), max(first_language, second_language)


def get_hub_config(source: str, target: str) -> str:
    """Return the hub config that contains both directions of a language pair, such as "de-en"."""
    return "-".join(_sort_language_pair(source, target))


def _read_hub_rows(dataset_name: str, language_pair: tuple[str, str]) -> Iterator[Row]:
    for split_name, table in read_hub_dataset(dataset_name, get_hub_config(*language_pair)).items():
        split, column_index = parse_split_name(split_name), table.find_column("translation")
        if column_index is None:
            raise XPropsError(f"{table.name} has no translation column. Pass a parallel corpus with --data.path.")
        for row in table.rows:
            text_by_language = json.loads(row[column_index])
            yield split, text_by_language[language_pair[0]] or "", text_by_language[language_pair[1]] or ""


def _normalize_and_deduplicate(rows: Iterable[Row]) -> tuple[list[Row], Counter[str]]:
    unique_rows: dict[Row, None] = {}
    dropped_counts: Counter[str] = Counter()
    for split, first_text, second_text in rows:
        row = (split, normalize_line(first_text), normalize_line(second_text))
        if not (row[1] and row[2]):
            dropped_counts["blank line"] += 1
        elif row in unique_rows:
            dropped_counts["repeated pair"] += 1
        else:
            unique_rows[row] = None
    return list(unique_rows), dropped_counts
