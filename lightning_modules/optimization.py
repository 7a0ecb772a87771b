"""The default optimizer and learning-rate schedule."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from xprops.backbone.quantization import import_bitsandbytes
from xprops.errors import XPropsError

OptimizerName = Literal["adamw", "adamw_8bit"]


def build_optimizer(name: OptimizerName, parameters: Sequence[Tensor], lr: float, weight_decay: float) -> Optimizer:
    if name == "adamw_8bit":
        return import_bitsandbytes().optim.AdamW8bit(parameters, lr, weight_decay=weight_decay)
    return AdamW(parameters, lr, weight_decay=weight_decay, fused=True)


def build_linear_schedule(optimizer: Optimizer, total_steps: float, warmup_fraction: float) -> LambdaLR:
    """Return a schedule with linear warmup, then linear decay that reaches zero after the last step."""
    if total_steps in (-1, float("inf")):
        raise XPropsError("Linear learning rate decay requires a finite step count. Set trainer.max_steps.")
    warmup_steps = max(1, round(warmup_fraction * total_steps))
    return LambdaLR(optimizer, partial(compute_lr_multiplier, total_steps=int(total_steps), warmup_steps=warmup_steps))


def compute_lr_multiplier(step: int, *, total_steps: int, warmup_steps: int) -> float:
    warmup_multiplier = (step + 1) / warmup_steps
    decay_multiplier = max(0, total_steps - step) / max(1, total_steps - warmup_steps + 1)
    return min(warmup_multiplier, decay_multiplier)
