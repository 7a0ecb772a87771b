"""Cache entries, stored as zip archives of JSON chunks: loading runs no code, and checksums detect corruption."""

import json
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from xprops.storage import atomic_write, get_cache_root

MAX_BYTES = 10 * 2**30
PRIVATE_DIRECTORY_NAMES = ("corpora", "keywords")  # These contain users' texts. MAX_BYTES limits their total size.


log = logging.getLogger(__name__)


class _UnreadableEntryError(Exception):
    """An entry is missing or corrupt."""


def load_entry[Value](name: str, version: str, build: Callable[[Iterator[Any]], Value | None]) -> Value | None:
    """Load an entry, and mark it as recently used.

    Args:
        name: The entry's file name, without suffix.
        version: The required version.
        build: Builds the result from an iterator over the stored chunks. Its exceptions propagate.

    Returns:
        The result of `build`, or None if the entry is missing, corrupt or of another version.
    """
    with suppress(_UnreadableEntryError), closing(_read_chunks(name, version)) as chunks:
        return build(chunks) if next(chunks) else None
    return None


def _read_chunks(name: str, version: str) -> Generator[Any]:
    """Yield whether the entry has `version`, and then each chunk."""
    try:
        path = _get_corpus_cache_directory() / f"{name}.zip"
        with ZipFile(path) as archive:
            stored_version, chunk_count = json.loads(archive.read("contents"))
            with suppress(OSError):
                os.utime(path)
            yield stored_version == version
            for index in range(chunk_count):
                yield json.loads(archive.read(str(index)))
    except Exception as error:  # zipfile raises many unrelated exception types for a corrupt archive.
        raise _UnreadableEntryError from error


def save_entry(name: str, version: str, chunks: Iterable[Any]) -> None:
    """Write an entry atomically, replacing any other version. Concurrent writers require no lock."""
    try:
        with (
            atomic_write(_get_corpus_cache_directory() / f"{name}.zip") as temporary_path,
            ZipFile(temporary_path, "w") as archive,
        ):
            for index, chunk in enumerate(chunks):
                archive.writestr(str(index), json.dumps(chunk, ensure_ascii=False).encode(errors="surrogatepass"))
            archive.writestr("contents", json.dumps([version, len(archive.filelist)]))
    except OSError as error:
        log.warning("Continuing without the cache (%s). Set XPROPS_CACHE to a writable directory.", error)
    else:
        evict_least_recently_used()


def make_private_directory(directory: Path) -> Path:
    """Create a directory that only its owner can read, or restrict the existing directory's mode."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        directory.chmod(0o700)
    return directory


def evict_least_recently_used() -> None:
    """Delete cached corpora and keywords until they fit in MAX_BYTES."""
    paths = [path for name in PRIVATE_DIRECTORY_NAMES for path in (get_cache_root() / name).glob("*")]
    with suppress(OSError):  # Another process may evict concurrently.
        stat_results = {path: path.stat() for path in paths if path.suffix != ".lock"}
        excess_bytes = sum(stat_result.st_size for stat_result in stat_results.values()) - MAX_BYTES
        for path in sorted(stat_results, key=lambda path: stat_results[path].st_mtime):
            if excess_bytes > 0:
                excess_bytes -= stat_results[path].st_size
                path.unlink()


def _get_corpus_cache_directory() -> Path:
    return make_private_directory(get_cache_root() / "corpora")
