"""Names a trial's run directory: a label, and a hash of its parameters and of the arguments that identify the run."""

import json
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

import yaml

from commands.runs.directory import CONFIG_FILENAME
from commands.runs.identity import DATA_PATH_KEY, is_identity_key, normalize_key
from commands.sweeps.trial_parameters import TrialParameters, make_trial_name

NON_IDENTITY_OVERLAY = re.compile(r"--config=.*\bconfigs/(logger/\w+|hardware/(ddp|fsdp|deepspeed))\.yaml$")
# The options that xprops 0.3.0 excluded from the hash. Existing directory names depend on this pattern.
UNHASHED_IN_0_3 = re.compile(
    r"--trainer\.(default_root_dir|accelerator|devices|num_nodes|strategy|logger|enable_progress_bar)\b"
    r"|--checkpoint_minutes="
)
ACCUMULATION_OPTION = "--trainer.accumulate_grad_batches="


def find_run_directory(sweep_directory: Path, parameters: TrialParameters, arguments: Sequence[str]) -> Path:
    """Return the trial's existing run directory, or the path of a new run directory.

    Args:
        sweep_directory: The parent of the sweep's run directories.
        parameters: The trial's swept values.
        arguments: The arguments shared by all trials of the sweep, each as `--key=value`.
    """
    arguments = [argument for argument in arguments if not NON_IDENTITY_OVERLAY.match(argument)]
    legacy_arguments = [argument for argument in arguments if not UNHASHED_IN_0_3.match(argument)]
    legacy_directory = sweep_directory / _build_name(parameters, legacy_arguments)
    directory = sweep_directory / _build_name(parameters, list(filter(_is_hashed, arguments)))
    for candidate in (legacy_directory, directory):
        if candidate.exists():
            return candidate
    for candidate in sorted(sweep_directory.glob(f"{make_trial_name(parameters)}__{'?' * 8}")):
        if _differs_only_in_accumulation(candidate, parameters, legacy_arguments):
            return candidate
    return directory


def _build_name(parameters: TrialParameters, arguments: Sequence[str]) -> str:
    digest = sha256(json.dumps([parameters, arguments]).encode()).hexdigest()[:8]
    return f"{make_trial_name(parameters)}__{digest}"


def _is_hashed(argument: str) -> bool:
    key = normalize_key(argument.partition("=")[0].removeprefix("--").removesuffix("+"))
    return key == DATA_PATH_KEY or is_identity_key(key)  # the data is not read yet, so its path replaces its hash


def _differs_only_in_accumulation(
    directory: Path, parameters: TrialParameters, legacy_arguments: Sequence[str]
) -> bool:
    """Return whether xprops 0.3.0 would use `directory` if only --trainer.accumulate_grad_batches differed."""
    other_arguments = [argument for argument in legacy_arguments if not argument.startswith(ACCUMULATION_OPTION)]
    if directory.name == _build_name(parameters, other_arguments):
        return True
    try:
        stored_value = yaml.safe_load((directory / CONFIG_FILENAME).read_bytes())["trainer"]["accumulate_grad_batches"]
    except OSError, yaml.YAMLError, KeyError, TypeError:
        return False
    option = f"{ACCUMULATION_OPTION}{stored_value}"
    return any(
        directory.name == _build_name(parameters, [*other_arguments[:index], option, *other_arguments[index:]])
        for index in range(len(other_arguments) + 1)
    )
