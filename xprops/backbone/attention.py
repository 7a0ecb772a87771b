"""The attention function of every backbone that supports it: standard, with a prefix, or over packed sequences.

It is registered with transformers, so no modeling file is copied. It receives keys and values after the cache update
and after rotary embedding: an override's prefix has no position and never enters the cache. All masks are additive.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xprops.backbone import transformers_internals
from xprops.backbone.kernels import eager_attention
from xprops.backbone.kernels.eager_attention import KeyValues

ATTENTION_IMPLEMENTATION = "xprops"
OVERRIDE_ATTRIBUTE = "xprops_attention_override"

# On a CPU, two matmuls and a softmax are several times faster than SDPA, especially in the bfloat16 backward pass.
# Above this number of scores per head, SDPA's lower memory use matters more.
MAX_EAGER_SCORES_PER_HEAD = 1536 * 1536

# Maps an attention module and its query, keys, values and mask to their replacements. It is passed to the model as one
# keyword: FSDP would add every tensor in the keywords to the backward hook of each block, but ignores a callable.
type AttentionTransform = Callable[[nn.Module, Tensor, KeyValues], tuple[Tensor, KeyValues]]

_shared_prompt_kv: ContextVar[Mapping[nn.Module, KeyValues] | None] = ContextVar("shared_prompt_kv", default=None)


class PrefixKeyValues(NamedTuple):
    """The prefix of one attention module.

    Args:
        keys: (batch_size, num_key_value_heads, prefix_length, head_dim).
        values: (batch_size, num_key_value_heads, prefix_length, value_dim).
        mask: (batch_size, 1, 1 or query_length, prefix_length).
    """

    keys: Tensor
    values: Tensor
    mask: Tensor


class AttentionOverride(NamedTuple):
    """A method's change to one attention module.

    Args:
        prefix: Keys and values to prepend.
        bias: Maps (query_length, key_length) to a score bias, (batch_size, num_heads or 1, query_length, key_length).
    """

    prefix: PrefixKeyValues | None = None
    bias: Callable[[int, int], Tensor] | None = None


class AttentionOverrides:
    """The overrides of one backbone's attention modules.

    `generate` rejects unknown keywords, so an override is stored as an attribute of its module. It must outlive the
    forward pass, since activation checkpointing reads it again in the backward pass.
    """

    def __init__(self) -> None:
        self._modules: set[nn.Module] = set()

    @staticmethod
    def get(module: nn.Module) -> AttentionOverride:
        """Return the override of `module`, which is empty by default."""
        return getattr(module, OVERRIDE_ATTRIBUTE, AttentionOverride())

    def set(self, module: nn.Module, override: AttentionOverride) -> None:
        """Apply `override` to the attention module until the next `set` or `clear`."""
        vars(module)[OVERRIDE_ATTRIBUTE] = override
        self._modules.add(module)

    def clear(self) -> None:
        """Restore the pretrained attention in every module."""
        while self._modules:
            del vars(self._modules.pop())[OVERRIDE_ATTRIBUTE]


@contextmanager
def use_shared_prompt_kv(key_values_by_module: Mapping[nn.Module, KeyValues]) -> Iterator[None]:
    """Make every sequence in the batch attend to a shared prompt's KV cache, without copying it.

    Args:
        key_values_by_module: For each attention module, (1, num_key_value_heads, prompt_length, head_dim).
    """
    reset_token = _shared_prompt_kv.set(key_values_by_module)
    try:
        yield
    finally:
        _shared_prompt_kv.reset(reset_token)


def get_shared_prompt(module: nn.Module) -> KeyValues | None:
    """Return the attention module's entry in the enclosing `use_shared_prompt_kv`, if there is one."""
    return (_shared_prompt_kv.get() or {}).get(module)


