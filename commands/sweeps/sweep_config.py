"""Parses a W&B sweep file and expands its grid, without importing wandb."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from commands.cli.config_arguments import find_config, read_yaml
from commands.sweeps.trial_parameters import TrialParameters, normalize_parameters
from xprops.errors import XPropsError

PARAMETERS_MACRO = "${args_json_file}"
COMMAND_EXAMPLE = f'command: ["${{env}}", "${{interpreter}}", "${{program}}", trial, NAME, "{PARAMETERS_MACRO}"]'


@dataclass(frozen=True)
class SweepConfig:
    """A parsed sweep file. `name` and `arguments` are the arguments of `trial` in the file's `command`."""

    path: Path
    name: str
    arguments: list[str]
    is_grid: bool
    parameters: Mapping[str, Any]
    run_cap: int | None

    @classmethod
    def from_file(cls, file: str) -> Self:
        """Parse `file`, which is a path or the name of a shipped config."""
        path = find_config(file)
        content = read_yaml(path)
        match content:
            case {"method": "grid" | "random" | "bayes" as method, "parameters": dict(parameters)}:
                name, arguments = _parse_trial_command(content.get("command"), path)
                return cls(path, name, arguments, method == "grid", parameters, content.get("run_cap"))
        raise XPropsError(
            f"{path} is not a sweep file: it must define `method` (grid, random or bayes) and `parameters`. "
            "See the examples in configs/sweeps."
        )

    def expand_grid(self) -> list[TrialParameters]:
        """Return the parameters of each trial in the Cartesian product, up to `run_cap` trials."""
        if not self.is_grid:
            raise XPropsError(
                f"{self.path} is a random or bayes sweep, whose parameters W&B samples. Run `wandb sweep {self.path}`, "
                "and pass the printed id to `wandb agent` or to `slurm --sweep_id`."
            )
        return [normalize_parameters(values) for values in self._expand_parameters(self.parameters)][: self.run_cap]

    def _expand_parameters(self, parameters: Mapping[str, Any]) -> list[dict[str, Any]]:
        value_lists = [self._get_grid_values(name, parameter) for name, parameter in parameters.items()]
        return [dict(zip(parameters, values, strict=True)) for values in product(*value_lists)]

    def _get_grid_values(self, name: str, parameter: object) -> list[Any]:
        match parameter:
            case {"value": value}:
                return [value]
            case {"values": [_, *_] as values}:
                return list(values)
            case {"parameters": dict(nested_parameters)}:
                return self._expand_parameters(nested_parameters)
            case {"min": int(minimum), "max": int(maximum), **options} if (
                minimum <= maximum and options.get("distribution", "int_uniform") == "int_uniform"
            ):
                return list(range(minimum, maximum + 1))
        raise XPropsError(
            f"{name} in {self.path} has no grid values, got {parameter!r}. Use `values: [A, B]` or `value: A`."
        )


def _parse_trial_command(command: object, path: Path) -> tuple[str, list[str]]:
    argv = [_expand_env_macros(str(argument)) for argument in command] if isinstance(command, list) else []
    trial_arguments = argv[argv.index("trial") + 1 :] if "trial" in argv else []
    match trial_arguments:
        case [name, macro, *arguments] if macro == PARAMETERS_MACRO:
            return name, arguments
    raise XPropsError(
        f"`command` in {path} does not call `trial`. Use this line, with your sweep's NAME: {COMMAND_EXAMPLE}"
    )


def _expand_env_macros(argument: str) -> str:
    """Substitute ${envvar:NAME} like a W&B agent, which replaces an unset variable with its name."""
    return re.sub(r"\$\{envvar:([A-Z0-9_]*)\}", lambda macro: os.environ.get(macro[1], macro[1]), argument)
