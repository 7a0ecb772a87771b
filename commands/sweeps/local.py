"""`sweep`: run the unfinished trials of a grid sweep sequentially on this machine, without a W&B account."""

import json
import logging
import os
import signal
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Self

from callbacks.signals import STOP_SIGNALS
from commands.sweeps.plan import SweepPlan
from commands.sweeps.sweep_config import SweepConfig
from xprops.errors import XPropsError, format_list

log = logging.getLogger(__name__)


def run_sweep(arguments: Sequence[str]) -> None:
    """Run the `sweep` command with the given command-line arguments."""
    parser = ArgumentParser(
        "xprops sweep", description=__doc__, epilog="Other arguments are passed to every `fit`.", allow_abbrev=False
    )
    parser.add_argument("file", help="a W&B sweep file, such as configs/sweeps/props_scan.yaml")
    parser.add_argument("--list", action="store_true", help="print the unfinished trials' run directories and exit")
    options, fit_arguments = parser.parse_known_args(arguments)
    with TrialRunner() as runner:
        _run_grid(SweepConfig.from_file(options.file), fit_arguments, runner, list_only=options.list)


def _run_grid(sweep: SweepConfig, fit_arguments: Sequence[str], runner: TrialRunner, *, list_only: bool) -> None:
    plan = SweepPlan.from_arguments(sweep.name, [*sweep.arguments, *fit_arguments])
    trials = plan.get_pending_trials(sweep.expand_grid())
    if list_only:
        for parameters in trials:
            print(plan.get_run_directory(parameters))
        return

    failed_names = []
    for trial_number, parameters in enumerate(trials, start=1):
        log.info("Trial %d of %d: %s", trial_number, len(trials), plan.get_run_directory(parameters))
        # One process per trial releases its memory, and provides a command line to relaunch for other ranks.
        if runner.run_trial([*plan.trial_command, json.dumps(parameters), *plan.arguments]):
            failed_names.append(plan.get_run_directory(parameters).name)
    if failed_names:
        raise XPropsError(
            f"{len(failed_names)} of {len(trials)} trials failed: {format_list(failed_names, 5)}. "
            "See their errors above, and repeat the command to retry them."
        )


class TrialRunner:
    """Runs trials as child processes. Within its context, a stop signal exits with 128 + the signal number."""

    def __init__(self) -> None:
        self.received_signal = 0
        self.trial_active = False
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal) for signal_number in STOP_SIGNALS
        }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, handler)

    def run_trial(self, command: Sequence[str]) -> int:
        """Return the command's exit status. If either process receives a stop signal, wait for the trial and exit."""
        self.trial_active = True
        process = subprocess.Popen(command)
        self.process = process
        if self.received_signal:  # it arrived while the process was starting
            process.terminate()
        status = process.wait()
        self.process, self.trial_active = None, False
        if self.received_signal:
            sys.exit(128 + self.received_signal)
        for signal_number in STOP_SIGNALS:
            if status in (128 + signal_number, -signal_number):
                sys.exit(128 + signal_number)
        return status

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if not self.trial_active:
            sys.exit(128 + signal_number)
        self.received_signal = self.received_signal or signal_number
        if self.process is None:
            return
        if signal_number != signal.SIGINT:
            self.process.send_signal(signal_number)
        elif not os.isatty(0):  # a terminal sends Ctrl-C to the trial too
            self.process.terminate()  # not SIGINT: a second SIGINT would make the trial skip its checkpoint
