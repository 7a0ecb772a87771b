"""Writes tables and figures to the run directory and to W&B."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger
lazy from matplotlib.figure import Figure

from xprops.storage import atomic_write, format_jsonl, write_text


def log_table(trainer: Trainer, name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Append `rows` to NAME.jsonl, replacing an interrupted run's rows whose step is >= `trainer.global_step`."""
    if not (trainer.is_global_zero and rows) or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    step = trainer.global_step
    rows = [{"step": step, **row} for row in rows]
    path = Path(trainer.default_root_dir, f"{name}.jsonl")
    existing_rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # an interrupted write leaves a truncated line
            existing_rows.append(json.loads(line))
    write_text(path, format_jsonl([*(row for row in existing_rows if row["step"] < step), *rows]))
    for logger in get_wandb_loggers(trainer):
        logger.log_table(name, columns=list(rows[0]), data=[list(row.values()) for row in rows])


def log_figure(trainer: Trainer, name: str, figure: Figure) -> None:
    """Save `figure` as NAME.png in the run directory, and log it to W&B."""
    if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    path = Path(trainer.default_root_dir, f"{name}.png")
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=120, bbox_inches="tight")
    for logger in get_wandb_loggers(trainer):
        logger.log_image(name, [str(path)])


def get_wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    """Return the W&B loggers on rank 0, and an empty list on other ranks."""
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger) and trainer.is_global_zero]
