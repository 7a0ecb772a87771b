"""Confidence intervals and paired tests for a mean over seeds. docs/clusters.md describes the method.

A score varies with the test examples and with the seed. The bootstrap estimates the first variance. Seeds are too few
to resample, so the second is their sample variance, and Welch-Satterthwaite degrees of freedom combine the two.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np
lazy from scipy import stats

from xprops.metrics.aggregation import Aggregator

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 2000
RESAMPLING_SEED = 0
MAX_BATCH_INDICES = 2**21  # bounds the memory of a batch of resamples


@dataclass(frozen=True)
class ResampledScores:
    """One table row's scores for one metric.

    Attributes:
        vectors: The statistics, with shape (example_count, seed_count, vector_size).
        seed_scores: Each seed's score on the complete test set.
        distribution: The mean over seeds on each resample, with shape (RESAMPLE_COUNT,).
        percentile_interval: The bootstrap interval of `distribution`.
    """

    vectors: np.ndarray
    seed_scores: list[float]
    distribution: np.ndarray
    percentile_interval: tuple[float, float]

    @property
    def mean(self) -> float:
        return fmean(self.seed_scores)

    @property
    def example_count(self) -> int:
        return len(self.vectors)

    @property
    def seed_count(self) -> int:
        return len(self.seed_scores)


class _VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: float


def resample_scores(rows: Sequence[Sequence[np.ndarray]], aggregator: Aggregator) -> list[ResampledScores]:
    """Bootstrap a metric, with the same resamples of the examples for every row and seed.

    Args:
        rows: For each row and seed, statistics with shape (example_count, vector_size), of the same examples.
        aggregator: The metric.
    """
    vectors = np.stack([seed_vectors for row in rows for seed_vectors in row], axis=1)
    example_count = len(vectors)
    row_boundaries = np.cumsum([len(row) for row in rows])[:-1]

    def compute_row_means(resampled_indices: np.ndarray, axis: int) -> np.ndarray:
        # With each example's multiplicity, the sums of all runs are one matrix product.
        multiplicities = np.array([np.bincount(indices, minlength=example_count) for indices in resampled_indices])
        scores = aggregator.compute_scores(np.tensordot(multiplicities.astype(float), vectors, 1), example_count)
        return np.array([row_scores.mean(1) for row_scores in np.split(scores, row_boundaries, axis=1)])

    result = stats.bootstrap(
        (np.arange(example_count),),
        compute_row_means,
        n_resamples=RESAMPLE_COUNT,
        batch=math.ceil(MAX_BATCH_INDICES / example_count),
        vectorized=True,
        confidence_level=1 - SIGNIFICANCE_LEVEL,
        method="percentile",
        rng=RESAMPLING_SEED,
    )
    lows, highs = result.confidence_interval
    return [
        ResampledScores(
            vectors=row_vectors,
            seed_scores=[aggregator.compute_score(seed_vectors) for seed_vectors in rows[index]],
            distribution=result.bootstrap_distribution[index],
            percentile_interval=(float(lows[index]), float(highs[index])),
        )
        for index, row_vectors in enumerate(np.split(vectors, row_boundaries, axis=1))
    ]


def compute_interval(scores: ResampledScores, aggregator: Aggregator) -> tuple[float, float]:
    """Return the percentile interval, with each side widened for the seed variance."""
    minimum, maximum = (1, math.inf) if aggregator.is_perplexity else (0, 100)
    is_at_bound = round(scores.mean, 9) in (minimum, maximum)  # a perfect BLEU score has a rounding error
    if is_at_bound and not aggregator.is_perplexity:
        # Resamples do not vary here, so use the exact binomial bound on the fraction of examples that could differ.
        margin = 100 * stats.binomtest(0, scores.example_count).proportion_ci(1 - SIGNIFICANCE_LEVEL).high
        return max(minimum, scores.mean - margin), min(maximum, scores.mean + margin)

    low, high = scores.percentile_interval
    seed_components = _estimate_seed_variances([scores])
    total_component = _combine_variances(
        [_estimate_example_variance(scores.distribution, scores.example_count), *seed_components]
    )
    seed_error = math.sqrt(sum(component.variance for component in seed_components))
    normal_quantile = stats.norm.isf(SIGNIFICANCE_LEVEL / 2)
    t_quantile = stats.t.isf(SIGNIFICANCE_LEVEL / 2, total_component.degrees_of_freedom)
    lower_margin, upper_margin = (
        float(t_quantile * math.hypot(max(0, margin) / normal_quantile, seed_error))
        for margin in (scores.mean - low, high - scores.mean)
    )
    return max(minimum, scores.mean - lower_margin), min(maximum, scores.mean + upper_margin)


def compute_p_value(first_scores: ResampledScores, second_scores: ResampledScores) -> float:
    """Return the two-sided p-value for equal expected scores. Both rows must be from one `resample_scores` call."""
    difference = abs(first_scores.mean - second_scores.mean)
    if not difference:
        return 1.0
    example_component = _estimate_example_variance(
        first_scores.distribution - second_scores.distribution, first_scores.example_count
    )
    total_component = _combine_variances([example_component, *_estimate_seed_variances([first_scores, second_scores])])
    t_statistic = difference / math.sqrt(total_component.variance) if total_component.variance else math.inf
    p_value = 2 * float(stats.t.sf(t_statistic, total_component.degrees_of_freedom))
    # The t distribution overstates the evidence of few examples. An exact permutation test has this minimum p-value.
    differing_count = int((~np.isclose(first_scores.vectors.mean(1), second_scores.vectors.mean(1))).any(1).sum())
    return min(1.0, max(p_value, 2.0 ** (1 - differing_count)))


def adjust_p_values[Key](p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Apply Holm's correction, which bounds the probability of any false positive among `p_values`."""
    adjusted_p_values = {}
    running_maximum = 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        running_maximum = max(running_maximum, (len(p_values) - rank) * p_values[key])
        adjusted_p_values[key] = min(1.0, running_maximum)
    return adjusted_p_values


def _estimate_example_variance(distribution: np.ndarray, example_count: int) -> _VarianceComponent:
    return _VarianceComponent(float(distribution.var(ddof=1)), example_count - 1)


def _estimate_seed_variances(rows: Sequence[ResampledScores]) -> list[_VarianceComponent]:
    """Return the seed variance of each row's mean. A row with one seed is assumed to vary like the other row."""
    single_seed_count = sum(row.seed_count == 1 for row in rows)
    return [
        _VarianceComponent(variance(row.seed_scores) * (1 / row.seed_count + single_seed_count), row.seed_count - 1)
        for row in rows
        if row.seed_count > 1
    ]


def _combine_variances(components: Sequence[_VarianceComponent]) -> _VarianceComponent:
    """Return the sum of the variances, with its Welch-Satterthwaite degrees of freedom."""
    total_variance = sum(component.variance for component in components)
    denominator = sum(component.variance**2 / component.degrees_of_freedom for component in components)
    return _VarianceComponent(total_variance, total_variance**2 / denominator if denominator else math.inf)
