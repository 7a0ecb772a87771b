"""The private Lightning APIs that callbacks and the launcher use. pyproject.toml pins Lightning's minor version."""

from datetime import timedelta
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch.strategies import DDPStrategy


def disable_signal_connector(trainer: Trainer) -> None:
    """Prevent Lightning from installing its SIGTERM handler.

    That handler communicates in the middle of a step, is ignored outside training, and leads to exit status 0.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def set_threads_per_process(process_count: int) -> None:
    """Divide the CPU cores among a node's processes, unless OMP_NUM_THREADS is set."""
    _set_num_threads_if_needed(process_count)


def get_process_group_timeout(strategy: DDPStrategy) -> timedelta | None:
    """Return the strategy's `timeout` argument."""
    return strategy._timeout


def discount_fetched_batch(checkpoint: dict[str, Any]) -> None:
    """Exclude a fetched but unstarted batch from the "ready" count, which would offset validation after resuming."""
    total_counts = _get_batch_progress(checkpoint)["total"]
    total_counts["ready"] = total_counts["started"]


def rescale_batch_progress(checkpoint: dict[str, Any], accumulation_steps: int) -> None:
    """Rescale the checkpoint's batch counters if `accumulation_steps` differs from the value that it was saved with."""
    batch_progress = _get_batch_progress(checkpoint)
    stored_accumulation, remainder = divmod(batch_progress["total"]["completed"], max(1, checkpoint["global_step"]))
    if stored_accumulation and not remainder and stored_accumulation != accumulation_steps:
        for counts in (batch_progress["total"], batch_progress["current"]):
            counts.update(dict.fromkeys(counts, counts["completed"] // stored_accumulation * accumulation_steps))


def _get_batch_progress(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
