"""Reads paraphrase pairs from MRPC or a table with the same layout."""

from collections import Counter
from pathlib import Path

from datamodules.readers.cleaning import normalize_line
from datamodules.readers.files import get_format_suffix
from datamodules.readers.split_tables import read_split_tables
from datamodules.readers.tables import is_table
from datamodules.splitting import infer_split_from_path
from xprops.errors import XPropsError, format_list

FIRST_COLUMNS = ("#1 String", "sentence1", "text1", "source")
SECOND_COLUMNS = ("#2 String", "sentence2", "text2", "target")
LABEL_COLUMNS = ("Quality", "label")
HUB_CONFIGS = {"nyu-mll/glue": "mrpc"}


def read_paraphrases(path: str, encoding: str | None = None) -> tuple[list[tuple[str | None, str, str]], Counter[str]]:
    """Read the pairs with a positive label, or all pairs of a table without labels.

    Returns:
        (split, sentence, paraphrase) tuples, and counts of dropped rows by reason.
    """
    sentence_pairs = []
    dropped_counts: Counter[str] = Counter()
    tables, _ = read_split_tables(
        path,
        hub_config=HUB_CONFIGS.get(path),
        expected_columns=FIRST_COLUMNS,
        encoding=encoding,
        option="--data.paraphrases",
        is_table_file=_is_paraphrase_table,
    )
    for split, table in tables:
        first_index, second_index, label_index = (
            table.find_column(*names) for names in (FIRST_COLUMNS, SECOND_COLUMNS, LABEL_COLUMNS)
        )
        if first_index is None or second_index is None:
            raise XPropsError(
                f"{table.name} has no sentence1 and sentence2 columns; found {format_list(table.columns)}. "
                "Rename them, or pass MRPC with --data.paraphrases."
            )
        dropped_counts += table.dropped
        for row in table.rows:
            texts = normalize_line(row[first_index]), normalize_line(row[second_index])
            is_paraphrase = label_index is None or _parse_label(row[label_index])
            if not is_paraphrase:
                dropped_counts["paraphrase label is not 0 or 1" if is_paraphrase is None else "not a paraphrase"] += 1
            elif not all(texts):
                dropped_counts["blank paraphrase"] += 1
            else:
                sentence_pairs.append((split, *texts))
    if not sentence_pairs:
        raise XPropsError(f"{path} contains no sentence pairs with label 1. Pass MRPC with --data.paraphrases.")
    return sentence_pairs, dropped_counts


def _parse_label(cell: str) -> bool | None:
    """Parse `cell` as true, false, or the number 1 or 0 in any notation. Return None for any other value."""
    try:
        return {1.0: True, 0.0: False}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"true": True, "false": False}.get(cell.strip().lower())


def _is_paraphrase_table(file: Path) -> bool:
    # MRPC's tables end in .txt, and so do the notes and the list of single sentences distributed with them.
    return is_table(file) or (get_format_suffix(file) == ".txt" and infer_split_from_path(file) is not None)
