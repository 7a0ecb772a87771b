"""Saves the checkpoint with the best validation metric, and the latest checkpoint for resuming.

Lightning's ModelCheckpoint cannot read the stored state of this callback, nor save on a signal that one rank received.
"""

import logging
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from callbacks.finite_loss import validate_finite_loss
from callbacks.lightning_internals import discount_fetched_batch, rescale_batch_progress
from callbacks.signals import SignalRecorder, handle_stop_signals
from xprops.protocols import ModuleProtocol

log = logging.getLogger(__name__)


class BestAndLastCheckpoint(Checkpoint):
    """Saves a checkpoint before and after each validation, every `interval_minutes`, and on a stop signal.

    Lightning cannot resume within a validation. So the last checkpoint is also saved one step before each, and a signal
    during a validation exits immediately: the resumed run repeats that step, and then the validation.

    Args:
        best_path: The checkpoint with the best validation metric.
        last_path: The checkpoint to resume from, in the same directory.
        interval_minutes: The maximum interval between two saves.
    """

    state_key = "Checkpoints"  # the key of this callback's state in stored checkpoints

    def __init__(self, best_path: Path, last_path: Path, interval_minutes: float) -> None:
        self.best_path = best_path
        self.last_path = last_path
        self.interval_minutes = interval_minutes
        self.best_metrics: dict[str, float] = {}
        self._is_training_finished = False
        self._signal_recorder = SignalRecorder()
        self._signal_deferral = ExitStack()
        self._last_save_time = time.monotonic()
        self._last_save_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_save_step = trainer.global_step
        self._defer_signals()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:  # the previous step is logged and validated
            has_interval_elapsed = time.monotonic() - self._last_save_time > 60 * self.interval_minutes
            is_unsaved = trainer.global_step > self._last_save_step
            should_save = has_interval_elapsed or (is_unsaved and _will_validate(trainer, batch_idx))
            self._save_last_if_requested(trainer, should_save)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.should_stop = True  # Lightning validates on should_stop, but not on reaching max_steps

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_fit_validation(trainer) and self._last_save_step >= trainer.global_step - 1:
            self._signal_deferral.close()
            _, signal_number = self._reduce_requests(trainer, save=False)
            self._exit_if_signaled(signal_number)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _is_fit_validation(trainer):
            return
        self._defer_signals()
        module = cast(ModuleProtocol, pl_module)
        metrics = module.get_metrics()
        if not self.best_metrics or _get_selection_key(module, metrics) >= _get_selection_key(
            module, self.best_metrics
        ):
            self.best_metrics = metrics | {"best_step": trainer.global_step}
            self._save_checkpoint(trainer, self.best_path)
        self._is_training_finished = trainer.should_stop and trainer.global_step >= (trainer.min_steps or 0)
        self._save_last_if_requested(trainer, save=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        needs_save = not self._is_training_finished
        self._is_training_finished = True
        if not self.best_metrics:  # validation is disabled
            self._save_checkpoint(trainer, self.best_path)
        self._save_last_if_requested(trainer, save=needs_save)
        self._signal_deferral.close()
        self._exit_if_signaled(self._signal_recorder.signal_number)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._signal_deferral.close()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        discount_fetched_batch(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        rescale_batch_progress(checkpoint, trainer.accumulate_grad_batches)
        # Restore the state only from this run's checkpoints, since it describes the file at `best_path`.
        if Path(str(trainer.ckpt_path)).resolve().parent == self.last_path.parent.resolve():
            callback_state = checkpoint["callbacks"][self.state_key]
            self.best_metrics = callback_state["best"]
            trainer.should_stop = callback_state.get("is_training_finished", False)  # preserves an early stop

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best_metrics, "is_training_finished": self._is_training_finished}

    def _defer_signals(self) -> None:
        self._signal_deferral.enter_context(handle_stop_signals(self._signal_recorder))

    def _save_last_if_requested(self, trainer: Trainer, save: bool) -> None:
        save, signal_number = self._reduce_requests(trainer, save=save)
        if save or signal_number:
            self._save_checkpoint(trainer, self.last_path)
            self._last_save_step = trainer.global_step
        self._exit_if_signaled(signal_number)

    def _reduce_requests(self, trainer: Trainer, *, save: bool) -> tuple[bool, int]:
        """Return whether any rank requests a save, and the number of a signal that any rank has received, or 0."""
        requests = [int(save), self._signal_recorder.signal_number]
        if trainer.world_size > 1:
            request_tensor = torch.tensor(requests, device=trainer.strategy.root_device)
            requests = trainer.strategy.reduce(request_tensor, reduce_op="max").tolist()
        return bool(requests[0]), requests[1]

    def _exit_if_signaled(self, signal_number: int) -> None:
        if signal_number:
            signal_name = signal.Signals(signal_number).name
            log.info("Stopped by %s. The same command resumes from step %d.", signal_name, self._last_save_step)
            sys.exit(128 + signal_number)

    def _save_checkpoint(self, trainer: Trainer, path: Path) -> None:
        validate_finite_loss(trainer)
        trainer.save_checkpoint(path, weights_only=False)
        self._last_save_time = time.monotonic()


def _is_fit_validation(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _will_validate(trainer: Trainer, batch_idx: int) -> bool:
    """Return whether a validation is scheduled after the optimizer step that begins at `batch_idx`."""
    if not trainer.enable_validation:
        return False
    if trainer.global_step + 1 >= trainer.estimated_stepping_batches:
        return True
    accumulation_steps = trainer.accumulate_grad_batches
    counts_across_epochs = trainer.check_val_every_n_epoch is None
    batch_count = trainer.global_step * accumulation_steps if counts_across_epochs else batch_idx
    validation_interval = trainer.val_check_batch  # None if val_check_interval is a duration
    return (
        validation_interval is not None
        and (batch_count + accumulation_steps) % validation_interval < accumulation_steps
    )


def _get_selection_key(module: ModuleProtocol, metrics: dict[str, float]) -> tuple[float, float]:
    """Return a sort key that is higher for a better checkpoint. The validation loss breaks ties."""
    sign = 1 if module.mode == "max" else -1
    return sign * metrics[module.monitor], -metrics["val/loss"]
