"""Callbacks that inject faults into a run, or record its state."""

import os
import signal
from pathlib import Path

import torch
from lightning import Callback


class SendSignalAtStep(Callback):
    """Sends the signal `name` to `rank` during optimizer step `step`. A negative `rank` is an index from the end."""

    def __init__(self, step: int, name: str = "SIGTERM", rank: int = -1):
        self.step = step
        self.name = name
        self.rank = rank

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank % trainer.world_size:
            self.step = None
            os.kill(os.getpid(), signal.Signals[self.name])


class SkipCodeGeneration(Callback):
    """Makes `torch.compile` trace both passes, without Inductor's slow code generation."""

    def setup(self, trainer, pl_module, stage):
        torch.compiler.set_stance(force_backend="aot_eager")


class SendSignalAtEvaluationBatch(Callback):
    """Sends the signal `name` to rank 0 before batch `batch_idx` of the validation, test or predict loop `stage`."""

    def __init__(self, stage: str, batch_idx: int, name: str = "SIGTERM"):
        self.stage = stage
        self.batch_idx = batch_idx
        self.name = name

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
        if trainer.is_global_zero and (trainer.state.stage, batch_idx) == (self.stage, self.batch_idx):
            os.kill(os.getpid(), signal.Signals[self.name])

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class InjectNanAtStep(Callback):
    """Fills the trainable parameters with NaN before optimizer step `step`."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step + 1 == self.step:
            for parameter in pl_module.prompted_model.get_trainable_parameters().values():
                parameter.data.fill_(torch.nan)


class RecordRank(Callback):
    """Creates a file whose name contains the rank and the world size."""

    def on_train_start(self, trainer, pl_module):
        Path(trainer.default_root_dir, f"rank{trainer.global_rank}of{trainer.world_size}").touch()


class RecordShardFraction(Callback):
    """Writes the fraction of the blocks' weights that this rank stores at the end of training."""

    def on_train_end(self, trainer, pl_module):
        blocks = [block for _, _, block in pl_module.prompted_model.backbone.iter_blocks()]
        weights = [weight for block in blocks for weight in block.parameters()]
        local_element_count = sum(map(count_local_elements, weights))
        total_element_count = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
        path = Path(trainer.default_root_dir, f"shard_fraction{trainer.global_rank}")
        path.write_text(str(local_element_count / total_element_count))


def count_local_elements(weight):
    if hasattr(weight, "to_local"):  # FSDP
        return weight.to_local().numel()
    if hasattr(weight, "ds_tensor"):  # DeepSpeed stage 3
        return weight.numel() + weight.ds_tensor.numel()
    return weight.numel()
