"""Finds the attention, feed-forward and normalization modules of a Transformer block, by transformers' names."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

ATTENTION_CLASS = re.compile("Attention")
FEED_FORWARD_CLASS = re.compile("MLP|Mlp|FeedForward|FFN|Mo[Ee]|ActDense")
NORM_CLASS = re.compile("Norm$")
QUERY_PROJECTIONS = ("q_proj", "q", "c_attn", "qkv_proj", "query_key_value", "Wqkv", "q_a_proj")
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "o", "c_proj", "dense")


@dataclass(frozen=True)
class Sublayer:
    """One block's self-attention, cross-attention or feed-forward network.

    Its input and output are (batch_size, seq_length, hidden_size), or (num_tokens, hidden_size) in some architectures.

    Args:
        kind: The sublayer's type.
        input_module: Its first positional input is the sublayer's input.
        output_module: Its output is the sublayer's output, before the residual connection. A mixture of experts may
            return it as the first element of a tuple.
        block: The Transformer block.
        layer_idx: The block's index in its encoder or decoder.
        hidden_size: The dimension of the input and the output. It may differ between the encoder and the decoder.
    """

    kind: Literal["attention", "cross_attention", "feed_forward"]
    input_module: nn.Module
    output_module: nn.Module
    block: nn.Module
    layer_idx: int
    hidden_size: int

    def register_output_hook(self, transform: Callable[[Tensor], Tensor]) -> None:
        """Replace the sublayer's output by `transform(output)` in every forward pass."""
        self.output_module.register_forward_hook(partial(_transform_output, transform))


def find_sublayers(
    block: nn.Module, layer_idx: int, hidden_size: int, *, include_cross_attention: bool = False
) -> list[Sublayer]:
    """Return the block's sublayers in the order of execution, omitting those that it lacks."""
    sublayers = []
    attention_projections = _iter_attention_projections(block)
    if self_attention := next(attention_projections, None):
        sublayers.append(Sublayer("attention", *self_attention, block, layer_idx, hidden_size))
    if include_cross_attention and (cross_attention := next(attention_projections, None)):
        sublayers.append(Sublayer("cross_attention", *cross_attention, block, layer_idx, hidden_size))
    if feed_forward_modules := _find_feed_forward(block):
        sublayers.append(Sublayer("feed_forward", *feed_forward_modules, block, layer_idx, hidden_size))
    return sublayers


def find_norm_layers(block: nn.Module, hidden_size: int) -> list[nn.Module]:
    """Return the block's norms over `hidden_size`. Qwen3 also has norms over head_dim."""
    norms = _iter_modules_by_class(block, NORM_CLASS)
    return [norm for norm in norms if any(weight.shape == (hidden_size,) for weight in norm.parameters())]


def _iter_attention_projections(block: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield the query and output projections of each attention module. Self-attention precedes cross-attention."""
    for attention in _iter_modules_by_class(block, ATTENTION_CLASS):
        query_projection = _find_child(attention, QUERY_PROJECTIONS)
        output_projection = _find_child(attention, OUTPUT_PROJECTIONS)
        if query_projection is not None and output_projection is not None:
            yield query_projection, output_projection


def _find_feed_forward(block: nn.Module) -> tuple[nn.Module, nn.Module] | None:
    """Return the modules that receive the feed-forward network's input and produce its output."""
    if hasattr(block, "fc1") and hasattr(block, "fc2"):
        return block.get_submodule("fc1"), block.get_submodule("fc2")
    feed_forward = next(_iter_modules_by_class(block, FEED_FORWARD_CLASS), None)
    if feed_forward is None:
        return None
    if "residual" in inspect.signature(feed_forward.forward).parameters:  # Bloom's MLP adds the residual itself
        *_, output_projection = (module for module in feed_forward.children() if any(module.named_parameters()))
        return feed_forward, output_projection
    return feed_forward, feed_forward


def _iter_modules_by_class(parent: nn.Module, class_pattern: re.Pattern[str]) -> Iterator[nn.Module]:
    """Yield the descendants whose class name matches, each before its own descendants."""
    for module in parent.modules():
        # A family's name, such as Qwen3Moe, is a prefix of all its class names.
        family_name = re.escape(type(module).__module__.rpartition("modeling_")[2].replace("_", ""))
        class_name = re.sub(f"^{family_name}", "", type(module).__name__.replace("_", ""), flags=re.IGNORECASE)
        if module is not parent and class_pattern.search(class_name):
            yield module


def _find_child(parent: nn.Module, names: Sequence[str]) -> nn.Module | None:
    children = dict(parent.named_children())
    return next((children[name] for name in names if name in children), None)


def _transform_output(transform: Callable[[Tensor], Tensor], _module: nn.Module, _inputs: Any, output: Any) -> Any:
    return (transform(output[0]), *output[1:]) if isinstance(output, tuple) else transform(output)
