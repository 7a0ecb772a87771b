"""Extracts each metric's per-example statistics from a run's predictions, and verifies them against metrics.json."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from commands.report.metrics import MetricSpec
from commands.report.runs import EXAMPLE_FIELDS, Run, read_predictions
from commands.runs.directory import RunDirectory
from xprops.errors import XPropsError
from xprops.metrics import text
from xprops.metrics.aggregation import AGGREGATORS, STATISTICS_FIELD, Statistics
from xprops.metrics.meteor import compute_meteor_statistics, has_wordnet
from xprops.seeding import hash_json

log = logging.getLogger(__name__)

type Prediction = dict[str, Any]  # a line of predictions.jsonl

RELATIVE_TOLERANCE = 1e-9  # covers only the order of summation
MIN_EXAMPLE_COUNT = 2
MIN_LOGGED_EXAMPLE_COUNT = 1000  # recomputing fewer examples takes under a second
DISPLAYED_ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
RECOMPUTABLE_METRICS: dict[str, text.StatisticsFunction] = {
    "exact_match": text.compute_exact_match_statistics,
    "bleu": text.compute_bleu_statistics,
    "chrf": text.compute_chrf_statistics,
    "meteor": compute_meteor_statistics,
    **dict.fromkeys(DISPLAYED_ROUGE_TYPES, partial(text.compute_rouge_statistics, rouge_types=DISPLAYED_ROUGE_TYPES)),
}


@dataclass(frozen=True)
class RunStatistics:
    """One run's statistics for one metric column.

    Attributes:
        examples_hash: Identifies the examples. Runs with equal hashes have the same example at each index.
        vectors: Shape (example_count, vector_size).
    """

    examples_hash: str
    vectors: np.ndarray


def read_run_statistics(run: Run, metrics: Sequence[MetricSpec]) -> dict[MetricSpec, RunStatistics]:
    """Return the statistics of those `metrics` whose value in metrics.json the run's predictions reproduce."""
    try:
        reader = _StatisticsReader(run)
    except XPropsError, OSError:
        return {}
    statistics_by_metric = {}
    for metric in metrics:
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # a missing or malformed field
            if metric.key in run.metrics and (statistics := reader.read_statistics(metric)):
                statistics_by_metric[metric] = statistics
    return statistics_by_metric


class _StatisticsReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.predictions = read_predictions(RunDirectory(run.path))
        self.example_hashes = [hash_json(*map(row.get, EXAMPLE_FIELDS)) for row in self.predictions]
        self.sorted_indices = sorted(range(len(self.predictions)), key=self.example_hashes.__getitem__)
        self.recomputed_statistics: dict[tuple[text.StatisticsFunction, str | None], list[Statistics]] = {}

    def read_statistics(self, metric: MetricSpec) -> RunStatistics | None:
        indices = [index for index in self.sorted_indices if _is_scored(self.predictions[index], metric)]
        if len(indices) < MIN_EXAMPLE_COUNT:
            return None
        aggregator = AGGREGATORS[metric.name]
        for statistics in self._iter_candidates([self.predictions[index] for index in indices], metric):
            vectors = aggregator.stack_statistics(statistics)
            if math.isclose(
                aggregator.compute_score(vectors), self.run.metrics[metric.key], rel_tol=RELATIVE_TOLERANCE
            ):
                return RunStatistics(hash_json([self.example_hashes[index] for index in indices]), vectors)
        return None

    def _iter_candidates(self, predictions: Sequence[Prediction], metric: MetricSpec) -> Iterator[list[Statistics]]:
        """Yield the stored statistics, and then those recomputed from the texts.

        xprops 0.3.0 stores no statistics, and a task's BLEU or ROUGE tokenizer can differ from the overall tokenizer.
        """
        stored_statistics = [prediction.get(STATISTICS_FIELD, {}) for prediction in predictions]
        if all(name in stored_statistics[0] for name in AGGREGATORS[metric.name].statistic_names):
            yield stored_statistics
        function = RECOMPUTABLE_METRICS.get(metric.name)
        if function is None or (metric.name == "meteor" and not has_wordnet()):
            return
        cache_key = (function, metric.task)
        if cache_key not in self.recomputed_statistics:
            if len(predictions) >= MIN_LOGGED_EXAMPLE_COUNT:
                log.info("Recomputing %s from the predictions of %s.", metric.key, self.run.display_path)
            outputs = [prediction["prediction"] for prediction in predictions]
            references = [prediction.get("references") or [prediction["target"]] for prediction in predictions]
            self.recomputed_statistics[cache_key] = function(outputs, references)
        yield self.recomputed_statistics[cache_key]


def _is_scored(prediction: Prediction, metric: MetricSpec) -> bool:
    if metric.is_ood:
        return "ood" in prediction.get(STATISTICS_FIELD, {})
    return metric.task is None or prediction.get("task") == metric.task
