"""Maps a trial's parameters and the sweep's shared arguments to a run directory and to `fit` arguments."""

import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from commands.cli.config_arguments import find_config
from commands.runs.directory import RunDirectory
from commands.sweeps.data_changes import DataChangeDetector
from commands.sweeps.directory_names import find_run_directory
from commands.sweeps.sweep_config import SweepConfig
from commands.sweeps.trial_parameters import TrialParameters, is_yaml_path, make_trial_name, to_cli_arguments
from xprops.errors import XPropsError

log = logging.getLogger(__name__)

ROOT_DIRECTORY_KEY = "trainer.default_root_dir"
START_FROM_KEY = "model.start_from"
FIT_OPTION_PATTERN = re.compile(
    r"--(config|seed_everything|checkpoint_minutes|(model|data|trainer|optimizer|lr_scheduler)(\..+)?)"
)


@dataclass(frozen=True)
class SweepPlan:
    """A sweep's name, and the `fit` arguments shared by all of its trials, each as `--key=value`."""

    name: str
    arguments: tuple[str, ...]

    @classmethod
    def from_arguments(cls, name: str, arguments: Sequence[str]) -> Self:
        """Validate the name and the options, so that a typo fails before any task is queued."""
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise XPropsError(f"Sweep name {name!r} is not a valid directory name. Use letters, digits, _, - and '.'.")
        normalized_arguments = []
        remaining_arguments = iter(arguments)
        for argument in remaining_arguments:
            option, separator, inline_value = argument.partition("=")
            option = "--config" if option == "-c" else option
            if not FIT_OPTION_PATTERN.fullmatch(option):
                raise XPropsError(f"{option} is not an option of this command or of `fit`. See --help.")
            value = inline_value if separator else next(remaining_arguments, None)
            if value is None:
                raise XPropsError(f"{option} has no value. Pass {option}=VALUE.")
            if option == "--config":
                find_config(value)
            normalized_arguments.append(f"{option}={value}")
        return cls(name, tuple(normalized_arguments))

    @property
    def root_directory(self) -> Path:
        """The parent of all sweep directories."""
        prefix = f"--{ROOT_DIRECTORY_KEY}="
        root_directories = [argument.removeprefix(prefix) for argument in self.arguments if argument.startswith(prefix)]
        return Path(root_directories[-1] if root_directories else "runs").expanduser()

    @property
    def sweep_directory(self) -> Path:
        return self.root_directory / self.name

    @property
    def slurm_prefix(self) -> Path:
        """The path prefix of the sweep's job script, logs and submission records."""
        return self.root_directory / "slurm" / self.name

    @property
    def trial_command(self) -> list[str]:
        """The command line that precedes a trial's parameters, with this process's interpreter and script."""
        return [sys.executable, str(Path(sys.argv[0]).absolute()), "trial", self.name]

    def get_run_directory(self, parameters: TrialParameters) -> Path:
        """Return the trial's run directory, which is the same on every rank and after every restart."""
        return find_run_directory(self.sweep_directory, parameters, self.arguments)

    def get_pending_trials(self, trials: Sequence[TrialParameters]) -> list[TrialParameters]:
        """Return the unfinished trials, and the finished trials whose data `fit` must verify because its files changed.

        Raises:
            XPropsError: If a pending trial's overlay or `model.start_from` run is missing.
        """
        detector = DataChangeDetector()
        pending_trials = []
        for parameters in trials:
            run = RunDirectory(self.get_run_directory(parameters))
            if not run.is_finished:
                pending_trials.append(parameters)
            elif detector.may_have_changed(run):
                log.info("The data files of %s changed after it started. Its trial will compare their hash.", run.path)
                pending_trials.append(parameters)
        for parameters in pending_trials:
            self.build_fit_arguments(parameters)  # validates them before any trial starts
        finished_count = len(trials) - len(pending_trials)
        log.info("%d of %d runs in %s have finished.", finished_count, len(trials), self.sweep_directory)
        return pending_trials

    def build_fit_arguments(self, parameters: TrialParameters) -> list[str]:
        """Return, in ascending precedence, the experiment config, the shared arguments and the swept parameters."""
        if ROOT_DIRECTORY_KEY in parameters:
            raise XPropsError(f"{ROOT_DIRECTORY_KEY} cannot be swept, since each trial sets it. Remove the parameter.")
        overrides = parameters | {ROOT_DIRECTORY_KEY: str(self.get_run_directory(parameters))}
        start_from = parameters.get(START_FROM_KEY)
        if isinstance(start_from, str) and is_yaml_path(start_from):
            overrides[START_FROM_KEY] = str(self._find_parent_run(SweepConfig.from_file(start_from), parameters))
        fit_arguments = [*to_cli_arguments("experiment", overrides.pop("experiment", None)), *self.arguments]
        for key, value in overrides.items():
            fit_arguments += to_cli_arguments(key, value)
        return fit_arguments

    def _find_parent_run(self, parent_sweep: SweepConfig, parameters: TrialParameters) -> Path:
        """Return the run directory of the trial of `parent_sweep` that equals `parameters` on all common keys."""
        matches = [
            candidate
            for candidate in parent_sweep.expand_grid()
            if all(parameters.get(key, value) == value for key, value in candidate.items())
        ]
        if len(matches) != 1:
            raise XPropsError(
                f"{START_FROM_KEY}={parent_sweep.path} must have one trial that matches {make_trial_name(parameters)}, "
                f"but {len(matches)} match. Set each parameter of that sweep to one of its values."
            )
        parent_directory = replace(self, name=parent_sweep.name).get_run_directory(matches[0])
        if not RunDirectory(parent_directory).is_finished:
            raise XPropsError(
                f"The {START_FROM_KEY} run {parent_directory} has not finished. "
                f"First run {parent_sweep.path} with the same arguments."
            )
        return parent_directory
