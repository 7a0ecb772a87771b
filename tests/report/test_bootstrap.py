"""Confidence intervals and paired tests, compared with closed forms, sacreBLEU and simulations."""

import numpy as np
import pytest
from sacrebleu import BLEU, CHRF
from sacrebleu.significance import PairedTest
from scipy import stats

from commands.report import bootstrap
from commands.report.bootstrap import adjust_p_values, compute_interval, compute_p_value, resample_scores
from xprops.metrics.aggregation import AGGREGATORS
from xprops.metrics.text import compute_bleu_statistics, compute_chrf_statistics

MEAN_AGGREGATOR = AGGREGATORS["exact_match"]


def resample_means(*score_matrices):
    """Bootstrap the mean of each of `score_matrices`: scores from 0 to 1, with shape (seed_count, example_count)."""
    return resample_scores(
        [np.array(score_matrix, float)[..., None] for score_matrix in score_matrices], MEAN_AGGREGATOR
    )


def make_matches(match_count, example_count):
    return [np.arange(example_count) < match_count]


@pytest.mark.parametrize("match_count", [50, 300, 900])
def test_interval_matches_wilson_interval(match_count):
    (scores,) = resample_means(make_matches(match_count, 1000))
    expected = stats.binomtest(match_count, 1000).proportion_ci(method="wilson")
    assert compute_interval(scores, MEAN_AGGREGATOR) == pytest.approx(
        (100 * expected.low, 100 * expected.high), abs=0.3
    )


def test_interval_at_score_bound_is_exact_binomial_interval():
    margin = 100 * (1 - 0.025 ** (1 / 20))
    zero_scores, full_scores = resample_means(make_matches(0, 20), make_matches(20, 20))
    assert compute_interval(zero_scores, MEAN_AGGREGATOR) == pytest.approx((0, margin))
    assert compute_interval(full_scores, MEAN_AGGREGATOR) == pytest.approx((100 - margin, 100))


def test_without_example_variance_results_equal_t_interval_and_welch_test():
    first_values, second_values = np.array([50, 52, 57]), np.array([40, 41, 43, 48])
    first_scores, second_scores = resample_means(
        *(np.tile(values[:, None] / 100, 50) for values in (first_values, second_values))
    )
    assert compute_interval(first_scores, MEAN_AGGREGATOR) == pytest.approx(
        tuple(stats.ttest_1samp(first_values, 0).confidence_interval())
    )
    expected = stats.ttest_ind(first_values, second_values, equal_var=False).pvalue
    assert compute_p_value(first_scores, second_scores) == pytest.approx(expected)


def test_single_seed_row_uses_seed_variance_of_other_row():
    first_scores, second_scores = resample_means(np.tile([[0.50], [0.52], [0.57]], 50), [[0.6] * 50])
    assert compute_p_value(first_scores, second_scores) == pytest.approx(stats.ttest_ind([50, 52, 57], [60]).pvalue)


def test_single_seed_p_value_matches_paired_t_test():
    rng = np.random.default_rng(0)
    first_values = rng.uniform(0.2, 0.8, 400)
    second_values = first_values + rng.normal(0.005, 0.04, 400)
    expected = stats.ttest_rel(first_values, second_values).pvalue
    assert 0.001 < expected < 0.2
    assert compute_p_value(*resample_means([first_values], [second_values])) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(("differing_count", "example_count"), [(3, 3), (5, 1000)])
def test_p_value_of_few_differing_examples_matches_sign_test(differing_count, example_count):
    resampled_scores = resample_means(make_matches(differing_count, example_count), make_matches(0, example_count))
    assert compute_p_value(*resampled_scores) == pytest.approx(stats.binomtest(0, differing_count).pvalue)


def test_identical_rows_have_p_value_1():
    assert compute_p_value(*resample_means(make_matches(5, 20), make_matches(5, 20))) == 1


@pytest.mark.parametrize(
    ("metric_name", "metric", "compute_statistics"),
    [("bleu", BLEU(), compute_bleu_statistics), ("chrf", CHRF(), compute_chrf_statistics)],
)
def test_corpus_metrics_match_sacrebleu_significance_test(metric_name, metric, compute_statistics):
    rng = np.random.default_rng(1)
    sentences = [rng.integers(1000, size=rng.integers(5, 20)) for _ in range(200)]

    def make_texts(error_rate):
        corrupted_sentences = [np.where(rng.random(len(words)) < error_rate, 0, words) for words in sentences]
        return [" ".join(map(str, words)) for words in corrupted_sentences]

    references, systems = make_texts(0), [make_texts(0.28), make_texts(0.3)]
    paired_test = PairedTest(
        list(zip("ab", systems, strict=True)), {metric_name: metric}, [references], "ar", 3000, n_ar_confidence=2000
    )
    _, expected_results = paired_test()[1].values()

    aggregator = AGGREGATORS[metric_name]
    reference_lists = [[reference] for reference in references]
    statistics_by_system = [
        [aggregator.stack_statistics(compute_statistics(outputs, reference_lists))] for outputs in systems
    ]
    resampled_scores = resample_scores(statistics_by_system, aggregator)
    for scores, expected in zip(resampled_scores, expected_results, strict=True):
        low, high = compute_interval(scores, aggregator)
        assert scores.mean == expected.score
        assert (high - low) / 2 == pytest.approx(expected.ci, rel=0.08)
    assert 0.01 < expected_results[1].p_value < 0.5
    assert compute_p_value(*resampled_scores) == pytest.approx(expected_results[1].p_value, abs=0.025)


def test_perplexity_interval_matches_delta_method():
    rng = np.random.default_rng(0)
    token_counts = rng.integers(5, 60, 1000)
    nll = token_counts * rng.normal(3, 0.5, 1000)
    log_perplexity = nll.sum() / token_counts.sum()
    standard_error = np.linalg.norm(nll - log_perplexity * token_counts) / token_counts.sum()
    aggregator = AGGREGATORS["id/ppl"]
    (scores,) = resample_scores([[np.stack([nll, token_counts // 2, token_counts], 1)]], aggregator)
    expected = np.exp(stats.norm.interval(0.95, log_perplexity, standard_error))
    assert compute_interval(scores, aggregator) == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0), (3, 0), (3, 0.05), (3, 0.15)])
def test_simulated_false_positive_rate_and_coverage(monkeypatch, seed_count, seed_std):
    """Both methods have an expected score of 50. Their per-example effects are independent."""
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)
    rng = np.random.default_rng(0)
    trial_count, example_count = 300, 150
    false_positive_count = covered_count = 0
    for _ in range(trial_count):
        example_effects = rng.uniform(-0.2, 0.2, example_count)
        method_effects = rng.uniform(-0.2, 0.2, (2, 1, example_count))
        probabilities = 0.5 + example_effects + method_effects + rng.normal(0, seed_std, (2, seed_count, 1))
        first_scores, second_scores = resample_means(*(rng.random(probabilities.shape) < probabilities))
        low, high = compute_interval(first_scores, MEAN_AGGREGATOR)
        false_positive_count += compute_p_value(first_scores, second_scores) < 0.05
        covered_count += low <= 50 <= high
    assert 0 < false_positive_count / trial_count < 0.08
    assert 0.91 < covered_count / trial_count < 1


def test_holm_correction_matches_expected_p_values():
    adjusted_p_values = adjust_p_values({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005, "e": 0.9})
    assert adjusted_p_values == pytest.approx({"a": 0.04, "b": 0.09, "c": 0.09, "d": 0.025, "e": 0.9})
