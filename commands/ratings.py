"""`ratings`: mean ratings and agreement from completed sheets, one per rater. A rating is 0, 0.5 or 1."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from datamodules.readers.tables import read_table
from xprops.errors import XPropsError
from xprops.open_ended.human_ratings import (
    REQUIRED_COLUMNS,
    compute_cohen_kappa,
    compute_mean_ratings,
    parse_ratings,
    read_answer_key,
)


def run_ratings(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("xprops ratings", description=__doc__)
    parser.add_argument("directory", type=Path, help="the output directory of `judge`")
    parser.add_argument("sheets", type=Path, nargs="+", help="completed copies of its sheet, as CSV or xlsx")
    options = parser.parse_args(arguments)
    answer_key = read_answer_key(options.directory)
    ratings_by_rater = [parse_ratings(_read_rows(path), answer_key, str(path)) for path in options.sheets]
    rated_items = {item for ratings in ratings_by_rater for item, _ in ratings}
    summary = {
        "items": len(answer_key),
        "rated": len(rated_items),
        "runs": compute_mean_ratings(answer_key, ratings_by_rater),
        "kappa": compute_cohen_kappa(ratings_by_rater),
    }
    print(json.dumps(summary, indent=2, ensure_ascii=False))


def _read_rows(path: Path) -> list[list[str]]:
    """Read the `REQUIRED_COLUMNS` of a table file."""
    table = read_table(path, expected_columns=REQUIRED_COLUMNS)
    column_indices = []
    for column_name in REQUIRED_COLUMNS:
        column_index = table.find_column(column_name)
        if column_index is None:
            raise XPropsError(f"{path} has no {column_name} column. Keep the sheet's original header.")
        column_indices.append(column_index)
    if table.dropped:
        raise XPropsError(f"{path} has rows that do not match its header. Save it again from a spreadsheet.")
    return [[row[column_index] for column_index in column_indices] for row in table.rows]
