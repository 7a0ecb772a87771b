"""File discovery, decompression and decoding, with size limits."""

import glob
import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet

from datamodules.caching import dependencies
from xprops.errors import XPropsError, format_list

MAX_FILE_BYTES = 2 * 2**30
MAX_RECORD_CHARACTERS = 10_000_000
MAX_JSON_DEPTH = 1000
# Compression ratios are about 3 for text and 50 for SCAN. The limit applies only above SMALL_FILE_BYTES.
MAX_EXPANSION = 200
SMALL_FILE_BYTES = 64 * 2**20

# Unicode, and the code pages that Windows programs save in. With all encodings enabled, chardet detects English
# with an occasional accent as MacRoman or a DOS code page.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "latin-1", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp874"),
    *("cp932", "gb18030", "big5", "cp949", "koi8-u"),
)

# Office lock files start with "~$", and the macOS zip tool stores metadata in "__MACOSX".
HIDDEN_NAME_PREFIXES = (".", "~$", "__MACOSX")


def find_files(path: str, option: str = "--data.path") -> list[Path]:
    """Expand a file, directory or glob to a sorted list of files.

    Args:
        path: The path or pattern. Hidden files inside directories are skipped.
        option: The option that supplied `path`, for error messages.
    """
    return sorted(set(map(Path, _list_file_paths(path, option))))


@dependencies.track_dependency
def _list_file_paths(path: str, option: str) -> list[str]:
    expanded_path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on a name such as "~draft.csv"
    matches = [expanded_path] if os.path.lexists(expanded_path) else glob.glob(expanded_path, recursive=True)  # noqa: PTH207
    if not matches:
        raise XPropsError(f"{path} does not exist. Pass a file, a directory or a glob with {option}.")
    files = [file for match in matches for file in (_iter_visible_files(match) if Path(match).is_dir() else [match])]
    if not files:
        raise XPropsError(f"{path} contains no files. Pass the directory of the corpus with {option}.")
    return sorted(files)


def _iter_visible_files(directory: str) -> Iterator[str]:
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(HIDDEN_NAME_PREFIXES)]
        yield from (f"{parent}{os.sep}{name}" for name in names if not name.startswith(HIDDEN_NAME_PREFIXES))


@dependencies.track_dependency
def list_matching_names(directory: str, pattern: str) -> list[str]:
    """Return the sorted names in `directory` that match the glob `pattern`."""
    return sorted(path.name for path in Path(directory).glob(pattern))


def is_file(path: Path) -> bool:
    return dependencies.get_path_type(str(path)) == "file"


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix, ignoring .gz: ".csv" for Tweets.CSV.gz."""
    return _strip_gzip_suffix(path).suffix.lower()


def get_format_stem(path: Path) -> str:
    """Return the stem, ignoring .gz: "Tweets" for Tweets.CSV.gz."""
    return _strip_gzip_suffix(path).stem


def _strip_gzip_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def validate_size(path: Path, byte_count: int) -> None:
    """Raise `XPropsError` if `byte_count`, the decompressed size of `path`, exceeds the size or expansion limit."""
    max_bytes = min(MAX_FILE_BYTES, max(SMALL_FILE_BYTES, MAX_EXPANSION * path.stat().st_size))
    if byte_count > max_bytes:
        raise XPropsError(f"{path} exceeds its size limit of {max_bytes:,} bytes. Pass smaller, uncompressed files.")


def read_bytes(path: Path) -> bytes:
    """Return a file's content, decompressed if its name ends in .gz."""
    try:
        validate_size(path, path.stat().st_size)
        dependencies.track_file(path)
        chunks = []
        byte_count = 0
        with path.open("rb") if _strip_gzip_suffix(path) == path else gzip.open(path) as stream:
            while chunk := stream.read(2**20):
                byte_count += len(chunk)
                validate_size(path, byte_count)
                chunks.append(chunk)
    except (OSError, EOFError, zlib.error) as error:
        raise XPropsError(f"Cannot read {path}: {error}. Check that the file is complete and readable.") from error
    return b"".join(chunks)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode a file without translating line endings. If `encoding` is None, it is detected."""
    content = read_bytes(path)
    if encoding is None:
        encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
        if encoding is None:
            raise XPropsError(f"{path} is not a text file. Save it as UTF-8 or, for a corpus, pass --data.encoding.")
        if not (content.isascii() or encoding.lower().startswith("utf")):
            dependencies.log_cached_warning(
                f"Reading {path} as {encoding}. If characters are decoded incorrectly, save it as UTF-8 or, for"
                " a corpus, pass --data.encoding."
            )
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise XPropsError(
            f"Cannot read {path} as text: {error}. Save it as UTF-8 or, for a corpus, pass --data.encoding."
        ) from error


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Return a file's lines, including blank lines."""
    lines = split_lines(read_text(path, encoding))
    for line_number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise XPropsError(
                f"{path}, line {line_number}, is over {MAX_RECORD_CHARACTERS:,} characters long. Split it."
            )
    return lines


def split_lines(text: str) -> list[str]:
    # str.splitlines also splits at U+2028 and NEL, which would shift one file of a line-aligned corpus.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def read_aligned(paths: Sequence[Path], encoding: str | None = None) -> list[tuple[str, ...]]:
    """Read line-aligned files, and return one tuple per line index."""
    lines_by_file = [read_lines(path, encoding) for path in paths]
    line_count = min(map(len, lines_by_file))
    if any(line.strip() for lines in lines_by_file for line in lines[line_count:]):  # Trailing blank lines are allowed.
        line_count_summary = format_list(
            f"{path} has {len(lines):,}" for path, lines in zip(paths, lines_by_file, strict=True)
        )
        raise XPropsError(
            f"Line-aligned files must have equal line counts, but {line_count_summary}. Check that each is complete."
        )
    return list(zip(*lines_by_file, strict=False))


def read_json(path: Path, encoding: str | None = None) -> Any:
    return parse_json(read_text(path, encoding), str(path))


def parse_json(text: str, source_name: str, **kwargs: Any) -> Any:
    """Call `json.loads` with a nesting limit. Error messages start with `source_name`."""
    try:
        value = json.loads(text, **kwargs)
    except RecursionError:
        raise _make_depth_error(source_name) from None
    except ValueError as error:
        raise XPropsError(f"{source_name} is not valid JSON: {error}. Correct it, or export it again.") from error
    # json.loads limits nesting only by the C stack size, so enforce MAX_JSON_DEPTH explicitly.
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _measure_depth(value) > MAX_JSON_DEPTH:
        raise _make_depth_error(source_name)
    return value


def _measure_depth(value: Any) -> int:
    depth = 0
    level_items = [value]
    while containers := [item for item in level_items if isinstance(item, (list, dict))]:
        depth += 1
        level_items = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _make_depth_error(source_name: str) -> XPropsError:
    return XPropsError(f"{source_name} nests JSON more than {MAX_JSON_DEPTH:,} levels deep. Flatten its records.")


def summarize_error(error: Exception) -> str:
    """Return an exception's message as one line of at most 200 characters."""
    return " ".join(str(error).split())[:200] or type(error).__name__
