from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.sampler import MicroBatchLoader, TokenBudgetBatchSampler

SAMPLER_STRATEGY = st.builds(
    TokenBudgetBatchSampler,
    st.lists(st.integers(1, 60), min_size=1, max_size=80).map(np.array),
    st.integers(1, 300),
    st.none() | st.integers(0, 9),
    st.booleans(),
)
HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=150)


@HYPOTHESIS_SETTINGS
@given(SAMPLER_STRATEGY, st.integers(0, 3))
def test_epoch_covers_each_example_once_within_token_budget(sampler, epoch):
    batches = sampler.build_epoch(epoch)
    assert len(batches) == len(sampler)
    assert sorted(np.concatenate(batches)) == list(range(len(sampler.token_counts)))
    assert all(
        0 < sampler.token_counts[batch].sum() <= sampler.tokens_per_batch + sampler.token_counts.max()
        for batch in batches
    )


@HYPOTHESIS_SETTINGS
@given(SAMPLER_STRATEGY, st.integers(1, 3), st.integers(1, 3), st.integers(0, 30))
def test_global_batch_and_loss_scale_are_independent_of_sharding_and_resume(
    sampler, world_size, accumulation_steps, step
):
    records = list(range(len(sampler.token_counts)))
    micro_batches_by_rank = [
        list(
            MicroBatchLoader(
                lambda: records, sampler.token_counts, sampler, rank, world_size, accumulation_steps, lambda: step
            )
        )
        for rank in range(world_size)
    ]
    remaining_batches = sampler.build_epoch(step // len(sampler))[step % len(sampler) :]
    assert {len(rank_batches) for rank_batches in micro_batches_by_rank} == {
        len(remaining_batches) * accumulation_steps
    }
    for batch_index, batch in enumerate(remaining_batches):
        micro_batches = [
            micro_batch
            for rank_batches in micro_batches_by_rank
            for micro_batch in rank_batches[batch_index * accumulation_steps :][:accumulation_steps]
        ]
        assert sorted(index for micro_batch in micro_batches for index in micro_batch.records) == sorted(batch)
        assert len({micro_batch.seed for micro_batch in micro_batches}) == 1
        assert np.mean(
            [micro_batch.loss_scale * sampler.token_counts[micro_batch.indices].sum() for micro_batch in micro_batches]
        ) == pytest.approx(1)


def test_length_grouping_limits_padding_and_varies_by_epoch():
    token_counts = np.random.default_rng(0).integers(5, 200, 2000)
    sampler = TokenBudgetBatchSampler(token_counts, 2000, seed=0, group_by_length=True)
    assert sum(len(batch) * token_counts[batch].max() for batch in sampler.build_epoch(0)) < 1.12 * token_counts.sum()
    assert {frozenset(batch) for batch in sampler.build_epoch(0)}.isdisjoint(
        frozenset(batch) for batch in sampler.build_epoch(1)
    )


def test_temperature_sets_task_proportions():
    groups = np.array(["large"] * 900 + ["small"] * 100)
    sampler = TokenBudgetBatchSampler(np.ones(1000, int), 50, seed=0, groups=groups, temperature=2)
    assert Counter(groups[np.concatenate(sampler.build_epoch(0))]) == {"large": 750, "small": 250}
