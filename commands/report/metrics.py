"""The metrics that a table displays, and their aggregation over seeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Self

from commands.report.runs import Run

MAX_DISPLAYED_TASKS = 30


@dataclass(frozen=True)
class MeanStd:
    """The mean and sample standard deviation of `count` values. `std` is None if count=1 or a value is non-finite."""

    mean: float
    std: float | None
    count: int

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        if not all(map(math.isfinite, values)):
            return cls(sum(values) / len(values), None, len(values))
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


@dataclass(frozen=True)
class Estimate:
    """The uncertainty of a table cell.

    Attributes:
        low: The lower bound of the 95% confidence interval.
        high: Its upper bound.
        p_value: Of the paired test against the column's best row, after Holm's correction. None if there is no test.
        unadjusted_p_value: The same, before the correction.
        is_winner: Whether the row is significantly better than every other row.
    """

    low: float
    high: float
    p_value: float | None = None
    unadjusted_p_value: float | None = None
    is_winner: bool = False


@dataclass(frozen=True)
class MetricSpec:
    """A metric column.

    Attributes:
        key: The key in metrics.json.
        title: The column header.
        is_per_token: Whether the value depends on the tokenizer.
        precision: The number of displayed decimals.
        formatter: Formats the mean of a resource metric, which is displayed without a standard deviation.
        task: The task of a per-task metric, which is the suffix of `key`.
    """

    key: str
    title: str
    is_per_token: bool = False
    precision: int = 2
    formatter: Callable[[float], str] | None = None
    task: str | None = None

    @property
    def name(self) -> str:
        """`key` without the split and the task."""
        name = self.key.partition("/")[2]
        return name if self.task is None else name.removesuffix(f"/{self.task}")

    @property
    def is_ood(self) -> bool:
        return self.name.startswith("ood/")


def _format_duration(seconds: float) -> str:
    if 0 < seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


RESOURCE_METRICS = (
    MetricSpec("trained_parameters", "Trained parameters", formatter="{:,.0f}".format),
    MetricSpec("train_seconds", "Training time", formatter=_format_duration),
    MetricSpec("peak_memory_gb", "Peak memory", formatter="{:.2f} GB".format),
)
TEXT_METRIC_TITLES = {
    "exact_match": "Exact match",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "meteor": "METEOR",
    "right_language": "Right language",
    "style_accuracy": "Style accuracy",
    "h_mean": "H-mean",
    "g_mean": "G-mean",
}
PER_TOKEN_METRIC_TITLES = {
    "id/ppl": "ID perplexity",
    "id/accuracy": "ID accuracy",
    "ood/ppl": "OOD perplexity",
    "ood/accuracy": "OOD accuracy",
    "loss": "Loss",
}


def select_metrics(runs: Sequence[Run], split: str) -> list[MetricSpec]:
    """Return the overall (not per-author or per-task) metrics of `split` that any of `runs` has, in column order."""
    names = {key.removeprefix(f"{split}/") for run in runs for key in run.metrics if key.startswith(f"{split}/")}
    if "style_accuracy" in names:  # style transfer computes its per-token metrics on other texts than its rewrites
        names -= PER_TOKEN_METRIC_TITLES.keys()
    if "id/ppl" in names:  # the loss is the logarithm of one of the perplexities
        names.discard("loss")
    custom_class_names = {class_name for run in runs for class_name in run.custom_metric_names}

    metrics = [MetricSpec(f"{split}/{name}", title) for name, title in TEXT_METRIC_TITLES.items() if name in names]
    # A custom metric logs `ClassName` or `ClassName/key`. It gets more decimals, since most are fractions in [0, 1].
    metrics += [
        MetricSpec(f"{split}/{name}", name, precision=4)
        for name in sorted(names)
        if name.partition("/")[0] in custom_class_names
    ]
    metrics += [
        MetricSpec(f"{split}/{name}", title, is_per_token=True, precision=3 if name == "loss" else 2)
        for name, title in PER_TOKEN_METRIC_TITLES.items()
        if name in names
    ]
    truncation_key = f"{split}/truncated_outputs"
    if any(run.metrics.get(truncation_key) for run in runs):
        metrics.append(MetricSpec(truncation_key, "Truncated outputs", precision=1))
    return metrics


def select_task_metrics(runs: Sequence[Run], metrics: Sequence[MetricSpec]) -> list[MetricSpec]:
    """Return the per-task columns of the text metrics in `metrics`, if there are 2 to MAX_DISPLAYED_TASKS tasks."""
    keys = dict.fromkeys(key for run in runs for key in run.metrics)
    task_metrics = [
        replace(metric, key=key, task=key.removeprefix(f"{metric.key}/"))
        for metric in metrics
        for key in keys
        if metric.name in TEXT_METRIC_TITLES and key.startswith(f"{metric.key}/")
    ]
    task_count = len({metric.task for metric in task_metrics})
    return task_metrics if 2 <= task_count <= MAX_DISPLAYED_TASKS else []
