"""Cache directories and atomic file writes."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock
from platformdirs import user_cache_path

from xprops.errors import XPropsError

LOCK_SUFFIX = ".xprops-lock"


def get_cache_root() -> Path:
    """Return $XPROPS_CACHE, or else xprops's directory in the user's cache. It may not exist yet."""
    return Path(os.environ.get("XPROPS_CACHE") or user_cache_path("xprops"))


def get_cache_directory(name: str) -> Path:
    """Create and return a subdirectory of the cache root."""
    directory = get_cache_root() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has succeeded.

    The temporary file is locked, so that other writers can distinguish it from a stale file of a killed process.

    Raises:
        OSError: Writing failed. Its `filename` is `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_files(path.parent, path.name)
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        with _lock_temporary_file(temporary_path, blocking=True):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or temporary_path.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def _lock_temporary_file(temporary_path: Path, *, blocking: bool) -> Iterator[None]:
    """Lock a temporary file, and delete it and its lock file on exit."""
    lock_path = temporary_path.with_name(temporary_path.name + LOCK_SUFFIX)
    with FileLock(lock_path, blocking=blocking):
        try:
            yield
        finally:
            temporary_path.unlink(missing_ok=True)
            lock_path.unlink(missing_ok=True)


def _remove_stale_files(directory: Path, target_name: str | None = None) -> None:
    """Delete unlocked temporary files: those that have a lock file, and all those of `target_name`."""
    for path in directory.glob(".*"):
        match = re.fullmatch(rf"(\.(.+)\.[0-9a-f]{{32}})({re.escape(LOCK_SUFFIX)})?", path.name)
        if match and (match[3] or match[2] == target_name):
            # filelock.Timeout, an OSError, means that the writer process still holds the lock.
            with suppress(OSError), _lock_temporary_file(directory / match[1], blocking=False):
                pass


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def require_empty_directory(directory: Path) -> None:
    _remove_stale_files(directory)
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise XPropsError(f"{directory} is not empty, and nothing is overwritten. Pass a new or empty directory.")


def validate_format_version(version: int, max_version: int, source_name: object) -> None:
    """Raise `XPropsError` if `version`, the format of the export or run `source_name`, exceeds `max_version`."""
    if version > max_version:
        raise XPropsError(
            f"{source_name} has format {version}, and this xprops reads up to {max_version}. Upgrade xprops."
        )


def format_jsonl(values: Iterable[object]) -> str:
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
