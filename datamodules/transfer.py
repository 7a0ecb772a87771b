"""Zero-shot style transfer (X-Prompt, section 3.2). The imaginary word is learned from target-style texts only."""

from collections import Counter
from functools import cached_property
from typing import Any

from datamodules.corpus import SPLITS, Corpus, split_by_key
from datamodules.readers.rewrites import read_rewrites
from datamodules.readers.sources import DataSource, normalize_data_source
from datamodules.splitting import make_disjoint
from datamodules.style import get_duplicate_key, make_split_key
from datamodules.voices import VoicesDataModule
from xprops.records import RewritePair, Text
from xprops.seeding import hash_json


class TransferDataModule(VoicesDataModule):
    def __init__(
        self,
        path: DataSource,
        source: str,
        target: str,
        encoding: str | None = None,
        held_out_share: float = 0.05,
        **kwargs: Any,
    ) -> None:
        """A parallel corpus of source texts and their reference rewrites.

        Args:
            path: A GYAFC domain directory, a directory of line-aligned files, or a table of pairs. From Python, also
                a Dataset, a DatasetDict or a list of dicts, with a column for each of the two styles.
            source: The source style, as it appears in the file or column names.
            target: The target style, which is also the name of the imaginary word.
            encoding: The text encoding of the files. By default it is detected.
            held_out_share: The fraction of pairs for each of the validation and test splits, if the corpus lacks it.
        """
        super().__init__(**kwargs)
        self.path = normalize_data_source(path)
        self.source = source
        self.target = target
        self.encoding = encoding
        self.held_out_share = held_out_share

    def read(self) -> Corpus[Text]:
        """Return the first reference of each pair as a text whose author is the target style."""
        pairs, dropped_counts = self._pairs_and_dropped_counts
        return Corpus(
            {split: [Text(self.target, text) for text in pairs[split]] for split in SPLITS}, dropped_counts.copy()
        )

    @cached_property
    def rewrites(self) -> dict[str, list[RewritePair]]:
        """The pairs by split. The training pairs ignore `max_train`, since they train the style classifier."""
        pairs, _ = self._pairs_and_dropped_counts
        held_out_pairs = {
            split: [pairs[split][text.text] for text in self.splits[split]] for split in ("validation", "test")
        }
        return {"train": list(pairs["train"].values()), **held_out_pairs}

    @cached_property
    def hashes(self) -> dict[str, str]:
        split_hashes = {
            split: hash_json([(pair.source, pair.references) for pair in self.rewrites[split]]) for split in SPLITS
        }
        return {"data": hash_json(super().hashes, split_hashes), **split_hashes}

    @cached_property
    def _pairs_and_dropped_counts(self) -> tuple[dict[str, dict[str, RewritePair]], Counter[str]]:
        """Each split's pairs by first reference, and the dropped counts. No source or reference is in two splits."""
        splits, dropped_counts = read_rewrites(
            self.path, source=self.source, target=self.target, encoding=self.encoding
        )
        missing_fractions = {split: self.held_out_share for split in ("validation", "test") if split not in splits}
        splits |= split_by_key(
            splits.get("train", []),
            missing_fractions,
            key=lambda pair: make_split_key(pair.source),
            seed=self.split_seed,
        )

        candidate_pairs = {split: list(filter(self._is_within_length_limit, splits[split])) for split in SPLITS}
        disjoint_pairs = make_disjoint(candidate_pairs, _get_duplicate_keys, _deduplicate_by_first_reference)
        for split in SPLITS:
            dropped_counts += Counter({"over max_characters": len(splits[split]) - len(candidate_pairs[split])})
            dropped_counts += Counter({"duplicate": len(candidate_pairs[split]) - len(disjoint_pairs[split])})
        return {split: {pair.references[0]: pair for pair in disjoint_pairs[split]} for split in SPLITS}, dropped_counts

    def _is_within_length_limit(self, pair: RewritePair) -> bool:
        return max(len(pair.source), len(pair.references[0])) <= self.max_characters


def _get_duplicate_keys(pair: RewritePair) -> list[str]:
    return [get_duplicate_key(text) for text in (pair.source, *pair.references)]


def _deduplicate_by_first_reference(pairs: list[RewritePair]) -> list[RewritePair]:
    first_pairs: dict[str, RewritePair] = {}
    for pair in pairs:
        first_pairs.setdefault(pair.references[0], pair)
    return list(first_pairs.values())
