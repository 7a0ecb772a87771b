"""A table of strings, and its readers for each file format."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from io import BytesIO
from pathlib import Path
from typing import Any, cast

lazy import pyarrow
lazy import pyarrow.parquet

from datamodules.readers import files
from datamodules.readers.spreadsheets import normalize_column_name, read_delimited_rows, read_worksheet_rows
from xprops.errors import XPropsError, format_list

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_LISTED_KEYS = 5
MAX_DENSE_COLUMNS = 256
SAMPLE_ROW_COUNT = 20


class JsonCell(str):
    """The JSON text of a cell that was a list or an object, as opposed to a string cell that contains JSON text."""

    __slots__ = ()


class _JsonFloat(float):
    """A JSON number that preserves its literal text, such as 1.50."""

    def __init__(self, literal: str) -> None:
        self.literal = literal

    def __str__(self) -> str:
        return self.literal


class _SparseRow(Sequence[str]):
    """A read-only row that stores only the cells that its record has."""

    def __init__(self, cells: dict[str, str], columns: list[str]) -> None:
        self.cells = cells
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.cells.get(column, "") for column in self.columns[index]]
        return self.cells.get(self.columns[index], "")


@dataclass
class Table:
    """Rows of strings with named columns.

    Args:
        name: The file or data set, for error messages.
        columns: The column names.
        rows: The rows, each of length `len(columns)`.
        dropped: Counts of malformed rows by reason.
    """

    name: str
    columns: list[str]
    rows: list[list[str]]
    dropped: Counter[str] = field(default_factory=Counter)

    def find_column(self, *names: str) -> int | None:
        """Return the column index of the first of `names` that exists, ignoring case, spaces and underscores."""
        normalized_columns = [normalize_column_name(column) for column in self.columns]
        for name in names:
            if normalized_columns.count(normalize_column_name(name)) > 1:
                raise XPropsError(f"{self.name} has several columns named {name}. Rename all but one.")
            if normalize_column_name(name) in normalized_columns:
                return normalized_columns.index(normalize_column_name(name))
        return None

    def require_column(
        self, names: Sequence[str], *, column_name: str | None, option: str, exclude: Collection[int] = ()
    ) -> int:
        """Return the index of the column set by `option`, such as "text_column", or else of one of `names`."""
        return self.require_columns({option: [column_name] if column_name else names}, exclude)[0]

    def require_columns(
        self, names_by_option: Mapping[str, Sequence[str]], exclude: Collection[int] = (), task_name: str | None = None
    ) -> list[int]:
        """Find a column for each option, or raise one error that suggests a distinct column for each that is missing.

        Args:
            names_by_option: The accepted column names by data option, such as {"source_column": ["source", "input"]}.
            exclude: Indices of columns that have another role, and are never suggested.
            task_name: The entry of `--data.tasks` that the options belong to, if any.

        Returns:
            One column index for each option.
        """
        index_by_option = {option: self.find_column(*names) for option, names in names_by_option.items()}
        resolved_indices = [index for index in index_by_option.values() if index is not None]
        missing_names = {
            option: names_by_option[option][0] for option, index in index_by_option.items() if index is None
        }
        if not missing_names:
            return resolved_indices
        suggestions = self._suggest_columns(missing_names, {*exclude, *resolved_indices})
        remedy = "Add the missing column to the table"
        if len(suggestions) == len(missing_names):
            remedy = format_option_hint(suggestions, task_name)
        column_names = format_list(" ".join(column.split())[:40] for column in self.columns)
        raise XPropsError(
            f"{self.name} has no {' or '.join(missing_names.values())} column; found {column_names}. {remedy}."
        )

    def count_letters(self, index: int) -> int:
        """Count the letters in the first SAMPLE_ROW_COUNT rows of a column."""
        return sum(sum(map(str.isalpha, row[index])) for row in self.rows[:SAMPLE_ROW_COUNT])

    def _suggest_columns(self, name_by_option: Mapping[str, str], exclude: Collection[int]) -> dict[str, str]:
        """Suggest an unused column for each option, by name similarity or else by letter count."""
        key_counts = Counter(map(normalize_column_name, self.columns))
        index_by_candidate = {
            name: index
            for index, name in enumerate(self.columns)
            if index not in exclude
            and name
            and key_counts[normalize_column_name(name)] == 1
            and normalize_column_name(name) != "split"
        }
        suggestions = {}
        for option, name in name_by_option.items():
            matches = get_close_matches(name, index_by_candidate, n=1, cutoff=0.75)
            if matches:
                suggestions[option] = matches[0]
                del index_by_candidate[matches[0]]
        remaining_options = [option for option in name_by_option if option not in suggestions]
        text_names = [name for name in index_by_candidate if normalize_column_name(name) != "id"]
        ranked_names = sorted(text_names, key=lambda name: -self.count_letters(index_by_candidate[name]))
        # Tables usually have the source to the left of the target.
        selected_names = sorted(ranked_names[: len(remaining_options)], key=index_by_candidate.__getitem__)
        return suggestions | dict(zip(remaining_options, selected_names, strict=False))


def format_option_hint(values_by_option: Mapping[str, str | list[str]], task_name: str | None = None) -> str:
    """Format a hint to set data options, as command-line arguments or as keys of the task `task_name`."""
    if task_name:
        return f"Set {json.dumps(values_by_option, ensure_ascii=False)} in the task {task_name} of --data.tasks"
    arguments = []
    for option, value in values_by_option.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        arguments.append(f"--data.{option}={shlex.quote(text)}")
    return f"Pass {' '.join(arguments)}"


def is_table(path: Path) -> bool:
    return files.get_format_suffix(path) in SUFFIXES


def read_table(
    path: Path,
    *,
    expected_columns: Sequence[str] = (),
    encoding: str | None = None,
    header: Sequence[str] | None = None,
) -> Table:
    """Read a table in the format of its suffix. An unknown suffix is read as delimited text.

    Args:
        path: The file, optionally gzipped.
        expected_columns: Column names that distinguish the header from title rows above it.
        encoding: Text encoding, or None to detect it.
        header: The column names, for a file without a header row.
    """
    match files.get_format_suffix(path):
        case ".json" | ".jsonl" | ".ndjson":
            return build_table_from_records(str(path), _read_json_records(path, encoding))
        case ".parquet":
            return build_table_from_records(str(path), _read_parquet_records(path))
        case ".xlsx":
            return _build_table(str(path), read_worksheet_rows(path, () if header else expected_columns), header)
        case _:
            rows = read_delimited_rows(path, () if header else expected_columns, encoding)
            return _build_table(str(path), rows, header)


def build_table_from_records(name: str, records: Iterable[Any]) -> Table:
    """Build a table from mappings, with one column for each key that occurs in any of them."""
    columns: dict[str, None] = {}
    rows: list[list[str]] = []
    sparse_records: list[dict[str, str]] = []
    for record_number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise XPropsError(f'{name}, record {record_number}, is not an object. Write each as {{"text": "..."}}.')
        cells = {key: _format_cell(value) for key, value in record.items()}
        if sum(map(len, cells.values())) > files.MAX_RECORD_CHARACTERS:
            raise XPropsError(
                f"{name}, record {record_number}, is over {files.MAX_RECORD_CHARACTERS:,} characters. Split it."
            )
        columns.update(dict.fromkeys(cells))
        if len(columns) <= MAX_DENSE_COLUMNS:
            rows.append([cells.get(column, "") for column in columns])
        else:
            sparse_records.append(cells)
    column_names = list(columns)
    if sparse_records:  # With a new key in each record, dense rows would take quadratic time and memory.
        all_records = [dict(zip(column_names, row, strict=False)) for row in rows] + sparse_records
        return Table(name, column_names, [cast(list[str], _SparseRow(cells, column_names)) for cells in all_records])
    for row in rows:
        row.extend([""] * (len(columns) - len(row)))
    return Table(name, column_names, rows)


def _read_json_records(path: Path, encoding: str | None) -> Iterable[Any]:
    """Read a JSON array or JSON Lines, detected by content: `Dataset.to_json` writes JSON Lines to .json files."""
    text = files.read_text(path, encoding)
    if re.match(r"\s*\[", text):
        return files.parse_json(text, str(path), parse_float=_JsonFloat)
    if re.match(r"\s*\{[^}\r\n]*[\r\n]", text):  # the object continues on the next line, so this is not JSON Lines
        keys = format_list(files.parse_json(text, str(path)), MAX_LISTED_KEYS)
        raise XPropsError(
            f"{path} is one JSON object (keys: {keys}). Save it as a list of objects, one for each record."
        )
    if not text.strip():
        raise _make_empty_file_error(str(path))
    lines = enumerate(files.split_lines(text), 1)
    return (
        files.parse_json(line, f"{path}, line {line_number},", parse_float=_JsonFloat)
        for line_number, line in lines
        if line.strip()
    )


def _make_empty_file_error(file_name: str) -> XPropsError:
    return XPropsError(f"{file_name} is empty. Export it again, or exclude it from --data.path.")


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        return JsonCell(json.dumps(value, ensure_ascii=False, default=str))
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)


def parse_references(cell: str) -> list[str]:
    """Return a cell's reference texts: the items of a list of strings or SQuAD answers, or else the cell itself."""
    if not isinstance(cell, JsonCell):
        return [cell]
    match json.loads(cell):
        case {"text": list(items), "answer_start": _} | list(items):
            texts = [item.get("text") if isinstance(item, dict) and "answer_start" in item else item for item in items]
            if all(isinstance(text, str) for text in texts):
                return cast(list[str], texts)
    return [str(cell)]


