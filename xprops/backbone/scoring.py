"""Per-example target scores, from hidden states or logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xprops.backbone.base import Backbone, SequenceScores
from xprops.backbone.devices import copy_to_device
from xprops.backbone.kernels.chunked_loss import compute_chunked_cross_entropy, compute_cross_entropy
from xprops.backbone.tokens import TokenizedExample


def select_target_positions(
    padded_outputs: Tensor, context_lengths: Sequence[int], examples: Sequence[TokenizedExample]
) -> Tensor:
    """Select the positions that predict target tokens.

    Args:
        padded_outputs: Right-padded model outputs, (batch_size, seq_length, ...).
        context_lengths: The number of decoder tokens before each target.
        examples: The batch.

    Returns:
        (num_target_tokens, ...).
    """
    target_indices: list[int] = []
    for batch_index, (context_length, example) in enumerate(zip(context_lengths, examples, strict=True)):
        start_index = batch_index * padded_outputs.shape[1] + context_length - 1
        target_indices += range(start_index, start_index + len(example.target_ids))
    return padded_outputs.flatten(0, 1).index_select(0, copy_to_device(target_indices, padded_outputs.device))


def score_hidden_states(
    backbone: Backbone, hidden_states: Tensor, examples: Sequence[TokenizedExample]
) -> SequenceScores:
    """Apply `Architecture.output_head` to (num_target_tokens, hidden_size), and score the targets."""
    output_head = backbone.architecture.output_head
    assert output_head is not None
    losses, is_correct = compute_chunked_cross_entropy(
        *output_head.get_linear_inputs(backbone.model, hidden_states),
        _build_labels(examples, backbone.device),
        _get_label_smoothing(backbone),
        output_head.softcap,
    )
    return _sum_by_example(losses, is_correct, examples)


def score_logits(backbone: Backbone, logits: Tensor, examples: Sequence[TokenizedExample]) -> SequenceScores:
    """Score the targets from the model's logits, (num_target_tokens, vocab_size)."""
    labels = _build_labels(examples, backbone.device)
    losses, is_correct, _ = compute_cross_entropy(logits, labels, _get_label_smoothing(backbone))
    return _sum_by_example(losses, is_correct, examples)


def _get_label_smoothing(backbone: Backbone) -> float:
    return backbone.label_smoothing if backbone.training else 0.0


def _build_labels(examples: Sequence[TokenizedExample], device: torch.device) -> Tensor:
    return copy_to_device([token_id for example in examples for token_id in example.target_ids], device)


def _sum_by_example(losses: Tensor, is_correct: Tensor, examples: Sequence[TokenizedExample]) -> SequenceScores:
    num_tokens = torch.tensor([len(example.target_ids) for example in examples])
    example_indices = copy_to_device(torch.repeat_interleave(num_tokens), losses.device)
    zeros = losses.new_zeros(len(examples))
    return SequenceScores(
        zeros.index_add(0, example_indices, losses),
        zeros.index_add(0, example_indices, is_correct.float()),
        copy_to_device(num_tokens, losses.device),
    )
