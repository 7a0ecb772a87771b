"""Sheets for human evaluation (X-Prompt, appendix C.1). Items are shuffled, and do not reveal their run."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from random import Random
from statistics import fmean

from sklearn.metrics import cohen_kappa_score

from xprops.csv_escaping import escape_formula
from xprops.errors import XPropsError
from xprops.storage import write_json
lazy from xprops.open_ended.evaluation import OpenEndedSample  # reading sheets does not import torch

DIMENSIONS = ("content", "style", "overall")
REQUIRED_COLUMNS = ("item", *DIMENSIONS)
VALID_RATINGS = (0.0, 0.5, 1.0)
SHEET_FILENAME = "sheet.csv"
ANSWER_KEY_FILENAME = "key.json"

type Ratings = Mapping[tuple[str, str], float]  # one rater's ratings, by (item, dimension)


def write_sheet(output_directory: Path, samples: Sequence[OpenEndedSample]) -> None:
    """Write the sheet for the raters, and the answer key, which maps each item to its run."""
    shuffled_samples = Random(0).sample(samples, len(samples))
    sample_by_item_id = {f"item{item_number}": sample for item_number, sample in enumerate(shuffled_samples, 1)}
    write_json(
        output_directory / ANSWER_KEY_FILENAME, {item_id: sample.run for item_id, sample in sample_by_item_id.items()}
    )
    # Excel requires a byte order mark to read UTF-8.
    with (output_directory / SHEET_FILENAME).open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["item", "voice", "instruction", "text", *DIMENSIONS])
        for item_id, sample in sample_by_item_id.items():
            text_cells = [escape_formula(text) for text in (sample.author, sample.instruction, sample.text)]
            rating_cells = [""] * len(DIMENSIONS)
            writer.writerow([item_id, *text_cells, *rating_cells])


def read_answer_key(directory: Path) -> dict[str, str]:
    """Return the run of each item, as `write_sheet` stored it in `directory`."""
    path = directory / ANSWER_KEY_FILENAME
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise XPropsError(
            f"Cannot read the answer key {path} ({error}). Pass the directory that the sheet was written to."
        ) from error


def parse_ratings(rows: Iterable[Sequence[str]], answer_key: Mapping[str, str], source_name: str) -> Ratings:
    """Parse one rater's completed sheet. An empty cell is unrated.

    Args:
        rows: The cells of each row, in the order of `REQUIRED_COLUMNS`.
        answer_key: The run of each valid item.
        source_name: Identifies the sheet in error messages.
    """
    ratings = {}
    for row in rows:
        item_id, *cells = (cell.strip() for cell in row)
        if item_id not in answer_key:
            raise XPropsError(
                f"{source_name} has the item {item_id!r}, which is not in {ANSWER_KEY_FILENAME}."
                " Pass the directory that the sheet was written to."
            )
        for dimension, cell in zip(DIMENSIONS, cells, strict=True):
            if (item_id, dimension) in ratings:
                raise XPropsError(f"{source_name} rates {item_id} twice. Use one sheet per rater.")
            if cell:
                ratings[item_id, dimension] = _parse_rating(cell, f"{source_name}, {item_id}, {dimension}")
    if not ratings:
        raise XPropsError(f"{source_name} has no ratings. Fill in the columns {', '.join(DIMENSIONS)}.")
    return ratings


def _parse_rating(cell: str, location: str) -> float:
    try:
        return VALID_RATINGS[VALID_RATINGS.index(float(cell.replace(",", ".")))]
    except ValueError:
        raise XPropsError(f"{location}: {cell!r} is not a rating. Use 0, 0.5 or 1.") from None


def compute_mean_ratings(
    answer_key: Mapping[str, str], ratings_by_rater: Sequence[Ratings]
) -> dict[str, dict[str, float]]:
    """Return the mean over items of each item's mean rating, by run and dimension."""
    ratings_by_group: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for ratings in ratings_by_rater:
        for (item_id, dimension), rating in ratings.items():
            ratings_by_group[answer_key[item_id], dimension][item_id].append(rating)
    mean_ratings: dict[str, dict[str, float]] = defaultdict(dict)
    for (run, dimension), ratings_by_item in sorted(ratings_by_group.items()):
        mean_ratings[run][dimension] = fmean(map(fmean, ratings_by_item.values()))
    return dict(mean_ratings)


def compute_cohen_kappa(ratings_by_rater: Sequence[Ratings]) -> dict[str, float]:
    """Cohen's kappa by dimension, averaged over the pairs of raters for whom it is defined."""
    kappas_by_dimension = defaultdict(list)
    for first_ratings, second_ratings in combinations(ratings_by_rater, 2):
        for dimension in DIMENSIONS:
            common_keys = [
                rating_key
                for rating_key in first_ratings
                if rating_key[1] == dimension and rating_key in second_ratings
            ]
            labels_by_rater = [
                [VALID_RATINGS.index(ratings[rating_key]) for rating_key in common_keys]
                for ratings in (first_ratings, second_ratings)
            ]
            if len({*labels_by_rater[0], *labels_by_rater[1]}) > 1:
                kappas_by_dimension[dimension].append(float(cohen_kappa_score(*labels_by_rater)))
    return {dimension: fmean(kappas) for dimension, kappas in kappas_by_dimension.items()}
