"""`trial`: fit one trial of a sweep in a separate run directory. W&B agents, `sweep` and `slurm` all call it."""

import json
import os
import signal
import time
from argparse import REMAINDER, ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from commands.runs.directory import RunDirectory
from commands.sweeps.data_changes import mark_data_verified
from commands.sweeps.plan import SweepPlan
from commands.sweeps.trial_parameters import TrialParameters, normalize_parameters
from xprops.errors import XPropsError
lazy from commands.fit import run_fit  # torch and Lightning take seconds to import

WANDB_LOGGER_ARGUMENT = "--config=configs/logger/wandb.yaml"
JOB_SCRIPT_ENV_VAR = "XPROPS_JOB_SCRIPT"
REQUEUE_FILE_ENV_VAR = "XPROPS_REQUEUE_FILE"


def run_trial(arguments: Sequence[str]) -> None:
    """Run the `trial` command with the given command-line arguments."""
    parser = ArgumentParser("xprops trial", description=__doc__)
    parser.add_argument("name", help="the sweep's name, which is its directory name in runs/")
    parser.add_argument("parameters", help="the trial's parameters: a JSON object, or the path of a JSON file")
    parser.add_argument("fit_arguments", nargs=REMAINDER, help="passed to `fit`; the trial's parameters override them")
    options = parser.parse_args(arguments)
    parameters = _read_parameters(options.parameters)

    if script_path := os.environ.pop(JOB_SCRIPT_ENV_VAR, None):
        # A W&B agent starts only one process. Execute the job script, which starts all ranks and handles requeues.
        os.execvp("bash", ["bash", script_path, json.dumps(parameters)])

    plan = SweepPlan.from_arguments(options.name, options.fit_arguments)
    if "WANDB_SWEEP_ID" in os.environ and WANDB_LOGGER_ARGUMENT not in plan.arguments:
        plan = SweepPlan.from_arguments(options.name, [*options.fit_arguments, WANDB_LOGGER_ARGUMENT])
    fit_arguments = plan.build_fit_arguments(parameters)

    run = RunDirectory(plan.get_run_directory(parameters))
    was_finished = run.is_finished
    start_time = time.time()
    try:
        run_fit(fit_arguments)
    except SystemExit as exit_request:
        if exit_request.code != 128 + signal.SIGUSR1 or REQUEUE_FILE_ENV_VAR not in os.environ:
            raise
        # After one rank's non-zero status, srun kills the ranks that are still saving and returns their status.
        # So the ranks report the signal through a file, and the job script exits with 128 + SIGUSR1.
        Path(os.environ[REQUEUE_FILE_ENV_VAR]).touch()
        return
    if was_finished:
        mark_data_verified(run, start_time)


def _read_parameters(source: str) -> TrialParameters:
    try:
        values = json.loads(source if source.startswith("{") else Path(source).read_bytes())
    except (OSError, ValueError) as error:
        raise XPropsError(
            f"Cannot read trial parameters from {source} ({error}). Pass a JSON object or a JSON file."
        ) from error
    if not isinstance(values, dict):
        raise XPropsError(
            f'{source} does not contain a JSON object. Expected parameters such as {{"model.lr": 0.001}}.'
        )
    return normalize_parameters(values)
