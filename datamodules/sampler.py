"""Token-budget batching. Global batches depend only on the seed and the epoch, and are then sharded by rank."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xprops.batch import MicroBatch
from xprops.seeding import derive_seed

# Number of batches whose examples are sorted together. Larger pools reduce padding, but repeat batches across epochs.
BATCHES_PER_SORT_POOL = 16


@dataclass
class TokenBudgetBatchSampler:
    """Builds global batches. The batch count is constant, so the global step determines the epoch and batch index.

    Args:
        token_counts: The token count of each example, with shape (example_count,).
        tokens_per_batch: Approximate token count of a batch.
        seed: Shuffling seed, or None for no shuffling.
        group_by_length: Whether to batch examples of similar length together.
        groups: The task of each example. Required unless `temperature` is 1.
        temperature: Tasks are sampled in proportion to example_count ** (1 / temperature).
    """

    token_counts: np.ndarray
    tokens_per_batch: int
    seed: int | None = None
    group_by_length: bool = False
    groups: Sequence[str] = ()
    temperature: float = 1.0

    def __len__(self) -> int:
        expected_tokens = sum(count * self.token_counts[indices].mean() for indices, count in self._task_samples)
        return min(len(self.token_counts), math.ceil(round(expected_tokens) / self.tokens_per_batch))

    def build_epoch(self, epoch: int) -> list[np.ndarray]:
        """Return the example indices of each batch of `epoch`."""
        if self.seed is None:
            if self.group_by_length:
                return self._split_into_batches(np.argsort(self.token_counts, kind="stable"))
            return self._split_into_batches(np.arange(len(self.token_counts)))
        rng = np.random.default_rng(derive_seed(self.seed, epoch))
        task_indices = [
            np.resize(rng.permutation(indices), sample_count) for indices, sample_count in self._task_samples
        ]
        shuffled_indices = rng.permutation(np.concatenate(task_indices))
        if not self.group_by_length:
            return self._split_into_batches(shuffled_indices)
        pools = np.array_split(shuffled_indices, math.ceil(len(self) / BATCHES_PER_SORT_POOL))
        # The sort direction alternates, so a batch that spans two pools still has examples of similar length.
        sorted_pools = [
            pool[np.argsort(self.token_counts[pool] * (-1) ** pool_index, kind="stable")]
            for pool_index, pool in enumerate(pools)
        ]
        batches = self._split_into_batches(np.concatenate(sorted_pools))
        return [batches[index] for index in rng.permutation(len(batches))]

    @cached_property
    def _task_samples(self) -> list[tuple[np.ndarray, int]]:
        """For each task, its example indices and the number of them to sample per epoch."""
        example_count = len(self.token_counts)
        if self.temperature == 1:
            return [(np.arange(example_count), example_count)]
        _, task_ids, task_sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        weights = task_sizes ** (1 / self.temperature)
        sample_counts = np.ceil(example_count * weights / weights.sum()).astype(int)
        return [
            (np.flatnonzero(task_ids == task_id), sample_count) for task_id, sample_count in enumerate(sample_counts)
        ]

    def _split_into_batches(self, indices: np.ndarray) -> list[np.ndarray]:
        """Split `indices` into `len(self)` contiguous, non-empty batches with nearly equal token counts."""
        batch_count = len(self)
        cumulative_tokens = np.cumsum(self.token_counts[indices])
        min_boundaries = np.arange(1, batch_count)
        boundary_tokens = cumulative_tokens[-1] * min_boundaries / batch_count
        boundaries = np.searchsorted(cumulative_tokens, boundary_tokens, side="right")
        # Non-decreasing offsets from `min_boundaries` guarantee at least one example per batch.
        offsets = np.maximum.accumulate(np.clip(boundaries - min_boundaries, 0, len(indices) - batch_count))
        return np.split(indices, min_boundaries + offsets)


@dataclass
class MicroBatchLoader:
    """Yields one rank's micro-batches, from the current global step to the end of its epoch.

    Args:
        get_records: Returns the split's records. It is called on iteration, because Lightning builds loaders before
            keywords are extracted.
        target_token_counts: The target length of each record, with shape (record_count,).
        batches: The sampler of global batches. Lightning would treat an attribute named `sampler` as PyTorch's.
        rank: This process's global rank.
        world_size: The number of ranks.
        accumulation_steps: The number of consecutive micro-batches per rank and global batch.
        get_global_step: Returns the number of completed optimizer steps.
    """

    get_records: Callable[[], Sequence[Any]]
    target_token_counts: np.ndarray
    batches: TokenBudgetBatchSampler
    rank: int = 0
    world_size: int = 1
    accumulation_steps: int = 1
    get_global_step: Callable[[], int] = lambda: 0

    def __len__(self) -> int:
        return len(self.batches) * self.accumulation_steps

    def __iter__(self) -> Iterator[MicroBatch[Any]]:
        batches = self._iter_unlinked_batches()
        batch = next(batches, None)
        while batch is not None:
            batch.next_batch = next(batches, None)
            yield batch
            batch = batch.next_batch

    def _iter_unlinked_batches(self) -> Iterator[MicroBatch[Any]]:
        epoch, start_index = divmod(self.get_global_step(), len(self.batches))
        records = self.get_records()
        micro_batch_count = self.world_size * self.accumulation_steps
        for batch_index, batch in enumerate(self.batches.build_epoch(epoch)[start_index:], start_index):
            loss_scale = micro_batch_count / int(self.target_token_counts[batch].sum())
            seed = derive_seed(self.batches.seed, epoch, batch_index)
            # Strided shards balance the ranks. Contiguous micro-batches preserve any ordering by length.
            local_indices = batch[self.rank :: self.world_size]
            for chunk in np.array_split(local_indices, self.accumulation_steps):
                indices = chunk.tolist()
                yield MicroBatch([records[index] for index in indices], indices, loss_scale, seed)
