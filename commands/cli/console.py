"""Terminal tables. Cell values are never interpreted as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from xprops.metrics.groups import split_group_metrics
from xprops.terminal import escape_control_characters

NON_TTY_WIDTH = 10_000  # characters
COLUMN_PADDING = 3  # between columns


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(Text(escape_control_characters(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_format_cell(value)) for value in row))
    _create_console().print(table)


def print_wide_table(columns: Sequence[str], rows: Sequence[Sequence[str]], label_column_count: int) -> None:
    """Print a table, split by columns into several tables if it is wider than the terminal.

    Args:
        columns: The column headers.
        rows: The formatted cell values.
        label_column_count: The number of leading columns that every table repeats.
    """
    column_widths = [COLUMN_PADDING + max(map(cell_len, column)) for column in zip(columns, *rows, strict=True)]
    total_width = _create_console().width - 1
    available_width = total_width - min(sum(column_widths[:label_column_count]), total_width // 2)
    chunks: list[list[int]] = []
    chunk_width = 0
    for column_index in range(label_column_count, len(columns)):
        chunk_width += column_widths[column_index]
        if not chunks or chunk_width > available_width:
            chunks.append([])
            chunk_width = column_widths[column_index]
        chunks[-1].append(column_index)
    for chunk in chunks:
        indices = [*range(label_column_count), *chunk]
        print_table([columns[index] for index in indices], ([row[index] for index in indices] for row in rows))


def print_metrics(metrics: Mapping[str, float]) -> None:
    """Print the overall metrics. Per-author and per-task metrics are only in metrics.json."""
    overall_metrics, _ = split_group_metrics(metrics)
    print_table(["metric", "value"], overall_metrics.items())


def _create_console() -> Console:
    console = Console()
    if not console.is_terminal:  # rows are not wrapped in a file or a pipe
        console.width = NON_TTY_WIDTH
    return console


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else escape_control_characters(str(value))
