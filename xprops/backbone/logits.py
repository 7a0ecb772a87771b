"""Float32 logits for the highest-scoring tokens of a half-precision model, during generation.

Between 16 and 32, adjacent bfloat16 values differ by 0.125, so the top logits often tie or reorder. transformers stores
beam scores in float32, but computes them from those rounded logits. Recomputing only the largest logits avoids a
float32 copy of the output head.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

TOP_TOKEN_COUNT = 32


def use_float32_top_logits(model: Any) -> AbstractContextManager[Any]:
    """Within this context, the output head returns float32 logits whose TOP_TOKEN_COUNT largest are not rounded."""
    output_head = model.get_output_embeddings()
    if type(output_head) is not nn.Linear:  # a quantized head has no weight rows to index
        return nullcontext()
    # Prepended, since ZeRO-3's own hook releases the gathered weight.
    return output_head.register_forward_hook(_recompute_top_logits, prepend=True)


def _recompute_top_logits(output_head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Return `logits` in float32, with the TOP_TOKEN_COUNT largest recomputed from the hidden states.

    Args:
        output_head: The linear layer that computed `logits`.
        inputs: The hidden states, (batch_size, length, hidden_size), as the first element.
        logits: (batch_size, length, vocab_size).
    """
    if logits.dtype == torch.float32:
        return logits
    logits = logits.float()
    token_ids = logits.topk(min(TOP_TOKEN_COUNT, logits.shape[-1]), sorted=False).indices
    with torch.autocast(logits.device.type, enabled=False):
        weight_rows = nn.functional.embedding(token_ids, output_head.weight).float()
        top_logits = (weight_rows @ inputs[0].float()[..., None])[..., 0]
    if output_head.bias is not None:
        top_logits += output_head.bias[token_ids]
    return logits.scatter_(-1, token_ids, top_logits)
