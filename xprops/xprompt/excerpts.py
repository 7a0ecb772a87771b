"""Truncation of long texts, for prompts that cannot contain a whole document."""

import re
from collections.abc import Sequence
from dataclasses import replace

from xprops.backbone.causal import CausalBackbone
from xprops.records import Text

MAX_FEW_SHOT_TOKENS = 2048
SEPARATOR_TOKENS = 8
# Half of the context length is reserved for the target text and its prompt, and 1/8 for the template.
FEW_SHOT_CONTEXT_FRACTION = 3 / 8

_LAST_WORD_PATTERN = re.compile(r"\s+\S{0,40}\Z")


def truncate_text(text: str, max_characters: int) -> str:
    """Truncate `text` to `max_characters`, at a word boundary if there is one within 40 characters of the limit."""
    if len(text) <= max_characters:
        return text
    return _LAST_WORD_PATTERN.sub("", text[: max_characters + 1])[:max_characters]


def truncate_to_tokens(texts: Sequence[str], max_tokens: int, backbone: CausalBackbone) -> list[str]:
    """Truncate each text to at most `max_tokens` tokens."""
    excerpts = list(texts)
    pending_indices = list(range(len(texts)))
    while pending_indices:
        id_lists = backbone.tokenizer.encode([excerpts[index] for index in pending_indices])
        token_counts = dict(zip(pending_indices, map(len, id_lists), strict=True))
        pending_indices = [index for index in pending_indices if token_counts[index] > max_tokens and excerpts[index]]
        for index in pending_indices:
            excerpts[index] = truncate_text(excerpts[index], len(excerpts[index]) * max_tokens // token_counts[index])
    return excerpts


def truncate_few_shot_texts(texts: Sequence[Text], shots: int, backbone: CausalBackbone) -> list[Text]:
    """Truncate each text so that any `shots` of them fit in a prompt, with a separator after each."""
    token_budget = MAX_FEW_SHOT_TOKENS
    if backbone.max_position_embeddings:
        token_budget = min(token_budget, int(FEW_SHOT_CONTEXT_FRACTION * backbone.max_position_embeddings))
    excerpts = truncate_to_tokens(
        [text.text for text in texts], max(1, token_budget // shots - SEPARATOR_TOKENS), backbone
    )
    return [replace(text, text=excerpt) for text, excerpt in zip(texts, excerpts, strict=True)]
