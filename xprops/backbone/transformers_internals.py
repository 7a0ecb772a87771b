"""Calls of transformers' internal attention API, and inspection of its caches, which `kv_cache.py` extends."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, DynamicLayer
from transformers.cache_utils import DummyLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# cuDNN is omitted: it builds a plan for each new shape, and shapes change with every batch and every decoding step.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def register_attention(name: str, attention_function: Callable[..., Any], mask_function: Callable[..., Tensor]) -> None:
    """Register an `attn_implementation`. Without a mask function, transformers would drop every mask."""
    AttentionInterface.register(name, attention_function)
    AttentionMaskInterface.register(name, mask_function)


def select_attention_implementation(model: Any, decoder: Any, name: str) -> None:
    """Switch `model` to a registered `attn_implementation`, if its `decoder` uses the attention interface."""
    if decoder._can_set_attn_implementation():
        for module in model.modules():
            if hasattr(module, "config"):  # T5's stacks have their own copies of the config
                module.config._attn_implementation = name


def get_cached_key_values(cache: Any) -> list[tuple[Tensor, Tensor]] | None:
    """Return the tensors that each layer's latest update returned, or None unless `cache` is a plain KV cache."""
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is not DynamicCache:
        return None
    layers: list[Any] = list(cache.layers)
    while layers and type(layers[-1]) is DummyLayer:  # KV-shared layers
        layers.pop()
    if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized for layer in layers):
        return None
    # A sliding layer stores views of those tensors.
    return [
        (layer.keys._base, layer.values._base) if layer.is_sliding else (layer.keys, layer.values) for layer in layers
    ]


def compute_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scaling: float
) -> Tensor:
    """Run SDPA with an explicit mask, and return (batch_size, query_length, num_heads, head_dim)."""
    with sdpa_kernel(SDPA_BACKENDS):
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, is_causal=False)[0]


def create_boolean_mask(**kwargs: Any) -> Tensor:
    """Always build the mask: transformers' test of whether it can be skipped synchronizes the host with the device."""
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    attention_mask = sdpa_mask(**kwargs)
    assert attention_mask is not None
    return attention_mask
