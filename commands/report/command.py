"""`report`: compare runs in tables with intervals and paired tests, and write Markdown, CSV, LaTeX and HTML files."""

import logging
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from commands.cli.console import print_wide_table
from commands.report.cells import format_table, format_task_tables, strip_control_characters
from commands.report.discovery import read_runs
from commands.report.html_page import render_html
from commands.report.tables import Report, build_report
from commands.report.text_formats import CSV_LABEL_COLUMNS, render_csv, render_latex, render_markdown
from xprops.errors import XPropsError
from xprops.storage import atomic_write
lazy from commands.report.significance import add_estimates  # --help and argument errors do not import NumPy

log = logging.getLogger(__name__)

SIGNATURE = "Written by `xprops report`, which overwrites this file."
# Filename -> (header, renderer of the remaining content). Only a file that starts with its header is overwritten.
OUTPUT_FILES = {
    "report.md": (f"<!-- {SIGNATURE} -->\n", render_markdown),
    "report.csv": (",".join(CSV_LABEL_COLUMNS), render_csv),
    "report.tex": (f"% {SIGNATURE}\n", render_latex),
    "report.html": (f"<!doctype html>\n<!-- {SIGNATURE} -->\n", render_html),
}


def run_report(arguments: Sequence[str]) -> None:
    """Run the `report` command with the given command-line arguments."""
    parser = ArgumentParser("xprops report", description=__doc__)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run directory, or a directory to search recursively"
    )
    parser.add_argument("--output", type=Path, default=Path("report"), help="output directory (default: %(default)s)")
    options = parser.parse_args(arguments)
    output_directory = options.output.expanduser()

    _validate_output_directory(output_directory)
    runs, warnings = read_runs([path.expanduser() for path in options.runs])
    report = add_estimates(build_report(runs, warnings))
    for filename, (header, render) in OUTPUT_FILES.items():
        with atomic_write(output_directory / filename) as temporary_path:
            temporary_path.write_bytes((header + render(report)).encode(errors="replace"))
    _print_report(report)
    log.info("Wrote %s, and the Markdown, CSV and LaTeX tables.", output_directory / "report.html")


def _validate_output_directory(output_directory: Path) -> None:
    if output_directory.is_file():
        raise XPropsError(f"--output={output_directory} is a file. Pass a directory.")
    for filename, (header, _) in OUTPUT_FILES.items():
        path = output_directory / filename
        if path.exists() and not path.read_bytes().startswith(header.encode()):
            raise XPropsError(f"{path} was not written by `report`, so it is not overwritten. Pass another --output.")


def _print_report(report: Report) -> None:
    for table in report.tables:
        for formatted_table in (format_table(table), *format_task_tables(table)):
            print(strip_control_characters(formatted_table.subtitle or table.title))
            print_wide_table(formatted_table.header, formatted_table.rows, formatted_table.label_column_count)
        for note in table.notes:
            print(f"  {strip_control_characters(note)}")
        print()
    for warning in report.warnings:
        log.warning("%s", strip_control_characters(warning))
