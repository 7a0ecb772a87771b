"""The base class of the PROPS DataModules."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from datamodules.base import CorpusDataModule
from xprops.errors import XPropsError
from xprops.grouping import group_by
from xprops.props.token_counts import MAX_LOST_SOURCE_FRACTION, TokenCounts
from xprops.records import Example

log = logging.getLogger(__name__)

EXCERPT_CHARACTERS = 40
TEXT_LOSS_MESSAGES = {
    "source_truncated": "sources are truncated at --model.max_source_tokens",
    "target_truncated": "targets are truncated at --model.max_target_tokens for the loss",
    "condition_truncated": "examples have a condition truncated at --model.method.max_condition_tokens",
    "target_lossy": "targets change in a round trip through the tokenizer, so an exact match is impossible",
    "source_lossy": "sources change in a round trip through the tokenizer",
    "source_severely_lossy": f"sources lose over {MAX_LOST_SOURCE_FRACTION:.0%} of their characters in the tokenizer",
}


@runtime_checkable
class TextMetricsModule(Protocol):
    """A LightningModule that scores generated text with the metrics named in `text_metrics`."""

    @property
    def text_metrics(self) -> Sequence[str]: ...


class TaskDataModule(CorpusDataModule[Example]):
    group_by_length = True
    has_language_option: ClassVar[bool] = True  # False if the languages are part of the corpus, not set by the user

    def __init__(self, temperature: float = 1.0, max_unwritable: float = 0.2, **kwargs: Any) -> None:
        """Examples of one or more tasks.

        Args:
            temperature: Tasks are sampled in proportion to example_count ** (1 / temperature).
            max_unwritable: Maximum fraction of a task's targets that may change in a round trip through the
                tokenizer, and of its sources that may lose over 5% of their characters.
        """
        super().__init__(**kwargs)
        if temperature <= 0:
            raise XPropsError(f"--data.temperature must be > 0, got {temperature}.")
        self.temperature = temperature
        self.max_unwritable = max_unwritable

    def get_token_counts(self, split: str) -> np.ndarray:
        token_counts = super().get_token_counts(split)
        columns = dict(zip(TokenCounts._fields, token_counts.T, strict=True))
        for field_name, description in TEXT_LOSS_MESSAGES.items():
            example_count = columns[field_name].sum()
            if example_count:
                log.info(
                    "In the %s split, %s of %s (%.1f%%) %s.",
                    split,
                    f"{example_count:,}",
                    f"{len(token_counts):,}",
                    100 * example_count / len(token_counts),
                    description,
                )
        if split == "train":
            self._validate_languages()
            self._validate_round_trip(columns["target_lossy"], "target")
            self._validate_round_trip(columns["source_severely_lossy"], "source")
        return token_counts

    def _validate_languages(self) -> None:
        """Raise `XPropsError` if examples have languages that neither the backbone nor the `language` metric uses."""
        backbone = self.prompted_model.backbone
        if backbone.language_codes or not self.has_language_option:
            return
        example = next((example for example in self.splits["train"] if example.languages), None)
        if example is None:
            return
        pl_module = self.trainer.lightning_module if self.trainer else None
        if not (isinstance(pl_module, TextMetricsModule) and "language" in pl_module.text_metrics):
            raise XPropsError(
                f"languages={example.languages} of task {example.task!r} cannot apply:"
                f" {backbone.backbone_config.name} has no language tokens. Remove the option, use mBART, M2M100 or"
                " NLLB, or add `language` to --model.metrics to score the outputs' language only."
            )

    def _validate_round_trip(self, is_lossy: np.ndarray, field_name: str) -> None:
        """Raise `XPropsError` if more than `max_unwritable` of a task's sources or targets (`field_name`) are lossy."""
        if not is_lossy.any():
            return
        examples = self.splits["train"]
        example_counts = Counter(example.task for example in examples)
        lossy_examples_by_task = group_by(compress(examples, is_lossy.tolist()), lambda example: example.task)
        for task, lossy_examples in sorted(lossy_examples_by_task.items()):
            lossy_fraction = len(lossy_examples) / example_counts[task]
            if lossy_fraction <= self.max_unwritable:
                continue
            backbone = self.prompted_model.backbone
            text = getattr(lossy_examples[0], field_name)
            (decoded_text,) = backbone.tokenizer.decode(
                backbone.tokenizer.encode([text], is_target=field_name == "target")
            )
            mismatch_indices = (
                index for index, character in enumerate(text) if character != decoded_text[index : index + 1]
            )
            excerpt_start = max(0, next(mismatch_indices, 0) - EXCERPT_CHARACTERS // 2)
            excerpt = slice(excerpt_start, excerpt_start + EXCERPT_CHARACTERS)
            raise XPropsError(
                f"{lossy_fraction:.0%} of the {field_name}s in task {task!r} lose characters in the tokenizer of"
                f" {backbone.backbone_config.name}, which exceeds --data.max_unwritable={self.max_unwritable}:"
                f" {text[excerpt]!r} is decoded as {decoded_text[excerpt]!r}."
                " Use a backbone with a byte-level tokenizer, such as BART, or increase the limit."
            )
