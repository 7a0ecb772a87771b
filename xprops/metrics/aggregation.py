"""Computes each metric from the sums of its per-example sufficient statistics.

Evaluation stores the statistics in predictions.jsonl, and `report` resamples them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
lazy from sacrebleu import BLEU, CHRF

STATISTICS_FIELD = "statistics"  # the field of a line of predictions.jsonl

type Statistics = dict[str, list[float]]  # one example's sufficient statistics, by name


@dataclass(frozen=True)
class Aggregator:
    """A metric as a function of summed statistics.

    Attributes:
        statistic_names: The statistics that are concatenated into each example's vector.
        compute_scores: Maps sums with shape (..., vector_size) and the example count to scores with shape (...).
        is_perplexity: Lower is better, and the minimum is 1. Otherwise higher is better, from 0 to 100.
    """

    statistic_names: tuple[str, ...]
    compute_scores: Callable[[np.ndarray, int], np.ndarray]
    is_perplexity: bool = False

    def stack_statistics(self, examples: Sequence[Statistics]) -> np.ndarray:
        """Return the examples' vectors, with shape (example_count, vector_size)."""
        return np.hstack([np.array([example[name] for example in examples], float) for name in self.statistic_names])

    def compute_score(self, vectors: np.ndarray) -> float:
        """Return the metric for the result of `stack_statistics`."""
        return float(self.compute_scores(vectors.sum(0), len(vectors)))


def _compute_percentage(totals: np.ndarray, example_count: int) -> np.ndarray:
    return 100 * (totals[..., 0] / example_count)


def _compute_sacrebleu_scores(metric: BLEU | CHRF, totals: np.ndarray) -> np.ndarray:
    vectors = totals.reshape(-1, totals.shape[-1]).astype(int).tolist()
    return np.reshape([metric._compute_score_from_stats(vector).score for vector in vectors], totals.shape[:-1])


def _compute_bleu(totals: np.ndarray, example_count: int) -> np.ndarray:
    return _compute_sacrebleu_scores(BLEU(), totals)


def _compute_chrf(totals: np.ndarray, example_count: int) -> np.ndarray:
    return _compute_sacrebleu_scores(CHRF(), totals)


def _compute_transfer_mean(totals: np.ndarray, example_count: int, *, is_harmonic: bool) -> np.ndarray:
    style_accuracy = _compute_percentage(totals, example_count)
    bleu = _compute_bleu(totals[..., 1:], example_count)
    product = style_accuracy * bleu
    if is_harmonic:
        return 2 * product / np.where(product > 0, style_accuracy + bleu, 1)
    return np.sqrt(product)


# The vector of a likelihood contains the fields of `SequenceScores`: nll, num_correct and num_tokens.
def _compute_perplexity(totals: np.ndarray, example_count: int) -> np.ndarray:
    return np.exp(totals[..., 0] / totals[..., 2])


def _compute_token_accuracy(totals: np.ndarray, example_count: int) -> np.ndarray:
    return 100 * totals[..., 1] / totals[..., 2]


MEAN_METRICS = ("exact_match", "rouge1", "rouge2", "rougeL", "rougeLsum", "meteor", "right_language", "style_accuracy")
AGGREGATORS: Mapping[str, Aggregator] = {
    **{name: Aggregator((name,), _compute_percentage) for name in MEAN_METRICS},
    "bleu": Aggregator(("bleu",), _compute_bleu),
    "chrf": Aggregator(("chrf",), _compute_chrf),
    "h_mean": Aggregator(("style_accuracy", "bleu"), partial(_compute_transfer_mean, is_harmonic=True)),
    "g_mean": Aggregator(("style_accuracy", "bleu"), partial(_compute_transfer_mean, is_harmonic=False)),
    "id/ppl": Aggregator(("id",), _compute_perplexity, is_perplexity=True),
    "id/accuracy": Aggregator(("id",), _compute_token_accuracy),
    "ood/ppl": Aggregator(("ood",), _compute_perplexity, is_perplexity=True),
    "ood/accuracy": Aggregator(("ood",), _compute_token_accuracy),
}


def aggregate_statistics(examples: Sequence[Statistics]) -> dict[str, float]:
    """Return each metric whose statistics all of `examples` have."""
    return {
        name: aggregator.compute_score(aggregator.stack_statistics(examples))
        for name, aggregator in AGGREGATORS.items()
        if examples and all(key in example for example in examples for key in aggregator.statistic_names)
    }
