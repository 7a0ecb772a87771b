"""Batch size estimation from device memory, and retries with smaller batches after out-of-memory errors."""

import gc
import math
from collections.abc import Callable, Sequence
from itertools import batched

import torch

from xprops.base_model import PromptedModel

# Activations saved for backward per token and block, in multiples of one hidden state. OPT saves about 17, and
# the margin covers gated feed-forward networks, prompt tokens and padding.
ACTIVATIONS_PER_BLOCK = 32
CHECKPOINTED_ACTIVATIONS_PER_BLOCK = 2
COPIES_PER_TRAINABLE_PARAMETER = 4  # two gradients and two moments
USABLE_MEMORY_FRACTION = 0.9


def get_available_memory_bytes(device: torch.device) -> int | None:
    """Return the free GPU memory plus the memory reserved by this process, or None for a non-CUDA `device`."""
    if device.type != "cuda":
        return None
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device)


def estimate_max_training_tokens(model: PromptedModel, available_bytes: int, shard_count: int = 1) -> int:
    """Estimate the maximum token count of a forward and backward pass that fits in `available_bytes`.

    Args:
        model: The model, before it is sharded.
        available_bytes: The device memory for weights, optimizer state and activations.
        shard_count: The number of ranks that the weights are sharded across.
    """
    backbone = model.backbone
    block_count = backbone.config.num_hidden_layers
    if backbone.backbone_config.activation_checkpointing:
        activation_count = ACTIVATIONS_PER_BLOCK + CHECKPOINTED_ACTIVATIONS_PER_BLOCK * block_count
    else:
        activation_count = ACTIVATIONS_PER_BLOCK * block_count
    bytes_per_token = activation_count * backbone.config.hidden_size * backbone.dtype.itemsize

    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    optimizer_bytes = COPIES_PER_TRAINABLE_PARAMETER * sum(
        parameter.nbytes for parameter in model.get_trainable_parameters().values()
    )
    activation_bytes = USABLE_MEMORY_FRACTION * available_bytes - (weight_bytes + optimizer_bytes) / shard_count
    return max(1, int(activation_bytes / bytes_per_token))


def retry_with_more_chunks[Result](
    function: Callable[[int], Result], chunk_count: int, max_chunk_count: int
) -> tuple[Result, int]:
    """Call `function(chunk_count)`, doubling `chunk_count` after each out-of-memory error.

    Returns:
        The result, and the `chunk_count` that succeeded.

    Raises:
        torch.OutOfMemoryError: `function` runs out of memory with `chunk_count >= max_chunk_count`.
    """
    while True:
        try:
            return function(chunk_count), chunk_count
        except torch.OutOfMemoryError:
            if chunk_count >= max_chunk_count:
                raise
        # Outside the handler, the traceback no longer references the failed pass's tensors.
        gc.collect()
        torch.cuda.empty_cache()
        chunk_count *= 2


def map_within_memory[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """Apply a batched function to `items`, in smaller chunks if it runs out of device memory."""

    def map_chunks(chunk_count: int) -> list[Result]:
        chunks = batched(items, math.ceil(len(items) / chunk_count), strict=False)
        return [result for chunk in chunks for result in function(list(chunk))]

    results, _ = retry_with_more_chunks(map_chunks, 1, len(items))
    return results
