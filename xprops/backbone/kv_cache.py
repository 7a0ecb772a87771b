"""KV caches, and all uses of transformers' cache internals.

transformers' `DynamicCache` copies all keys at every step, and again to reorder beams. `InPlaceCache` does not.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from xprops.backbone.devices import copy_to_device
from xprops.backbone.kernels.eager_attention import KeyValues

GROWTH_TOKENS = 16  # the capacity that is added when a layer's buffer is full


class DecodingStepCache:
    """One layer's cache for one compiled decoding step. It only writes into a tensor, so it causes no graph break.

    Args:
        buffer: As in `InPlaceCacheLayer`.
        seq_length: The length including the new token.
    """

    def __init__(self, buffer: Tensor, seq_length: int) -> None:
        self.buffer = buffer
        self.seq_length = seq_length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        position = torch.arange(self.seq_length - 1, self.seq_length, device=self.buffer.device)
        self.buffer.index_copy_(3, position, torch.stack([key_states, value_states]).to(self.buffer.dtype))
        return self.buffer[0, :, :, : self.seq_length], self.buffer[1, :, :, : self.seq_length]


class InPlaceCacheLayer(DynamicLayer):
    """`keys` and `values` are views of `buffer`, (2, batch_size, num_key_value_heads, capacity, head_dim)."""

    buffer: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not start:
            self.allocate_buffer(key_states, len(key_states), end)
        self._resize(end)
        self.buffer[0, :, :, start:end] = key_states
        self.buffer[1, :, :, start:end] = value_states
        return self.keys, self.values

    def reserve_position(self) -> DecodingStepCache:
        """Extend this layer by one token, whose keys and values the returned cache receives."""
        seq_length = self.get_seq_length() + 1
        self._resize(seq_length)
        return DecodingStepCache(self.buffer, seq_length)

    def _resize(self, seq_length: int) -> None:
        capacity = self.buffer.shape[3]
        if seq_length >= capacity:  # views of a full buffer are contiguous, which would require another compiled graph
            self.buffer = torch.nn.functional.pad(self.buffer, (0, 0, 0, seq_length + GROWTH_TOKENS - capacity))
        self.set_buffer(self.buffer, seq_length)

    def allocate_buffer(self, key_states: Tensor, batch_size: int, seq_length: int) -> None:
        """Allocate zeros with the dtype, device, head count and head_dim of `key_states`."""
        self.device = key_states.device
        self.is_initialized = True
        _, num_heads, _, head_dim = key_states.shape
        buffer = key_states.new_zeros(2, batch_size, num_heads, seq_length + GROWTH_TOKENS, head_dim)
        self.set_buffer(buffer, seq_length)

    def set_buffer(self, buffer: Tensor, seq_length: int) -> None:
        """Use the first `seq_length` positions of `buffer` as the keys and values."""
        self.buffer = buffer
        self.keys, self.values = buffer[:, :, :, :seq_length]


class InPlaceCache(Cache):
    """A decoding cache that appends into preallocated buffers."""

    layers: list[Any]

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=InPlaceCacheLayer)
        self._reusable_buffer = torch.empty(0)

    def copy_from_packed_cache(
        self,
        packed_layers: Sequence[KeyValues],
        token_indices: Mapping[int, list[int]],
        batch_size: int,
        seq_length: int,
    ) -> None:
        """Copy sequences from the cache of a `PackedBatch` into this cache, left-padded.

        Args:
            packed_layers: The source, from `CausalBackbone.compute_packed_key_values`.
            token_indices: For each batch index to fill, the indices of its tokens in the packed sequence.
            batch_size: The batch size of this cache.
            seq_length: The padded length of this cache.
        """
        copy_indices = [
            (batch_index, position, packed_index)
            for batch_index, indices in token_indices.items()
            for position, packed_index in enumerate(indices, seq_length - len(indices))
        ]
        batch_indices, positions, packed_indices = copy_to_device(copy_indices, packed_layers[0].keys.device).T
        for layer_idx, (keys, values, _) in enumerate(packed_layers):
            if layer_idx == len(self.layers):
                self.layers.append(InPlaceCacheLayer())
                self.layers[layer_idx].allocate_buffer(keys, batch_size, seq_length)
            for destination, source in zip(self.layers[layer_idx].buffer, (keys, values), strict=True):
                destination[batch_indices, :, positions] = source[0].transpose(0, 1).index_select(0, packed_indices)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Select sequences. Each layer writes into the buffer that the previous layer has released."""
        for layer in self.layers:
            old_buffer = layer.buffer
            shape = (2, len(indices), *old_buffer.shape[2:])
            new_buffer = self._reusable_buffer if self._reusable_buffer.shape == shape else old_buffer.new_empty(shape)
            for source, destination in zip(old_buffer, new_buffer, strict=True):
                torch.index_select(source, 0, indices, out=destination)
            layer.set_buffer(new_buffer, layer.get_seq_length())
            self._reusable_buffer = old_buffer

    reorder_cache = batch_select_indices  # type: ignore[assignment]

    def batch_repeat_interleave(self, repeats: int) -> None:
        buffer = self.layers[0].buffer
        self.batch_select_indices(torch.arange(buffer.shape[1] * repeats, device=buffer.device) // repeats)


class SharedCrossAttentionCache(EncoderDecoderCache):
    """Stores the encoder output and the cross-attention keys once per example, and not once per beam.

    Args:
        encoder_hidden_states: (num_examples, source_length, hidden_size).
        encoder_attention_mask: (num_examples, source_length).
        num_beams: The number of consecutive sequences of the self-attention cache that belong to one example.
    """

    def __init__(self, encoder_hidden_states: Tensor, encoder_attention_mask: Tensor, num_beams: int) -> None:
        super().__init__(InPlaceCache(), DynamicCache())
        self.decoder_kwargs = {
            "encoder_hidden_states": encoder_hidden_states,
            "encoder_attention_mask": encoder_attention_mask,
        }
        self.num_beams = num_beams

    def reorder_cache(self, beam_idx: Any) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Select sequences. `indices` contains all the beams of each selected example, consecutively."""
        self.self_attention_cache.batch_select_indices(indices)
        example_indices = indices[:: self.num_beams] // self.num_beams
        self.cross_attention_cache.batch_select_indices(example_indices)
        self.decoder_kwargs = {name: tensor[example_indices] for name, tensor in self.decoder_kwargs.items()}
