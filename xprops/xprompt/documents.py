"""Multiline texts: their default generation limit, and their format as k-shot examples."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace

from xprops.backbone.base import Backbone
from xprops.backbone.decoding import DEFAULT_MAX_TOKENS
from xprops.records import Text

LONGEST_TEXT_CANDIDATES = 100
LENGTH_MARGIN = 1.5  # a sample may be longer than every training text
EXAMPLE_SEPARATOR = "\n\n=====\n"


def estimate_max_tokens(backbone: Backbone, texts: Sequence[Text]) -> int:
    """Return a `decoding.max_tokens` that covers a whole document, capped at half of the context length.

    Args:
        backbone: Provides the tokenizer and the context length.
        texts: The training texts, of which several may be chunks of one document.
    """
    longest_texts = heapq.nlargest(
        LONGEST_TEXT_CANDIDATES, (text.text for text in texts), key=lambda text: len(text.encode())
    )
    max_length = max(map(len, backbone.tokenizer.encode(longest_texts)), default=0)
    chunks_per_document = len(texts) / max(1, sum(not text.is_continued for text in texts))
    max_tokens = max(DEFAULT_MAX_TOKENS, math.ceil(LENGTH_MARGIN * max_length * chunks_per_document))
    if backbone.max_position_embeddings:
        return min(max_tokens, backbone.max_position_embeddings // 2)
    return max_tokens


def append_example_separators(texts: Sequence[Text]) -> list[Text]:
    """End each text in a separator line, since a newline does not delimit multiline k-shot examples."""
    return [replace(text, text=text.text + EXAMPLE_SEPARATOR) for text in texts]
