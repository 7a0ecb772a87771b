"""Classifier-free guidance: a sequence is decoded in the same batch as a copy of it that has the negative prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from xprops.backbone.decoding import BatchSubsetProcessor, DecodingConfig, GeneratedTokenPenalty, SeededTopPSampler
from xprops.grouping import group_by

GREEDY_CANDIDATE_TOP_P = 0.9  # without this limit, guidance selects tokens that are improbable under both prompts
INITIAL_TOP_K = 256
TOP_K_GROWTH = 16


def build_guided_processors(
    decoding: DecodingConfig, example_indices: Sequence[int], seeds: Sequence[int], num_generated: int
) -> list[LogitsProcessor]:
    """Return the processors that replace `decoding.build_logits_processors` for a batch with negative prompts.

    Args:
        decoding: The config of all examples.
        example_indices: The example of each sequence. An example's second sequence has its negative prompt.
        seeds: One sampling seed per example, or an empty sequence.
        num_generated: The number of tokens that earlier calls of `generate` have added to these sequences.
    """
    batch_indices_by_example = group_by(range(len(example_indices)), example_indices.__getitem__)

    def get_sampling_key(example_index: int) -> tuple[Any, ...]:
        config = decoding.get_sequence_config(example_index)
        sequence_count = len(batch_indices_by_example[example_index])
        return sequence_count, config.top_p, config.temperature, config.repetition_penalty

    processors: list[LogitsProcessor] = []
    for group_indices in group_by(batch_indices_by_example, get_sampling_key).values():
        config = decoding.get_sequence_config(group_indices[0])
        group_seeds = [seeds[index] for index in group_indices] if seeds else []
        positive_indices = [batch_indices_by_example[index][0] for index in group_indices]
        negative_indices = [
            batch_index for index in group_indices for batch_index in batch_indices_by_example[index][1:]
        ]
        group_processors: list[LogitsProcessor]
        if negative_indices:
            group_processors = [GuidedSampler(config, group_seeds, num_generated)]
        else:
            group_processors = config.build_logits_processors(group_seeds, num_generated)
        processors += [
            BatchSubsetProcessor(processor, positive_indices + negative_indices) for processor in group_processors
        ]
    return processors


class GuidedSampler(LogitsProcessor):
    """Selects a token by `log p + (guidance_scale - 1) (log p - log p_negative)`, among the top-p tokens of `p`.

    The first half of the batch has the prompts, and the second half their negative prompts. Both copies of a sequence
    get the same scores, so they generate the same token and finish together.
    """

    def __init__(self, decoding: DecodingConfig, seeds: Sequence[int], num_generated: int) -> None:
        self.decoding = decoding
        self.penalty = GeneratedTokenPenalty(decoding.repetition_penalty, num_generated)
        self.sampler = SeededTopPSampler(1.0, decoding.temperature, seeds) if decoding.top_p else None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        logits, negative_logits = scores.chunk(2)
        input_ids = input_ids[: len(logits)]
        log_ratios = logits - negative_logits  # up to a constant per sequence, which the softmax removes
        if self.decoding.repetition_penalty != 1:
            logits = self.penalty(input_ids, logits)
        if self.decoding.top_p:
            is_candidate = compute_top_p_mask((logits / self.decoding.temperature).softmax(-1), self.decoding.top_p)
        else:
            is_candidate = compute_top_p_mask(logits.softmax(-1), GREEDY_CANDIDATE_TOP_P)
        logits = torch.where(is_candidate, logits + (self.decoding.guidance_scale - 1) * log_ratios, -torch.inf)
        if self.sampler:
            logits = self.sampler(input_ids, logits)
        return logits.repeat(2, 1)


def compute_top_p_mask(probs: Tensor, top_p: float) -> Tensor:
    """Mark the most probable tokens whose mass reaches `top_p`, and their ties. Shapes are (batch_size, vocab_size)."""
    if top_p == 1:
        return probs > 0
    return (probs >= _find_top_p_thresholds(probs, top_p, INITIAL_TOP_K)) & (probs > 0)


def _find_top_p_thresholds(probs: Tensor, top_p: float, top_k: int) -> Tensor:
    """Return the lowest probability in each top-p set, (batch_size, 1). Usually only the `top_k` are sorted."""
    top_probs = probs.topk(min(top_k, probs.shape[1])).values
    is_below_top_p = top_probs.cumsum(-1) < top_p
    thresholds = top_probs.gather(1, is_below_top_p[:, :-1].sum(-1, keepdim=True))
    is_incomplete = is_below_top_p[:, -1]
    if top_k < probs.shape[1] and is_incomplete.any():
        thresholds[is_incomplete] = _find_top_p_thresholds(probs[is_incomplete], top_p, top_k * TOP_K_GROWTH)
    return thresholds
