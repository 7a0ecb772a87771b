"""Reads a run's CSV and JSONL logs. Malformed lines are skipped, since the run may be active or have been killed."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from commands.report.runs import Run
from commands.report.tables import natural_sort_key

type Curve = dict[int, float]  # step -> value


def read_curves(run: Run, keys: Sequence[str]) -> dict[str, Curve]:
    """Return the curve of each metric key. The log of a resumed run overrides earlier logs from its first step on."""
    curves: dict[str, Curve] = {key: {} for key in keys}
    paths = sorted(run.path.glob("logs/version_*/metrics.csv"), key=lambda path: natural_sort_key(path.parent.name))
    for path in paths:
        for key, curve in _read_metrics_csv(path, keys).items():
            first_step = min(curve, default=math.inf)
            curves[key] = {step: value for step, value in curves[key].items() if step < first_step} | curve
    return curves


def read_records_at_best_step(run: Run, filename: str, field_types: dict[str, type]) -> list[dict[str, Any]]:
    """Return the JSONL records logged at `best_step` or, if that step has no records, at the last step.

    Args:
        run: The run whose directory contains the file.
        filename: A JSONL file written by a callback.
        field_types: Required fields and their types. Records that do not match are skipped.
    """
    field_types = field_types | {"step": int}
    records = [
        record
        for record in parse_jsonl(iter_lines(run.path / filename))
        if all(isinstance(record.get(field), field_type) for field, field_type in field_types.items())
    ]
    steps = {record["step"] for record in records}
    best_step = run.metrics.get("best_step")
    selected_step = best_step if best_step in steps else max(steps, default=None)
    return [record for record in records if record["step"] == selected_step]


def iter_lines(path: Path) -> Iterator[bytes]:
    """Yield the lines of `path`, or nothing if it is unreadable."""
    with suppress(OSError), path.open("rb") as file:
        yield from file


def parse_jsonl(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the lines that parse as JSON objects."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
            if isinstance(record, dict):
                yield record


def _read_metrics_csv(path: Path, keys: Sequence[str]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {key: {} for key in keys}
    with suppress(OSError, csv.Error), path.open(encoding="utf-8", errors="replace", newline="") as file:
        reader = csv.reader(file)
        header = next(reader, [])
        if "step" not in header:
            return curves
        step_index = header.index("step")
        index_by_key = {key: header.index(key) for key in keys if key in header}
        for row in reader:
            for key, index in index_by_key.items():
                if len(row) == len(header) and row[index]:
                    with suppress(ValueError):
                        curves[key][int(row[step_index])] = float(row[index])
    return curves
