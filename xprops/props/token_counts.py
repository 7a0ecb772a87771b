"""Counts the tokens of examples, and detects text that is lost to truncation or tokenization."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xprops.backbone.base import Backbone
from xprops.props.method import Method
from xprops.records import Example

log = logging.getLogger(__name__)

# A source that loses more of its characters is severely lossy. An article that loses its newlines stays below this.
MAX_LOST_SOURCE_FRACTION = 0.05


class TokenCounts(NamedTuple):
    """An example's token counts, and flags (0 or 1) for text that is lost in tokenization.

    Args:
        tokens: The number of source and target tokens, after truncation.
        target_tokens: The number of target tokens, including EOS.
        source_truncated: The source is truncated.
        target_truncated: The target is truncated.
        condition_truncated: A condition is truncated.
        target_lossy: The target changes in a round trip through the tokenizer.
        source_lossy: The source changes in that round trip.
        source_severely_lossy: The source loses more than MAX_LOST_SOURCE_FRACTION of its characters.
    """

    tokens: int
    target_tokens: int
    source_truncated: int
    target_truncated: int
    condition_truncated: int
    target_lossy: int
    source_lossy: int
    source_severely_lossy: int


@dataclass(frozen=True)
class TokenCounter:
    """Counts tokens as `AdaptedModel` tokenizes them.

    Args:
        backbone: Provides the tokenizer.
        method: Determines the source text and the token limit of a condition.
        max_source_tokens: The length at which sources are truncated.
        max_target_tokens: The length at which targets are truncated.
    """

    backbone: Backbone
    method: Method
    max_source_tokens: int
    max_target_tokens: int

    def count_tokens(self, records: Sequence[Example]) -> list[TokenCounts]:
        """Return the `TokenCounts` of each record."""
        tokenizer = self.backbone.tokenizer
        source_texts = [self.method.source_of(record) for record in records]
        target_texts = [record.target for record in records]
        sources = tokenizer.encode(source_texts)
        targets = self.backbone.encode_targets(target_texts)
        is_source_lossy = tokenizer.find_lossy(source_texts, sources)
        is_target_lossy = tokenizer.find_lossy(target_texts, targets)
        lossy_ids_by_index = {index: sources[index] for index, is_lossy in enumerate(is_source_lossy) if is_lossy}
        severely_lossy_indices = self._find_severely_lossy_indices(records, lossy_ids_by_index)
        truncated_conditions = self._find_truncated_conditions(records)

        token_counts: list[TokenCounts] = []
        for index, (record, source_ids, target_ids) in enumerate(zip(records, sources, targets, strict=True)):
            target_length = min(len(target_ids), self.max_target_tokens) + 1
            counts = TokenCounts(
                tokens=min(len(source_ids), self.max_source_tokens) + target_length,
                target_tokens=target_length,
                source_truncated=len(source_ids) > self.max_source_tokens,
                target_truncated=len(target_ids) > self.max_target_tokens,
                condition_truncated=not truncated_conditions.isdisjoint(record.conditions.values()),
                target_lossy=is_target_lossy[index],
                source_lossy=is_source_lossy[index],
                source_severely_lossy=index in severely_lossy_indices,
            )
            token_counts.append(counts)
        return token_counts

    def warn_about_lost_source_text(self, examples: Sequence[Example]) -> None:
        """Log a warning if sources are truncated, and another if they are severely lossy."""
        token_counts = self.count_tokens(examples)
        num_truncated = sum(counts.source_truncated for counts in token_counts)
        if num_truncated:
            log.warning(
                "%d of %d sources are truncated at max_source_tokens=%d, as in training.",
                num_truncated,
                len(examples),
                self.max_source_tokens,
            )
        num_lossy = sum(counts.source_severely_lossy for counts in token_counts)
        if num_lossy:
            log.warning("%d of %d sources have characters that the tokenizer discards.", num_lossy, len(examples))

    def _find_truncated_conditions(self, records: Sequence[Example]) -> set[str]:
        token_limit = self.method.condition_token_limit
        if not token_limit:
            return set()
        texts = list({text for record in records for text in record.conditions.values()})
        encoded_texts = zip(texts, self.backbone.tokenizer.encode(texts), strict=True)
        return {text for text, token_ids in encoded_texts if len(token_ids) > token_limit}

    def _find_severely_lossy_indices(
        self, records: Sequence[Example], ids_by_index: Mapping[int, list[int]]
    ) -> set[int]:
        """Return the keys of `ids_by_index` whose source loses more than MAX_LOST_SOURCE_FRACTION of its text."""
        tokenizer = self.backbone.tokenizer
        texts = []
        sequences = []
        for index, token_ids in ids_by_index.items():
            source = records[index].source
            has_conditions = self.method.source_of(records[index]) != source  # they would dilute the fraction
            texts.append(source)
            sequences.append(tokenizer.encode([source])[0] if has_conditions else token_ids)
        lost_fractions = zip(ids_by_index, tokenizer.compute_lost_fractions(texts, sequences), strict=True)
        return {index for index, fraction in lost_fractions if fraction > MAX_LOST_SOURCE_FRACTION}
