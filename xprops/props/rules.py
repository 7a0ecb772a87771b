"""Matching conditions to rules (PROPS, section 3.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def attentive_max_pool(hidden_states: Tensor, attention_mask: Tensor) -> Tensor:
    """Pool each condition by attention, with the element-wise maximum over its tokens as the query.

    Args:
        hidden_states: (num_conditions, seq_length, width).
        attention_mask: Boolean, (num_conditions, seq_length).

    Returns:
        (num_conditions, width).
    """
    query = hidden_states.masked_fill(~attention_mask[..., None], -torch.inf).amax(1, keepdim=True)
    # Unbounded scores let training put all the weight on one token, making conditions that share it identical.
    scores = torch.cosine_similarity(hidden_states, query, dim=-1)
    return (scores.masked_fill(~attention_mask, -torch.inf).softmax(-1)[..., None] * hidden_states).sum(1)


def sample_gumbel_noise(seeds: Sequence[int], num_rules: int) -> Tensor:
    """Return Gumbel noise, (len(seeds), num_rules), with one row per seed."""
    samples = [torch.empty(num_rules).exponential_(generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return -torch.stack(samples).clamp(min=1e-20).log()


def select_rules(scores: Tensor, k: int) -> Tensor:
    """Select the top k rules of each condition. With Gumbel noise in `scores`, this samples without replacement.

    Args:
        scores: (num_conditions, num_rules).
        k: The number of rules to select.

    Returns:
        k-hot gates of the same shape, with the softmax's gradient (a straight-through estimator).
    """
    probs = scores.softmax(-1)
    k_hot = torch.zeros_like(probs).scatter_(-1, scores.topk(k).indices, 1.0)
    return k_hot + (probs - probs.detach())


def compute_load_balancing_loss(scores: Tensor, k: int) -> Tensor:
    """Compute the mixture-of-experts load-balancing loss, which lowers the scores of the most selected rules.

    Args:
        scores: (num_conditions, num_rules).
        k: The number of rules that each condition selects.

    Returns:
        A scalar, which is 0 when all rules are selected equally often.
    """
    relative_load = select_rules(scores.detach(), k).mean(0) * scores.shape[1] / k
    return (relative_load - 1) @ scores.softmax(-1).mean(0)
