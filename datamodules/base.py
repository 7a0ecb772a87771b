"""The base DataModule: subsampling, corpus statistics, hashes, token counts and data loaders."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
from lightning import LightningDataModule

from datamodules.caching.corpus_cache import CorpusCache
from datamodules.caching.keys import build_corpus_key, build_token_count_key
from datamodules.corpus import SPLITS, Corpus, group_records
from datamodules.sampler import MicroBatchLoader, TokenBudgetBatchSampler
from xprops.base_model import PromptedModel
from xprops.errors import XPropsError, format_list
from xprops.progress import iter_chunks_with_progress
from xprops.protocols import InferenceMapper
from xprops.records import Example, Text
from xprops.seeding import derive_seed, get_global_seed

log = logging.getLogger(__name__)

PREVIEW_SAMPLE_COUNT = 5
TOKENIZATION_CHUNK_SIZE = 2048
TOKEN_COUNT_CACHE_CHUNK_SIZE = 50_000


class CorpusDataModule[Record: (Text, Example)](LightningDataModule):
    group_by_length: ClassVar[bool] = False
    cpu_micro_batch_tokens: ClassVar[int] = 1024
    cacheable: ClassVar[bool] = False  # True if `read` depends only on instance attributes and `readers`
    temperature = 1.0
    multiline = False
    prompted_model: PromptedModel

    def __init__(
        self,
        batch_tokens: int = 2048,
        eval_batch_tokens: int = 8192,
        split_seed: int = 0,
        max_train: int | None = None,
        max_validation: int | None = None,
        max_test: int | None = None,
    ) -> None:
        """Reads a corpus and batches it by token count.

        Args:
            batch_tokens: Approximate token count per optimizer step, over all ranks and accumulated batches.
            eval_batch_tokens: Approximate token count per evaluation batch on each rank.
            split_seed: Seed for splitting and subsampling, which are independent of the training seed.
            max_train: Maximum number of training examples per author or task.
            max_validation: Maximum number of validation examples per author or task.
            max_test: Maximum number of test examples per author or task.
        """
        super().__init__()
        for parameter, value in (("batch_tokens", batch_tokens), ("eval_batch_tokens", eval_batch_tokens)):
            if value < 1:
                raise XPropsError(f"--data.{parameter} must be at least 1, got {value}.")
        self.batch_tokens = batch_tokens
        self.eval_batch_tokens = eval_batch_tokens
        self.split_seed = split_seed
        self.max_examples_by_split = {"train": max_train, "validation": max_validation, "test": max_test}

    def read(self) -> Corpus[Record]:
        """Read the complete corpus. Subclasses implement this; the base class subsamples and caches the result."""
        raise NotImplementedError

    @cached_property
    def cache(self) -> CorpusCache[Record]:
        return CorpusCache(build_corpus_key(self))

    @cached_property
    def corpus(self) -> Corpus[Record]:
        return self.cache.load_or_read(self._read_and_subsample)

    @property
    def splits(self) -> dict[str, list[Record]]:
        return self.corpus.splits

    @cached_property
    def hashes(self) -> dict[str, str]:
        return self.corpus.hashes

    def build_preview(self) -> dict[str, Any]:
        """Return the JSON output of the `preview` command: counts, notes and sample records."""
        records = [record for split in SPLITS for record in self.splits[split]]
        records_by_group = group_records(records)
        samples_per_group = math.ceil(PREVIEW_SAMPLE_COUNT / max(1, len(records_by_group)))
        samples = [
            record for group_members in records_by_group.values() for record in group_members[:samples_per_group]
        ]
        return {
            "examples": self._count_input_records(records),
            "groups": {
                group: self._count_input_records(group_members) for group, group_members in records_by_group.items()
            },
            "dropped": dict(+self.corpus.dropped),
            "splits": {split: len(self.splits[split]) for split in SPLITS},
            "notes": self.corpus.notes,
            "samples": [record.output_fields for record in samples[:PREVIEW_SAMPLE_COUNT]],
        }

    def validate_corpus(self) -> None:
        """Log the corpus statistics, and raise `XPropsError` if a split is empty. Does not require a model."""
        split_sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS)
        dropped_summary = format_list(f"{count:,} {reason}" for reason, count in (+self.corpus.dropped).most_common())
        for line in (f"Read {split_sizes} examples. Dropped: {dropped_summary}.", *self.corpus.notes):
            log.info("%s", line)
        for split in SPLITS:
            if not self.splits[split]:
                raise XPropsError(
                    f"The {split} split is empty ({split_sizes}; dropped: {dropped_summary})."
                    " Pass a larger corpus with --data.path."
                )

    def set_model(self, model: PromptedModel) -> None:
        self.prompted_model = model

    def prepare_records(self, map_inference: InferenceMapper) -> None:
        """Run the preprocessing stages that require the model on its device. The default is a no-op."""

    def get_records(self, split: str) -> Sequence[Record]:
        """Return a split's records as the model receives them, after `prepare_records`."""
        return self.splits[split]

    def get_token_counts(self, split: str) -> np.ndarray:
        """Tokenize a split. Results are cached in chunks, so an interrupted count resumes.

        Returns:
            The values of `PromptedModel.count_tokens`, with shape (record_count, field_count). Column 0 counts toward
            `batch_tokens`, and column 1 is the target length.
        """
        records = self.splits[split]
        cache_key = self.cache.input_fingerprint and build_token_count_key(self.prompted_model)

        def count_tokens(start_index: int) -> list[list[int]]:
            chunk_records = records[start_index : start_index + TOKEN_COUNT_CACHE_CHUNK_SIZE]
            batches = iter_chunks_with_progress(chunk_records, TOKENIZATION_CHUNK_SIZE)
            return np.concatenate([np.array(self.prompted_model.count_tokens(batch)) for batch in batches]).T.tolist()

        chunk_starts = range(0, len(records), TOKEN_COUNT_CACHE_CHUNK_SIZE)
        description = f"Counting the {split} split's tokens" if len(chunk_starts) > 1 else None
        chunk_token_counts = []
        for (start_index,) in iter_chunks_with_progress(chunk_starts, 1, description):
            if cache_key:
                entry_name = ["token_counts", split, start_index, len(records), cache_key]
                columns = self.cache.get_or_compute(entry_name, partial(count_tokens, start_index))
            else:
                columns = count_tokens(start_index)
            chunk_token_counts.append(np.array(columns).T)
        return np.concatenate(chunk_token_counts)

    def exclude_records(self, split: str, is_excluded: Sequence[bool], reason: str) -> None:
        """Remove records from a split, before any loader is built. `hashes` still describes the unfiltered corpus.

        Args:
            split: The split's name.
            is_excluded: One flag per record of the split.
            reason: The key of `corpus.dropped` that counts the removed records.
        """
        records = self.splits[split]
        self.splits[split] = [record for record, excluded in zip(records, is_excluded, strict=True) if not excluded]
        self.corpus.dropped[reason] += sum(is_excluded)
        self.cache = CorpusCache(None)  # Cached token counts and keywords describe the unfiltered split.

    def train_dataloader(self) -> MicroBatchLoader:
        trainer = self.trainer
        assert trainer is not None
        token_counts = self.get_token_counts("train")
        groups = [record.group for record in self.splits["train"]] if self.temperature != 1 else []
        sampler = TokenBudgetBatchSampler(
            token_counts[:, 0], self.batch_tokens, get_global_seed(), self.group_by_length, groups, self.temperature
        )
        return MicroBatchLoader(
            partial(self.get_records, "train"),
            token_counts[:, 1],
            sampler,
            trainer.global_rank,
            trainer.world_size,
            trainer.accumulate_grad_batches,
            lambda: trainer.global_step,
        )

    def val_dataloader(self) -> MicroBatchLoader:
        return self._build_eval_loader("validation")

    def test_dataloader(self) -> MicroBatchLoader:
        return self._build_eval_loader("test")

    def predict_dataloader(self) -> MicroBatchLoader:
        return self._build_eval_loader("test")

    def _build_eval_loader(self, split: str) -> MicroBatchLoader:
        trainer = self.trainer
        assert trainer is not None
        token_counts = self.get_token_counts(split)
        sampler = TokenBudgetBatchSampler(
            token_counts[:, 0], self.eval_batch_tokens * trainer.world_size, group_by_length=self.group_by_length
        )
        return MicroBatchLoader(
            partial(self.get_records, split), token_counts[:, 1], sampler, trainer.global_rank, trainer.world_size
        )

    def _read_and_subsample(self) -> Corpus[Record]:
        corpus = self.read()

        def count_input_records() -> int:
            return self._count_input_records(list(chain.from_iterable(corpus.splits.values())))

        for split, max_count in self.max_examples_by_split.items():
            if max_count is not None:
                previous_count = count_input_records()
                corpus.splits[split] = self._subsample_per_group(corpus.splits[split], max_count)
                corpus.dropped += Counter({f"over max_{split}": previous_count - count_input_records()})
        return corpus

    def _count_input_records(self, records: list[Record]) -> int:
        """Return the number of input records that produced `records`, in the same unit as `Corpus.dropped`."""
        return len(records)

    def _subsample_per_group(self, records: list[Record], max_count: int) -> list[Record]:
        """Sample up to `max_count` records per group. Samples for increasing `max_count` are nested."""
        sampled_records = []
        for group_members in group_records(records).values():
            if len(group_members) > max_count:
                sampled_records += self._sort_for_sampling(group_members)[:max_count]
            else:
                sampled_records += group_members
        return sampled_records

    def _sort_for_sampling(self, records: list[Record]) -> list[Record]:
        return sorted(records, key=lambda record: derive_seed(self.split_seed, "cap", record.identity_key))
