"""DeepSpeed's ZeRO, on GPUs or CPUs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
lazy import deepspeed
lazy from deepspeed.utils import safe_get_full_fp32_param

from lightning_modules.strategies.deepspeed_internals import DeepSpeedInternalsStrategy
from lightning_modules.strategies.model_access import PromptedModelStrategy
from lightning_modules.strategies.sharded_inference import synchronize_forward_passes
from xprops import distributed
from xprops.errors import XPropsError


class Zero(DeepSpeedInternalsStrategy, PromptedModelStrategy):
    """DeepSpeed ZeRO with single-file checkpoints.

    DeepSpeed's checkpoints are directories of pickles that are not written atomically, so this class saves a Lightning
    checkpoint that contains each rank's optimizer state. A run must resume with the same stage and world size.

    Args:
        stage: Stages 1 and 2 shard the optimizer state. Stage 3 also shards the weights.
        bucket_size: The maximum number of elements in one all-gather or reduce operation.
    """

    def __init__(self, stage: int = 3, bucket_size: int = 20_000_000) -> None:
        if not find_spec("deepspeed"):
            raise XPropsError('DeepSpeed is not installed. Run `pip install ".[deepspeed]"` in the xprops directory.')
        super().__init__(
            stage=stage, allgather_bucket_size=bucket_size, reduce_bucket_size=bucket_size, logging_batch_size_per_gpu=1
        )
        self.stage = stage

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def optimizer_layout(self) -> str:
        return f"deepspeed_stage_{self.stage} on {self.world_size} devices"

    # Lightning's strategy requires CUDA, although DeepSpeed does not.

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device("cpu", self.local_rank) if device.type == "cpu" else device

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if self.root_device.type != "cpu":
            return super().setup_distributed()
        if deepspeed.get_accelerator().device_name() != "cpu":
            raise XPropsError("To run DeepSpeed on the CPUs of a machine with GPUs, set DS_ACCELERATOR=cpu.")
        return self.init_cpu_process_group()

    # Weights

    def setup(self, trainer: Trainer) -> None:
        self._persistent_parameters: list[Any] = []
        if self.stage == 3:
            self._partition_parameters()
        super().setup(trainer)
        self._gather_persistent_parameters()

    def _partition_parameters(self) -> None:
        """Partition before `deepspeed.initialize`, which would first move the unsharded model to the device."""
        model = self.prompted_model
        blocks = [block for _, _, block in model.backbone.iter_blocks()]
        deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in blocks}))
        block_parameters = {parameter for block in blocks for parameter in block.parameters()}
        if not model.backbone.is_trainable:  # ZeRO would release LoRA's parameters before their gradients accumulate
            block_parameters = {parameter for parameter in block_parameters if not parameter.requires_grad}
        self._persistent_parameters = [
            parameter for parameter in model.parameters() if parameter not in block_parameters
        ]
        self.partition_module(model)
        for parameter in self._persistent_parameters:
            parameter.is_external_param = True  # so that no module's hook releases it

    def _gather_persistent_parameters(self) -> None:
        """Gather the method's parameters and those outside the blocks, which every optimizer step releases."""
        for parameter in self._persistent_parameters:
            parameter.all_gather()

    @contextmanager
    def synchronize_inference(self) -> Iterator[None]:
        if not self.shards_weights:
            yield
            return
        parameter_offload = getattr(
            self.deepspeed_engine.optimizer, "parameter_offload", self.deepspeed_engine.optimizer
        )
        coordinator = parameter_offload.get_param_coordinator()
        self.disable_prefetching(coordinator)

        def join_all_gather(block: nn.Module) -> None:
            coordinator.fetch_sub_module(block, forward=True)
            coordinator.release_sub_module(block, forward=True)

        parameter_offload.partition_all_parameters()
        self._gather_persistent_parameters()
        with synchronize_forward_passes(self.prompted_model.backbone, join_all_gather):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._gather_persistent_parameters()
        return super().training_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Rescale `closure_loss`, since both Lightning and DeepSpeed divide it by the number of accumulation steps."""
        return super().backward(closure_loss * self.deepspeed_engine.gradient_accumulation_steps(), *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Bypass the engine, whose forward pass requires that all ranks have called the same modules."""
        assert self.lightning_module is not None
        return self.lightning_module.validation_step(*args, **kwargs)

    test_step = predict_step = validation_step

    def teardown(self) -> None:
        """Do nothing, since DDP's teardown would move the partitioned model to the CPU."""

    # Checkpoints

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        return {
            name: safe_get_full_fp32_param(parameter).detach().cpu().clone()
            for name, parameter in self.prompted_model.get_trainable_parameters().items()
        }

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        with self.expose_local_optimizer() as local_optimizer:
            local_state = apply_to_collection(local_optimizer.state_dict(), Tensor, Tensor.cpu)
        return {"layout": self.optimizer_layout, "ranks": distributed.all_gather_object(local_state)}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with self.expose_local_optimizer() as local_optimizer:
            local_optimizer.load_state_dict(checkpoint["optimizer_states"][0]["ranks"][self.global_rank])

    save_checkpoint = DDPStrategy.save_checkpoint
    load_checkpoint = DDPStrategy.load_checkpoint
    load_model_state_dict = DDPStrategy.load_model_state_dict
