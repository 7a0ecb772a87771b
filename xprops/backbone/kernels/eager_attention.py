"""Attention as two matmuls and a softmax, for the cases in which SDPA is slow or copies keys. Masks are additive."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xprops.backbone.devices import DeviceLimit

MAX_ATTENTION_SCORES = DeviceLimit(cpu=3_000_000, accelerator=200_000_000)


class KeyValues(NamedTuple):
    """A segment of keys and values.

    num_examples divides the query's batch_size: consecutive sequences, such as the beams of an example, share their
    keys without a copy.

    Args:
        keys: (num_examples, num_key_value_heads, key_length, head_dim).
        values: (num_examples, num_key_value_heads, key_length, value_dim).
        mask: (num_examples or batch_size or 1, num_heads or 1, query_length or 1, key_length).
    """

    keys: Tensor
    values: Tensor
    mask: Tensor | None


def compute_attention(
    query: Tensor,
    segments: Sequence[KeyValues],
    dropout: float,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend to one segment, or to two as if they were concatenated.

    Args:
        query: Already scaled, (batch_size, num_heads, query_length, head_dim).
        segments: The keys and values.
        dropout: The dropout probability of the attention weights.
        softcap: Replaces each score by `softcap * tanh(score / softcap)`, before the mask.
        sinks: (num_heads,). The score of one more key, whose value is zero.

    Returns:
        (batch_size, query_length, num_heads, value_dim).
    """
    num_scores = query.shape[:3].numel() * max(segment.keys.shape[2] for segment in segments)
    tensors = [query, *(tensor for segment in segments for tensor in segment)]
    return_logsumexp = len(segments) > 1 or sinks is not None
    outputs = []
    for query_chunk, *segment_tensors in _split_into_chunks(tensors, num_scores):
        (output, logsumexp), *other_results = (
            _attend_to_segment(
                query_chunk, KeyValues(*segment_fields), dropout, softcap, return_logsumexp=return_logsumexp
            )
            for segment_fields in batched(segment_tensors, len(KeyValues._fields), strict=True)
        )
        for other_output, other_logsumexp in other_results:
            output = output.lerp(other_output, (other_logsumexp - logsumexp).sigmoid().to(output.dtype))
        if sinks is not None:
            for _, other_logsumexp in other_results:
                logsumexp = logsumexp.logaddexp(other_logsumexp)
            output = output * (logsumexp - sinks[:, None, None]).sigmoid().to(output.dtype)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _split_into_chunks(tensors: Sequence[Any], num_scores: int) -> Iterator[Sequence[Any]]:
    """Split the batch dimension so that a chunk's scores fit in the CPU cache. Broadcast tensors are not split."""
    if torch.compiler.is_compiling():  # each chunk count would be another graph
        return iter([tensors])
    num_examples = min((len(tensor) for tensor in tensors if tensor is not None and len(tensor) > 1), default=1)
    chunk_size = max(1, num_examples * MAX_ATTENTION_SCORES.get_limit(tensors[0].device) // num_scores)
    if chunk_size >= num_examples:
        return iter([tensors])
    chunks_by_tensor = []
    for tensor in tensors:
        if tensor is None or len(tensor) == 1:
            chunks_by_tensor.append([tensor] * math.ceil(num_examples / chunk_size))
        else:
            chunks_by_tensor.append(tensor.split(chunk_size * len(tensor) // num_examples))
    return zip(*chunks_by_tensor, strict=True)


def _attend_to_segment(
    query: Tensor, segment: KeyValues, dropout: float, softcap: float | None, *, return_logsumexp: bool
) -> tuple[Tensor, Any]:
    """Return the output and the scores' logsumexp, (batch_size, num_heads, query_length, value_dim or 1)."""
    keys, values, mask = segment
    batch_size, num_heads, query_length, head_dim = query.shape
    num_examples, num_key_value_heads, key_length, _ = keys.shape
    # Beams and grouped-query heads that share keys are folded into the query dimension.
    num_beams = batch_size // num_examples
    group_size = num_heads // num_key_value_heads
    grouped_shape = (num_examples, num_key_value_heads, num_beams, group_size, query_length)
    query = query.view(num_examples, num_beams, num_key_value_heads, group_size, query_length, head_dim)
    query = query.transpose(1, 2).reshape(num_examples, num_key_value_heads, -1, head_dim)
    scores = (keys @ query.mT).mT.contiguous() if query_length == 1 else query @ keys.mT
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        mask = mask.unflatten(1, (min(num_key_value_heads, mask.shape[1]), -1))
        mask = mask.unflatten(0, (min(num_examples, len(mask)), -1)).transpose(1, 2)
        if mask.requires_grad or torch.compiler.is_compiling():
            scores = (scores.view(*grouped_shape, key_length) + mask).view_as(scores)
        else:  # a constant mask does not affect gradients, and autograd would copy all scores to record it
            scores.data.view(*grouped_shape, key_length).add_(mask)
    weights = scores.softmax(-1)
    output = nn.functional.dropout(weights, dropout, dropout > 0).to(values.dtype) @ values

    def ungroup_heads(tensor: Tensor) -> Tensor:
        return tensor.view(*grouped_shape, -1).transpose(1, 2).reshape(batch_size, num_heads, query_length, -1)

    if not return_logsumexp:
        return ungroup_heads(output), None
    return ungroup_heads(output), ungroup_heads(_compute_row_max(scores) - _compute_row_max(weights).log())


def _compute_row_max(scores: Tensor) -> Tensor:
    """Return each row's maximum in float32. On short rows, `amax` is four times slower in bfloat16 than in float32."""
    return (scores.float() if scores.shape[-1] < 512 else scores).amax(-1).float()
