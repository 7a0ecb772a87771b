"""Formats the cells that the terminal, Markdown, LaTeX and HTML outputs display."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from commands.report.config_diff import format_config_diff
from commands.report.metrics import MetricSpec
from commands.report.tables import ResultTable, RunGroup
from xprops.grouping import group_by

MISSING_VALUE = "–"
MIN_DISPLAYED_P_VALUE = 0.001
CONTROL_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")  # Unicode controls, surrogates, and line and paragraph separators


class Cell(NamedTuple):
    """A table cell.

    Attributes:
        value: A label, or a metric's mean.
        spread: The standard deviation over seeds, and the run count if some runs lack the metric.
        significance: The confidence interval and the p-value.
        is_winner: Whether the value is significantly better than those of all other rows.
    """

    value: str
    spread: str = ""
    significance: str = ""
    is_winner: bool = False

    def render_text(self, winner_template: str = "%s*", escape: Callable[[str], str] = str) -> str:
        """Join the escaped fields. A winner's value is substituted into `winner_template`."""
        value, spread, significance = map(escape, (self.value, self.spread, self.significance))
        return " ".join(filter(None, [winner_template % value if self.is_winner else value, spread, significance]))


@dataclass(frozen=True)
class FormattedTable:
    """The cells of a table. Label columns precede numeric columns. Only a per-task table has a `subtitle`."""

    header: list[str]
    cells: list[list[Cell]]
    label_column_count: int
    subtitle: str = ""

    @property
    def numeric_column_count(self) -> int:
        return len(self.header) - self.label_column_count

    @property
    def rows(self) -> list[list[str]]:
        """The cells as plain text."""
        return [[cell.render_text() for cell in row] for row in self.cells]


def format_table(table: ResultTable) -> FormattedTable:
    """Return the table of the overall metrics."""
    return _format_columns(table, [(metric.title, metric) for metric in table.metric_columns])


def format_task_tables(table: ResultTable) -> list[FormattedTable]:
    """Return a table for each metric that has per-task values, with a column for each task."""
    return [
        _format_columns(table, [(str(metric.task), metric) for metric in metrics], f"{title} by task")
        for title, metrics in group_by(table.task_metrics, lambda metric: metric.title).items()
    ]


def strip_control_characters(text: str) -> str:
    """Replace control characters and line separators with spaces, which also disables terminal escape sequences."""
    return "".join(" " if unicodedata.category(character) in CONTROL_CATEGORIES else character for character in text)


def _format_columns(
    table: ResultTable, columns: Sequence[tuple[str, MetricSpec]], subtitle: str = ""
) -> FormattedTable:
    label_columns = {"Method": [row.first_run.method for row in table.rows]}
    backbones = [row.first_run.backbone for row in table.rows]
    if len(set(backbones)) > 1:
        label_columns["Backbone"] = backbones
    if any(row.config_diff for row in table.rows):
        label_columns["Settings"] = [format_config_diff(row.config_diff) for row in table.rows]
    header = [*label_columns, "Seeds", *(strip_control_characters(title) for title, _ in columns)]
    cells = [
        [
            *(Cell(strip_control_characters(column[index])) for column in label_columns.values()),
            Cell(_format_seed_count(row)),
            *(_format_metric(table, row, metric) for _, metric in columns),
        ]
        for index, row in enumerate(table.rows)
    ]
    return FormattedTable(header, cells, len(label_columns), subtitle)


def _format_seed_count(row: RunGroup) -> str:
    suffix = f" (+{len(row.unfinished_runs)} unfinished)" if row.unfinished_runs else ""
    return f"{len(row.finished_runs)}{suffix}"


def _format_metric(table: ResultTable, row: RunGroup, metric: MetricSpec) -> Cell:
    aggregate = row.aggregate_metric(metric.key)
    if aggregate is None:
        return Cell(MISSING_VALUE)
    if metric.formatter:
        return Cell(metric.formatter(aggregate.mean))

    def format_number(value: float) -> str:
        return f"{value:,.{metric.precision}f}"

    spread = "" if aggregate.std is None else f"± {format_number(aggregate.std)}"
    if aggregate.count != len(row.finished_runs):
        spread = f"{spread} ({aggregate.count} of {len(row.finished_runs)})".lstrip()
    estimate = table.estimates.get((row, metric))
    if estimate is None:
        return Cell(format_number(aggregate.mean), spread)
    significance = f"[{format_number(estimate.low)}, {format_number(estimate.high)}]"
    if estimate.p_value is not None:
        is_displayable = estimate.p_value >= MIN_DISPLAYED_P_VALUE
        significance += f" p={estimate.p_value:.3f}" if is_displayable else f" p<{MIN_DISPLAYED_P_VALUE}"
    return Cell(format_number(aggregate.mean), spread, significance, estimate.is_winner)
