"""Batching and prefill for generation with a decoder-only backbone."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor

from xprops.backbone import packing
from xprops.backbone.attention_transforms import PaddedBatch, PaddedPrefixAttention, pad_without_prefixes
from xprops.backbone.batching import iter_generation_batches
from xprops.backbone.generation import GenerationLoop
from xprops.backbone.kv_cache import InPlaceCache
from xprops.backbone.kv_prefixes import WordInputs, has_prefix_tokens
from xprops.backbone.tokens import pad
from xprops.backbone.word_embeddings import accept_word_ids, wrap_input_ids

if TYPE_CHECKING:
    from xprops.backbone.causal import CausalBackbone


def generate_batches(
    backbone: CausalBackbone,
    loop: GenerationLoop,
    prompts_by_example: Sequence[list[list[int]]],
    word_embeddings: WordInputs,
) -> None:
    """Run `loop` on all examples; it stores the outputs. A long shared prompt is computed only once.

    Args:
        backbone: The model.
        loop: Generates each batch.
        prompts_by_example: Each example's prompt and, under guidance, its negative prompt. They share a batch.
        word_embeddings: The embeddings of negative token ids.
    """
    token_limit = loop.decoding.token_limit
    common_prefixes = [packing.find_common_prefix(prompts) for prompts in prompts_by_example]
    max_length = max((len(prompt) for prompts in prompts_by_example for prompt in prompts), default=0) + token_limit
    for shared_prompt_ids, example_indices in backbone.group_prompts(common_prefixes, max_length):
        shared_prompt_length = len(shared_prompt_ids)
        suffixes = [
            [prompt[shared_prompt_length:] for prompt in prompts_by_example[index]] for index in example_indices
        ]
        # `iter_generation_batches` reserves the new tokens of one sequence for each example.
        lengths = [
            len(example_suffixes) * (max(map(len, example_suffixes)) + token_limit) - token_limit
            for example_suffixes in suffixes
        ]
        call_generate = partial(_call_generate, backbone, word_embeddings, shared_prompt_length)
        with backbone.prefill_shared_prompt(shared_prompt_ids, word_embeddings):
            for batch in iter_generation_batches(backbone, lengths, loop.decoding):
                batch_suffixes = [suffix for index in batch for suffix in suffixes[index]]
                batch_indices = [example_indices[index] for index in batch for _ in suffixes[index]]
                cache = _prefill_cache(
                    backbone, batch_suffixes, word_embeddings, shared_prompt_length, loop.decoding.beams
                )
                loop.generate_batch(batch_indices, call_generate, _pad_prompts(backbone, batch_suffixes), cache)


def _pad_prompts(backbone: CausalBackbone, prompts: list[list[int]]) -> PaddedBatch:
    """Left-pad the prompts. With packing, their prefix tokens stay in `input_ids`, since they are in the cache."""
    if not backbone.use_packing:
        return pad_without_prefixes(prompts, backbone.device, left=True)
    return PaddedBatch(*pad(prompts, backbone.device, left=True), *pad([[]] * len(prompts), backbone.device))


def _prefill_cache(
    backbone: CausalBackbone,
    prompts: list[list[int]],
    word_embeddings: WordInputs,
    shared_prompt_length: int,
    num_beams: int,
) -> InPlaceCache | None:
    """Run all but each prompt's last token as packed batches, and copy their keys into a left-padded cache."""
    has_uncached_prefixes = not backbone.use_packing and any(map(has_prefix_tokens, prompts))
    if has_uncached_prefixes or not backbone.architecture.supports("in_place_cache"):
        return None
    cache = InPlaceCache()
    sequences = [prompt_ids[:-1] for prompt_ids in prompts]
    if not backbone.use_packing or not any(sequences):
        return cache
    seq_length = max(map(len, sequences))
    for batch in packing.split_into_packs(sequences, packing.MAX_PACKED_TOKENS.get_limit(backbone.device)):
        batch_sequences = [sequences[index] for index in batch]
        if not any(batch_sequences):
            continue
        packed_batch = packing.pack_sequences(batch_sequences)
        packed_layers = backbone.compute_packed_key_values(packed_batch, word_embeddings, shared_prompt_length)
        token_indices = dict(zip(batch, packed_batch.token_indices, strict=True))
        cache.copy_from_packed_cache(packed_layers, token_indices, len(prompts), seq_length)
    if num_beams > 1:
        cache.batch_repeat_interleave(num_beams)
    return cache


def _call_generate(
    backbone: CausalBackbone,
    word_embeddings: WordInputs,
    shared_prompt_length: int,
    generated_ids: Tensor,
    *prompt_tensors: Tensor,
    **kwargs: Any,
) -> Tensor:
    model = backbone.model
    prompts = PaddedBatch(*prompt_tensors)
    input_ids = torch.cat([prompts.input_ids, generated_ids], 1)
    attention_mask = torch.cat([prompts.attention_mask.long(), torch.ones_like(generated_ids)], 1)
    if backbone.architecture.supports("packing"):  # `generate` omits them for some multimodal classes
        kwargs["position_ids"] = shared_prompt_length + (attention_mask.cumsum(1) - 1).clamp(min=0)
    prepare_inputs = model.prepare_inputs_for_generation

    def forward_inputs_embeds(*args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any) -> Any:
        """`generate` requires `inputs_embeds` in this signature, but Gemma 4's takes it through its `**kwargs`."""
        return prepare_inputs(*args, inputs_embeds=inputs_embeds, **kwargs)

    with ExitStack() as exit_stack:
        exit_stack.enter_context(patch.object(model, "prepare_inputs_for_generation", forward_inputs_embeds))
        exit_stack.enter_context(accept_word_ids(model, model.get_input_embeddings(), word_embeddings))
        if prompts.prefix_rows.numel():  # `generate` rejects unknown keywords, so a hook adds the transform
            transform = PaddedPrefixAttention(backbone.spec_by_module, prompts, word_embeddings)
            kwargs["position_ids"] = transform.build_position_ids(attention_mask)
            hook_handle = model.register_forward_pre_hook(
                lambda _, args, inputs: (args, inputs | {"attention_transform": transform}), with_kwargs=True
            )
            exit_stack.enter_context(hook_handle)
        inputs_embeds = wrap_input_ids(input_ids)
        return model.generate(generated_ids, inputs_embeds=inputs_embeds, attention_mask=attention_mask, **kwargs)
