"""Europarl: translation directions trained jointly, distinguished only by the instruction (PROPS, section 4.3)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from datamodules.corpus import Corpus
from datamodules.readers.bitexts import LANGUAGES, ParallelCorpusReader
from datamodules.readers.sources import PathArgument, normalize_path
from datamodules.splitting import AssignedExample, Splitter, remove_leaks
from datamodules.task import TaskDataModule
from xprops.errors import XPropsError, format_list
from xprops.records import Example

DIRECTIONS = ("en-fr", "fr-en", "en-de", "de-en", "fr-es", "es-fr", "es-de", "de-es", "fr-de", "de-fr")


class EuroparlDataModule(TaskDataModule):
    cacheable = True
    has_language_option = False

    def __init__(
        self,
        path: PathArgument = "Helsinki-NLP/europarl",
        directions: Sequence[str] = DIRECTIONS,
        held_out: Sequence[str] = (),
        validation_share: float = 0.05,
        test_share: float = 0.05,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Several translation directions, one task each.

        Args:
            path: Hub data set, or a directory or glob of line-aligned files (NAME.de, NAME.en) or TSV (NAME.de-en.tsv).
            directions: Directions to train and test, such as [en-fr, fr-de].
            held_out: Directions that are only tested, for the bridge split. They need not be among `directions`.
            validation_share: Fraction of sentences for validation, if the files name no such split.
            test_share: Fraction of sentences for testing, if the files name no such split.
            encoding: Text encoding of the files. By default it is detected.
        """
        super().__init__(**kwargs)
        self.path = normalize_path(path)
        self.languages = {direction: _parse_direction(direction) for direction in (*directions, *held_out)}
        self.held_out = set(held_out)
        self.encoding = encoding
        self.splitter = Splitter(validation_share, test_share, self.split_seed)
        if self.held_out.issuperset(directions):
            raise XPropsError(
                f"--data.held_out={list(held_out)} leaves no training direction. Add a direction to --data.directions."
            )

    def read(self) -> Corpus[Example]:
        reader = ParallelCorpusReader(self.path, self.encoding)
        for languages in self.languages.values():
            reader.validate_direction(*languages)

        assigned_examples: list[AssignedExample] = []
        dropped_counts: Counter[str] = Counter()
        for task, languages in self.languages.items():
            conditions = {"instruction": "Translate {} to {}".format(*map(LANGUAGES.get, languages))}
            rows, direction_dropped_counts = reader.read(*languages)
            assigned_examples += [
                (split, Example(source, target, conditions, task, languages)) for split, source, target in rows
            ]
            dropped_counts += direction_dropped_counts

        # Keying on the English sentence assigns all its translations to one split, so few are dropped as leaks.
        corpus = self.splitter.split(
            assigned_examples, key=lambda example: reader.english_by_sentence.get(example.source, example.source)
        )
        corpus.dropped += dropped_counts
        for split in ("train", "validation"):
            remaining_examples = [example for example in corpus.splits[split] if example.task not in self.held_out]
            corpus.dropped["direction is held out"] += len(corpus.splits[split]) - len(remaining_examples)
            corpus.splits[split] = remaining_examples
        if reader.skipped_names:
            corpus.notes.append(
                f"Skipped files without a language code in their names: {format_list(reader.skipped_names, 5)}."
            )
        return remove_leaks(corpus, lambda example: (example.source.casefold(), example.target.casefold()))


def _parse_direction(direction: str) -> tuple[str, str]:
    source, _, target = direction.partition("-")
    if source == target or not {source, target} <= LANGUAGES.keys():
        raise XPropsError(
            f"{direction!r} is not a direction. Join two language codes from {', '.join(LANGUAGES)}, as in en-fr."
        )
    return source, target
