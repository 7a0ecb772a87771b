"""A user's DataModule, written against the API of version 0.3.0. Never update this file."""

from datamodules.corpus import Corpus
from datamodules.task import TaskDataModule
from xprops.records import Example

FIRST_WORDS = {"train": ["sea", "warm", "night"], "validation": ["storm"], "test": ["sky"]}


class ReversalDataModule(TaskDataModule):
    def read(self):
        return Corpus(
            {
                split: [
                    Example(f"{first} {second}", f"{second} {first}", {"instruction": "reverse"}, "reverse")
                    for first in first_words
                    for second in ("moon", "ship", "oven")
                ]
                for split, first_words in FIRST_WORDS.items()
            }
        )
