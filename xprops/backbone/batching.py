"""Batches of sequences of similar length."""

from collections.abc import Iterator, Sequence

from xprops.backbone.base import Backbone
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.devices import DeviceLimit

MAX_KV_CACHE_BYTES = DeviceLimit(cpu=1_000_000_000, accelerator=3_000_000_000)
DEFAULT_KV_DIM = 2**15  # summed over all layers, for a model whose attention is not known
MAX_GENERATION_BATCH_SIZE = 256  # each sequence has vocab_size logits at every step


def batch_by_length(lengths: Sequence[int], max_tokens: int, max_batch_size: int) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, in order of length. `max_tokens` includes the padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) == max_batch_size or (len(batch) + 1) * lengths[index] > max_tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def iter_generation_batches(
    backbone: Backbone, prompt_lengths: Sequence[int], decoding: DecodingConfig
) -> Iterator[list[int]]:
    """Yield batches of indices into `prompt_lengths` whose KV cache fits in MAX_KV_CACHE_BYTES."""
    architecture = backbone.architecture
    kv_dim = sum(
        spec.num_key_value_heads * spec.head_dim for spec in architecture.attention_specs if spec.kind == "decoder"
    )
    bytes_per_token = 2 * (kv_dim or DEFAULT_KV_DIM) * backbone.dtype.itemsize
    max_tokens = MAX_KV_CACHE_BYTES.get_limit(backbone.device) // bytes_per_token

    shares_prompt = backbone.model.config.is_encoder_decoder and architecture.supports("in_place_cache")
    prompt_copy_count = 1 if shares_prompt else decoding.beams
    cache_lengths = [length * prompt_copy_count + decoding.token_limit * decoding.beams for length in prompt_lengths]
    max_sequences = MAX_GENERATION_BATCH_SIZE if decoding.beams == 1 else MAX_GENERATION_BATCH_SIZE // 2
    if not architecture.supports("left_padding"):
        max_sequences = 1
    return batch_by_length(cache_lengths, max_tokens, max(1, max_sequences // decoding.beams))
