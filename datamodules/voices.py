"""The base class of the X-Prompt DataModules: texts by author, and their keywords."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, overload

from datamodules.base import CorpusDataModule
from datamodules.caching.keyword_files import KeywordCache, KeywordFile
from datamodules.corpus import SPLITS
from datamodules.keyword_stage import get_or_extract_required_keywords, look_up_keywords
from datamodules.readers.cleaning import collapse_whitespace
from datamodules.substitute_stage import get_or_find_substitutes
from xprops import distributed
from xprops.backbone.causal import CausalBackbone
from xprops.errors import XPropsError
from xprops.protocols import InferenceMapper
from xprops.records import Text
from xprops.seeding import get_global_seed
from xprops.xprompt.excerpts import truncate_text
from xprops.xprompt.keywords import KeywordConfig
from xprops.xprompt.rewriting.substitutes import Substitute

log = logging.getLogger(__name__)

# Extraction and ranking process each text four times, so a multiline text is truncated to this length to limit cost.
KEYWORD_EXCERPT_CHARACTERS = 280


@dataclass
class KeywordedTexts(Sequence[Text]):
    """A sequence that attaches a text's keyword on access, since copying millions of texts would delay startup."""

    texts: list[Text]
    keywords: list[str | None]

    def __len__(self) -> int:
        return len(self.texts)

    @overload
    def __getitem__(self, index: int) -> Text: ...

    @overload
    def __getitem__(self, index: slice) -> KeywordedTexts: ...

    def __getitem__(self, index: int | slice) -> Text | KeywordedTexts:
        if isinstance(index, slice):
            return KeywordedTexts(self.texts[index], self.keywords[index])
        return replace(self.texts[index], keyword=self.keywords[index])

    def iter_with_keywords(self) -> Iterator[tuple[Text, str | None]]:
        return zip(self.texts, self.keywords, strict=True)


