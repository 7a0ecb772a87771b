"""The output head and cross-entropy, computed in chunks of tokens, so that a batch's logits are never materialized."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from xprops.backbone.devices import DeviceLimit

# Matmul throughput increases with the chunk size; softmax throughput peaks when the chunk fits in the CPU cache.
MAX_LOGIT_BYTES = DeviceLimit(cpu=24_000_000, accelerator=200_000_000)
MAX_SOFTMAX_ELEMENTS = DeviceLimit(cpu=800_000, accelerator=100_000_000)


def compute_chunked_cross_entropy(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    label_smoothing: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Apply the output head, and score each label.

    Args:
        hidden_states: (num_tokens, hidden_size).
        weight: (vocab_size, hidden_size).
        bias: (vocab_size,).
        labels: (num_tokens,).
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        softcap: Replaces each logit by `softcap * tanh(logit / softcap)`.

    Returns:
        The float32 losses, and whether each label has the highest logit. Both are (num_tokens,).
    """
    logit_bytes = len(hidden_states) * len(weight) * weight.itemsize
    num_chunks = math.ceil(logit_bytes / MAX_LOGIT_BYTES.get_limit(hidden_states.device))
    chunks = zip(hidden_states.to(weight.dtype).chunk(num_chunks), labels.chunk(num_chunks), strict=True)
    chunk_results = []
    for hidden_chunk, label_chunk in chunks:
        if weight.requires_grad:
            logits = _apply_softcap(nn.functional.linear(hidden_chunk, weight, bias), softcap)
            chunk_results.append(compute_cross_entropy(logits, label_chunk, label_smoothing)[:2])
        else:
            chunk_results.append(
                _FrozenLinearCrossEntropy.apply(hidden_chunk, weight, bias, label_chunk, label_smoothing, softcap)
            )
    losses, is_correct = zip(*chunk_results, strict=True)
    return torch.cat(losses), torch.cat(is_correct)


def compute_cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor, Tensor]:
    """Score labels, (num_tokens,), against logits, (num_tokens, vocab_size).

    Returns:
        The float32 losses, whether each label has the highest logit, and all log-probabilities.
    """
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_probs.gather(1, labels[:, None])[:, 0]
    if label_smoothing:
        losses = losses.lerp(-log_probs.mean(-1), label_smoothing)
    # On a CPU, NumPy's argmax is vectorized and PyTorch's is not.
    predicted_ids = torch.from_numpy(log_probs.detach().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    return losses, predicted_ids == labels, log_probs


def _apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    return (logits.float() / softcap).tanh_() * softcap if softcap else logits


class _FrozenLinearCrossEntropy(torch.autograd.Function):
    """With frozen weights, the forward pass can compute each token's gradient, and saves it instead of the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        label_smoothing: float,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor]:
        logits = nn.functional.linear(hidden_states, weight, bias)
        vocab_size = len(weight)
        chunk_size = max(1, MAX_SOFTMAX_ELEMENTS.get_limit(hidden_states.device) // vocab_size)
        chunk_results = []
        for logit_chunk, label_chunk in zip(logits.split(chunk_size), labels.split(chunk_size), strict=True):
            capped_logits = _apply_softcap(logit_chunk, softcap)
            losses, is_correct, log_probs = compute_cross_entropy(capped_logits, label_chunk, label_smoothing)
            chunk_results.append((losses, is_correct))
            if ctx.needs_input_grad[0]:  # the gradient overwrites the logits
                label_offsets = losses.new_full((len(label_chunk), 1), label_smoothing - 1)
                grad_logits = log_probs.exp_().scatter_add_(1, label_chunk[:, None], label_offsets)
                if label_smoothing:
                    grad_logits -= label_smoothing / vocab_size
                if softcap:
                    grad_logits *= 1 - (capped_logits / softcap).square_()
                logit_chunk.copy_(grad_logits)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(logits @ weight)
        losses, is_correct = map(torch.cat, zip(*chunk_results, strict=True))
        ctx.mark_non_differentiable(is_correct)
        return losses, is_correct

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _grad_is_correct: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden_states,) = ctx.saved_tensors
        return (grad_hidden_states * grad_output[:, None]).to(grad_hidden_states.dtype), None, None, None, None, None
