"""Absolute paths of local files, stored outside the export so that a shared export does not reveal them."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from xprops.errors import XPropsError
from xprops.seeding import hash_json
from xprops.storage import get_cache_directory, write_json, write_text

LOCAL_PATHS_FILENAME = "local_paths.json"


@dataclass
class LocalPaths:
    """The local paths that a run was started with.

    Args:
        backbone: The backbone's directory, or None for a hub model.
        absolute_paths: The absolute path for each local path in the run's config.
    """

    backbone: str | None = None
    absolute_paths: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, run_directory: Path) -> Self:
        """Read local_paths.json in `run_directory`, or return an empty instance if the file is missing."""
        path = run_directory / LOCAL_PATHS_FILENAME
        if not path.is_file():
            return cls()
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise XPropsError(f"{path} is corrupt ({error}). Restore it, or delete it.") from error

    def write(self, run_directory: Path) -> None:
        write_json(run_directory / LOCAL_PATHS_FILENAME, asdict(self))


def cache_backbone_directory(fingerprint: str, directory: Path) -> None:
    """Store a local backbone's location in the user's cache, for exports that have no run directory."""
    with suppress(OSError):  # an unwritable cache must not fail the export
        write_text(_get_cache_entry_path(fingerprint), str(directory.resolve()))


def get_cached_backbone_directory(fingerprint: str) -> str | None:
    """Return the directory that `cache_backbone_directory` stored for `fingerprint`, or None."""
    try:
        return _get_cache_entry_path(fingerprint).read_text(encoding="utf-8")
    except OSError, UnicodeError:
        return None


def _get_cache_entry_path(fingerprint: str) -> Path:
    return get_cache_directory("backbones") / hash_json(fingerprint)
