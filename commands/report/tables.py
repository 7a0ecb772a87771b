"""Groups runs into rows by config, and rows into tables by evaluation set, so that a table's metrics are comparable."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from commands.report.config_diff import (
    SHORT_HASH_LENGTH,
    ConfigDiff,
    diff_row_configs,
    diff_table_configs,
    format_config_diff,
)
from commands.report.methods import get_sort_index
from commands.report.metrics import RESOURCE_METRICS, Estimate, MeanStd, MetricSpec, select_metrics, select_task_metrics
from commands.report.runs import DATA_HASH_KEY, Run
from commands.runs.directory import CONFIG_FILENAME
from xprops.grouping import group_by
from xprops.seeding import hash_json


@dataclass(frozen=True, eq=False)
class RunGroup:
    """A table row: the runs that differ only by seed.

    Attributes:
        finished_runs: The runs that are aggregated.
        unfinished_runs: These are listed, but not aggregated.
        config_diff: The config values that distinguish this row from the table's other rows.
        show_backbone: Whether the table has more than one backbone.
    """

    finished_runs: list[Run]
    unfinished_runs: list[Run]
    config_diff: ConfigDiff
    show_backbone: bool

    @property
    def first_run(self) -> Run:
        return (self.finished_runs or self.unfinished_runs)[0]

    @property
    def description(self) -> str:
        """The text that follows the method name in a label."""
        backbone = self.first_run.backbone if self.show_backbone else ""
        return ", ".join(filter(None, [backbone, format_config_diff(self.config_diff)]))

    def aggregate_metric(self, key: str) -> MeanStd | None:
        """Aggregate the metric `key` over the finished runs. Return None if no finished run has it."""
        values = [run.metrics[key] for run in self.finished_runs if key in run.metrics]
        return MeanStd.from_values(values) if values else None


@dataclass(frozen=True)
class ResultTable:
    """The rows of one experiment that were evaluated on the same examples.

    Attributes:
        test_set_id: A short hash of the examples.
        metrics: The evaluation metrics, without `RESOURCE_METRICS`.
        is_ood_subtable: Whether the table has only the OOD metrics for a subset of the preceding main table's runs.
        task_metrics: The per-task columns of `metrics`.
        estimates: The interval and test of each cell that has them. `add_estimates` computes them.
    """

    experiment: str
    subtitle: str
    test_set_id: str
    rows: list[RunGroup]
    metrics: list[MetricSpec]
    notes: list[str]
    is_ood_subtable: bool = False
    task_metrics: list[MetricSpec] = field(default_factory=list)
    estimates: dict[tuple[RunGroup, MetricSpec], Estimate] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.experiment}: {self.subtitle}"

    @property
    def metric_columns(self) -> list[MetricSpec]:
        return self.metrics if self.is_ood_subtable else [*self.metrics, *RESOURCE_METRICS]


@dataclass(frozen=True)
class Report:
    """The result tables, and a warning for each skipped run."""

    tables: list[ResultTable]
    warnings: list[str]


def build_report(runs: Sequence[Run], warnings: Sequence[str]) -> Report:
    """Build a table for each experiment and evaluation set. Duplicate runs are skipped and added to the warnings."""
    report = Report(tables=[], warnings=list(warnings))
    runs_by_experiment = group_by(runs, lambda run: _resolve_experiment_name(run, runs))
    for experiment, experiment_runs in sorted(runs_by_experiment.items()):
        runs_by_test_set = _group_by_test_set(experiment_runs)
        data_diffs = diff_table_configs(list(runs_by_test_set.values()))
        main_tables = []
        for (test_set_hash, table_runs), data_diff in zip(runs_by_test_set.items(), data_diffs, strict=True):
            unique_runs, duplicate_warnings = _deduplicate_seeds(table_runs)
            report.warnings.extend(duplicate_warnings)
            main_tables.append(_build_table(experiment, test_set_hash[:SHORT_HASH_LENGTH], data_diff, unique_runs))
        main_tables.sort(key=lambda table: (_get_split(table), natural_sort_key(table.subtitle)))
        for table in main_tables:
            report.tables.extend(_split_by_ood_set(table))
    return report


def natural_sort_key(text: str) -> list[str | float]:
    """Return a sort key that compares numbers by value, so that 8 precedes 16 and 1e-05 precedes 0.001."""
    segments = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", text)
    return [float(segment) if index % 2 else segment for index, segment in enumerate(segments)]


def _resolve_experiment_name(run: Run, runs: Sequence[Run]) -> str:
    """Return `run.experiment`. The name "config", from a stored config.yaml, resolves to a run with equal data."""
    if run.experiment != Path(CONFIG_FILENAME).stem:
        return run.experiment
    candidates = [
        other_run
        for other_run in runs
        if other_run.experiment != run.experiment and other_run.config[DATA_HASH_KEY] == run.config[DATA_HASH_KEY]
    ]
    return _select_closest_run(run, candidates).experiment


def _select_closest_run(run: Run, candidates: Sequence[Run]) -> Run:
    """Return the first candidate with the config of `run`, else the first candidate, else `run`."""
    return max(candidates, key=lambda candidate: candidate.config_hash == run.config_hash, default=run)


def _group_by_test_set(runs: Sequence[Run]) -> dict[str, list[Run]]:
    finished_runs = [run for run in runs if run.is_finished]
    finished_runs_by_hash = group_by(finished_runs, lambda run: run.evaluation_set.expected_examples_hash)

    def get_test_set_hash(run: Run) -> str:
        expected_hash = run.evaluation_set.expected_examples_hash
        if not run.is_finished:  # it has no predictions yet, so it is listed with the closest finished run
            run = _select_closest_run(run, finished_runs_by_hash.get(expected_hash, []))
        actual_hash = run.evaluation_set.actual_examples_hash
        return hash_json(expected_hash, actual_hash) if actual_hash else expected_hash

    return group_by(runs, get_test_set_hash)


def _deduplicate_seeds(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Return one run for each config and seed, finished if possible, and a warning for each duplicate."""
    unique_runs = []
    warnings = []
    for duplicates in group_by(runs, lambda run: (run.config_hash, run.seeds)).values():
        selected_run = max(duplicates, key=lambda run: run.is_finished)
        unique_runs.append(selected_run)
        warnings += [
            f"Skipped: {run.display_path} has the same config and seed as {selected_run.display_path}."
            for run in duplicates
            if run is not selected_run
        ]
    return unique_runs, warnings


