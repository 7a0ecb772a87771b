"""Collective operations for distributed runs. All of them also work without a process group."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather_object[Item](item: Item) -> list[Item]:
    """Return the list of all ranks' `item` values, on every rank."""
    if get_world_size() == 1:
        return [item]
    items: list[Any] = [None] * get_world_size()
    dist.all_gather_object(items, item)
    return items


def map_across_ranks[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    make_context: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> list[Result]:
    """Apply a batched function to each rank's shard of `items`.

    Args:
        function: Returns one result for each item.
        items: The same on every rank.
        make_context: Every rank processes its shard in this context, even if the shard is empty.

    Returns:
        All results in the order of `items`, on every rank.
    """
    world_size = get_world_size()
    local_items = items[get_rank() :: world_size]
    with make_context():
        local_results = function(local_items) if local_items else []
    results_by_rank = all_gather_object(local_results)
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(items))]
