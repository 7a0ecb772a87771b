"""Makes the relative paths in a run's config.yaml valid in any working directory.

The config and the run's identity store each path unresolved. The run's local_paths.json stores the absolute paths.
"""

import glob
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from xprops.local_paths import LocalPaths

# The last component of a config key, split at underscores, that marks its value as a path.
PATH_KEY_SUFFIXES = ("path", "file", "dir", "directory")
MODEL_PATH_KEYS = ("model.init_args.backbone.name", "model.init_args.start_from", "model.init_args.classifier")


def resolve_local_paths(
    config: Namespace, recorded_paths: Mapping[str, str], command_line_values: Collection[str]
) -> LocalPaths:
    """Replace each relative path in `config` that a run recorded with its absolute path, in place.

    Args:
        config: The parsed config. Only its `model` and `data` sections are changed.
        recorded_paths: `LocalPaths.absolute_paths` of the run whose config.yaml was passed. A path that no longer
            exists is ignored, so a run can move together with its inputs.
        command_line_values: Values passed on the command line, which are relative to the working directory.

    Returns:
        The local paths of the resulting config.
    """
    absolute_paths: dict[str, str] = {}

    def resolve_path(configured_path: str) -> str:
        path = configured_path
        if configured_path not in command_line_values and _path_exists(recorded_paths.get(configured_path, "")):
            path = recorded_paths[configured_path]
        expanded_path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on "~draft.csv"
        if _path_exists(expanded_path):
            absolute_paths[configured_path] = str(Path(expanded_path).absolute())
        return path

    backbone_name = config.get(MODEL_PATH_KEYS[0])
    for section in ("model", "data"):
        config[section] = _map_paths(resolve_path, section, config[section])
    return LocalPaths(absolute_paths.get(backbone_name), absolute_paths)


def _path_exists(pattern: str) -> bool:
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207


def _map_paths(function: Callable[[str], str], key: str, value: Any) -> Any:
    if isinstance(value, Namespace | dict):
        for name, item in list(value.items()):
            value[name] = _map_paths(function, f"{key}.{name}", item)
        return value
    if isinstance(value, list):
        return [_map_paths(function, key, item) for item in value]
    is_path = key in MODEL_PATH_KEYS or key.replace(".", "_").rpartition("_")[2] in PATH_KEY_SUFFIXES
    return function(value) if isinstance(value, str) and is_path and not key.endswith("class_path") else value
