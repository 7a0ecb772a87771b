"""The `AttentionTransform`s of a causal model: packed batches, and KV prefixes in padded batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xprops.backbone.architecture import AttentionSpec
from xprops.backbone.attention import AttentionTransform, PrefixKeyValues, prepend_prefix, to_additive_mask
from xprops.backbone.devices import copy_to_device
from xprops.backbone.kernels.eager_attention import KeyValues
from xprops.backbone.kv_prefixes import FIRST_PREFIX_TOKEN_ID, PrefixedEmbeddings, WordInputs, remove_prefix_tokens
from xprops.backbone.packing import PackedBatch
from xprops.backbone.tokens import pad

type SpecByModule = Mapping[nn.Module, AttentionSpec]


class KeyValueRecorder:
    """Records the keys and values of each layer that is not KV-shared in `layers`, and returns its inputs."""

    def __init__(self, spec_by_module: SpecByModule) -> None:
        self.spec_by_module = spec_by_module
        self.layers: list[KeyValues] = []

    def __call__(self, module: nn.Module, query: Tensor, key_values: KeyValues) -> tuple[Tensor, KeyValues]:
        if self.spec_by_module[module].kv_index == len(self.layers):
            self.layers.append(key_values._replace(mask=None))
        return query, key_values


class LayerwiseTransform:
    """An `AttentionTransform` whose tensors differ between layers."""

    def select_layer(self, module: nn.Module) -> AttentionTransform:
        """Return the transform of one attention module. It has no layer index, so all layers compile to one graph."""
        raise NotImplementedError

    def __call__(self, module: nn.Module, query: Tensor, key_values: KeyValues) -> tuple[Tensor, KeyValues]:
        return self.select_layer(module)(module, query, key_values)


class PackedAttention(LayerwiseTransform):
    """Splits a packed batch into blocks of queries, each with the keys that it attends to.

    Args:
        spec_by_module: The decoder's attention modules.
        packed_batch: The batch.
        word_embeddings: The source of the batch's prefix tokens.
        mask: `packed_batch.attention_mask`, additive and on the device.
        recorder: Receives each layer's keys and values, which `packed_batch.token_indices` index.
    """

    def __init__(
        self,
        spec_by_module: SpecByModule,
        packed_batch: PackedBatch,
        word_embeddings: WordInputs,
        mask: Tensor,
        recorder: KeyValueRecorder | None = None,
    ) -> None:
        self.spec_by_module = spec_by_module
        self.recorder = recorder
        self.block_key_indices = copy_to_device(packed_batch.block_key_indices, mask.device)
        self.layer_prefixes = _select_layer_prefixes(word_embeddings, packed_batch.prefix_rows, mask.device)
        self.mask = mask
        max_position = int(packed_batch.position_ids.max())
        windows = {spec.sliding_window for spec in spec_by_module.values()}
        self.mask_by_window = {
            window: to_additive_mask(copy_to_device(packed_batch.build_window_mask(window), mask.device), mask.dtype)
            for window in windows
            if window and window <= max_position
        }

    def select_layer(self, module: nn.Module) -> AttentionTransform:
        spec = self.spec_by_module[module]
        prefix = _split_layer_prefix(self.layer_prefixes[spec.kv_index], spec) if self.layer_prefixes else None
        return partial(self._split_into_blocks, prefix, self.mask_by_window.get(spec.sliding_window or 0, self.mask))

    def _split_into_blocks(
        self,
        prefix: tuple[Tensor, Tensor] | None,
        mask: Tensor,
        module: nn.Module,
        query: Tensor,
        key_values: KeyValues,
    ) -> tuple[Tensor, KeyValues]:
        keys, values, _ = key_values
        if prefix is not None:
            keys, values = _append_tokens(keys, prefix[0]), _append_tokens(values, prefix[1])
        if self.recorder:
            self.recorder(module, query, KeyValues(keys, values, None))
        query = query[0].unflatten(1, (len(self.block_key_indices), -1)).transpose(0, 1)
        return query, KeyValues(self._gather_blocks(keys), self._gather_blocks(values), mask)

    def _gather_blocks(self, tensor: Tensor) -> Tensor:
        """Gather (1, num_heads, num_tokens, dim) into (num_blocks, num_heads, key_length, dim), in one copy."""
        num_heads = tensor.shape[1]
        indices = self.block_key_indices[:, None] * num_heads + torch.arange(num_heads, device=tensor.device)[:, None]
        return tensor[0].transpose(0, 1).flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape)


class PaddedBatch(NamedTuple):
    """Padded sequences, without their prefix tokens.

    Args:
        input_ids: (batch_size, seq_length).
        attention_mask: Boolean, (batch_size, seq_length).
        prefix_rows: (batch_size, prefix_length). Each sequence's rows in `PrefixedEmbeddings.key_values`.
        prefix_mask: Boolean, (batch_size, prefix_length). False at padding.
    """

    input_ids: Tensor
    attention_mask: Tensor
    prefix_rows: Tensor
    prefix_mask: Tensor


def pad_without_prefixes(sequences: Sequence[list[int]], device: torch.device, *, left: bool = False) -> PaddedBatch:
    """Separate the prefix tokens from `sequences`, and pad both."""
    token_ids = [remove_prefix_tokens(sequence) for sequence in sequences]
    prefix_rows = [
        [FIRST_PREFIX_TOKEN_ID - token_id for token_id in sequence if token_id <= FIRST_PREFIX_TOKEN_ID]
        for sequence in sequences
    ]
    return PaddedBatch(*pad(token_ids, device, left=left), *pad(prefix_rows, device))


class PaddedPrefixAttention(LayerwiseTransform):
    """Adds each sequence's prefix tokens to its attention, for a model that cannot run packed batches.

    The prefix tokens never enter the cache, and recurrent or convolutional layers do not see them. As in a packed
    batch, they occupy the positions after the first token, which does not attend to them.
    """

    def __init__(self, spec_by_module: SpecByModule, batch: PaddedBatch, word_embeddings: WordInputs) -> None:
        self.spec_by_module = spec_by_module
        self.prefix_mask = batch.prefix_mask
        self.first_token_indices = batch.attention_mask.long().argmax(1)
        self.layer_prefixes = _select_layer_prefixes(word_embeddings, batch.prefix_rows, batch.prefix_rows.device)

    def build_position_ids(self, attention_mask: Tensor) -> Tensor:
        """Return the position of each token, in the shape of `attention_mask`."""
        position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)
        return position_ids + (position_ids > 0) * self.prefix_mask.sum(1, keepdim=True)

    def select_layer(self, module: nn.Module) -> AttentionTransform:
        spec = self.spec_by_module[module]
        return partial(self._prepend_prefix, *_split_layer_prefix(self.layer_prefixes[spec.kv_index], spec))

    def _prepend_prefix(
        self, keys: Tensor, values: Tensor, _module: nn.Module, query: Tensor, key_values: KeyValues
    ) -> tuple[Tensor, KeyValues]:
        query_indices = torch.arange(key_values.keys.shape[2], device=query.device)[-query.shape[2] :]
        is_after_prefix = query_indices > self.first_token_indices[:, None]
        mask = to_additive_mask(is_after_prefix[:, None, :, None] & self.prefix_mask[:, None, None], query.dtype)
        return query, prepend_prefix(PrefixKeyValues(keys.transpose(1, 2), values.transpose(1, 2), mask), key_values)


def build_prefix(layers: Sequence[KeyValues]) -> Tensor:
    """Convert the keys and values of one sequence to the format of `PrefixedEmbeddings.key_values`."""
    tensors = [tensor[0].transpose(0, 1) for keys, values, _ in layers for tensor in (keys, values)]
    largest_shape = max((tensor.shape[1:] for tensor in tensors), key=torch.Size.numel)
    padded_tensors = [
        nn.functional.pad(tensor.flatten(1), (0, largest_shape.numel() - tensor[0].numel())) for tensor in tensors
    ]
    return torch.stack(padded_tensors, 1).view(-1, len(layers), 2, *largest_shape)


def _select_layer_prefixes(word_embeddings: WordInputs, prefix_rows: Tensor, device: torch.device) -> Sequence[Tensor]:
    """Return (*prefix_rows.shape, 2, max_kv_dim) for each layer, or () if `prefix_rows` is empty."""
    if not prefix_rows.numel():
        return ()
    assert isinstance(word_embeddings, PrefixedEmbeddings)
    key_values = word_embeddings.key_values.index_select(0, copy_to_device(prefix_rows.flatten(), device))
    return key_values.flatten(-2).unflatten(0, prefix_rows.shape).unbind(-3)


def _split_layer_prefix(prefix: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """Split (..., 2, max_kv_dim) into keys and values, (..., num_key_value_heads, head_dim or value_dim)."""
    num_heads = spec.num_key_value_heads
    keys, values = prefix.unbind(-2)
    return (
        keys[..., : num_heads * spec.head_dim].unflatten(-1, (num_heads, -1)),
        values[..., : num_heads * spec.value_dim].unflatten(-1, (num_heads, -1)),
    )


def _append_tokens(tensor: Tensor, prefix: Tensor) -> Tensor:
    """Append (num_prefix_tokens, num_heads, dim) to (1, num_heads, num_tokens, dim)."""
    # Token-major storage lets `_gather_blocks` run without another copy.
    return torch.cat([tensor[0].transpose(0, 1), prefix.to(tensor.dtype)]).transpose(0, 1)[None]
