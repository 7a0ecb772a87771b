import csv

import pytest

from commands.main import main
from commands.report.discovery import read_runs
from commands.report.tables import build_report


@pytest.fixture
def runs_directory(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_report(runs_directory, output_directory):
    """Return a function that runs the `report` command and returns the rows of report.csv."""

    def run_and_read_csv(*paths):
        main(["report", *map(str, paths or [runs_directory]), "--output", str(output_directory)])
        with (output_directory / "report.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return run_and_read_csv


@pytest.fixture
def build_tables(runs_directory):
    return lambda: build_report(*read_runs([runs_directory])).tables