def _group_into_rows(runs: Sequence[Run]) -> tuple[list[RunGroup], ConfigDiff]:
    """Return the sorted rows, and the common values of `diff_row_configs`."""
    sorted_runs = sorted(runs, key=lambda run: natural_sort_key(run.seed_label))
    groups = list(group_by(sorted_runs, lambda run: run.config_hash).values())
    diffs, common_values = diff_row_configs([group[0] for group in groups])
    show_backbone = len({run.backbone for run in runs}) > 1
    rows = [
        RunGroup(
            finished_runs=[run for run in group if run.is_finished],
            unfinished_runs=[run for run in group if not run.is_finished],
            config_diff=diff,
            show_backbone=show_backbone,
        )
        for group, diff in zip(groups, diffs, strict=True)
    ]
    rows.sort(
        key=lambda row: (
            row.first_run.backbone,
            get_sort_index(row.first_run.method),
            natural_sort_key(row.first_run.method + row.description),
        )
    )
    return rows, common_values


def _build_table(experiment: str, test_set_id: str, data_diff: ConfigDiff, runs: Sequence[Run]) -> ResultTable:
    split = runs[0].evaluation_set.split
    batch_limit = runs[0].evaluation_set.batch_limit
    split_name = "test" if split == "test" else "validation"
    subtitle = ", ".join(filter(None, [format_config_diff(data_diff), f"{split_name} set {test_set_id}"]))
    metrics = select_metrics(runs, split)
    rows, common_values = _group_into_rows(runs)

    notes = []
    if split == "val":
        notes.append("These runs skip testing. Metrics are from the validation split, which selected the checkpoint.")
    if batch_limit:
        notes.append(f"Metrics may cover only a subset of the split: trainer.limit_{split}_batches={batch_limit}.")
    if common_values:
        notes.append(f"Unless a row specifies otherwise, {format_config_diff(common_values)}.")
    notes += [f"Unfinished, excluded from means: {run.display_path}" for row in rows for run in row.unfinished_runs]
    task_metrics = select_task_metrics(runs, metrics)
    return ResultTable(experiment, subtitle, test_set_id, rows, metrics, notes, task_metrics=task_metrics)


def _split_by_ood_set(table: ResultTable) -> list[ResultTable]:
    """Move the OOD metrics into one subtable per OOD set if the runs have several, and add the backbone notes."""
    ood_metrics = [metric for metric in table.metrics if metric.is_ood]
    ood_runs = [run for row in table.rows for run in row.finished_runs if run.evaluation_set.ood_hash]
    runs_by_ood_set = group_by(sorted(ood_runs, key=lambda run: run.path), lambda run: str(run.evaluation_set.ood_hash))
    if not ood_metrics or len(runs_by_ood_set) < 2:
        return [replace(table, notes=_build_backbone_notes(table.rows, table.metrics) + table.notes)]

    id_metrics = [metric for metric in table.metrics if not metric.is_ood]
    notes = [
        *_build_backbone_notes(table.rows, id_metrics),
        *table.notes,
        "The OOD texts or keywords differ between these runs, so each OOD set has a separate table.",
    ]
    subtables = [_build_ood_subtable(table, ood_hash, runs, ood_metrics) for ood_hash, runs in runs_by_ood_set.items()]
    return [replace(table, metrics=id_metrics, notes=notes), *subtables]


def _build_ood_subtable(
    main_table: ResultTable, ood_hash: str, runs: Sequence[Run], ood_metrics: list[MetricSpec]
) -> ResultTable:
    rows = []
    for row in main_table.rows:
        if row_runs := [run for run in row.finished_runs if run in runs]:
            rows.append(replace(row, finished_runs=row_runs, unfinished_runs=[]))
    text_count = runs[0].metrics.get(f"{_get_split(main_table)}/ood/texts")
    notes = [f"Computed on {text_count:,.0f} texts."] if text_count else []
    ood_set_id = ood_hash[:SHORT_HASH_LENGTH]
    return ResultTable(
        experiment=main_table.experiment,
        subtitle=f"{main_table.subtitle}, OOD set {ood_set_id}",
        test_set_id=f"{main_table.test_set_id}/{ood_set_id}",
        rows=rows,
        metrics=ood_metrics,
        notes=notes + _build_backbone_notes(rows, ood_metrics),
        is_ood_subtable=True,
    )


def _get_split(table: ResultTable) -> str:
    return table.rows[0].first_run.evaluation_set.split


def _build_backbone_notes(rows: Sequence[RunGroup], metrics: Sequence[MetricSpec]) -> list[str]:
    if len({row.first_run.backbone for row in rows}) == 1:
        return [f"Backbone: {rows[0].first_run.backbone}"]
    titles = ", ".join(metric.title for metric in metrics if metric.is_per_token)
    return [f"Per token, so not comparable between backbones whose tokenizers differ: {titles}."] if titles else []
