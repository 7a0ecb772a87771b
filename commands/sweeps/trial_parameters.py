"""The parameters of one trial: normalization, conversion to `fit` arguments, and naming."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from commands.cli.config_arguments import find_config
from commands.runs.identity import flatten_config
from xprops.errors import XPropsError

type TrialParameters = dict[str, Any]  # dotted key -> value

# Parameters whose value names a config file, in ascending order of precedence, and the directories of those files.
OVERLAY_DIRECTORIES = {
    "experiment": "configs",
    "small": "configs/small",
    "method": "configs/method",
    "hardware": "configs/hardware",
}
METHOD_WITHOUT_OVERLAY = "xprompt"
ROW_KEY = "row"  # its values are parameter sets, for a grid that is not a Cartesian product
MAX_NAME_LENGTH = 100


def normalize_parameters(values: Mapping[str, Any]) -> TrialParameters:
    """Return flat parameters in a canonical order, so that nesting and key order do not affect the directory hash."""
    parameters: TrialParameters = {}
    for dotted_key, value in flatten_config(values):
        key = dotted_key.removeprefix(f"{ROW_KEY}.")
        if key in parameters:
            raise XPropsError(f"The sweep sets {key} twice in one trial. Remove one of the definitions.")
        # The W&B server returns an integral float as an int.
        parameters[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    return {key: parameters[key] for key in (*OVERLAY_DIRECTORIES, *sorted(parameters)) if key in parameters}


def to_cli_arguments(key: str, value: object) -> list[str]:
    """Return the `fit` arguments for one parameter."""
    if key not in OVERLAY_DIRECTORIES:
        return [f"--{key}={_format_value(value)}"]
    if value is None or (key == "method" and value == METHOD_WITHOUT_OVERLAY):
        return []
    name = str(value)
    config_path = name if is_yaml_path(name) else f"{OVERLAY_DIRECTORIES[key]}/{name}.yaml"
    return [f"--config={find_config(config_path)}"]


def make_trial_name(parameters: TrialParameters) -> str:
    """Return a readable label that is a valid filename on any file system. It is not necessarily unique."""
    segments = []
    for key, value in parameters.items():
        value_text = f"{value:.3g}" if isinstance(value, float) else _format_value(value)
        value_text = Path(value_text).stem if is_yaml_path(value_text) else Path(value_text).name
        if key not in OVERLAY_DIRECTORIES:
            segments.append(f"{key.rpartition('.')[2].removesuffix('_everything')}-{value_text}")
        elif value is not None and key != "experiment":
            segments.append(value_text)
    sanitized_segments = (re.sub(r"[^\w.]+", "-", segment, flags=re.ASCII).strip("-.") for segment in segments)
    return "__".join(sanitized_segments)[:MAX_NAME_LENGTH] or "run"


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_yaml_path(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))
