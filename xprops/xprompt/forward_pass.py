"""X-Prompt's differentiable forward pass, tokenized in advance."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from xprops.backbone.base import SequenceScores
from xprops.backbone.devices import copy_to_device
from xprops.base_model import ForwardPass
from xprops.records import Text
from xprops.xprompt.prompts import Prompt
from xprops.xprompt.words import remove_kv_prefixes

if TYPE_CHECKING:
    from xprops.xprompt.model import XPrompt


class RewriteExample(NamedTuple):
    """An additional example, whose `nll` is added to that of the batch's text at `text_index`."""

    text_index: int
    prompt: Prompt
    target: str


def prepare_forward_pass(
    model: XPrompt, prompts: Sequence[Prompt], texts: Sequence[str | Text], rewrites: Sequence[RewriteExample]
) -> ForwardPass:
    """Tokenize each text after its prompt, and return the function that scores them.

    A text whose word has a KV prefix is also scored without it. That auxiliary score changes only the gradient of
    `nll`, and is the only gradient source for the word's embedding, which thus matches a run without prefixes. A
    rewrite example is scored once, so it trains the KV prefix if there is one, and otherwise the embedding.
    """
    prefixed_indices = [index for index, prompt in enumerate(prompts) if model.words.uses_kv_prefix(prompt)]
    auxiliary_prompts = [remove_kv_prefixes(prompts[index]) for index in prefixed_indices]
    examples, words = model.encode_examples(
        [*prompts, *auxiliary_prompts, *(rewrite.prompt for rewrite in rewrites)],
        [*texts, *(texts[index] for index in prefixed_indices), *(rewrite.target for rewrite in rewrites)],
    )

    def compute_scores() -> SequenceScores:
        _, word_embeddings = model.words(words)
        # One backbone call, since sharding strategies require the same call count on every rank.
        scores = model.backbone(examples, word_embeddings)
        nll, auxiliary_nll, rewrite_nll = scores.nll.split([len(texts), len(prefixed_indices), len(rewrites)])
        if rewrites:
            nll = _add_at_indices(nll, [rewrite.text_index for rewrite in rewrites], rewrite_nll)
        if prefixed_indices:
            nll = _add_at_indices(nll, prefixed_indices, auxiliary_nll - auxiliary_nll.detach())
        return SequenceScores(nll, scores.num_correct[: len(texts)], scores.num_tokens[: len(texts)])

    return compute_scores


def _add_at_indices(tensor: Tensor, indices: list[int], values: Tensor) -> Tensor:
    return tensor.index_add(0, copy_to_device(indices, tensor.device), values)
