"""Builds a table's learning curves and few-shot curves, and renders them as SVG line charts.

Titles and legends are rendered in HTML, so that they wrap and matplotlib never parses user-supplied strings.
"""

import io
import math
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

lazy from matplotlib import style  # the import takes 0.5 s, which --help and argument errors avoid
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator

from commands.report.config_diff import SHORT_HASH_LENGTH, ConfigDiff, format_config_diff
from commands.report.logs import Curve, read_curves
from commands.report.methods import strip_shot_count
from commands.report.metrics import TEXT_METRIC_TITLES, MeanStd
from commands.report.runs import Run
from commands.report.tables import ResultTable, RunGroup
from xprops.grouping import group_by

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#8c564b", "#666666", "#9a9a00")
SYMBOL_BY_MARKER = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}  # the marker advances after each color cycle
RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "xprops",  # makes the SVG element ids deterministic
    "font.size": 9.5,
    "text.color": "#444c56",
    "axes.labelcolor": "#444c56",
    "axes.edgecolor": "#aab1ba",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8ebef",
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
}
MAX_MARKED_POINTS = 12  # a line with more points is drawn without markers
MAX_CURVE_POINTS = 120
MAX_FEW_SHOT_METRICS = 4
TRAIN_LOSS_KEY = "train/loss"
PROMPT_SHOTS_KEY = "model.shots"
X_LABEL_BY_COUNT_KEY = {
    "data.max_train": "training examples per author or task",
    "data.shots": "training examples of the target task",
    PROMPT_SHOTS_KEY: "examples in the prompt",
}


