"""Discovers and loads the runs below the given paths. Absolute paths are abbreviated, since reports get shared."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from commands.report.runs import Run, read_run
from commands.runs.directory import CONFIG_FILENAME, METADATA_FILENAME, METRICS_FILENAME
from xprops.errors import XPropsError, format_list

RUN_SUBDIRECTORIES = ("checkpoints", "export", "logs", "wandb")


def read_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Read every run in or below `paths`. A corrupt run is skipped, so that the other runs are still reported.

    Returns:
        The runs, and a warning for each skipped run and for each path that contains no run.
    """
    for path in paths:
        if not path.exists():
            raise XPropsError(f"{path} does not exist. Pass a run directory, or a directory that contains runs.")
    directories_by_path = {path: list(find_run_directories(path)) for path in paths}
    unique_directories: dict[Path, Path] = {}
    for directories in directories_by_path.values():
        for directory in directories:
            unique_directories.setdefault(directory.resolve(), directory)
    if not unique_directories:
        raise XPropsError(
            f"Found no run directory (containing {METADATA_FILENAME}) in {format_list(paths, 5)}. Run `fit` first."
        )

    runs = []
    errors = []
    for directory in unique_directories.values():
        try:
            runs.append(read_run(directory))
        except XPropsError as error:
            errors.append(str(error))
        except OSError as error:
            errors.append(f"{error.filename or directory} cannot be read ({error.strerror}).")
    if not runs:
        raise XPropsError(f"No run could be read. {errors[0]}")
    errors += [f"{path} contains no run." for path, directories in directories_by_path.items() if not directories]

    root_abbreviations = _abbreviate_paths(str(path) for path in paths if set(paths).isdisjoint(path.parents))
    config_abbreviations = _abbreviate_paths({value for run in runs for value in find_strings(run.config)})
    runs = [
        replace(
            run,
            display_path=_replace_paths(str(run.path), root_abbreviations),
            config=_replace_strings(run.config, config_abbreviations),
        )
        for run in runs
    ]
    return runs, [f"Skipped: {_replace_paths(error, root_abbreviations)}" for error in errors]


def find_run_directories(root: Path) -> Iterator[Path]:
    """Yield the run directories in or below `root`.

    The search also descends into run directories, since `fit` and a sweep of the same name both use runs/NAME.
    """
    visited_paths = set()
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        resolved_path = Path(directory).resolve()
        if resolved_path in visited_paths:  # a symlink cycle
            subdirectories.clear()
            continue
        visited_paths.add(resolved_path)
        is_run = METADATA_FILENAME in filenames or {CONFIG_FILENAME, METRICS_FILENAME} <= set(filenames)
        excluded_names = RUN_SUBDIRECTORIES if is_run else ()
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name not in excluded_names
        )
        if is_run:
            yield Path(directory)


def find_strings(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_strings(item)


def _abbreviate_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each absolute path to its shortest suffix that is unique among `paths`."""
    components_by_path = {path: PurePath(path).parts for path in paths}
    abbreviations = {}
    for path, components in components_by_path.items():
        if not PurePath(path).is_absolute():
            continue
        other_paths = [
            other_components for other_components in components_by_path.values() if other_components != components
        ]
        suffix_length = 1
        while suffix_length < len(components) - 1 and any(
            other_components[-suffix_length:] == components[-suffix_length:] for other_components in other_paths
        ):
            suffix_length += 1
        abbreviations[path] = "/".join(components[-suffix_length:])
    return abbreviations


def _replace_strings(value: Any, replacements: Mapping[str, str]) -> Any:
    """Return a copy of a JSON value with each string that is a key of `replacements` replaced."""
    if isinstance(value, dict):
        return {key: _replace_strings(item, replacements) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_strings(item, replacements) for item in value]
    return replacements.get(value, value) if isinstance(value, str) else value


def _replace_paths(text: str, abbreviations: Mapping[str, str]) -> str:
    """Abbreviate the paths within `text`, longest first, since one path can be a prefix of another."""
    for path in sorted(abbreviations, key=len, reverse=True):
        text = text.replace(path, abbreviations[path])
    return text
