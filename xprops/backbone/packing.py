"""Packs a batch into one sequence without padding, in which a common prefix appears once.

The sequences form a trie, stored in depth-first order. Linear layers run on the packed sequence directly. Attention
splits it into blocks of queries, and each block gathers only the keys that it attends to: its tokens and their
ancestors. A prefix token (see `kv_prefixes`) is a node of the trie that has a key but no query.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xprops.backbone.devices import DeviceLimit
from xprops.backbone.kv_prefixes import FIRST_PREFIX_TOKEN_ID, has_prefix_tokens
from xprops.grouping import group_by

MAX_PACKED_TOKENS = DeviceLimit(cpu=1536, accelerator=16384)
QUERY_BLOCK_SIZE = 32
# A shared prompt gets a separate forward pass if it reaches both thresholds.
MIN_SHARED_PROMPT_TOKENS = 64
MIN_SHARING_PROMPTS = 4
# The block size grows with each multiple of this length, since every block gathers a copy of its ancestors' keys.
LONG_SEQUENCE_TOKENS = 384


class PackedBatch(NamedTuple):
    """A batch as one sequence of num_tokens = num_blocks * block_size tokens.

    Args:
        input_ids: (num_tokens,).
        position_ids: (num_tokens,).
        block_key_indices: (num_blocks, key_length). The indices of the tokens that each block attends to.
        attention_mask: Boolean, (num_blocks, 1, block_size, key_length).
        token_indices: For each original sequence, the indices of its tokens in `input_ids`.
        prefix_rows: (num_prefix_tokens,). The row of each prefix token in `PrefixedEmbeddings.key_values`. Prefix
            tokens are not in `input_ids`: their indices start at num_tokens.
        key_position_ids: The shape of `block_key_indices`. The position of each of those tokens.
    """

    input_ids: Tensor
    position_ids: Tensor
    block_key_indices: Tensor
    attention_mask: Tensor
    token_indices: list[list[int]]
    prefix_rows: Tensor
    key_position_ids: Tensor

    def build_window_mask(self, sliding_window: int) -> Tensor:
        """Return `attention_mask`, limited to the last `sliding_window` positions of each query."""
        query_position_ids = self.position_ids.view(len(self.attention_mask), 1, -1, 1)
        return self.attention_mask & (self.key_position_ids[:, None, None] > query_position_ids - sliding_window)


def pack_sequences(sequences: Sequence[list[int]]) -> PackedBatch:
    """Pack token id sequences, of which at least one is not empty."""
    input_ids: list[int] = []
    position_ids: list[int] = []
    token_indices: list[list[int]] = [[] for _ in sequences]
    trie_path: list[int] = []
    for index, common_length in _iter_trie_order(sequences):
        suffix_ids = sequences[index][common_length:]
        trie_path = [*trie_path[:common_length], *range(len(input_ids), len(input_ids) + len(suffix_ids))]
        token_indices[index] = trie_path
        input_ids += suffix_ids
        position_ids += range(common_length, common_length + len(suffix_ids))

    block_size = QUERY_BLOCK_SIZE * (1 + max(map(len, sequences)) // LONG_SEQUENCE_TOKENS)
    num_prefix_tokens = sum(token_id <= FIRST_PREFIX_TOKEN_ID for token_id in input_ids)
    padding = [0] * ((num_prefix_tokens - len(input_ids)) % block_size)
    node_ids = np.array(input_ids + padding)
    is_prefix = node_ids <= FIRST_PREFIX_TOKEN_ID
    all_indices = np.arange(len(node_ids), dtype=np.int32)
    last_descendant_indices = all_indices.copy()
    path_arrays = [np.array(trie_path, np.int32) for trie_path in token_indices]
    for path_array in filter(len, path_arrays):
        np.maximum.at(last_descendant_indices, path_array, path_array[-1])

    block_query_indices = all_indices[~is_prefix].reshape(-1, block_size)
    block_key_indices, is_key = _find_block_keys(block_query_indices, last_descendant_indices)
    query_indices = block_query_indices[:, None, :, None]
    key_indices = block_key_indices[:, None, None, :]
    attention_mask = (key_indices <= query_indices) & (query_indices <= last_descendant_indices[key_indices])
    attention_mask &= is_key[:, None, None, :]
    packed_index_by_node = np.argsort(is_prefix, kind="stable").argsort()
    node_position_ids = np.array(position_ids + padding)
    return PackedBatch(
        torch.tensor(node_ids[~is_prefix]),
        torch.tensor(node_position_ids[~is_prefix]),
        torch.tensor(packed_index_by_node[block_key_indices]),
        torch.tensor(attention_mask),
        [packed_index_by_node[path_array].tolist() for path_array in path_arrays],
        torch.tensor(FIRST_PREFIX_TOKEN_ID - node_ids[is_prefix]),
        torch.tensor(node_position_ids[block_key_indices]),
    )


def _find_block_keys(
    block_query_indices: np.ndarray, last_descendant_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that each block attends to, and a mask that is False at padding: (num_blocks, key_length)."""
    # A node is a key of the consecutive blocks that overlap its subtree.
    node_indices = np.arange(len(last_descendant_indices))
    first_blocks = np.searchsorted(block_query_indices[:, -1], node_indices)
    block_counts = np.searchsorted(block_query_indices[:, 0], last_descendant_indices, "right") - first_blocks
    key_nodes = node_indices.repeat(block_counts)
    key_offsets = block_counts.cumsum() - block_counts
    key_blocks = first_blocks[key_nodes] + np.arange(len(key_nodes)) - key_offsets[key_nodes]
    key_counts = np.bincount(key_blocks)
    is_key = np.arange(key_counts.max()) < key_counts[:, None]
    block_key_indices = np.zeros(is_key.shape, np.int32)
    block_key_indices[is_key] = key_nodes[key_blocks.argsort(kind="stable")]
    return block_key_indices, is_key


