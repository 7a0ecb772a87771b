"""Hugging Face Hub data sets, read as tables."""

import re
from itertools import chain
from pathlib import Path

lazy import datasets

from datamodules.caching import dependencies
from datamodules.readers import files
from datamodules.readers.sources import iter_rows
from datamodules.readers.tables import SUFFIXES, Table, build_table_from_records
from xprops.downloads import NotCachedError, run_download
from xprops.errors import XPropsError


def is_hub_name(path: str) -> bool:
    """Return whether `path` has the form owner/name, does not exist locally, and has no data file suffix."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) or files.get_format_suffix(Path(path)) in (*SUFFIXES, ".txt"):
        return False
    return dependencies.get_path_type(path) is None


def read_hub_dataset(name: str, config: str | None = None, option: str = "--data.path") -> dict[str, Table]:
    """Read a hub data set.

    Args:
        name: The data set's ID, as owner/name.
        config: Its configuration name, if it has several.
        option: The option that supplied `name`, for error messages.

    Returns:
        A table for each of the data set's split names.
    """
    splits = load_hub_dataset(name, config, option)
    cache_files = _get_cache_files(splits)
    dependencies.record_call(_resolve_cache_files, (name, config, option), cache_files)
    if not all(cache_files.values()):  # A split exists only in memory.
        dependencies.mark_uncacheable()
    for file in chain.from_iterable(cache_files.values()):
        dependencies.track_file(Path(file))
    return {
        str(split): build_table_from_records(f"{name} ({split})", iter_rows(dataset))
        for split, dataset in splits.items()
    }


def load_hub_dataset(name: str, config: str | None, option: str = "--data.path") -> datasets.DatasetDict:
    """Download a data set unless it is cached, and return it memory-mapped. See `read_hub_dataset` for arguments."""

    def load_splits() -> datasets.DatasetDict:
        try:
            return datasets.load_dataset(name, config)
        except ValueError as error:
            # After a network error, datasets falls back to its cache. If that has only other configs of the data
            # set, it raises this ValueError and discards the network error.
            if str(error).startswith("Couldn't find cache"):
                raise ConnectionError(f"the hub is unreachable, and config {config} is not cached") from error
            raise

    remedy = f"Pass a local copy with {option}."
    try:
        return run_download(f"the data set {name}" + (f" ({config})" if config else ""), load_splits)
    except NotCachedError as error:
        raise NotCachedError(error.resource, remedy) from error
    except Exception as error:  # datasets propagates the errors of its HTTP, file-system and Arrow layers unwrapped.
        cause = files.summarize_error(error)
        raise XPropsError(
            f"{name} is neither a local path nor a data set that can be downloaded ({cause}). {remedy}"
        ) from error


@dependencies.track_dependency
def _resolve_cache_files(name: str, config: str | None, option: str) -> dict[str, list[str]]:
    """Return the Arrow files of each split's latest revision. Their directory name contains the revision hash."""
    return _get_cache_files(load_hub_dataset(name, config, option))


def _get_cache_files(splits: datasets.DatasetDict) -> dict[str, list[str]]:
    return {str(split): [file["filename"] for file in dataset.cache_files] for split, dataset in splits.items()}
