"""A progress bar for work outside the training loop."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import track


def iter_chunks_with_progress[Item](
    items: Sequence[Item], chunk_size: int, description: str | None = None
) -> Iterator[Sequence[Item]]:
    """Yield chunks of `chunk_size` items. If `description` is set, show a progress bar on standard error."""
    start_indices = range(0, len(items), chunk_size)
    for start_index in track(
        start_indices, description or "", console=Console(stderr=True), disable=not (description and items)
    ):
        yield items[start_index : start_index + chunk_size]
