"""Detects from file timestamps that a run's data may have changed. `fit` confirms it by hashing the data."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from commands.report.discovery import find_strings
from commands.runs.directory import CONFIG_FILENAME, METADATA_FILENAME, RunDirectory


class DataChangeDetector:
    """Caches file timestamps, since the runs of a sweep share their data."""

    def __init__(self) -> None:
        self.change_times: dict[str, int] = {}

    def may_have_changed(self, run: RunDirectory) -> bool:
        """Return whether a local file referenced by the run's `data` config has changed since run.json was written."""
        try:
            data_config = yaml.safe_load((run.path / CONFIG_FILENAME).read_bytes())["data"]
            verified_at = (run.path / METADATA_FILENAME).stat().st_mtime_ns
        except OSError, yaml.YAMLError, KeyError, TypeError:
            return False
        return any(self._get_change_time(value) > verified_at for value in find_strings(data_config) if value)

    def _get_change_time(self, path_or_pattern: str) -> int:
        if path_or_pattern not in self.change_times:
            self.change_times[path_or_pattern] = max(_read_change_times(path_or_pattern), default=0)
        return self.change_times[path_or_pattern]


def mark_data_verified(run: RunDirectory, verified_at: float) -> None:
    """Record that `fit` found the data unchanged at the Unix time `verified_at`."""
    with suppress(PermissionError):  # another user's run is verified again next time
        os.utime(run.path / METADATA_FILENAME, (verified_at, verified_at))


def _read_change_times(path_or_pattern: str) -> Iterator[int]:
    """Yield st_ctime_ns, which unlike st_mtime_ns also advances when an older file is renamed to the path."""
    expanded_path = os.path.expanduser(path_or_pattern)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    matches = [expanded_path] if os.path.lexists(expanded_path) else glob.glob(expanded_path, recursive=True)  # noqa: PTH207
    for match in map(Path, matches):
        for path in (match, *match.rglob("*")):
            with suppress(OSError):
                yield max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns)