def to_additive_mask(attention_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Map True to 0, and False to the minimum of `dtype`."""
    return torch.zeros_like(attention_mask, dtype=dtype).masked_fill_(~attention_mask, torch.finfo(dtype).min)


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    position_bias: Tensor | None = None,
    attention_transform: AttentionTransform | None = None,
    shared_prompt: KeyValues | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention, with the signature of transformers' `AttentionInterface`.

    Args:
        module: The calling attention module.
        query: (batch_size, num_heads, query_length, head_dim).
        key: (batch_size, num_key_value_heads, key_length, head_dim).
        value: (batch_size, num_key_value_heads, key_length, value_dim).
        attention_mask: Broadcasts to (batch_size, num_heads, query_length, key_length).
        position_bias: T5's relative position bias.
        attention_transform: One of the classes in `attention_transforms.py`.
        shared_prompt: The result of `get_shared_prompt`, which a compiled block receives as an input.
        scaling: The factor of the scores. None is head_dim ** -0.5.
        dropout: The dropout probability of the attention weights.
        softcap: The bound of the scores, as in Gemma 2.
        s_aux: The attention sinks of GPT-OSS, (num_heads,).

    Returns:
        The output, (batch_size, query_length, num_heads, value_dim), and None for the attention weights.
    """
    batch_size, num_heads, query_length, head_dim = query.shape
    scaling = head_dim**-0.5 if scaling is None else scaling
    mask = attention_mask if position_bias is None else _add_bias(attention_mask, position_bias)
    prefix, compute_bias = AttentionOverrides.get(module)
    if compute_bias:
        bias = _expand_for_beams(compute_bias(query_length, key.shape[2]), len(key))
        mask = _add_bias(mask, bias.to(query.dtype))
    key_values = KeyValues(key, value, mask)
    if attention_transform:
        query, key_values = attention_transform(module, query, key_values)

    # A prefix is concatenated with the keys only if that copy is faster than a second softmax.
    segments = [key_values]
    if shared_prompt is None and not torch.compiler.is_compiling():
        shared_prompt = get_shared_prompt(module)
    if shared_prompt is not None:
        segments.append(shared_prompt)
    elif prefix and query_length == 1:
        segments.append(KeyValues(prefix.keys.to(key.dtype), prefix.values.to(value.dtype), prefix.mask))
    elif prefix:
        segments = [prepend_prefix(prefix, key_values)]

    supports_sdpa = len(segments) == 1 and softcap is None and s_aux is None
    is_eager_faster = query.is_cpu and query.shape[2] * key_values.keys.shape[2] <= MAX_EAGER_SCORES_PER_HEAD
    if supports_sdpa and not is_eager_faster:
        output = _compute_sdpa_attention(module, query, segments[0], dropout, scaling)
    else:
        scaled_query = query if scaling == 1 else query * scaling
        output = eager_attention.compute_attention(scaled_query, segments, dropout, softcap=softcap, sinks=s_aux)
    return output.reshape(batch_size, query_length, num_heads, value.shape[-1]).contiguous(), None


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    return bias if mask is None else mask + bias


def _expand_for_beams(tensor: Tensor, batch_size: int) -> Tensor:
    return tensor if len(tensor) == batch_size else tensor.repeat_interleave(batch_size // len(tensor), 0)


def prepend_prefix(prefix: PrefixKeyValues, key_values: KeyValues) -> KeyValues:
    """Concatenate `prefix`, which is repeated for each beam, and `key_values`."""
    key, value, mask = key_values
    prefix_keys, prefix_values, prefix_mask = (_expand_for_beams(tensor, len(key)) for tensor in prefix)
    if mask is None:
        mask = key.new_zeros(1, 1, 1, key.shape[2])
    mask_shape = (len(key), *mask.shape[1:3], -1)
    return KeyValues(
        torch.cat([prefix_keys.to(key.dtype), key], 2),
        torch.cat([prefix_values.to(value.dtype), value], 2),
        torch.cat([prefix_mask.to(mask.dtype).expand(mask_shape), mask.expand(mask_shape)], 3),
    )


def _compute_sdpa_attention(
    module: nn.Module, query: Tensor, key_values: KeyValues, dropout: float, scaling: float
) -> Tensor:
    key, value, mask = key_values
    num_beams = len(query) // len(key)
    if num_beams > 1:  # the beams of one example share its cross-attention keys
        query = query.unflatten(0, (-1, num_beams)).transpose(1, 2).flatten(2, 3)
        if mask is not None and mask.shape[2] > 1:
            mask = mask.repeat(1, 1, num_beams, 1)
    return transformers_internals.compute_sdpa(module, query, key, value, mask, dropout, scaling)


def _create_attention_mask(*, dtype: torch.dtype, **kwargs: Any) -> Tensor:
    return to_additive_mask(transformers_internals.create_boolean_mask(**kwargs), dtype)


transformers_internals.register_attention(ATTENTION_IMPLEMENTATION, attention_forward, _create_attention_mask)
