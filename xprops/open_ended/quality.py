"""Fluency, repetition and copy metrics, which detect degenerate samples with a high style classifier score."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import torch

from xprops.backbone.causal import CausalBackbone
from xprops.backbone.tokens import TokenizedExample
from xprops.metrics.segmentation import split_words

REPETITION_NGRAM_SIZE = 3
COPY_NGRAM_SIZE = 8
MIN_COPY_WORDS = 4  # shorter texts, such as "Thank you!", coincide by chance

type Ngram = tuple[str, ...]


def compute_repetition(texts: Sequence[str]) -> float:
    """Return the mean fraction of a text's word trigrams that repeat an earlier trigram of that text."""
    ngram_lists = [_list_ngrams(text, REPETITION_NGRAM_SIZE) for text in texts]
    return fmean(1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0 for ngrams in ngram_lists)


def compute_overlap(texts: Sequence[str]) -> float:
    """Return the mean fraction of a text's distinct word trigrams that also occur in another of `texts`."""
    ngram_sets = [set(_list_ngrams(text, REPETITION_NGRAM_SIZE)) for text in texts]
    text_counts = Counter(ngram for ngrams in ngram_sets for ngram in ngrams)
    return fmean(fmean(text_counts[ngram] > 1 for ngram in ngrams) if ngrams else 0.0 for ngrams in ngram_sets)


def detect_copies(texts: Sequence[str], train_texts: Iterable[str]) -> list[bool]:
    """Return whether each text shares COPY_NGRAM_SIZE consecutive words with a training text, or all of its words.

    Case and punctuation are ignored. Only the n-grams of `texts` are stored in memory.
    """
    span_sets = [_get_copy_spans(text) for text in texts]
    candidate_spans = set().union(*span_sets)
    copied_spans: set[Ngram] = set()
    for train_text in train_texts:
        copied_spans |= _get_copy_spans(train_text) & candidate_spans
    return [not spans.isdisjoint(copied_spans) for spans in span_sets]


class FluencyScorer:
    """Scores texts under a causal model, with no prompt and no chat template."""

    def __init__(self, backbone: CausalBackbone, device: torch.device) -> None:
        self.backbone = backbone
        self.device = device

    def compute_perplexity(self, texts: Sequence[str]) -> float | None:
        """Return the token-weighted perplexity of `texts`, truncated to the context length. None if all are empty."""
        self.backbone.to(self.device)  # deferred, so that generation can use the device memory
        max_length = self.backbone.max_position_embeddings or None
        examples = [
            TokenizedExample([self.backbone.bos_token_id], token_ids[:max_length])
            for token_ids in self.backbone.tokenizer.encode(texts)
            if token_ids
        ]
        if not examples:
            return None
        scores = self.backbone.score_in_batches(examples)
        return math.exp(scores.nll.sum() / scores.num_tokens.sum())


def _list_ngrams(text: str, ngram_size: int) -> list[Ngram]:
    words = split_words(text.casefold())
    return [tuple(words[start_index : start_index + ngram_size]) for start_index in range(len(words) - ngram_size + 1)]


def _get_copy_spans(text: str) -> set[Ngram]:
    words = tuple(split_words(text.casefold()))
    if len(words) >= COPY_NGRAM_SIZE:
        return set(_list_ngrams(text, COPY_NGRAM_SIZE))
    return {words} if len(words) >= MIN_COPY_WORDS else set()
