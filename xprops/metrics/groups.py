"""Per-author and per-task metrics, whose key is an overall metric's key, a slash and the group's name."""

from collections.abc import Mapping


def split_group_metrics(metrics: Mapping[str, float]) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Separate overall metrics from those of one author or task, whose key is an overall key plus `/GROUP`.

    Returns:
        The overall metrics, and each group's metrics under their overall keys. A group name may contain slashes.
    """
    overall_metrics: dict[str, float] = {}
    metrics_by_group: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        prefixes = (key[:index] for index, character in enumerate(key) if character == "/")
        overall_key = next((prefix for prefix in prefixes if prefix in metrics), None)
        if overall_key is None:
            overall_metrics[key] = value
        else:
            metrics_by_group.setdefault(key.removeprefix(f"{overall_key}/"), {})[overall_key] = value
    return overall_metrics, metrics_by_group
