"""Perplexity and next-token accuracy."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from xprops.backbone.base import SequenceScores


class GroupedPerplexity(Metric):
    """Token-weighted metrics, overall (`ppl`, `accuracy`) and for each group (`ppl/NAME`, `accuracy/NAME`)."""

    full_state_update = False
    totals: Tensor

    def __init__(self, groups: Sequence[str]) -> None:
        super().__init__(sync_on_compute=False)  # every rank updates it with all ranks' scores
        self.group_indices = {group: index for index, group in enumerate(groups)}
        self.add_state(
            "totals", torch.zeros(len(groups), len(SequenceScores._fields), dtype=torch.float64), dist_reduce_fx="sum"
        )

    def update(self, scores: SequenceScores, groups: Sequence[str]) -> None:
        group_indices = torch.tensor([self.group_indices[group] for group in groups], device=self.totals.device)
        self.totals.index_add_(0, group_indices, torch.stack(list(scores), 1).to(self.totals.device, torch.float64))

    def compute(self) -> dict[str, Tensor]:
        totals_by_suffix = {"": self.totals.sum(0)} | {
            f"/{group}": self.totals[index] for group, index in self.group_indices.items()
        }
        metrics: dict[str, Tensor] = {}
        for suffix, (nll, num_correct, num_tokens) in totals_by_suffix.items():
            if num_tokens:
                metrics |= {
                    f"ppl{suffix}": (nll / num_tokens).exp(),
                    f"accuracy{suffix}": 100 * num_correct / num_tokens,
                }
        return metrics


def compute_likelihood_metrics(groups: Sequence[str], scores: Sequence[Sequence[float] | None]) -> dict[str, float]:
    """Aggregate stored scores with `GroupedPerplexity`.

    Args:
        groups: Each record's author or task.
        scores: Each record's fields of `SequenceScores`, or None if the record was not scored.
    """
    scored_groups = [group for group, values in zip(groups, scores, strict=True) if values is not None]
    if not scored_groups:
        return {}
    score_columns = torch.tensor([values for values in scores if values is not None], dtype=torch.float64).T
    metric = GroupedPerplexity(list(dict.fromkeys(scored_groups)))
    metric.update(SequenceScores(*score_columns), scored_groups)
    return {name: float(value) for name, value in metric.compute().items()}