def should_pack(sequences: Sequence[list[int]]) -> bool:
    """Return whether packing is required or faster. Long sequences with little padding run faster unpacked."""
    max_length = max(map(len, sequences))
    if max_length < LONG_SEQUENCE_TOKENS or any(map(has_prefix_tokens, sequences)):
        return True
    packed_length = sum(len(sequences[index]) - common_length for index, common_length in _iter_trie_order(sequences))
    return max_length * len(sequences) > 1.5 * packed_length


def split_into_packs(sequences: Sequence[list[int]], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices, in trie order, that pack to at most `max_tokens` tokens or have one sequence."""
    batch: list[int] = []
    num_tokens = 0
    for index, common_length in _iter_trie_order(sequences):
        num_tokens += len(sequences[index]) - common_length
        if batch and num_tokens > max_tokens:
            yield batch
            batch = []
            num_tokens = len(sequences[index])
        batch.append(index)
    if batch:
        yield batch


def group_by_shared_prompt(prompts: Sequence[list[int]]) -> list[tuple[list[int], list[int]]]:
    """Group prompts that have a long common prefix.

    Returns:
        (shared_prompt_ids, indices into `prompts`) per group. The last group contains any remaining prompts.
    """
    long_indices = [index for index, prompt_ids in enumerate(prompts) if len(prompt_ids) > MIN_SHARED_PROMPT_TOKENS]
    indices_by_prefix = group_by(long_indices, lambda index: tuple(prompts[index][:MIN_SHARED_PROMPT_TOKENS]))
    index_groups = [indices for indices in indices_by_prefix.values() if len(indices) >= MIN_SHARING_PROMPTS]
    groups = [(find_common_prefix([prompts[index][:-1] for index in indices]), indices) for indices in index_groups]
    remaining_indices = sorted(set(range(len(prompts))).difference(*index_groups))
    if remaining_indices:
        groups.append(([], remaining_indices))
    return groups


def find_common_prefix(sequences: Sequence[list[int]]) -> list[int]:
    """Return the longest common prefix of all `sequences`."""
    first_sequence = min(sequences)
    for index, (first_id, last_id) in enumerate(zip(first_sequence, max(sequences), strict=False)):
        if first_id != last_id:
            return first_sequence[:index]
    return first_sequence.copy()


def _iter_trie_order(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Yield each sequence's index in sorted order, with the length of its common prefix with its predecessor."""
    previous_sequence: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        current_sequence = sequences[index]
        yield index, len(find_common_prefix([previous_sequence, current_sequence]))
        previous_sequence = current_sequence
