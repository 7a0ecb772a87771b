"""Split assignment: parsing split names, sampling missing splits, and removing leaks between splits."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from datamodules.corpus import SPLITS, Corpus, split_by_key
from datamodules.readers.cleaning import collapse_whitespace
from datamodules.readers.tables import Table
from xprops.errors import XPropsError
from xprops.records import Example

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "development", "tune"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

type AssignedExample = tuple[str | None, Example]
"""A (split, example) tuple. The split is None if the input does not assign one."""


def find_split_names(name: str) -> set[str]:
    """Return the splits named by the words of a file or split name."""
    words = set(re.findall("[a-z]+", name.lower()))
    # In "fine_tune.jsonl" and "prompt_tune_train.csv", the word is not GYAFC's name for validation.
    if "fine" in words or words & (SPLIT_NAMES.keys() - {"tune"}):
        words.discard("tune")
    return {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}


def parse_split_name(name: str) -> str | None:
    """Return the split in a name such as "xsum_dev-00001", or None unless there is exactly one."""
    splits = find_split_names(name)
    return splits.pop() if len(splits) == 1 else None


def infer_split_from_path(file: Path) -> str | None:
    """Return the split in a file's name, or else the split that its parent directory is named after."""
    return parse_split_name(file.name) or SPLIT_NAMES.get(file.parent.name.lower())


def read_split_column(table: Table, default: str | None) -> list[str | None]:
    """Return each row's split: the value of its `split` column, or `default` if that is empty or absent."""
    column_index = table.find_column("split")
    split_names = ["" if column_index is None else row[column_index].strip().lower() for row in table.rows]
    invalid_names = sorted(set(split_names) - {"", *SPLIT_NAMES})
    if invalid_names:
        raise XPropsError(
            f"The split column of {table.name} has the invalid value {invalid_names[0][:40]!r}. "
            "Use train, validation or test, or rename the column if it has another meaning."
        )
    return [SPLIT_NAMES.get(name, default) for name in split_names]


def normalize_source(example: Example) -> str:
    """Return the case-folded source with collapsed whitespace, as a key for duplicate detection."""
    return collapse_whitespace(example.source.casefold())


def remove_leaks(
    corpus: Corpus[Example], get_keys: Callable[[Example], Iterable[str]] = lambda example: [normalize_source(example)]
) -> Corpus[Example]:
    """Drop examples that share a key with a later split. The test split is unchanged, so metrics stay comparable."""
    splits = make_disjoint(corpus.splits, get_keys)
    leak_count = sum(len(corpus.splits[split]) - len(splits[split]) for split in SPLITS)
    return Corpus(splits, corpus.dropped + Counter({"also in a held-out split": leak_count}), corpus.notes)


def make_disjoint[Item](
    splits: Mapping[str, list[Item]],
    get_keys: Callable[[Item], Iterable[str]],
    deduplicate: Callable[[list[Item]], list[Item]] = list,
) -> dict[str, list[Item]]:
    """Remove each item that shares a key with an item that remains in a later split.

    Args:
        splits: The items of train, validation and test.
        get_keys: The normalized texts of an item.
        deduplicate: Applied to each split's remaining items, before its keys are excluded from the earlier splits.
    """
    disjoint_splits = {"test": deduplicate(splits["test"])}
    held_out_keys: set[str] = set()
    for split, later_split in (("validation", "test"), ("train", "validation")):
        held_out_keys.update(key for item in disjoint_splits[later_split] for key in get_keys(item))
        disjoint_splits[split] = deduplicate(
            [item for item in splits[split] if held_out_keys.isdisjoint(get_keys(item))]
        )
    return {split: disjoint_splits[split] for split in SPLITS}


@dataclass(frozen=True)
class Splitter:
    """Preserves the input's splits, and samples the missing splits from train."""

    validation_share: float
    test_share: float
    seed: int

    def __post_init__(self) -> None:
        if min(self.validation_share, self.test_share) < 0 or self.validation_share + self.test_share >= 1:
            raise XPropsError(
                f"validation_share={self.validation_share} and test_share={self.test_share} must be >= 0 and sum to "
                "less than 1. Pass fractions, such as --data.validation_share=0.05."
            )

    def split(
        self, assigned_examples: Iterable[AssignedExample], key: Callable[[Example], str] = normalize_source
    ) -> Corpus[Example]:
        """Build a corpus from examples with optional split assignments.

        Args:
            assigned_examples: Unassigned examples join train. They are dropped if the input assigns both train and a
                held-out split.
            key: Examples with equal keys are sampled into the same split.
        """
        examples_by_split: dict[str | None, list[Example]] = {split: [] for split in (*SPLITS, None)}
        for split, example in assigned_examples:
            examples_by_split[split].append(example)
        notes = []
        if not examples_by_split["train"] or not (examples_by_split["validation"] or examples_by_split["test"]):
            examples_by_split["train"] += examples_by_split.pop(None)
        held_out_examples = examples_by_split["validation"] + examples_by_split["test"]
        if held_out_examples and not examples_by_split["train"]:
            notes.append("The input has only held-out examples, so they are split again to create a train split.")
            examples_by_split = {"train": held_out_examples}

        fractions = {"validation": self.validation_share, "test": self.test_share}
        missing_fractions = {
            split: fraction for split, fraction in fractions.items() if not examples_by_split.get(split)
        }
        splits = {split: examples_by_split.get(split, []) for split in SPLITS}
        if missing_fractions:
            splits |= split_by_key(examples_by_split["train"], missing_fractions, key=key, seed=self.seed)
        descriptions = [f"{100 * fraction:g}% for {split}" for split, fraction in missing_fractions.items() if fraction]
        if descriptions:
            notes.append(f"Sampled {' and '.join(descriptions)} with split_seed {self.seed}.")
        return Corpus(splits, +Counter({"in no split": len(examples_by_split.get(None, []))}), notes)
