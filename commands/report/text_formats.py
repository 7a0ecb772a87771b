"""Renders a report as Markdown, CSV and LaTeX, with user-supplied strings escaped."""

import csv
import io
import re
from collections.abc import Iterable

from commands.report.cells import FormattedTable, format_table, format_task_tables, strip_control_characters
from commands.report.config_diff import format_config_diff
from commands.report.metrics import RESOURCE_METRICS
from commands.report.tables import Report, ResultTable, RunGroup
from xprops.csv_escaping import escape_formula

CAPTION = "Evaluation metrics are the mean ± the sample standard deviation over seeds. Resource metrics are means."
CSV_LABEL_COLUMNS = ("experiment", "test_set", "table", "method", "backbone", "settings", "seeds", "unfinished")
# CSV column suffix -> attribute of `Estimate`
CSV_ESTIMATE_COLUMNS = {
    "ci_low": "low",
    "ci_high": "high",
    "p_value": "p_value",
    "p_unadjusted": "unadjusted_p_value",
    "winner": "is_winner",
}

# An underscore inside a word is not emphasis. The last three alternatives would start an autolink.
MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]<>|#&~$]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\, these would be parsed as its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "–": "--",
        "…": r"\dots{}",
    }
)


def render_markdown(report: Report) -> str:
    lines = ["", "# Report", "", CAPTION]
    for table in report.tables:
        lines += ["", f"## {_escape_markdown(table.title)}", "", *_render_markdown_table(format_table(table)), ""]
        lines += [f"- {_escape_markdown(note)}" for note in table.notes]
        for task_table in format_task_tables(table):
            lines += ["", f"### {task_table.subtitle}", "", *_render_markdown_table(task_table)]
    if report.warnings:
        lines += ["", "## Warnings", ""]
        lines += [f"- {_escape_markdown(warning)}" for warning in report.warnings]
    return "\n".join(lines) + "\n"


def _render_markdown_table(table: FormattedTable) -> list[str]:
    def join_cells(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    return [
        join_cells(map(_escape_markdown, table.header)),
        "|" + "---|" * table.label_column_count + "--:|" * table.numeric_column_count,
        *(join_cells(cell.render_text("**%s**", _escape_markdown) for cell in row) for row in table.cells),
    ]


def render_latex(report: Report) -> str:
    lines = [r"% Requires \usepackage{booktabs, graphicx}."]
    lines += [f"% {_escape_latex(warning)}" for warning in report.warnings]
    for table in report.tables:
        for formatted_table in (format_table(table), *format_task_tables(table)):
            sentences = filter(None, (table.title, formatted_table.subtitle, CAPTION, *table.notes))
            caption = " ".join(f"{sentence.removesuffix('.')}." for sentence in sentences)
            lines += ["", *_render_latex_table(formatted_table, caption)]
    return "\n".join(lines) + "\n"


def _render_latex_table(table: FormattedTable, caption: str) -> list[str]:
    def join_cells(cells: Iterable[str]) -> str:
        return "    " + " & ".join(cells) + r" \\"

    column_spec = "l" * table.label_column_count + "r" * table.numeric_column_count
    return [
        r"\begin{table}",
        r"  \centering\small",
        rf"  \caption{{{_escape_latex(caption)}}}",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{column_spec}}}",
        r"    \toprule",
        join_cells(map(_escape_latex, table.header)),
        r"    \midrule",
        *(join_cells(cell.render_text(r"\textbf{%s}", _escape_latex) for cell in row) for row in table.cells),
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"\end{table}",
    ]


def render_csv(report: Report) -> str:
    """Return the CSV content after `CSV_LABEL_COLUMNS`: the remaining header, and one line per table row."""
    overall_keys = dict.fromkeys(metric.key for table in report.tables for metric in table.metrics)
    task_keys = dict.fromkeys(metric.key for table in report.tables for metric in table.task_metrics)
    estimated_keys = dict.fromkeys(metric.key for table in report.tables for _, metric in table.estimates)
    metric_columns = [f"{key}_{statistic}" for key in overall_keys for statistic in ("mean", "std")]
    metric_columns += [metric.key for metric in RESOURCE_METRICS]
    metric_columns += [f"{key}_{statistic}" for key in task_keys for statistic in ("mean", "std")]
    metric_columns += [f"{key}_{suffix}" for key in estimated_keys for suffix in CSV_ESTIMATE_COLUMNS]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerow(["", *map(_escape_csv, metric_columns)])  # "" yields a comma
    writer = csv.DictWriter(buffer, [*CSV_LABEL_COLUMNS, *metric_columns], lineterminator="\n")
    writer.writerows(_build_csv_row(table, row) for table in report.tables for row in table.rows)
    return buffer.getvalue()


def _build_csv_row(table: ResultTable, row: RunGroup) -> dict[str, object]:
    labels = {
        "experiment": table.experiment,
        "test_set": table.test_set_id,
        "table": table.title,
        "method": row.first_run.method,
        "backbone": row.first_run.backbone,
        "settings": format_config_diff(row.config_diff),
    }
    cells: dict[str, object] = {name: _escape_csv(text) for name, text in labels.items()}
    cells["seeds"] = len(row.finished_runs)
    cells["unfinished"] = len(row.unfinished_runs)
    for metric in (*table.metric_columns, *table.task_metrics):
        aggregate = row.aggregate_metric(metric.key)
        if aggregate is None:
            continue
        if metric in RESOURCE_METRICS:
            cells[metric.key] = aggregate.mean
        else:
            cells[f"{metric.key}_mean"] = aggregate.mean
            cells[f"{metric.key}_std"] = aggregate.std
        if estimate := table.estimates.get((row, metric)):
            cells |= {
                f"{metric.key}_{suffix}": getattr(estimate, name) for suffix, name in CSV_ESTIMATE_COLUMNS.items()
            }
    return cells


def _escape_csv(text: str) -> str:
    return escape_formula(strip_control_characters(text))


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", strip_control_characters(text))


def _escape_latex(text: str) -> str:
    return strip_control_characters(text).translate(LATEX_ESCAPES)
