"""KV prefixes of imaginary words, as prefix tokens: tokens that have keys and values in every layer, but no query.

A word's prefix tokens are inserted after the first token of each prompt that contains the word. They occupy positions
like any other token, so packing, shared prompts, length limits and the decoding cache have no special case for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from xprops.backbone.tokens import TokenizedExample

FIRST_PREFIX_TOKEN_ID = -(2**30)  # the token id of row `index` of `key_values` is FIRST_PREFIX_TOKEN_ID - index


@dataclass(frozen=True)
class PrefixedEmbeddings:
    """The embeddings of a batch's words, with their KV prefixes.

    Args:
        embeddings: (num_word_tokens, embedding_dim). Token id `~index` selects row `index`.
        key_values: (num_prefix_tokens, num_layers, 2, num_key_value_heads, head_dim). Keys are after rotary embedding.
            num_layers counts the attention layers that compute their own keys. A layer with fewer or smaller heads
            than the largest uses the leading elements of the last two dimensions.
        prefix_rows: The rows of `key_values` that are still to be inserted, by the first token id of their word.
    """

    embeddings: Tensor
    key_values: Tensor
    prefix_rows: Mapping[int, range]


type WordInputs = Tensor | PrefixedEmbeddings | None


def insert_prefix_tokens(
    examples: Sequence[TokenizedExample], word_inputs: WordInputs
) -> tuple[Sequence[TokenizedExample], WordInputs]:
    """Insert the prefix of each distinct word of a prompt, in order of appearance.

    The prompt's first token stays at position 0, since models use it as an attention sink.

    Returns:
        The examples, and `word_inputs` with empty `prefix_rows`.
    """
    if not (isinstance(word_inputs, PrefixedEmbeddings) and word_inputs.prefix_rows):
        return examples, word_inputs
    prefixed_examples = []
    for example in examples:
        prefix_rows = [
            row for token_id in dict.fromkeys(example.prompt_ids) for row in word_inputs.prefix_rows.get(token_id, ())
        ]
        prefix_ids = [FIRST_PREFIX_TOKEN_ID - row for row in prefix_rows]
        prompt_ids = [*example.prompt_ids[:1], *prefix_ids, *example.prompt_ids[1:]]
        prefixed_examples.append(example._replace(prompt_ids=prompt_ids))
    return prefixed_examples, replace(word_inputs, prefix_rows={})


def remove_prefix_tokens(token_ids: Sequence[int]) -> list[int]:
    return [token_id for token_id in token_ids if token_id > FIRST_PREFIX_TOKEN_ID]


def has_prefix_tokens(token_ids: Sequence[int]) -> bool:
    return min(token_ids, default=0) <= FIRST_PREFIX_TOKEN_ID
