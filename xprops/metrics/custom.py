"""User-defined text metrics, as `torchmetrics.Metric` objects."""

from collections.abc import Mapping

from torchmetrics import Metric


def compute_custom_metric(name: str, metric: Metric, outputs: list[str], targets: list[str]) -> dict[str, float]:
    """Return `{name: value}`, or `{"name/key": value}` for a metric that computes a mapping.

    Every rank has all outputs, so this calls the metric's `forward`, which does not synchronize.
    """
    result = metric(outputs, targets)
    metric.reset()
    if isinstance(result, Mapping):
        return {f"{name}/{key}": float(value) for key, value in result.items()}
    return {name: float(result)}
