"""Builds and renders the HTML report: one self-contained page without scripts or external resources."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from commands.report.cells import FormattedTable, format_table, format_task_tables
from commands.report.charts import Chart, build_few_shot_charts, build_learning_curves
from commands.report.logs import iter_lines, parse_jsonl, read_records_at_best_step
from commands.report.methods import NO_PROMPT
from commands.report.metrics import MeanStd
from commands.report.runs import Run
from commands.report.tables import Report, ResultTable, RunGroup
from commands.report.text_formats import CAPTION
from commands.runs.directory import PREDICTIONS_FILENAME

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
AUTHORS_PER_EXTREME = 12  # a long author list is truncated to this many highest and lowest entries
SAMPLE_COUNT = 4

type SampleInputs = tuple[tuple[str, str], ...]  # (field name, text) pairs


@dataclass(frozen=True)
class PerplexityReductions:
    """Each author's perplexity reduction, in percent, relative to the no-prompt control of the same X-Prompt run.

    Attributes:
        title: The title of the perplexity metric.
        by_row: For each table row, the reduction by author.
        displayed_authors: In descending order of reduction. None marks the position of the omitted authors.
        omitted_author_count: The number of authors that are not displayed.
    """

    title: str
    by_row: dict[RunGroup, dict[str, MeanStd]]
    displayed_authors: list[str | None]
    omitted_author_count: int

    @property
    def axis_limits(self) -> tuple[float, float]:
        """The range of the bar axis, which always includes zero."""
        means = [
            reductions_by_author[author].mean
            for reductions_by_author in self.by_row.values()
            for author in self.displayed_authors
            if author in reductions_by_author
        ]
        return min([0, *means]), max([1, *means])

    def format_improved_count(self, row: RunGroup) -> str:
        reductions = self.by_row[row].values()
        return f"{sum(reduction.mean > 0 for reduction in reductions):,} of {len(reductions):,}"


@dataclass(frozen=True)
class RuleHeatmap:
    """The rules that each condition selects in one run. Rule indices are not comparable between seeds."""

    row: RunGroup
    run: Run
    step: int
    rule_count: int
    rules_by_condition: dict[str, list[int]]

    @property
    def usage_fractions(self) -> list[float]:
        """For each rule, the fraction of conditions that select it."""
        selections = self.rules_by_condition.values()
        return [fmean(rule in selected_rules for selected_rules in selections) for rule in range(self.rule_count)]


@dataclass(frozen=True)
class Sample:
    """One input, and the text that each table row generated for it."""

    inputs: SampleInputs
    outputs: dict[RunGroup, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Section:
    """The template data for one table."""

    table: ResultTable
    formatted_table: FormattedTable
    task_tables: list[FormattedTable]
    few_shot_charts: list[Chart]
    perplexity_reductions: list[PerplexityReductions]
    learning_curves: list[Chart]
    rule_heatmaps: list[RuleHeatmap]
    samples: list[Sample]


def render_html(report: Report) -> str:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    rows = [row for table in report.tables if not table.is_ood_subtable for row in table.rows]
    return environment.get_template("page.html").render(
        sections=[_build_section(table) for table in report.tables],
        warnings=report.warnings,
        caption=CAPTION,
        finished_count=sum(len(row.finished_runs) for row in rows),
        unfinished_count=sum(len(row.unfinished_runs) for row in rows),
    )


def _build_section(table: ResultTable) -> Section:
    is_main_table = not table.is_ood_subtable  # a subtable would repeat the main table's curves, rules and samples
    return Section(
        table=table,
        formatted_table=format_table(table),
        task_tables=format_task_tables(table),
        few_shot_charts=list(build_few_shot_charts(table)),
        perplexity_reductions=list(compute_perplexity_reductions(table)),
        learning_curves=build_learning_curves(table) if is_main_table else [],
        rule_heatmaps=list(build_rule_heatmaps(table)) if is_main_table else [],
        samples=select_samples(table) if is_main_table else [],
    )


def compute_perplexity_reductions(table: ResultTable) -> Iterator[PerplexityReductions]:
    """Yield the per-author reductions for each perplexity metric of `table` that has a no-prompt control."""
    rows = [row for row in table.rows if row.first_run.method != NO_PROMPT]
    for metric in table.metrics:
        if not metric.key.endswith("/ppl"):
            continue
        reductions_by_row = {row: _compute_reductions_by_author(row, metric.key) for row in rows}
        reductions_by_row = {
            row: reductions_by_author for row, reductions_by_author in reductions_by_row.items() if reductions_by_author
        }
        if not reductions_by_row:
            continue
        displayed_authors: list[str | None] = [*_rank_authors(reductions_by_row)]
        omitted_author_count = 0
        if len(displayed_authors) > 3 * AUTHORS_PER_EXTREME:
            omitted_author_count = len(displayed_authors) - 2 * AUTHORS_PER_EXTREME
            displayed_authors[AUTHORS_PER_EXTREME:-AUTHORS_PER_EXTREME] = [None]
        yield PerplexityReductions(metric.title, reductions_by_row, displayed_authors, omitted_author_count)


def _compute_reductions_by_author(row: RunGroup, perplexity_key: str) -> dict[str, MeanStd]:
    control_prefix = perplexity_key.removesuffix("ppl") + "no_prompt/ppl/"
    reductions_by_author = defaultdict(list)
    for run in row.finished_runs:
        for key, control_perplexity in run.metrics.items():
            if key.startswith(control_prefix) and control_perplexity > 0:
                author = key.removeprefix(control_prefix)
                perplexity = run.metrics.get(f"{perplexity_key}/{author}", math.nan)
                reduction = 100 * (1 - perplexity / control_perplexity)
                if math.isfinite(reduction):
                    reductions_by_author[author].append(reduction)
    return {author: MeanStd.from_values(reductions) for author, reductions in reductions_by_author.items()}


def _rank_authors(reductions_by_row: dict[RunGroup, dict[str, MeanStd]]) -> list[str]:
    """Sort the authors by descending mean reduction, then by name."""
    means_by_author = defaultdict(list)
    for reductions_by_author in reductions_by_row.values():
        for author, reduction in reductions_by_author.items():
            means_by_author[author].append(reduction.mean)
    return sorted(means_by_author, key=lambda author: (-fmean(means_by_author[author]), author))


def build_rule_heatmaps(table: ResultTable) -> Iterator[RuleHeatmap]:
    """Yield one heatmap for each row, from its first finished run that logged rules."""
    for row in table.rows:
        for run in row.finished_runs:
            rule_count = run.config.get("model.method.rules")
            if not isinstance(rule_count, int):
                continue
            if records := read_records_at_best_step(run, "rules.jsonl", {"condition": str, "rules": list}):
                rules_by_condition = {record["condition"]: record["rules"] for record in records}
                yield RuleHeatmap(row, run, records[0]["step"], rule_count, rules_by_condition)
                break


def select_samples(table: ResultTable) -> list[Sample]:
    """Return outputs of each row's first finished run. Inputs are evenly spaced, to avoid selection bias."""
    samples: dict[SampleInputs, Sample] = {}
    for row in table.rows:
        if not row.finished_runs:
            continue
        for inputs, output in list(_read_sampled_predictions(row.first_run)) or _read_logged_samples(row.first_run):
            samples.setdefault(inputs, Sample(inputs)).outputs[row] = output
    max_output_count = max((len(sample.outputs) for sample in samples.values()), default=0)
    candidates = [sample for sample in samples.values() if len(sample.outputs) == max_output_count]
    return [candidates[index] for index in _select_evenly_spaced_indices(len(candidates))]


