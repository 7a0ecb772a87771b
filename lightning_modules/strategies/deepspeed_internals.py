"""The private APIs of DeepSpeed and of Lightning's DeepSpeedStrategy. pyproject.toml pins both to one minor version."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.optim import Optimizer
lazy import deepspeed


class DeepSpeedInternalsStrategy(DeepSpeedStrategy):
    """Wraps every private call and override that `Zero` requires."""

    stage: int

    def init_cpu_process_group(self) -> None:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # avoids JIT compilation of this op
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def partition_module(self, module: nn.Module) -> None:
        """Partition the parameters one at a time, and move the buffers to the device."""
        self._init_config_if_needed()
        deepspeed.zero.Init(module=module, config_dict_or_path=self.config)
        for submodule in module.modules():
            submodule._buffers = {
                name: buffer if buffer is None else buffer.to(self.root_device)
                for name, buffer in submodule._buffers.items()
            }

    def disable_prefetching(self, coordinator: Any) -> None:
        """Discard the parameter coordinator's trace, which has the module order of a training step."""
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()

    @contextmanager
    def expose_local_optimizer(self) -> Iterator[Optimizer]:
        """Yield the optimizer of this rank's shard. Between steps, stage 3 empties its parameter groups."""
        zero_optimizer = self.deepspeed_engine.optimizer
        if self.stage == 3:
            zero_optimizer._set_fp32_optimizer_param_groups()
        yield zero_optimizer.optimizer
        if self.stage == 3:
            zero_optimizer._clear_fp32_optimizer_param_groups()

    def _initialize_deepspeed_inference(self, model: nn.Module) -> None:
        """Initialize the engine without removing the adapters' hooks, which Lightning's implementation would remove."""
        assert self.config is not None
        config = {"train_micro_batch_size_per_gpu": 1}
        if self.stage == 3:
            config["zero_optimization"] = self.config["zero_optimization"]
        self.model, *_ = deepspeed.initialize(config=config, model=model, model_parameters=[], dist_init_required=False)
