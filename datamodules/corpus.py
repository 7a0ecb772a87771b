"""The train, validation and test splits of a corpus, with counts of dropped records."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from xprops.grouping import group_by
from xprops.records import Example, Text
from xprops.seeding import derive_seed, hash_json

SPLITS = ("train", "validation", "test")


@dataclass
class Corpus[Record: (Text, Example)]:
    """The result of a DataModule's `read`.

    Args:
        splits: The records of train, validation and test.
        dropped: Counts of dropped records by reason. With the records in `splits`, they sum to the input's count.
        notes: Messages that are logged before a run starts.
    """

    splits: dict[str, list[Record]]
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """A hash of each split, and of all three under "data". Do not modify `splits` after the first access."""
        hashes = {}
        for split in SPLITS:
            hasher = hashlib.blake2b(digest_size=16)
            for record in self.splits[split]:
                hasher.update(record.identity_key.encode(errors="surrogatepass") + b"\n")
            hashes[split] = hasher.hexdigest()
        return {"data": hash_json(hashes), **hashes}


def group_records[Record: (Text, Example)](records: Iterable[Record]) -> dict[str, list[Record]]:
    """Group records by author or task, in order of first appearance."""
    return group_by(records, attrgetter("group"))


def split_by_key[Item](
    items: list[Item], fractions: dict[str, float], *, key: Callable[[Item], str], seed: int
) -> dict[str, list[Item]]:
    """Sample held-out splits from `items`, independently of their order.

    Args:
        items: The items to split.
        fractions: The fraction of distinct keys for each held-out split. A nonzero fraction gets at least one key.
        key: Items with equal keys are assigned to the same split.
        seed: Seed of the assignment.

    Returns:
        The items of each held-out split, and the remaining items under "train".
    """
    item_keys = list(map(key, items))
    shuffled_keys = sorted(set(item_keys), key=lambda item_key: derive_seed(seed, item_key))
    assignments = []
    for split, fraction in fractions.items():
        if fraction:
            assignments += [split] * max(1, round(fraction * len(shuffled_keys)))
    split_by_item_key = dict(zip(shuffled_keys, assignments, strict=False))
    splits: dict[str, list[Item]] = {split: [] for split in ("train", *fractions)}
    for item_key, item in zip(item_keys, items, strict=True):
        splits[split_by_item_key.get(item_key, "train")].append(item)
    return splits
