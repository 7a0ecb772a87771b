"""The base of all modules: the training step, the optimizer, and checkpoints that contain only trained tensors."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable, ReduceLROnPlateau
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer

from lightning_modules.checkpoint_io import SafeCheckpointIO, extract_export
from lightning_modules.compilation import configure_compilation
from lightning_modules.evaluation import EvaluationModule
from lightning_modules.micro_batching import (
    PrecomputedGradients,
    accumulate_gradients,
    choose_micro_batch_count,
    multiply_accumulation_steps,
)
from lightning_modules.optimization import OptimizerName, build_linear_schedule, build_optimizer
from lightning_modules.prefetching import BatchPrefetcher
from xprops.backbone.config import BackboneConfig
from xprops.backbone.device_selection import resolve_device
from xprops.base_model import ForwardPass, PromptedModel
from xprops.batch import MicroBatch
from xprops.errors import XPropsError
from xprops.export import ModelExport
from xprops.memory import retry_with_more_chunks
from xprops.protocols import ShardingStrategy
from xprops.seeding import derive_seed

log = logging.getLogger(__name__)

INITIAL_LOSS_SCALE = 2.0**12  # with GradScaler's default of 2**16, the first steps overflow and are skipped


class PromptModule[Model: PromptedModel](EvaluationModule):
    """A frozen backbone and the parameters that are learned for it.

    The model depends on the corpus's authors or tasks, so it is built in `setup`.

    Attributes:
        optimizer_factory: If set, builds the optimizer instead of `optimizer`, `lr` and `weight_decay`.
        lr_scheduler_factory: If set, builds a scheduler that steps each epoch, instead of warmup and linear decay.
        is_resuming: `fit` will load a checkpoint, so initialization may be skipped. Lightning reveals this only after
            `setup`.
    """

    prompted_model: Model
    model_class: ClassVar[type[PromptedModel]]
    has_trainable_parameters = True

    def __init__(
        self,
        backbone: BackboneConfig,
        lr: float | None = None,
        warmup: float = 0.1,
        weight_decay: float = 0.0,
        optimizer: OptimizerName = "adamw",
        start_from: list[str] | str | None = None,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        """A frozen backbone and the parameters that are learned for it.

        Args:
            backbone: The frozen model. A string is shorthand for its `name`.
            lr: The peak learning rate. Null selects the default for the method and the backbone.
            warmup: The fraction of steps over which the learning rate increases. It then decays linearly to zero.
            weight_decay: As in AdamW.
            optimizer: "adamw_8bit" stores its moments in 8 bits, through bitsandbytes.
            start_from: A run, export or hub repository to continue from. X-Prompt takes several.
            compile: Compile the backbone's blocks for training, and a causal model's decoding step. "auto" compiles
                only a causal model's training, in a run of about an hour or more on a CPU.
        """
        super().__init__()
        if lr is not None and lr <= 0:
            raise XPropsError(f"model.lr must be > 0, got {lr}.")
        if not 0 <= warmup <= 1:
            raise XPropsError(f"model.warmup is a fraction of the steps, from 0 to 1, got {warmup}.")
        self.backbone_config = BackboneConfig(str(backbone)) if isinstance(backbone, str | PathLike) else backbone
        self.optimizer_name = optimizer
        self.compile_mode = compile
        self.lr = lr
        self.warmup = warmup
        self.weight_decay = weight_decay
        sources = [start_from] if isinstance(start_from, str | PathLike) else start_from or []
        self.start_from = [str(source) for source in sources]
        self.optimizer_factory: OptimizerCallable | None = None
        self.lr_scheduler_factory: LRSchedulerCallable | None = None
        self.is_resuming = False
        self.step_loss = torch.zeros(())
        self.is_model_built = False
        self.micro_batch_count = 1
        self._deferred_state_dict: Mapping[str, Tensor] | None = None
        self._scaler = GradScaler(enabled=False)

    # Methods for subclasses

    def build_model(self, device: torch.device) -> Model:
        """Build the model for `self.datamodule`'s corpus, in host memory, with the dtype that suits `device`."""
        raise NotImplementedError

    def rebuild_model(self, export: ModelExport, device: torch.device) -> Model:
        """Build the model from a checkpoint's `export`, without a corpus."""
        raise NotImplementedError

    def get_init_arguments(self) -> dict[str, Any]:
        """Return, as JSON values, the constructor arguments that the model's manifest does not contain."""
        return {
            "lr": self.lr,
            "warmup": self.warmup,
            "weight_decay": self.weight_decay,
            "optimizer": self.optimizer_name,
        }

    @classmethod
    def parse_init_arguments(cls, export: ModelExport) -> dict[str, Any]:
        """Return the constructor arguments that the model's manifest contains, except the backbone."""
        raise NotImplementedError

    def get_default_lr(self) -> float:
        raise NotImplementedError

    def prepare_forward_pass(self, records: Sequence[Any], seed: int) -> ForwardPass:
        """Tokenize a micro-batch. This runs in a background thread, so it must use no tensor and no global RNG."""
        raise NotImplementedError

    def compute_auxiliary_loss(self, seed: int) -> Tensor | float:
        """Return an additional loss term, which is independent of the world size and the micro-batch count."""
        return 0.0

    # Setup

    def setup(self, stage: str) -> None:
        if self.trainer.datamodule is None:  # type: ignore[attr-defined]
            raise XPropsError(f"{type(self).__name__} requires a DataModule. Pass datamodule= to the Trainer's method.")
        if not self.is_model_built:
            self._set_model(self.build_model(self.trainer.strategy.root_device))
            if stage == "test":  # an evaluation-only run saves this export, which must be built before sharding
                self.initial_export = self.prompted_model.build_export()
            self._log_hardware()
        self.datamodule.set_model(self.prompted_model)
        backbone = self.prompted_model.backbone
        configure_compilation(self.compile_mode, self.trainer, backbone, self.datamodule.batch_tokens)
        if stage == "fit":
            self._configure_micro_batches()
            self._configure_loss_scaling()
            device = self.trainer.strategy.root_device
            self._prefetcher = BatchPrefetcher(self.prepare_forward_pass, backbone.tokenizer, device)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            del self._prefetcher  # frees the token cache

    def get_model_statistics(self) -> dict[str, float]:
        """Return the entries of metrics.json that describe the model."""
        return {"trained_parameters": self.parameter_count}

    def _set_model(self, model: Model) -> None:
        self.prompted_model = model
        self.is_model_built = True
        self.parameter_count = sum(parameter.numel() for parameter in model.get_trainable_parameters().values())
        if self.lr is None:
            self.lr = self.get_default_lr()
        if self._deferred_state_dict is not None:
            self.load_state_dict(self._deferred_state_dict)
            self._deferred_state_dict = None

    def _log_hardware(self) -> None:
        device = self.trainer.strategy.root_device
        log.info(
            "%s trained parameters on %s. Device: %s; dtype: %s; world size: %d.",
            f"{self.parameter_count:,}",
            self.backbone_config.name,
            f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type,
            str(self.prompted_model.backbone.dtype).removeprefix("torch."),
            self.trainer.world_size,
        )

    def _configure_micro_batches(self) -> None:
        micro_batch_count = choose_micro_batch_count(self.trainer, self.prompted_model, self.datamodule)
        if isinstance(self.trainer.strategy, ShardingStrategy):
            multiply_accumulation_steps(self.trainer, micro_batch_count)
        else:
            self.micro_batch_count = micro_batch_count

    def _configure_loss_scaling(self) -> None:
        """Enable loss scaling for a float16 backbone, whose gradients would otherwise underflow."""
        strategy = self.trainer.strategy
        is_float16 = self.prompted_model.backbone.dtype == torch.float16
        if is_float16 and isinstance(strategy, ShardingStrategy):
            trains_blocks = any(parameter.requires_grad for parameter in self.prompted_model.backbone.parameters())
            if strategy.optimizer_layout is not None or trains_blocks:
                raise XPropsError(
                    "float16 loss scaling requires unsharded gradients, but DeepSpeed, and FSDP with full fine-tuning"
                    " or LoRA, shard them. Pass --trainer.strategy=ddp, or --model.backbone.dtype=float32."
                )
        self._scaler = GradScaler(strategy.root_device.type, init_scale=INITIAL_LOSS_SCALE, enabled=is_float16)

    # Training

    def training_step(self, batch: MicroBatch[Any], batch_idx: int) -> Tensor:
        accumulation_steps = self.trainer.accumulate_grad_batches
        accumulation_index = batch_idx % accumulation_steps
        if isinstance(self.trainer.strategy, ShardingStrategy):
            task_loss, loss = self._run_single_pass(batch, accumulation_index)
        else:
            task_loss, loss = self._run_micro_batches(batch, accumulation_index)

        self.step_loss = task_loss / accumulation_steps + (self.step_loss if accumulation_index else 0)
        # Reading the loss synchronizes the host with the device, so only logged steps do it.
        is_logged = (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0  # type: ignore[attr-defined]
        if is_logged and accumulation_index == accumulation_steps - 1:
            self.log("train/loss", self.step_loss, prog_bar=True, sync_dist=True, batch_size=1)
        return loss

    def _run_single_pass(self, batch: MicroBatch[Any], accumulation_index: int) -> tuple[Tensor, Tensor]:
        """Return the detached task loss, and the loss to backpropagate."""
        with self._prefetcher.prepare_batch(batch, 1) as forward_passes:
            if forward_passes:
                task_loss = self._compute_loss(batch, accumulation_index, forward_passes[0])
            else:  # run a zero-weighted pass, so that this rank joins the other ranks' collectives
                forward_pass = self.prepare_forward_pass(self.datamodule.splits["train"][:1], batch.seed)
                task_loss = 0.0 * self._compute_loss(batch, accumulation_index, forward_pass)
            return task_loss.detach(), self._scaler.scale(task_loss + self.compute_auxiliary_loss(batch.seed))

    def _run_micro_batches(self, batch: MicroBatch[Any], accumulation_index: int) -> tuple[Tensor, Tensor]:
        """Return the same losses as `_run_single_pass`, doubling the micro-batch count on each out-of-memory error."""
        parameters = list(self.prompted_model.get_trainable_parameters().values())

        def compute_gradients(micro_batch_count: int) -> tuple[list[Tensor], list[Tensor]]:
            with self._prefetcher.prepare_batch(batch, micro_batch_count) as forward_passes:
                indexed_passes = enumerate(forward_passes, accumulation_index * micro_batch_count)
                task_functions = [partial(self._compute_loss, batch, *indexed_pass) for indexed_pass in indexed_passes]
                auxiliary_function = partial(self.compute_auxiliary_loss, batch.seed)
                return accumulate_gradients([*task_functions, auxiliary_function], parameters, self._scaler)

        (losses, gradients), micro_batch_count = retry_with_more_chunks(
            compute_gradients, self.micro_batch_count, len(batch.records)
        )
        if micro_batch_count != self.micro_batch_count:
            log.info("The device ran out of memory, so each batch now takes %d micro-batches.", micro_batch_count)
            self.micro_batch_count = micro_batch_count
        zero_loss = torch.zeros((), device=self.device)
        task_loss = sum(losses[: min(micro_batch_count, len(batch.records))], zero_loss)
        return task_loss, PrecomputedGradients.apply(sum(losses, zero_loss), gradients, *parameters)

    def _compute_loss(self, batch: MicroBatch[Any], pass_index: int, forward_pass: ForwardPass) -> Tensor:
        # Seed the RNG so that dropout masks are reproducible after resuming from a checkpoint.
        torch.manual_seed(derive_seed(batch.seed, self.global_rank, pass_index))
        return forward_pass().nll.sum() * batch.loss_scale

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Unscale the gradients before they are clipped. If any gradient has overflowed, the step is skipped."""
        if not self._scaler.is_enabled():
            return
        self._scaler.scale(self.step_loss)  # initializes the scale on a rank that has had no records yet
        previous_scale = self._scaler.get_scale()
        self._scaler.unscale_(optimizer)
        self._scaler.update()
        if self._scaler.get_scale() < previous_scale:
            optimizer.zero_grad(set_to_none=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        parameters = self.get_optimizer_parameters()
        if self.optimizer_factory:
            optimizer = self.optimizer_factory(parameters)
        else:
            assert self.lr is not None
            optimizer = build_optimizer(self.optimizer_name, parameters, self.lr, self.weight_decay)
        self.validate_optimizer(optimizer)

        if not self.lr_scheduler_factory:
            schedule = build_linear_schedule(optimizer, self.trainer.estimated_stepping_batches, self.warmup)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
        scheduler = self.lr_scheduler_factory(optimizer)
        if isinstance(scheduler, ReduceLROnPlateau):  # an epoch may end before the first validation
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": scheduler, "monitor": scheduler.monitor, "strict": False},
            }
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def get_optimizer_parameters(self) -> list[Any]:
        """Return the trainable parameters in their order, or parameter groups of them."""
        return list(self.prompted_model.get_trainable_parameters().values())

    def validate_optimizer(self, optimizer: Optimizer) -> None:
        """Raise XPropsError if the optimizer cannot train this model."""

    # Checkpoints

    def state_dict(  # type: ignore[override]
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return the trained tensors, under the names that an export uses. Frozen weights are never included."""
        if self.is_model_built:
            tensors: Mapping[str, Tensor] = self.prompted_model.get_trainable_parameters()
        elif self._deferred_state_dict is not None:
            tensors = self._deferred_state_dict
        else:
            raise XPropsError("The module has no parameters before a Trainer or load_from_checkpoint builds its model.")
        destination = OrderedDict() if destination is None else destination
        for name, tensor in tensors.items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copy the trained tensors. Before `setup`, validation and copying are deferred until the model is built."""
        if not self.is_model_built:
            self._deferred_state_dict = {name: tensor.clone() for name, tensor in state_dict.items()}
            return _IncompatibleKeys([], [])
        parameters = self.prompted_model.get_trainable_parameters()
        missing_keys = [name for name in parameters if name not in state_dict]
        unexpected_keys = [name for name in state_dict if name not in parameters]
        if not strict:
            parameters = {name: parameter for name, parameter in parameters.items() if name in state_dict}
            state_dict = {name: state_dict[name] for name in parameters}
        self.prompted_model.copy_into_parameters(state_dict, parameters, "The state dict")
        return _IncompatibleKeys(missing_keys, unexpected_keys)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["xprops"] = self.prompted_model.build_manifest()
        checkpoint["init_arguments"] = self.get_init_arguments()
        if self._scaler.is_enabled():
            checkpoint["loss_scaler"] = self._scaler.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # `load_export` checks the backbone and matches words by author, so Lightning must load its result.
        self.prompted_model.load_export(extract_export(checkpoint, self.trainer.ckpt_path))
        checkpoint["state_dict"] = self.state_dict()
        if self.trainer.state.fn != "fit":
            return
        if "loss_scaler" in checkpoint:
            self._scaler.load_state_dict(checkpoint["loss_scaler"])
        strategy = self.trainer.strategy
        stored_layout = checkpoint["optimizer_states"][0].get("layout")
        if stored_layout != (strategy.optimizer_layout if isinstance(strategy, ShardingStrategy) else None):
            layout_description = f"with {stored_layout}" if stored_layout else "without DeepSpeed"
            raise XPropsError(
                f"The checkpoint was saved {layout_description}."
                " Resume with the same trainer.strategy and trainer.devices."
            )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: torch.device | str | None = None, **kwargs: Any
    ) -> Self:
        """Build a module, with its model, from a checkpoint. The backbone is loaded by its stored name.

        Args:
            checkpoint_path: A checkpoint of this module class.
            map_location: The device. By default a GPU, if available.
            kwargs: Constructor arguments that override the stored arguments, such as a relocated `backbone`.
        """
        checkpoint = SafeCheckpointIO().load_checkpoint(checkpoint_path)
        export = extract_export(checkpoint, checkpoint_path)
        if export.model_type != cls.model_class.model_type:
            raise XPropsError(
                f"{export.source_name} contains a model of kind {export.model_type}, which {cls.__name__} cannot load."
            )
        if "backbone" not in kwargs:
            backbone_options = {key: export.backbone[key] for key in ("revision", "dtype", "quantization")}
            kwargs["backbone"] = BackboneConfig(export.find_backbone(), **backbone_options)
        module = cls(**cls.parse_init_arguments(export) | checkpoint.get("init_arguments", {}) | kwargs)
        device = resolve_device(map_location, 'map_location="cpu"')
        module._set_model(module.rebuild_model(export, device))
        return module.to(device)
