"""Reads the input of `generate` and `rewrite` from a text file or a JSONL file."""

from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as abbreviate
from typing import Any

from datamodules.readers.files import get_format_suffix, parse_json, read_lines
from xprops.errors import XPropsError

JSONL_SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class InputRow:
    """One prompt or draft.

    Args:
        location: Identifies the row in error messages.
        fields: The JSON object. A plain text is the field "prompt" or "draft".
        error: The error message, if the row could not be parsed.
    """

    location: str
    fields: dict[str, Any]
    error: str | None = None

    def get_text(self, name: str) -> str | None:
        """Return a string field, or None if it is absent or null."""
        value = self.fields.get(name)
        if value is not None and not isinstance(value, str):
            raise XPropsError(f'"{name}" must be a string, got {abbreviate(value)}.')
        return value


def is_jsonl(path: Path) -> bool:
    return get_format_suffix(path) in JSONL_SUFFIXES


def read_rows(path: Path, input_name: str) -> list[InputRow]:
    """Return a row for each non-blank line. A line of a text file is the field `input_name`."""
    if path.is_dir() or not path.exists():
        raise XPropsError(
            f"--file={path} is not a file. Pass a .jsonl file, or a text file with one {input_name} per line."
        )
    rows = []
    for line_number, line in enumerate(read_lines(path), 1):
        location = f"{path}, line {line_number}"
        if not line.strip():
            continue
        if is_jsonl(path):
            rows.append(_parse_json_row(line, location, input_name))
        else:
            rows.append(InputRow(location, {input_name: line}))
    return rows


def _parse_json_row(line: str, location: str, input_name: str) -> InputRow:
    try:
        fields = parse_json(line, "The row")
    except XPropsError as error:
        return InputRow(location, {"line": line}, str(error))
    if not isinstance(fields, dict):
        return InputRow(location, {"line": line}, f'The row must be a JSON object, such as {{"{input_name}": "..."}}.')
    return InputRow(location, fields)
