"""SCAN: commands to action sequences, split so that testing requires composition (PROPS, section 4.2)."""

from typing import Any, Literal

from datamodules.corpus import Corpus
from datamodules.readers.scan import read_scan
from datamodules.readers.scan_grammar import PRIMITIVES, Command
from datamodules.readers.sources import PathArgument, normalize_path
from datamodules.splitting import Splitter
from datamodules.task import TaskDataModule
from xprops.records import Example

INSTRUCTION = "translate the command into actions"
SIMPLE_TEST_FRACTION = 0.2

ScanSplit = Literal[
    "simple", "add_jump", "add_turn_left", "length",
    "around_right", "jump_around_right", "opposite_right", "right",
    "mcd1", "mcd2", "mcd3",
]  # fmt: skip


class ScanDataModule(TaskDataModule):
    cacheable = True

    def __init__(
        self,
        path: PathArgument | None = None,
        split: ScanSplit = "simple",
        validation_share: float = 0.05,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        """SCAN, generated from its grammar or read from the published files.

        Args:
            path: Directory of the published files. Required only for the MCD splits.
            split: Name of the train/test split.
            validation_share: Fraction of the non-test commands for validation, if the split has no dev set.
            encoding: Text encoding of the files. By default it is detected.
        """
        super().__init__(**kwargs)
        self.path = normalize_path(path)
        self.split = split
        self.encoding = encoding
        self.splitter = Splitter(validation_share, 0, self.split_seed)

    def read(self) -> Corpus[Example]:
        assigned_examples = [
            (split, _build_example(command)) for split, command in read_scan(self.path, self.split, self.encoding)
        ]
        notes = []
        if not any(split for split, _ in assigned_examples):
            sampled_corpus = Splitter(0, SIMPLE_TEST_FRACTION, self.split_seed).split(assigned_examples)
            assigned_examples = [
                (split, example) for split, examples in sampled_corpus.splits.items() for example in examples
            ]
            notes = sampled_corpus.notes

        # The primitive occurs in training only as a standalone command, so validation must not sample it.
        primitive = PRIMITIVES.get(self.split)
        primitive_examples = [
            example for split, example in assigned_examples if split == "train" and example.source == primitive
        ]
        corpus = self.splitter.split(
            (split, example) for split, example in assigned_examples if example.source != primitive
        )
        corpus.splits["train"] += primitive_examples
        corpus.notes += notes
        if primitive_examples:
            corpus.notes.append(
                f'The train split repeats the command "{primitive}" {len(primitive_examples):,} times, as published.'
            )
        return corpus


def _build_example(command: Command) -> Example:
    conditions = {"instruction": INSTRUCTION, "command": command.text}
    return Example(command.text, " ".join(command.actions), conditions, task="scan")
