"""Stops a run whose loss is NaN or infinite."""

import math
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer

from xprops.errors import XPropsError
from xprops.protocols import ModuleProtocol

FINITE_CHECK_INTERVAL = 10  # steps; reading the loss synchronizes the host with the device


class NonFiniteLossError(XPropsError, FloatingPointError):
    """Training has diverged. The run can be restarted in the same directory with a different config."""


class FiniteLossCheck(Callback):
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_step_end = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if is_step_end and trainer.global_step % FINITE_CHECK_INTERVAL == 0:
            validate_finite_loss(trainer)


def validate_finite_loss(trainer: Trainer) -> None:
    """Raise `NonFiniteLossError` on all ranks unless the last training and validation losses are finite."""
    module = cast(ModuleProtocol, trainer.lightning_module)
    training_loss = trainer.strategy.reduce(module.step_loss.to(trainer.strategy.root_device, copy=True))
    if not (math.isfinite(training_loss) and math.isfinite(module.get_metrics().get("val/loss", 0))):
        raise NonFiniteLossError(
            f"The loss is not finite at step {trainer.global_step}. Any checkpoints in {trainer.default_root_dir} are"
            " from earlier steps. Run again with a lower --model.lr (--optimizer.lr with an `optimizer:` section),"
            " or with --model.backbone.dtype=float32."
        )
