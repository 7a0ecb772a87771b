"""Splits a rank's batch into micro-batches that fit in device memory. The gradient is independent of the split."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.amp import GradScaler

from xprops import distributed, memory
from xprops.base_model import PromptedModel
from xprops.protocols import DataModuleProtocol, ShardingStrategy


def choose_micro_batch_count(trainer: Trainer, model: PromptedModel, datamodule: DataModuleProtocol) -> int:
    """Return the number of micro-batches per dataloader batch. All ranks must call this, and get the same count."""
    strategy = trainer.strategy
    tokens_per_rank = datamodule.batch_tokens / (trainer.world_size * trainer.accumulate_grad_batches)
    available_bytes = memory.get_available_memory_bytes(strategy.root_device)
    if available_bytes is None:  # CPU throughput peaks when the activations fit in cache
        return max(1, round(tokens_per_rank / datamodule.cpu_micro_batch_tokens))
    shard_count = trainer.world_size if isinstance(strategy, ShardingStrategy) and strategy.shards_weights else 1
    max_tokens = memory.estimate_max_training_tokens(
        model, min(distributed.all_gather_object(available_bytes)), shard_count
    )
    return math.ceil(tokens_per_rank / max(max_tokens, datamodule.cpu_micro_batch_tokens // 8))


def multiply_accumulation_steps(trainer: Trainer, factor: int) -> None:
    """Multiply `accumulate_grad_batches` by `factor`.

    Does nothing if `limit_train_batches` limits the epoch, or if `val_check_interval` is a fraction below 1.
    """
    validation_interval = trainer.val_check_interval
    if (
        isinstance(trainer.limit_train_batches, int)
        or trainer.limit_train_batches < 1
        or (isinstance(validation_interval, float) and validation_interval < 1)
    ):
        return
    trainer.accumulate_grad_batches *= factor
    if isinstance(validation_interval, int):
        trainer.val_check_interval = validation_interval * factor


def accumulate_gradients(
    loss_functions: Iterable[Callable[[], Tensor | float]], parameters: Sequence[Tensor], scaler: GradScaler
) -> tuple[list[Tensor], list[Tensor]]:
    """Run a forward and a backward pass for each function in turn, without modifying any `.grad`.

    Nothing is communicated and no state changes, so the caller can repeat this after an out-of-memory error.

    Returns:
        Each function's detached loss, and for each parameter the gradient of the losses' sum, scaled by `scaler`.
    """
    losses: list[Tensor] = []
    total_gradients: list[Tensor] = []
    for compute_loss in loss_functions:
        loss = compute_loss()
        if not isinstance(loss, Tensor):
            continue
        losses.append(loss.detach())
        gradients = torch.autograd.grad(scaler.scale(loss), parameters, materialize_grads=True)
        if total_gradients:
            total_gradients = [total + gradient for total, gradient in zip(total_gradients, gradients, strict=True)]
        else:
            total_gradients = list(gradients)
    return losses, total_gradients or [torch.zeros_like(parameter) for parameter in parameters]


class PrecomputedGradients(torch.autograd.Function):
    """A loss whose backward pass returns precomputed gradients, so that Lightning's and DDP's hooks still run."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [gradient * grad_output for gradient in ctx.gradients]
        del ctx.gradients
        return None, None, *gradients
