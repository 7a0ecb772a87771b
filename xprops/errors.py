"""The exception for invalid user input, and message formatting."""

from collections.abc import Iterable
from itertools import islice


class XPropsError(ValueError):
    """Invalid user input. The message is one line that names the parameter, its value and the remedy."""


def format_list(items: Iterable[object], max_items: int = 20) -> str:
    """Join `items` with commas for a message, truncated after `max_items`. An empty list returns "none"."""
    labels = [str(item) for item in islice(items, max_items + 1)]
    if len(labels) > max_items:
        labels[-1] = "..."
    return ", ".join(labels) or "none"
