"""Reads rows from delimited text and Excel workbooks, skipping title rows above the header."""

import csv
import re
import zipfile
from collections.abc import Sequence
from datetime import datetime, time
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

lazy import openpyxl

from datamodules.readers import files
from xprops.errors import XPropsError, format_list

MAX_HEADER_SEARCH_ROWS = 20
MAX_TITLE_CELLS = 3
CODE_FENCE = "```"

_LINE_PATTERN = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_QUOTED_FIELD_PATTERN = re.compile(r'(?<![^\t\r\n]) *"(?P<remainder>(?:[^"]++|"")*+"(?![^\t\r\n]))?')


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_]", "", name).casefold()


def count_expected_columns(row: Sequence[str], expected_columns: Sequence[str]) -> int:
    return len(
        {normalize_column_name(cell) for cell in row} & {normalize_column_name(name) for name in expected_columns}
    )


def _find_header_index(rows: Sequence[Sequence[str]], expected_columns: Sequence[str]) -> int:
    """Return the index of the row with the most expected column names, or 0 if no row has any."""
    match_counts = [count_expected_columns(row, expected_columns) for row in rows]
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # The cell count breaks a tie between the title "Tweet" and a header with that column.
    best_index = max(
        range(len(rows)), key=lambda index: (match_counts[index], match_counts[index] > 0 and cell_counts[index] > 1)
    )
    # Row 0 is the header if it has over MAX_TITLE_CELLS cells and at least as many as the best match.
    return 0 if cell_counts[0] >= max(cell_counts[best_index], MAX_TITLE_CELLS + 1) else best_index


def read_delimited_rows(path: Path, expected_columns: Sequence[str], encoding: str | None) -> list[list[str]]:
    """Return the rows of a CSV or TSV file, starting with the header."""
    csv.field_size_limit(files.MAX_RECORD_CHARACTERS)
    text = files.read_text(path, encoding)
    leading_lines = list(
        islice((line for line in _LINE_PATTERN.finditer(text) if line[0].strip(",;\t\r\n ")), MAX_HEADER_SEARCH_ROWS)
    )
    if not leading_lines:
        return []
    header = leading_lines[_find_header_index([_split_line(line[0]) for line in leading_lines], expected_columns)]
    delimiter = _detect_delimiter(header[0])
    is_unquoted = delimiter == "\t" and _has_literal_quotes(text, header.start())
    quoting = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    if text.lstrip().startswith(CODE_FENCE):  # The opening fence is skipped as a title.
        text = text.rstrip().removesuffix(CODE_FENCE)
    return _parse_csv(path, text, header.start(), delimiter=delimiter, quoting=quoting)


def _has_literal_quotes(text: str, start: int) -> bool:
    """Return whether a TSV field starts with a quotation mark that does not enclose the entire field.

    Spreadsheet programs quote TSV like CSV and never write such a field. MRPC and GLUE use no quoting.
    """
    return any(field["remainder"] is None for field in _QUOTED_FIELD_PATTERN.finditer(text, start))


def _parse_csv(path: Path, text: str, start: int, **dialect: Any) -> list[list[str]]:
    # Without strict=True, an unclosed quote silently merges all following rows into one field.
    reader = csv.reader(
        (line[0] for line in _LINE_PATTERN.finditer(text, start)), skipinitialspace=True, strict=True, **dialect
    )
    rows = []
    parsed_line_count = 0
    try:
        for row in reader:
            rows.append(row)
            parsed_line_count = reader.line_num
    except csv.Error as error:
        line_number = len(_LINE_PATTERN.findall(text, 0, start)) + parsed_line_count + 1
        raise XPropsError(
            f'{path}, line {line_number}: {error}. Close each quoted field, and escape a " inside it as "".'
        ) from error
    return rows


def _split_line(line: str) -> list[str]:
    return next(csv.reader([line[:2000]], delimiter=_detect_delimiter(line), skipinitialspace=True))


def _detect_delimiter(header: str) -> str:
    # Only the header is sniffed: csv.Sniffer detects commas and semicolons in prose as delimiters.
    try:
        return csv.Sniffer().sniff(header[:2000], delimiters=",;\t|").delimiter
    except csv.Error:
        return "\t"  # Assume a single column, so that commas are not treated as delimiters.


def read_worksheet_rows(path: Path, expected_columns: Sequence[str]) -> list[list[str]]:
    """Return the rows of a workbook's only data sheet, starting with the header."""
    content = BytesIO(files.read_bytes(path))
    rows_by_title = {}
    try:
        files.validate_size(path, sum(member.file_size for member in zipfile.ZipFile(content).infolist()))
        for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs record too small a range, and openpyxl would stop there.
            formatted_rows = (list(map(_format_sheet_cell, values)) for values in sheet.values)
            rows = list(filter(any, formatted_rows))
            if rows:
                rows_by_title[sheet.title] = rows[_find_header_index(rows[:MAX_HEADER_SEARCH_ROWS], expected_columns) :]
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise XPropsError(
            f"{path} is not an Excel workbook ({files.summarize_error(error)}). Save it again, or as CSV."
        ) from error
    data_sheet_titles = [
        title for title, rows in rows_by_title.items() if count_expected_columns(rows[0], expected_columns)
    ]
    if not data_sheet_titles:
        data_sheet_titles = list(rows_by_title)
    if len(data_sheet_titles) > 1:
        raise XPropsError(
            f"{path} has several sheets of data: {format_list(data_sheet_titles)}. Save each as a separate file."
        )
    return rows_by_title[data_sheet_titles[0]] if data_sheet_titles else []


def _format_sheet_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, datetime) and value.time() == time.min:  # Excel stores a date as a datetime at 00:00.
        return value.date().isoformat()
    return "" if value is None else str(value)