def _build_table(table_name: str, raw_rows: Iterable[list[str]], header: Sequence[str] | None) -> Table:
    rows = (row for row in raw_rows if any(map(str.strip, row)))
    table = Table(table_name, [column.strip() for column in header or next(rows, [])], [])
    if not table.columns:
        raise _make_empty_file_error(table_name)
    column_count = len(table.columns)
    for row in rows:
        if len(row) == column_count:
            table.rows.append(row)
        elif any(map(str.strip, row[column_count:])):
            table.dropped["more fields than the header"] += 1
        else:
            table.rows.append(row[:column_count] + [""] * (column_count - len(row)))
    if table.dropped.total() > len(table.rows):
        raise XPropsError(
            f"{table.dropped.total():,} rows of {table_name} have more fields than the {column_count} of its header. "
            "Name every column in the header, and put quotes around fields that contain the delimiter."
        )
    return table


def _read_parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        parquet_file = pyarrow.parquet.ParquetFile(BytesIO(files.read_bytes(path)))
        files.validate_size(
            path,
            sum(parquet_file.metadata.row_group(index).total_byte_size for index in range(parquet_file.num_row_groups)),
        )
        for batch in parquet_file.iter_batches(batch_size=256):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise XPropsError(f"{path} is not a Parquet file ({files.summarize_error(error)}). Export it again.") from error
