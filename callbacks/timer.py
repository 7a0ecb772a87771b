"""Training time, throughput, the time remaining, and peak memory."""

import logging
import time
from datetime import timedelta
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from xprops.backbone.devices import get_peak_memory_bytes
from xprops.batch import MicroBatch

log = logging.getLogger(__name__)

# The ETA is logged after ETA_STEP_COUNT steps or ETA_MAX_DELAY_SECONDS, whichever comes first.
ETA_STEP_COUNT = 5
ETA_MAX_DELAY_SECONDS = 30.0
CPU_ETA_WARNING_THRESHOLD = timedelta(hours=12)


class TrainingTimer(Callback):
    """Sums the time of training steps across resumes, and logs examples per second and the whole run's ETA."""

    state_key = "Throughput"  # the key of this callback's state in stored checkpoints

    def __init__(self) -> None:
        self.seconds = 0.0
        self._step_end_times: list[float] = []
        self._has_logged_eta = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting = stage == "fit"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_end_times = [self.seconds]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch_start_time = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: MicroBatch[Any], batch_idx: int
    ) -> None:
        elapsed_seconds = time.perf_counter() - self._batch_start_time
        self.seconds += elapsed_seconds
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        if not self._has_logged_eta:
            self._log_eta_when_known(trainer)
        if trainer.global_step % max(1, trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            examples_per_second = len(batch.records) * trainer.world_size / elapsed_seconds
            pl_module.log("train/examples_per_second", examples_per_second, rank_zero_only=True, batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting:  # testing loads the best checkpoint, which does not cover the later steps
            self.seconds = state_dict["seconds"]

    def get_metrics(self, device: torch.device) -> dict[str, float]:
        return {"train_seconds": self.seconds, "peak_memory_gb": get_peak_memory_bytes(device) / 1e9}

    def _log_eta_when_known(self, trainer: Trainer) -> None:
        end_times = self._step_end_times
        end_times.append(self.seconds)
        if len(end_times) <= ETA_STEP_COUNT and end_times[-1] - end_times[0] < ETA_MAX_DELAY_SECONDS:
            return
        self._has_logged_eta = True
        if len(end_times) > 2:
            end_times = end_times[1:]  # the first step also initializes kernels
        seconds_per_step = (end_times[-1] - end_times[0]) / (len(end_times) - 1)
        total_steps = trainer.estimated_stepping_batches
        remaining_time = timedelta(seconds=round(seconds_per_step * (total_steps - trainer.global_step)))
        log.info(
            "Step %d of %s takes %.3g s. ETA of training, without validation: %s.",
            trainer.global_step,
            f"{total_steps:,}",
            seconds_per_step,
            remaining_time,
        )
        if remaining_time > CPU_ETA_WARNING_THRESHOLD and trainer.strategy.root_device.type == "cpu":
            log.warning("This config is sized for GPUs. On a CPU, add the experiment's overlay from configs/small/.")
