"""Makes a causal model accept the negative token ids of imaginary words.

The model receives `input_ids`, in which a word is token 0, and a hook replaces the output of its embedding layer.
Passing `inputs_embeds` instead would skip the other values that a model derives from the ids, such as Gemma 4's
per-layer embeddings and some families' embedding scale.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from xprops.backbone.kv_prefixes import PrefixedEmbeddings, WordInputs


def insert_word_embeddings(token_embeds: Tensor, input_ids: Tensor, word_embeddings: WordInputs) -> Tensor:
    """Replace the rows of `token_embeds`, (..., embedding_dim), at the negative ids in `input_ids`, (...)."""
    if word_embeddings is None:
        return token_embeds
    if isinstance(word_embeddings, PrefixedEmbeddings):
        word_embeddings = word_embeddings.embeddings
        input_ids = input_ids.clamp(min=-len(word_embeddings))  # a prefix token's embedding is never used
    word_embeds = nn.functional.embedding((~input_ids).clamp(min=0), word_embeddings)
    return torch.where(input_ids[..., None] < 0, word_embeds.to(token_embeds.dtype), token_embeds)


def wrap_input_ids(input_ids: Tensor) -> Tensor:
    """Return `input_ids` in the shape of `inputs_embeds`, which `generate` separates from the generated ids."""
    return input_ids[..., None]


@contextmanager
def accept_word_ids(module: nn.Module, embedding: nn.Module, word_embeddings: WordInputs) -> Iterator[None]:
    """Within this context, `module` takes `inputs_embeds=wrap_input_ids(input_ids)`, whose ids may be negative.

    Args:
        module: The model, or its decoder.
        embedding: The model's input embedding layer.
        word_embeddings: The embeddings of negative token ids.
    """
    input_ids: Tensor | None = None

    def unwrap_input_ids(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        nonlocal input_ids
        wrapped_ids = kwargs.pop("inputs_embeds", None)
        input_ids = None if wrapped_ids is None else wrapped_ids[..., 0]
        return args, kwargs if input_ids is None else kwargs | {"input_ids": input_ids.clamp(min=0)}

    def replace_embeddings(_module: nn.Module, _inputs: Any, token_embeds: Tensor) -> Tensor:
        return token_embeds if input_ids is None else insert_word_embeddings(token_embeds, input_ids, word_embeddings)

    with (
        module.register_forward_pre_hook(unwrap_input_ids, with_kwargs=True),
        embedding.register_forward_hook(replace_embeddings),
    ):
        yield
