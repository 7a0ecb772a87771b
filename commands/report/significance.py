"""Adds confidence intervals, p-values against the best row, and winners to a report's tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from commands.report.bootstrap import (
    SIGNIFICANCE_LEVEL,
    ResampledScores,
    adjust_p_values,
    compute_interval,
    compute_p_value,
    resample_scores,
)
from commands.report.metrics import Estimate, MetricSpec
from commands.report.predictions import RunStatistics, read_run_statistics
from commands.report.runs import Run
from commands.report.tables import Report, ResultTable, RunGroup
from xprops.errors import format_list
from xprops.grouping import group_by
from xprops.metrics.aggregation import AGGREGATORS

MIN_RELIABLE_SEED_COUNT = 3
MAX_LISTED_RUNS = 3

type StatisticsByRun = Mapping[Run, Mapping[MetricSpec, RunStatistics]]


def add_estimates(report: Report) -> Report:
    """Return `report` with an `Estimate` for each cell whose runs' predictions reproduce their metrics."""
    return replace(report, tables=[_add_table_estimates(table) for table in report.tables])


def _add_table_estimates(table: ResultTable) -> ResultTable:
    metrics = [
        metric
        for metric in (*table.metrics, *table.task_metrics)
        if metric.name in AGGREGATORS and metric.key.startswith("test/")  # validation stores no predictions
    ]
    if not metrics:
        return table
    statistics_by_run = {run: read_run_statistics(run, metrics) for row in table.rows for run in row.finished_runs}
    estimates = {
        (row, metric): estimate
        for metric in metrics
        for row, estimate in _estimate_column(table.rows, metric, statistics_by_run).items()
    }
    table = replace(table, estimates=estimates)
    return replace(table, notes=table.notes + _build_notes(table, statistics_by_run, metrics))


def _estimate_column(
    rows: Sequence[RunGroup], metric: MetricSpec, statistics_by_run: StatisticsByRun
) -> dict[RunGroup, Estimate]:
    aggregator = AGGREGATORS[metric.name]
    means = {row: aggregate.mean for row in rows if (aggregate := row.aggregate_metric(metric.key))}
    finite_rows = [row for row, mean in means.items() if math.isfinite(mean)]
    paired_groups = _resample_rows(finite_rows, metric, statistics_by_run)
    estimates = {
        row: Estimate(*compute_interval(scores, aggregator)) for group in paired_groups for row, scores in group.items()
    }
    if not estimates or (metric.is_per_token and len({row.first_run.backbone for row in means}) > 1):
        return estimates

    best_row = (min if aggregator.is_perplexity else max)(finite_rows, key=means.__getitem__)
    scores_by_row = next((group for group in paired_groups if best_row in group), {})
    # The best row is selected by its score, so any pair could have been tested, and the correction covers them all.
    p_values = {
        frozenset((first_row, second_row)): compute_p_value(scores_by_row[first_row], scores_by_row[second_row])
        for first_row, second_row in combinations(scores_by_row, 2)
    }
    significant_count = 0
    for pair, p_value in adjust_p_values(p_values).items():
        if best_row in pair:
            (row,) = pair - {best_row}
            estimates[row] = replace(estimates[row], p_value=p_value, unadjusted_p_value=p_values[pair])
            significant_count += p_value < SIGNIFICANCE_LEVEL
    if significant_count and significant_count == len(means) - 1:
        estimates[best_row] = replace(estimates[best_row], is_winner=True)
    return estimates


def _resample_rows(
    rows: Sequence[RunGroup], metric: MetricSpec, statistics_by_run: StatisticsByRun
) -> list[dict[RunGroup, ResampledScores]]:
    """Resample the rows whose runs all have statistics. Return one mapping for each distinct set of examples."""
    statistics_by_row = {}
    for row in rows:
        runs = [run for run in row.finished_runs if metric.key in run.metrics]
        statistics = [statistics_by_run[run][metric] for run in runs if metric in statistics_by_run[run]]
        if len(statistics) == len(runs) and len({item.examples_hash for item in statistics}) == 1:
            statistics_by_row[row] = statistics
    paired_groups = []
    for paired_rows in group_by(statistics_by_row, lambda row: statistics_by_row[row][0].examples_hash).values():
        vectors = [[item.vectors for item in statistics_by_row[row]] for row in paired_rows]
        paired_groups.append(dict(zip(paired_rows, resample_scores(vectors, AGGREGATORS[metric.name]), strict=True)))
    return paired_groups


def _build_notes(table: ResultTable, statistics_by_run: StatisticsByRun, metrics: Sequence[MetricSpec]) -> list[str]:
    notes = []
    if table.estimates:
        notes.append("Brackets contain 95% bootstrap intervals.")
    if any(estimate.p_value is not None for estimate in table.estimates.values()):
        notes.append(
            "p is from a paired test against the column's best row, with Holm's correction. A marked value is better"
            f" than every other row at p < {SIGNIFICANCE_LEVEL}."
        )
    if any(len(row.finished_runs) < MIN_RELIABLE_SEED_COUNT for row, _ in table.estimates):
        notes.append(
            f"With fewer than {MIN_RELIABLE_SEED_COUNT} seeds, the variation between seeds may be understated."
        )
    unverified_cells = [
        (run, metric)
        for run, statistics_by_metric in statistics_by_run.items()
        for metric in metrics
        if metric.key in run.metrics and metric not in statistics_by_metric
    ]
    if unverified_cells:
        titles = format_list(dict.fromkeys(metric.title for _, metric in unverified_cells))
        paths = format_list(dict.fromkeys(run.display_path for run, _ in unverified_cells), MAX_LISTED_RUNS)
        notes.append(f"No interval where the stored predictions cannot reproduce the score: {titles}, in {paths}")
    return notes
