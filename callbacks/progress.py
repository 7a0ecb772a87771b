"""Lightning's rich progress bar, with the step and the ETA of the whole run."""

import time
from datetime import timedelta
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.callbacks.progress.rich_progress import CustomTimeColumn


class StepProgressBar(RichProgressBar):
    _start_step_and_time: tuple[int, float] | None = None  # when this process started training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_step_and_time = trainer.global_step, time.monotonic()
        super().on_train_start(trainer, pl_module)

    def configure_columns(self, trainer: Trainer) -> list[Any]:
        columns = super().configure_columns(trainer)
        if trainer.state.fn == "fit":  # Lightning's ETA covers only the current epoch
            return [column for column in columns if not isinstance(column, CustomTimeColumn)]
        return columns

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        if trainer.state.fn != "fit" or self._start_step_and_time is None:
            return {}
        start_step, start_time = self._start_step_and_time
        step, total_steps = trainer.global_step, trainer.estimated_stepping_batches
        metrics = {"step": f"{step}/{total_steps}"}
        if start_step < step <= total_steps < float("inf"):
            seconds_per_step = (time.monotonic() - start_time) / (step - start_step)
            metrics["ETA"] = str(timedelta(seconds=round(seconds_per_step * (total_steps - step))))
        return metrics | trainer.progress_bar_metrics

    def _get_train_description(self, current_epoch: int) -> str:
        return f"Epoch {current_epoch + 1}"  # Lightning's label is 0-based, and shows a total of -2 with only max_steps
