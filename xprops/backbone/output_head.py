"""The formula of a model's output head, recovered from a trace, so that the loss can apply it in chunks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xprops.backbone import tracing

CASTS_AND_VIEWS = ("to", "float", "contiguous")
# One symbol per operation: s = scalar multiplication, l = linear layer, b = bias addition, t = tanh.
HEAD_PATTERN = re.compile(r"(s*)l(b?)(s*)(?:t(s))?")


@dataclass(frozen=True)
class OutputHead:
    """logits = softcap * tanh(logit_scale * (weight @ (hidden_scale * hidden_states) + bias) / softcap).

    Args:
        hidden_scale: The factor of the last hidden states, as in T5.
        bias_name: The model's parameter or buffer for the bias, or None.
        logit_scale: The factor of the logits, as in Granite and Cohere.
        softcap: The bound of the logits, as in Gemma 2. None omits the tanh.
    """

    hidden_scale: float = 1.0
    bias_name: str | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def get_linear_inputs(self, model: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the input, weight and bias of one linear layer that includes both scales."""
        weight = model.get_output_embeddings().weight
        if (scale := self.hidden_scale * self.logit_scale) != 1:
            hidden_states = hidden_states * scale
        if self.bias_name is None:
            return hidden_states, weight, None
        module_path, _, attribute = self.bias_name.rpartition(".")
        bias = getattr(model.get_submodule(module_path), attribute)
        return hidden_states, weight, (bias.flatten() * self.logit_scale).to(weight.dtype)


def parse_output_head(model: Any, operations: Sequence[tracing.Operation]) -> OutputHead | None:
    """Return the `OutputHead` that equals the traced `operations` of `model`, or None if no `OutputHead` does."""
    tensor_names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    symbols = ""
    operands: list[Any] = []  # one per symbol
    for name, arguments in operations:
        match name, arguments:
            case "mul", [float() | int() as factor]:
                symbols += "s"
                operands.append(factor)
            case "div" | "truediv", [float() | int() as divisor]:
                symbols += "s"
                operands.append(1 / divisor)
            case tracing.LM_HEAD_OPERATION, []:
                bias = model.get_output_embeddings().bias
                symbols += "l" if bias is None else "lb"
                operands += [None] if bias is None else [None, tensor_names[bias]]
            case "add", [torch.Tensor() as bias] if bias in tensor_names:
                symbols += "b"
                operands.append(tensor_names[bias])
            case "tanh", []:
                symbols += "t"
                operands.append(None)
            case "getitem", [tuple() as indices] if all(map(_is_full_slice, indices)):
                pass
            case _ if name not in CASTS_AND_VIEWS:
                return None
    pattern_match = HEAD_PATTERN.fullmatch(symbols)
    if pattern_match is None:
        return None
    hidden_factors, bias_names, logit_factors, softcaps = (
        operands[slice(*pattern_match.span(group))] for group in range(1, 5)
    )
    return OutputHead(
        math.prod(hidden_factors),
        next(iter(bias_names), None),
        round(math.prod(logit_factors + softcaps), 12),  # 1 / softcap * softcap may not be exactly 1
        next(iter(softcaps), None),
    )


def _is_full_slice(index: Any) -> bool:
    return index is Ellipsis or index in (slice(None), slice(0, None))
