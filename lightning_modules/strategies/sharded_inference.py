"""Inference on a sharded backbone, when ranks run different numbers of forward passes.

Each forward pass of a block all-gathers its weights. So before each pass of the encoder or the decoder, the ranks agree
on which stack runs next. A rank that does not need that stack only joins its all-gathers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from xprops.backbone.base import Backbone


def group_blocks_by_stack(backbone: Backbone) -> dict[nn.Module, list[nn.Module]]:
    """Map each stack (the encoder and the decoder) to its blocks."""
    stacks: dict[nn.Module, list[nn.Module]] = {}
    for stack, _, block in backbone.iter_blocks():
        stacks.setdefault(backbone.model.get_submodule(stack.blocks.rpartition(".")[0]), []).append(block)
    return stacks


@contextmanager
def synchronize_forward_passes(backbone: Backbone, join_all_gather: Callable[[nn.Module], None]) -> Iterator[None]:
    """Let each rank run any number of forward passes. All ranks must enter this context together.

    Args:
        backbone: The sharded backbone.
        join_all_gather: Runs exactly the collectives of a block's forward pass, without the computation.
    """
    stacks = group_blocks_by_stack(backbone)
    blocks_by_stack_index = list(stacks.values())

    def wait_for_stack(local_stack_index: int, *_: object) -> None:
        while True:
            next_stack_index = torch.tensor(local_stack_index, device=backbone.device)
            dist.all_reduce(next_stack_index, dist.ReduceOp.MIN)
            if next_stack_index == local_stack_index:
                return
            for block in blocks_by_stack_index[int(next_stack_index)]:
                join_all_gather(block)

    hook_handles = [
        stack.register_forward_pre_hook(partial(wait_for_stack, stack_index), prepend=True)
        for stack_index, stack in enumerate(stacks)
    ]
    try:
        yield
    finally:
        for handle in hook_handles:
            handle.remove()
    # len(stacks) is a sentinel: keep joining other ranks' all-gathers until every rank has finished.
    wait_for_stack(len(stacks))
