"""The stemmer of ROUGE and METEOR."""

from functools import cache, lru_cache
from types import SimpleNamespace

lazy from nltk.stem.porter import PorterStemmer

MAX_CACHED_WORDS = 2**17


@cache
def get_stemmer() -> SimpleNamespace:
    """Return an object with the `stem` method of nltk's Porter stemmer, memoized: it dominates ROUGE's run time."""
    return SimpleNamespace(stem=lru_cache(MAX_CACHED_WORDS)(PorterStemmer().stem))
