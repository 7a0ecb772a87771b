"""Search for the vocabulary tokens whose embeddings are most similar to imaginary words'."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import normalize

from xprops.backbone.causal import CausalBackbone

WORDS_PER_CHUNK = 128  # bounds the memory of the similarity matrix


@torch.no_grad()
def find_nearest_tokens(
    backbone: CausalBackbone, word_embeddings: Sequence[Tensor], count: int
) -> list[list[tuple[str, float]]]:
    """Rank tokens by the cosine similarity of mean-centered embeddings. The vocabulary is normalized only once.

    Args:
        backbone: Provides the vocabulary and its embeddings.
        word_embeddings: One tensor per word, (word_length, embedding_size). Its rows are averaged.
        count: The number of tokens to return for each word.

    Returns:
        For each word, (token text, cosine similarity) tuples in descending order, without special tokens.
    """
    token_strings = backbone.tokenizer.token_strings[: backbone.vocab_size]
    token_ids = [token_id for token_id, token_string in enumerate(token_strings) if token_string]
    vocab_embeddings = backbone.embed_tokens(torch.arange(len(token_strings), device=backbone.device)).float()
    mean_embedding = vocab_embeddings.mean(0)
    vocab_embeddings = normalize(vocab_embeddings[token_ids] - mean_embedding)
    nearest_tokens = []
    for chunk in batched(word_embeddings, WORDS_PER_CHUNK, strict=False):
        queries = normalize(torch.stack([embedding.mean(0) for embedding in chunk]) - mean_embedding)
        top_similarities, top_indices = (queries @ vocab_embeddings.T).topk(min(max(count, 0), len(token_ids)))
        for indices, similarities in zip(top_indices.tolist(), top_similarities.tolist(), strict=True):
            top_strings = [token_strings[token_ids[index]] for index in indices]
            nearest_tokens.append(list(zip(top_strings, similarities, strict=True)))
    return nearest_tokens
