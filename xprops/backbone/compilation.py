"""Compiles a backbone's blocks with `torch.compile`, for training and for a causal model's decoding step.

Blocks of the same structure share one graph, whose shapes are dynamic. A layer's prefix and cache are tensor inputs of
that graph. They are selected before the call, since a layer index in the graph would recompile it for each layer.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
lazy from torch._dynamo import config as dynamo_config
lazy from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
lazy from torch.fx.experimental import _config as shape_config

from xprops.backbone.attention import get_shared_prompt
from xprops.backbone.attention_transforms import LayerwiseTransform
from xprops.backbone.base import AttentionModuleInfo, Backbone
from xprops.backbone.checkpointing import run_checkpointed_forward
from xprops.backbone.kv_cache import InPlaceCache

log = logging.getLogger(__name__)

DYNAMO_OPTIONS = {
    "recompile_limit": 24,
    "skip_nnmodule_hook_guards": False,  # or a block with an adapter could run the graph of a block without one
    "force_nn_module_property_static_shapes": False,  # a method stores the batch's gates as an attribute
    "specialize_float": True,  # or each graph is traced twice
}


def compile_blocks(
    backbone: Backbone, *, include_decoding: bool, backend: str | Callable[..., Any] = "inductor"
) -> None:
    """Compile each block when it is first called with gradients. Scoring and prefill stay uncompiled.

    If a block cannot be compiled without a graph break, a warning is logged, and nothing more is compiled.

    Args:
        backbone: Its blocks are modified in place. Their own hooks, such as FSDP's, run outside the graph.
        include_decoding: Also compile the decoding step, if the model is causal and each block has its own keys.
        backend: As in `torch.compile`.
    """
    has_keys_per_block = all(spec.kv_index == spec.layer_idx for spec in backbone.architecture.attention_specs)
    runner = _BlockRunner(backend, include_decoding=include_decoding and has_keys_per_block)
    attention_modules = backbone.get_attention_modules()
    for _, _, block in backbone.iter_blocks():
        submodules = set(block.modules())
        self_attention = next((info for info in attention_modules if info.module in submodules), None)
        block.forward = partial(runner.run_block, block, self_attention)
        if backbone.backbone_config.activation_checkpointing:  # a traced checkpoint would reject the adapters' hooks
            block.forward = partial(run_checkpointed_forward, block.forward)


def _call_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


class _BlockRunner:
    """Selects a block's tensor inputs, and calls the compiled function that all blocks of a backbone share."""

    def __init__(self, backend: str | Callable[..., Any], *, include_decoding: bool) -> None:
        self.compiled_forward = torch.compile(_call_forward, backend=backend, dynamic=True, fullgraph=True)
        self.include_decoding = include_decoding
        self.has_failed = False

    def run_block(
        self, block: nn.Module, self_attention: AttentionModuleInfo | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, InPlaceCache)), None)
        if cache is not None and self_attention and self._is_decoding_step(cache, self_attention, args[0]):
            step_cache = cache.layers[self_attention.layer_idx].reserve_position()
            args = tuple(step_cache if value is cache else value for value in args)
            kwargs = {name: step_cache if value is cache else value for name, value in kwargs.items()}
        elif not torch.is_grad_enabled():
            return _call_forward(block, *args, **kwargs)

        if self_attention:
            transform = kwargs.get("attention_transform")
            if isinstance(transform, LayerwiseTransform):
                kwargs["attention_transform"] = transform.select_layer(self_attention.module)
            if shared_prompt := get_shared_prompt(self_attention.module):
                kwargs["shared_prompt"] = shared_prompt
        return self._call_compiled_forward(block, args, kwargs)

    def _is_decoding_step(self, cache: InPlaceCache, attention: AttentionModuleInfo, hidden_states: Any) -> bool:
        return self.include_decoding and hidden_states.shape[1] == 1 and cache.get_seq_length(attention.layer_idx) > 0

    def _call_compiled_forward(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.has_failed:  # activation checkpointing must recompute a block with the graph that it first ran
            with torch.compiler.set_stance("eager_on_recompile"):
                return self.compiled_forward(block, *args, **kwargs)
        try:
            # With duck shapes, two dimensions that are equal in the first batch would have to stay equal.
            with dynamo_config.patch(DYNAMO_OPTIONS), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                return self.compiled_forward(block, *args, **kwargs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            reason = str(error).strip().partition("\n")[0]
            log.warning("%s runs uncompiled, since torch.compile failed: %s", type(block).__name__, reason)
            self.has_failed = True
        return self._call_compiled_forward(block, args, kwargs)
