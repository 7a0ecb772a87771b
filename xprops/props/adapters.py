"""Bottleneck adapters, and the hooks that add their output to a sublayer's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from xprops.backbone.base import Backbone
from xprops.backbone.sublayers import Sublayer


class BottleneckAdapter(nn.Module):
    """An MLP whose initial output is zero. It normalizes its input, since T5's activations are very large."""

    def __init__(self, hidden_size: int, bottleneck_dim: int) -> None:
        super().__init__()
        self.down = nn.Linear(hidden_size, bottleneck_dim)
        self.up = nn.Linear(bottleneck_dim, hidden_size)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(
        self, hidden_states: Tensor, sublayer_output: Tensor | None = None, gates: Tensor | None = None
    ) -> Tensor:
        """Return the update of a sublayer's output, scaled by that output's root mean square.

        Args:
            hidden_states: (..., hidden_size). The adapter's input. The beams and tokens of each example are contiguous.
            sublayer_output: The same shape. None is `hidden_states`, as in a sequential adapter.
            gates: (batch_size, bottleneck_dim). Each example's factor of each unit.
        """
        hidden_states = hidden_states.float()
        input_rms = _compute_rms(hidden_states)
        output_rms = input_rms if sublayer_output is None else _compute_rms(sublayer_output.float())
        units = nn.functional.gelu(self.down(hidden_states / input_rms))
        if gates is not None:
            units = (units.reshape(len(gates), -1, units.shape[-1]) * gates[:, None]).view_as(units)
        return self.up(units) * output_rms


def _compute_rms(hidden_states: Tensor) -> Tensor:
    """Return the root mean square of (..., hidden_size), with shape (..., 1)."""
    return hidden_states.square().mean(-1, keepdim=True).add(1e-6).sqrt()


def register_parallel_adapter(
    backbone: Backbone, sublayer: Sublayer, compute_update: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Add `compute_update(input, output)` to the sublayer's output in every forward pass."""
    sublayer_input: Tensor | None = None

    def store_input(_module: nn.Module, inputs: tuple[Any, ...]) -> None:
        nonlocal sublayer_input
        sublayer_input = inputs[0]

    def add_update(output: Tensor) -> Tensor:
        nonlocal sublayer_input
        assert sublayer_input is not None
        hidden_states = sublayer_input.reshape(output.shape)
        sublayer_input = None  # otherwise activation checkpointing could not free it
        with backbone.autocast():
            return output + compute_update(hidden_states, output).to(output.dtype)

    sublayer.input_module.register_forward_pre_hook(store_input)
    sublayer.register_output_hook(add_update)
