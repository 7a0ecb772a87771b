"""Activation checkpointing of a frozen model. transformers' own requires training mode, which also enables dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def enable_activation_checkpointing(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.forward = partial(run_checkpointed_forward, block.forward)


def run_checkpointed_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return forward(*args, **kwargs)
