"""FSDP, in PyTorch's `fully_shard` form, which also runs on CPUs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from lightning_modules.strategies.model_access import PromptedModelStrategy
from lightning_modules.strategies.sharded_inference import group_blocks_by_stack, synchronize_forward_passes
from xprops.grouping import group_by


class BlockFSDPStrategy(DDPStrategy, PromptedModelStrategy):
    """Shards each backbone block. Checkpoints are unsharded, so a run can resume on any number of ranks."""

    shards_weights = True
    optimizer_layout = None

    def __init__(self) -> None:
        super().__init__(precision_plugin=_DTensorClipPrecision())

    def setup(self, trainer: Trainer) -> None:
        # The model is in host memory. `fully_shard` moves one block at a time, and retains only this rank's shard.
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for stack, blocks in group_blocks_by_stack(self.prompted_model.backbone).items():
            for block in blocks:
                fully_shard(block, mesh=mesh, reshard_after_forward=True)
            unsharded_parameters = {parameter for parameter in stack.parameters() if not isinstance(parameter, DTensor)}
            fully_shard(stack, mesh=mesh, ignored_params=unsharded_parameters)
        self.model_to_device()

        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            self._disable_fused_optimizer()
        self.setup_precision_plugin()

    def post_backward(self, closure_loss: Tensor) -> None:
        """Average the unsharded gradients, which FSDP ignores. This is idempotent, so it is safe with accumulation."""
        for parameter in self.prompted_model.get_trainable_parameters().values():
            if not isinstance(parameter, DTensor) and parameter.grad is not None:  # None in a vision encoder
                dist.all_reduce(parameter.grad.div_(self.world_size))

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        return {
            name: _gather_full_tensor(parameter.detach()).cpu()
            for name, parameter in self.prompted_model.get_trainable_parameters().items()
        }

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict()
        unsharded_state = {
            parameter_index: {name: _gather_full_tensor(value).cpu() for name, value in parameter_state.items()}
            for parameter_index, parameter_state in state["state"].items()
        }
        return state | {"state": unsharded_state}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (state,) = checkpoint["optimizer_states"]
        for parameter_index, parameter in enumerate(self.prompted_model.get_trainable_parameters().values()):
            if isinstance(parameter, DTensor) and parameter_index in state["state"]:
                shard_tensor = partial(
                    distribute_tensor, device_mesh=parameter.device_mesh, placements=parameter.placements
                )
                state["state"][parameter_index] = {
                    name: shard_tensor(value) if value.ndim else value
                    for name, value in state["state"][parameter_index].items()
                }
        self.optimizers[0].load_state_dict(state)
        self._disable_fused_optimizer()

    def synchronize_inference(self) -> AbstractContextManager[None]:
        return synchronize_forward_passes(self.prompted_model.backbone, _join_all_gather)

    def teardown(self) -> None:
        """Do nothing, since DDP's teardown would move the sharded model to the CPU."""

    def _disable_fused_optimizer(self) -> None:
        """Disable the fused and foreach kernels, which cannot update sharded and unsharded parameters in one call."""
        for group in self.optimizers[0].param_groups:
            if any(isinstance(parameter, DTensor) for parameter in group["params"]):
                group.update(fused=False, foreach=False)


class _DTensorClipPrecision(Precision):
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        # PyTorch's functions take sharded or unsharded tensors, but not both in one call.
        parameters = [parameter for parameter in self.main_params(optimizer) if parameter.grad is not None]
        parameter_groups = group_by(parameters, lambda parameter: isinstance(parameter, DTensor)).values()
        group_norms = [
            _gather_full_tensor(get_total_norm([cast(Tensor, parameter.grad) for parameter in group]))
            for group in parameter_groups
        ]
        total_norm = get_total_norm(group_norms)
        for group in parameter_groups:
            clip_grads_with_norm_(group, clip_val, total_norm)


def _gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _join_all_gather(block: Any) -> None:
    block.unshard()
    block.reshard()