class VoicesDataModule(CorpusDataModule[Text]):
    cpu_micro_batch_tokens = 512  # prompt tokens are not counted
    _records_by_split: Mapping[str, Sequence[Text]] | None = None
    _prepared_schedule: tuple[int, int] | None = None  # the step count and seed that `_records_by_split` covers

    def __init__(
        self,
        keywords: KeywordConfig | None = KeywordConfig(),  # noqa: B008 (never mutated)
        keyword_file: str | None = None,
        ood: bool = True,
        min_ood: int = 10,
        max_characters: int = 500,
        multiline: bool = False,
        **kwargs: Any,
    ) -> None:
        """A corpus of texts for training imaginary words.

        Args:
            keywords: The keyword extraction config. Null disables extraction, content augmentation and OOD metrics.
            keyword_file: A JSON Lines file to read keywords from and append them to, regardless of the model that
                extracted them. By default, keywords are cached per backbone and config.
            ood: Also compute out-of-distribution (OOD) metrics.
            min_ood: Skip a split's OOD metrics if fewer than `min_ood` texts have a keyword that is unseen in training.
            max_characters: Drop texts with more characters. With `multiline`, split them into chunks instead.
            multiline: Keep each text's paragraphs, and train it to end in EOS instead of a newline.
        """
        super().__init__(**kwargs)
        if max_characters < 1:
            raise XPropsError(f"--data.max_characters must be at least 1, got {max_characters}.")
        self.keywords = keywords
        self.keyword_file = keyword_file
        self.ood = ood
        self.min_ood = min_ood
        self.max_characters = max_characters
        self.multiline = multiline

    def prepare_records(self, map_inference: InferenceMapper) -> None:
        """Run the keyword stage. It runs again only for a `fit` with another step count or seed."""
        step_count = -1
        if self.trainer is not None:
            step_count = self.trainer.max_steps if self.trainer.state.fn == "fit" else 0
        schedule = (step_count, get_global_seed())
        if self._records_by_split is not None and (step_count == 0 or schedule == self._prepared_schedule):
            return
        self._prepared_schedule = schedule
        self._records_by_split = None  # so that an interrupted extraction is repeated
        if self.keywords is None:
            self._records_by_split = self.splits
            return
        backbone = self.prompted_model.backbone
        assert isinstance(backbone, CausalBackbone)
        keywords, _ = self.prepare_keywords(backbone, map_inference, step_count)
        self._records_by_split = self._attach_keywords(iter(keywords))

    def find_substitutes(self, sentences: Sequence[str], map_inference: InferenceMapper) -> list[list[Substitute]]:
        backbone = self.prompted_model.backbone
        assert isinstance(backbone, CausalBackbone)
        return get_or_find_substitutes(sentences, backbone, map_inference)

    def get_records(self, split: str) -> Sequence[Text]:
        """Return the texts of `split`. A text has a keyword if the run trains on it or uses it for OOD metrics."""
        assert self._records_by_split is not None, "prepare_records has not run"
        return self._records_by_split[split]

    def prepare_keywords(
        self,
        backbone: CausalBackbone,
        map_inference: InferenceMapper = distributed.map_across_ranks,
        step_count: int = -1,
    ) -> tuple[list[str | None], Path]:
        """Load or extract the keywords of the training split and, if `ood` is set, of the held-out splits.

        Args:
            backbone: The model that extracts missing keywords.
            map_inference: Distributes the extraction across ranks.
            step_count: Skip training texts that affect neither these steps nor the OOD metrics. -1 skips no text.

        Returns:
            Each text's keyword or None, in split order, and the path of the keyword file.
        """
        config = self.keywords or KeywordConfig()
        if self.keyword_file:
            keyword_file = KeywordFile(Path(self.keyword_file).expanduser())
        else:
            keyword_file = KeywordCache.for_backbone(backbone, config)
        records = [record for split in (SPLITS if self.ood else ["train"]) for record in self.splits[split]]
        texts = [record.text for record in records]
        if self.multiline:
            texts = [collapse_whitespace(truncate_text(text, KEYWORD_EXCERPT_CHARACTERS)) for text in texts]
        keywords = look_up_keywords(texts, keyword_file, self.cache)
        if not all(distributed.all_gather_object(keywords is not None)):  # All ranks must extract together.
            author_texts = [(record.author, text) for record, text in zip(records, texts, strict=True)]
            train_count = len(self.splits["train"])
            keywords_by_text = get_or_extract_required_keywords(
                author_texts[:train_count],
                self._get_sampled_indices(step_count),
                author_texts[train_count:],
                backbone,
                config,
                keyword_file,
                map_inference,
            )
            keywords = [keywords_by_text.get(text) for text in texts]
            if skipped_count := sum(text not in keywords_by_text for text in texts):
                log.info("This run does not require the keywords of %s training texts.", f"{skipped_count:,}")
            if self.cache.input_fingerprint and distributed.get_rank() == 0:
                look_up_keywords(texts, keyword_file, self.cache)  # caches the lookup for the next run
        assert keywords is not None
        keyword_count = len(keywords) - keywords.count(None)
        log.info("%s of %s texts have a keyword in %s.", f"{keyword_count:,}", f"{len(texts):,}", keyword_file.path)
        return keywords, keyword_file.path

    def _get_sampled_indices(self, step_count: int) -> Iterable[int]:
        """Return the indices of the training texts in the first `step_count` steps, or all for a negative count."""
        if step_count < 0:
            return range(len(self.splits["train"]))
        batches = self.train_dataloader().batches.build_epoch(0) if step_count else []  # an epoch has every text
        return [index for batch in batches[:step_count] for index in batch.tolist()]

    def _attach_keywords(self, keywords: Iterator[str | None]) -> Mapping[str, Sequence[Text]]:
        records_by_split = {
            split: KeywordedTexts(self.splits[split], list(islice(keywords, len(self.splits[split]))))
            for split in SPLITS
        }
        train_records = records_by_split["train"]
        if not self.ood:
            return {**self.splits, "train": train_records}
        train_keywords = {
            (text.author, keyword.casefold()) for text, keyword in train_records.iter_with_keywords() if keyword
        }
        held_out_records = {
            split: self._mask_seen_keywords(split, records_by_split[split], train_keywords)
            for split in ("validation", "test")
        }
        return {"train": train_records, **held_out_records}

    def _mask_seen_keywords(
        self, split: str, records: KeywordedTexts, train_keywords: set[tuple[str, str]]
    ) -> Sequence[Text]:
        """Replace with None each keyword that occurs in the same author's training texts."""
        unseen_keywords = [
            None if keyword and (text.author, keyword.casefold()) in train_keywords else keyword
            for text, keyword in records.iter_with_keywords()
        ]
        no_keyword_count = records.keywords.count(None)
        ood_count = len(records) - unseen_keywords.count(None)
        seen_count = len(records) - no_keyword_count - ood_count
        log.info(
            "OOD %s: %d of %d texts (%d have no keyword, %d have a keyword from their author's training texts).",
            split,
            ood_count,
            len(records),
            no_keyword_count,
            seen_count,
        )
        if ood_count < self.min_ood:
            log.warning(
                "Skipping OOD metrics: the %s split has %d OOD texts, fewer than --data.min_ood=%d.",
                split,
                ood_count,
                self.min_ood,
            )
            return records.texts
        return KeywordedTexts(records.texts, unseen_keywords)