def _read_sampled_predictions(run: Run) -> Iterator[tuple[SampleInputs, str]]:
    path = run.path / PREDICTIONS_FILENAME
    if "prediction" not in next(parse_jsonl(iter_lines(path)), {}):
        return
    line_count = sum(1 for _ in iter_lines(path))
    selected_indices = _select_evenly_spaced_indices(line_count)
    for record in parse_jsonl(line for index, line in enumerate(iter_lines(path)) if index in selected_indices):
        yield _extract_inputs(record), str(record.get("prediction", ""))


def _extract_inputs(record: dict[str, Any]) -> SampleInputs:
    source = record.get("source")
    conditions = record.get("conditions")
    references = record.get("references")
    fields = []
    if isinstance(conditions, dict):
        fields += [(name, text) for name, text in conditions.items() if text != source]
    reference = references[0] if isinstance(references, list) and references else record.get("target")
    fields += [("source", source), ("reference", reference)]
    return tuple((name, str(text)) for name, text in fields if text)


def _read_logged_samples(run: Run) -> Iterator[tuple[SampleInputs, str]]:
    for record in read_records_at_best_step(run, "samples.jsonl", {"word": str, "topic": str, "text": str}):
        yield (("word", f"<{record['word']}>"), ("topic", record["topic"])), record["text"]


def _select_evenly_spaced_indices(item_count: int) -> list[int]:
    return sorted({item_count * index // SAMPLE_COUNT for index in range(SAMPLE_COUNT)}) if item_count else []
