"""Initialization of the KV prefixes of imaginary words, and their scores in an export."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from random import Random
from statistics import geometric_mean

import torch
from torch import Tensor

from xprops.backbone.causal import CausalBackbone
from xprops.export import ModelExport
from xprops.xprompt.prefix_distillation import distill_prefix

log = logging.getLogger(__name__)

MAX_INITIALIZATION_TEXTS = 1000
# Keys of a word's entry in the manifest.
LENGTH_KEY = "kv_prefix_length"
PERPLEXITY_KEY = "test_perplexity"

type WordPerplexities = dict[str, float]  # ID test perplexities, under "with_prefix" and "embedding_only"


@torch.no_grad()
def compute_initial_prefix(
    backbone: CausalBackbone, texts: Sequence[str], length: int, seed: int, distillation_tokens: int
) -> Tensor:
    """Return a KV prefix that approximates the effect of an author's texts in the prompt.

    The distillation starts from the backbone's KV cache over tokens of the texts. A KV cache can be decoded back to its
    tokens, so these are sampled independently: no position of the prefix starts from a span of a text.

    Args:
        backbone: The frozen model.
        texts: The author's training texts.
        length: The number of prefix tokens.
        seed: Seeds the sampling.
        distillation_tokens: The number of tokens of `texts` to distill. 0 returns the KV cache unchanged.

    Returns:
        Float32, (length, num_layers, 2, num_key_value_heads, head_dim).
    """
    backbone.validate_sequence_length(1 + length, f"A KV prefix of model.kv_prefix_length={length} after BOS")
    rng = Random(seed)
    sampled_texts = rng.sample(texts, min(len(texts), MAX_INITIALIZATION_TEXTS))
    text_ids = backbone.encode_targets([text + "\n" for text in sampled_texts])
    token_ids = sorted(chain.from_iterable(text_ids))
    start_ids = [backbone.bos_token_id, *rng.choices(token_ids, k=length)]
    return distill_prefix(backbone, start_ids, text_ids, distillation_tokens, seed).float().cpu()


def record_perplexities(export: ModelExport, metrics: Mapping[str, float]) -> None:
    """Store in `export` the test perplexities of each word that has a KV prefix and was tested."""
    for entry in export.config["words"]:
        author = entry["author"]
        if LENGTH_KEY in entry and f"test/id/embedding_only/ppl/{author}" in metrics:
            entry[PERPLEXITY_KEY] = {
                "with_prefix": metrics[f"test/id/ppl/{author}"],
                "embedding_only": metrics[f"test/id/embedding_only/ppl/{author}"],
            }


def log_omitted_prefixes(perplexities: Collection[WordPerplexities]) -> None:
    """Report that a baked model lacks the KV prefixes, with the geometric means of the words' test perplexities."""
    log.warning("A baked model has the words' embeddings without their KV prefixes, which only xprops can apply.")
    if perplexities:
        log.warning(
            "ID test perplexity is %.1f for the baked words, and %.1f with their prefixes.",
            geometric_mean(perplexity["embedding_only"] for perplexity in perplexities),
            geometric_mean(perplexity["with_prefix"] for perplexity in perplexities),
        )
