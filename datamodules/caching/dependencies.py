"""Dependency tracking for the corpus cache.

Readers query the file system through functions decorated with `@track_dependency`, and call `track_file` before they
open a file. A cache entry is valid while every recorded call returns the same result.
"""

import hashlib
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

from xprops.seeding import hash_json

log = logging.getLogger(__name__)

# Some file systems have 2-second timestamps, so a more recently modified file can change without a new timestamp.
MTIME_RESOLUTION_SECONDS = 3.0


@dataclass
class DependencyLog:
    """The dependencies of one corpus read.

    Attributes:
        results_by_call: The result of each tracked call, by (function name, *arguments).
        warnings: Messages to log again on a cache hit.
        total_bytes: The combined size of the tracked files.
        is_cacheable: False if the read has a dependency that cannot be tracked.
    """

    results_by_call: dict[tuple[Any, ...], object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    total_bytes: int = 0
    is_cacheable: bool = True

    @property
    def fingerprint(self) -> str:
        return hash_json(*self.results_by_call.values())


_tracked_functions: dict[str, Callable[..., object]] = {}
_active_log: ContextVar[DependencyLog | None] = ContextVar("active_dependency_log", default=None)


@contextmanager
def record_dependencies() -> Iterator[DependencyLog]:
    """Record the tracked calls inside this context in a new log."""
    dependency_log = DependencyLog()
    context_token = _active_log.set(dependency_log)
    try:
        yield dependency_log
    finally:
        _active_log.reset(context_token)


def track_dependency[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Record each call of `function`. Arguments must be positional; arguments and result must be JSON values."""
    _tracked_functions[function.__name__] = function

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = function(*args, **kwargs)
        record_call(function, args, result)
        return result

    return wrapper


def record_call[Result](function: Callable[..., Result], arguments: Sequence[object], result: Result) -> None:
    """Record the already computed `result` of a tracked function."""
    dependency_log = _active_log.get()
    if dependency_log is None:
        return
    first_result = dependency_log.results_by_call.setdefault((function.__name__, *arguments), result)
    if first_result != result:  # The input changed during the read.
        mark_uncacheable()


def compute_current_fingerprint(calls: Iterable[Sequence[Any]]) -> str:
    """Repeat recorded `calls`, and return the hash of their results for comparison with `DependencyLog.fingerprint`."""
    return hash_json(*(_tracked_functions[name](*arguments) for name, *arguments in calls))


def track_file(path: Path) -> None:
    """Record a dependency on a file's content. Call this before opening the file."""
    dependency_log = _active_log.get()
    if dependency_log is None:
        return
    stat_result = path.stat()
    dependency_log.total_bytes += stat_result.st_size
    if not stat.S_ISREG(stat_result.st_mode):  # A pipe can be read only once.
        mark_uncacheable()
    elif time.time() - max(stat_result.st_mtime, stat_result.st_ctime) < MTIME_RESOLUTION_SECONDS:
        hash_file(str(path))
    else:
        _get_stat_signature(str(path))


def mark_uncacheable() -> None:
    """Prevent caching of the current read, because it has a dependency that cannot be tracked."""
    dependency_log = _active_log.get()
    if dependency_log is not None:
        dependency_log.is_cacheable = False


def log_cached_warning(message: str) -> None:
    """Log a warning now, and again on every cache hit for the current read."""
    log.warning("%s", message)
    dependency_log = _active_log.get()
    if dependency_log is not None:
        dependency_log.warnings.append(message)


@track_dependency
def get_path_type(path: str) -> str | None:
    """Return "file", "directory" or "other", or None if `path` does not exist."""
    if not os.path.lexists(path):
        return None
    if Path(path).is_file():
        return "file"
    return "directory" if Path(path).is_dir() else "other"


@track_dependency
def hash_file(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@track_dependency
def _get_stat_signature(path: str) -> list[int]:
    """Return size, mtime, ctime and inode. A program can restore a file's mtime, but not its ctime."""
    stat_result = os.stat(path)  # noqa: PTH116 - a Path would double the time for XSum's 237,000 files
    return [stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns, stat_result.st_ino]
