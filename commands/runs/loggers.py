"""A run's loggers: always CSV, and Weights & Biases or other loggers if configured."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
lazy import wandb

from callbacks.artifacts import get_wandb_loggers
from commands.cli.lightning_cli import XPropsCLI
from commands.runs.trainer_factory import to_list
from xprops.errors import XPropsError
from xprops.metrics.groups import split_group_metrics


def make_loggers(experiment: XPropsCLI, run_directory: Path, run_id: str) -> list[Logger]:
    """Return a CSV logger and the loggers of `trainer.logger`, or an empty list if `trainer.logger` is False."""
    configured_loggers = experiment.config_init.trainer.logger
    if configured_loggers is False:
        return []
    loggers: list[Logger] = [CSVLogger(run_directory, name="logs")]
    for logger, config in zip(to_list(configured_loggers), to_list(experiment.config.trainer.logger), strict=True):
        if isinstance(logger, WandbLogger):
            # run_id is stored in the run directory, so a resumed run reuses it and a repeated run gets a new ID.
            defaults = {
                "id": os.environ.get("WANDB_RUN_ID", run_id),
                "name": run_directory.name,
                "save_dir": run_directory,
            }
            overrides = {name: value for name, value in config.init_args.items() if value not in (None, ".")}
            loggers.append(type(logger)(**defaults | overrides | config.get("dict_kwargs", {})))
        elif isinstance(logger, Logger):
            loggers.append(logger)
    return loggers


@contextmanager
def manage_logger_runs(trainer: Trainer, config: dict[str, Any]) -> Iterator[None]:
    """Start and finish the W&B runs. Enter this before loading a model, so that a missing login fails early."""
    runs = [_start_wandb_run(logger) for logger in get_wandb_loggers(trainer)]
    for logger in trainer.loggers:
        logger.log_hyperparams(config)
    exit_status = 1
    try:
        yield
        exit_status = 0
    except KeyboardInterrupt:
        exit_status = 128 + signal.SIGINT
        raise
    except SystemExit as exit_error:
        if isinstance(exit_error.code, int):
            exit_status = exit_error.code
        raise
    finally:
        for run in runs:
            if exit_status > 128:  # stopped by a signal; a Bayesian search would score a failed run as the worst
                run.mark_preempting()
            run.finish(exit_status)


def log_results(trainer: Trainer, metrics: dict[str, float], export_directory: Path) -> None:
    """Send the final metrics and the export to W&B. Per-author and per-task metrics are logged as one table."""
    overall_metrics, metrics_by_group = split_group_metrics(metrics)
    metric_names = list(dict.fromkeys(name for values in metrics_by_group.values() for name in values))
    rows: list[list[Any]] = [[group, *map(values.get, metric_names)] for group, values in metrics_by_group.items()]
    for logger in get_wandb_loggers(trainer):
        run = logger.experiment
        if rows:
            logger.log_table("metrics_by_group", columns=["group", *metric_names], data=rows)
        run.summary.update(overall_metrics)  # replace the last step's metrics with the best checkpoint's
        run.log_artifact(str(export_directory), name=f"export-{run.id}", type="model")


def _start_wandb_run(logger: WandbLogger) -> wandb.Run:
    try:
        return logger.experiment
    except wandb.errors.Error as error:
        raise XPropsError(f"W&B did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline.") from error
