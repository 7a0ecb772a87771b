"""Logs one line per validation during training, since progress bar output is not retained in a job's log file."""

import logging
from typing import cast

from lightning import Callback, LightningModule, Trainer

from xprops.protocols import ModuleProtocol

log = logging.getLogger(__name__)


class ValidationSummary(Callback):
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        module = cast(ModuleProtocol, pl_module)
        metrics = module.get_metrics()
        metric_names = dict.fromkeys(["val/loss", module.monitor])
        log.info("Step %d: %s", trainer.global_step, ", ".join(f"{name} {metrics[name]:.4g}" for name in metric_names))
