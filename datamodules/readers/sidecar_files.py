"""Sidecar files, which are distributed with a corpus, such as the list of IDs in each split."""

from collections.abc import Sequence
from pathlib import Path

from datamodules.readers.files import is_file


def find_sidecar_file(files: Sequence[Path], name: str) -> Path | None:
    """Find `name` or `name`.gz among `files`, in the first file's directory, or in that directory's parent."""
    names = (name, f"{name}.gz")
    directory = files[0].absolute().parent
    candidates = [*files, *(parent / file_name for parent in (directory, directory.parent) for file_name in names)]
    return next((file for file in candidates if file.name in names and is_file(file)), None)