@dataclass(frozen=True)
class Line:
    """A data series. `style_index` selects its color and marker. A horizontal line is a baseline independent of x."""

    name: str
    description: str
    style_index: int
    points: dict[int, MeanStd]
    is_dashed: bool = False
    is_horizontal: bool = False

    @property
    def color(self) -> str:
        return COLORS[self.style_index % len(COLORS)]

    @property
    def marker(self) -> str:
        return list(SYMBOL_BY_MARKER)[self.style_index // len(COLORS) % len(SYMBOL_BY_MARKER)]

    @property
    def legend_symbol(self) -> str:
        return "╍╍" if self.is_dashed or self.is_horizontal else SYMBOL_BY_MARKER[self.marker]


@dataclass(frozen=True)
class Chart:
    """With `tick_labels`, x is an index into them and the standard deviation is an error bar; otherwise, a band."""

    title: str
    x_label: str
    lines: list[Line]
    tick_labels: Sequence[str] = ()

    def render_data_uri(self) -> str:
        """Return the SVG image as a base64 data URI."""
        buffer = io.BytesIO()
        with style.context(["default", RC_PARAMS]):
            figure = Figure(figsize=(4.4, 2.9))
            figure.subplots_adjust(left=0.13, right=0.96, bottom=0.16, top=0.97)
            axes = figure.subplots()
            for index, line in enumerate(self.lines):
                self._draw_line(axes, line, index)
            if self.tick_labels:
                axes.set_xticks(range(len(self.tick_labels)), self.tick_labels, parse_math=False)
                axes.set_xlim(-0.35, len(self.tick_labels) - 0.65)
            else:
                axes.set_xlim(left=0)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.set_xlabel(self.x_label)
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + b64encode(buffer.getvalue()).decode()

    def _draw_line(self, axes: Axes, line: Line, index: int) -> None:
        x_values = sorted(line.points)
        means = [line.points[x].mean for x in x_values]
        stds = [line.points[x].std or 0 for x in x_values]
        lower_bounds = [mean - std for mean, std in zip(means, stds, strict=True)]
        upper_bounds = [mean + std for mean, std in zip(means, stds, strict=True)]
        marker = line.marker if len(x_values) <= MAX_MARKED_POINTS else ""
        if line.is_horizontal:
            axes.axhline(means[0], color=line.color, linestyle="--", linewidth=1.3)
            axes.axhspan(lower_bounds[0], upper_bounds[0], color=line.color, alpha=0.12, linewidth=0)
        elif self.tick_labels:
            # Offset each line horizontally, so that error bars do not overlap.
            offset = (index - (len(self.lines) - 1) / 2) * min(0.03, 0.3 / len(self.lines))
            positions = [x + offset for x in x_values]
            y_errors = stds if any(stds) else None
            axes.errorbar(positions, means, y_errors, color=line.color, marker=marker, markersize=4, capsize=3)
        else:
            line_style = "--" if line.is_dashed else "-"
            axes.plot(x_values, means, line_style, color=line.color, marker=marker, markersize=3.5, linewidth=1.4)
            if any(stds):
                axes.fill_between(x_values, lower_bounds, upper_bounds, color=line.color, alpha=0.15, linewidth=0)


def build_learning_curves(table: ResultTable) -> list[Chart]:
    """Chart metrics by step: a mean line for each row's finished runs, and a dashed line for each unfinished run.

    Each validation set gets a separate chart.
    """
    lines_by_chart: dict[tuple[str, str], list[Line]] = defaultdict(list)
    for row_index, row in enumerate(table.rows):
        method = row.first_run.method
        titles = _get_curve_titles(row.first_run)
        validation_set_id = row.first_run.evaluation_set.validation_hash[:SHORT_HASH_LENGTH]
        series = [(method, row.finished_runs)]
        series += [(f"{method}, seed {run.seed_label}, unfinished", [run]) for run in row.unfinished_runs]
        for name, runs in series:
            curves_by_run = [read_curves(run, list(titles)) for run in runs]
            for key, title in titles.items():
                if points := _average_curves([curves[key] for curves in curves_by_run if curves[key]]):
                    line = Line(name, row.description, row_index, points, is_dashed=not runs[0].is_finished)
                    lines_by_chart[title, "" if key == TRAIN_LOSS_KEY else validation_set_id].append(line)
    has_multiple_sets = len({set_id for _, set_id in lines_by_chart if set_id}) > 1
    return [
        Chart(f"{title}, set {set_id}" if has_multiple_sets and set_id else title, "step", lines)
        for (title, set_id), lines in sorted(lines_by_chart.items(), key=lambda item: item[0])
    ]


def _get_curve_titles(run: Run) -> dict[str, str]:
    """Return the chart title of each metric key to plot for `run`."""
    titles = {TRAIN_LOSS_KEY: "Training loss"}
    if "model.word_length" in run.config:  # X-Prompt computes val/loss on OOD texts, which differ between runs
        return titles | {"val/id/ppl": "Validation ID perplexity"}
    titles["val/loss"] = "Validation loss"
    select_by = run.config.get("model.select_by")  # if None, the module selected one of the logged text metrics
    custom_titles = {name: name for name in run.custom_metric_names}
    for name, title in (TEXT_METRIC_TITLES | custom_titles).items():
        if select_by in (name, None):
            titles[f"val/{name}"] = f"Validation {title}"
    return titles


def _average_curves(curves: Sequence[Curve]) -> dict[int, MeanStd]:
    """Aggregate over the steps common to all curves, averaged in windows to at most `MAX_CURVE_POINTS` points."""
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    window_size = max(1, math.ceil(len(steps) / MAX_CURVE_POINTS))
    return {
        window[-1]: MeanStd.from_values([sum(curve[step] for step in window) / len(window) for curve in curves])
        for window in batched(steps, window_size, strict=False)
    }


def build_few_shot_charts(table: ResultTable) -> Iterator[Chart]:
    """Chart metrics by example count, for each key of `X_LABEL_BY_COUNT_KEY` that varies within a method."""
    for count_key, x_label in X_LABEL_BY_COUNT_KEY.items():
        rows = [row for row in table.rows if row.finished_runs and count_key in row.first_run.config]
        # A method with model.shots=0 is a horizontal baseline, not the first point of a curve.
        baseline_rows = [row for row in rows if count_key == PROMPT_SHOTS_KEY and not row.first_run.config[count_key]]
        curve_rows = [row for row in rows if row not in baseline_rows]
        series = list(_group_into_series(curve_rows, count_key))
        if all(len(_get_distinct_counts(series_rows, count_key)) < 2 for _, _, series_rows in series):
            continue
        series += [(row.first_run.method, row.description, [row]) for row in baseline_rows]
        example_counts = _get_distinct_counts(curve_rows, count_key)
        x_by_row = {row: example_counts.index(_get_example_count(row, count_key)) for row in curve_rows}
        x_by_row |= dict.fromkeys(baseline_rows, 0)
        tick_labels = ["all" if count == math.inf else f"{count:,}" for count in example_counts]

        for metric in table.metrics[:MAX_FEW_SHOT_METRICS]:
            lines = []
            for name, description, series_rows in series:
                points = {}
                for row in series_rows:
                    aggregate = row.aggregate_metric(metric.key)
                    if aggregate and math.isfinite(aggregate.mean):
                        points[x_by_row[row]] = aggregate
                if points:
                    style_index = table.rows.index(series_rows[0])
                    is_baseline = series_rows[0] in baseline_rows
                    lines.append(Line(name, description, style_index, points, is_horizontal=is_baseline))
            if lines:
                yield Chart(metric.title, x_label, lines, tick_labels)


def _group_into_series(rows: Sequence[RunGroup], count_key: str) -> Iterator[tuple[str, str, list[RunGroup]]]:
    """Yield the name, description and rows of each line.

    Each method and backbone is one line. If two of its rows have the same count, it is split by the other config keys.
    """

    def get_series_key(row: RunGroup) -> tuple[str, str]:
        method = row.first_run.method
        return strip_shot_count(method) if count_key == PROMPT_SHOTS_KEY else method, row.first_run.backbone

    for (name, _), method_rows in group_by(rows, get_series_key).items():
        groups = [method_rows]
        if len(_get_distinct_counts(method_rows, count_key)) < len(method_rows):
            groups = list(group_by(method_rows, lambda row: format_config_diff(_omit_key(row, count_key))).values())
        for series_rows in groups:
            yield name, _describe_series(series_rows, count_key), series_rows


def _describe_series(rows: Sequence[RunGroup], count_key: str) -> str:
    diffs = [_omit_key(row, count_key) for row in rows]
    common_values = {key: value for key, value in diffs[0].items() if all(diff.get(key) == value for diff in diffs)}
    varying_keys = sorted({key for diff in diffs for key in diff} - common_values.keys())
    segments = [
        rows[0].first_run.backbone if rows[0].show_backbone else "",
        format_config_diff(common_values),
        f"points also differ in {', '.join(varying_keys)}" if varying_keys else "",
    ]
    return ", ".join(filter(None, segments))


def _omit_key(row: RunGroup, omitted_key: str) -> ConfigDiff:
    return {key: value for key, value in row.config_diff.items() if key != omitted_key}


def _get_distinct_counts(rows: Sequence[RunGroup], count_key: str) -> list[float]:
    return sorted({_get_example_count(row, count_key) for row in rows})


def _get_example_count(row: RunGroup, count_key: str) -> float:
    """Return the value of `count_key`, or infinity for null, which means all examples."""
    example_count = row.first_run.config[count_key]
    return example_count if isinstance(example_count, int) else math.inf
