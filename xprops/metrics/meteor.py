"""METEOR, computed with nltk. Synonym matching requires a separate installation of WordNet."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

lazy import nltk
lazy from nltk.translate.meteor_score import meteor_score

from xprops.metrics.aggregation import Statistics
from xprops.metrics.segmentation import split_words_and_punctuation
from xprops.metrics.stemming import get_stemmer

WORDNET_INSTALL_HINT = "run `python -m nltk.downloader wordnet`"


def has_wordnet() -> bool:
    try:
        nltk.corpus.wordnet.ensure_loaded()
    except LookupError:
        return False
    return True


def compute_meteor_statistics(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> list[Statistics]:
    """Return each output's METEOR score against its best reference."""
    memoized_wordnet = SimpleNamespace(synsets=cache(nltk.corpus.wordnet.synsets))
    statistics = []
    for output, targets in zip(outputs, references, strict=True):
        output_words, *target_words = map(split_words_and_punctuation, (output, *targets))
        score = meteor_score(target_words, output_words, stemmer=get_stemmer(), wordnet=memoized_wordnet)
        statistics.append({"meteor": [score]})
    return statistics
