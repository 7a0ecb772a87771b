"""Atomic writes: temporary files, concurrent writers and error messages."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from xprops.storage import atomic_write, require_empty_directory, write_text

KILLED_PROCESS_SCRIPT = """
import os, pathlib, signal, sys
from xprops.storage import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as path:
    path.write_text("partial")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def list_filenames(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("next_filename", ["last.ckpt", "best.ckpt", None])
def test_files_of_killed_writer_are_removed_by_next_writer(tmp_path, next_filename):
    result = subprocess.run(
        [sys.executable, "-c", KILLED_PROCESS_SCRIPT, tmp_path / "last.ckpt"], cwd=Path(__file__).parents[1]
    )
    assert result.returncode == -signal.SIGKILL
    assert list_filenames(tmp_path)
    if next_filename:
        write_text(tmp_path / next_filename, "complete")
    else:
        require_empty_directory(tmp_path)
    assert list_filenames(tmp_path) == ([next_filename] if next_filename else [])


def test_temporary_file_without_lock_is_removed_only_for_same_target(tmp_path):
    stale_filename, user_filename = f".metrics.json.{'a' * 32}", f".notes.{'b' * 32}"
    for filename in (stale_filename, user_filename):
        (tmp_path / filename).touch()
    write_text(tmp_path / "metrics.json", "{}")
    assert list_filenames(tmp_path) == [user_filename, "metrics.json"]


def test_temporary_file_of_concurrent_writer_is_not_removed(tmp_path):
    target_path = tmp_path / "entry"
    with atomic_write(target_path) as temporary_path:
        temporary_path.write_text("first writer")
        write_text(target_path, "second writer")
    assert target_path.read_text() == "first writer"
    assert list_filenames(tmp_path) == ["entry"]


def test_write_error_names_target_and_preserves_old_content(tmp_path):
    target_path = tmp_path / "metrics.json"
    write_text(target_path, "old")
    with pytest.raises(OSError, match="No space left") as exception_info, atomic_write(target_path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (exception_info.value.errno, exception_info.value.filename) == (errno.ENOSPC, str(target_path))
    assert target_path.read_text() == "old"
    assert list_filenames(tmp_path) == ["metrics.json"]
