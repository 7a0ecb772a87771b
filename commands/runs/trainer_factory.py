"""Builds the Trainer from the `trainer:` section, with this framework's strategies, checkpoints and loggers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from callbacks.lightning_internals import disable_signal_connector
from callbacks.progress import StepProgressBar
from commands.cli.lightning_cli import XPropsCLI
from commands.launch.plugins import UninterruptedCheckpointIO, resolve_hardware
from lightning_modules.strategies import BlockFSDPStrategy, Zero, resolve_strategy
from xprops.errors import XPropsError


def make_trainer(
    experiment: XPropsCLI, output_directory: Path, callbacks: Sequence[Callback], loggers: Sequence[Logger] = ()
) -> Trainer:
    """Build the Trainer for an experiment.

    Args:
        experiment: The parsed config.
        output_directory: The Trainer's `default_root_dir`.
        callbacks: Appended to `trainer.callbacks`.
        loggers: Used instead of `trainer.logger`.
    """
    trainer_kwargs: dict[str, Any] = dict(experiment.config_init.trainer.items(branches=False))
    callbacks = [*to_list(trainer_kwargs["callbacks"]), *callbacks]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if trainer_kwargs["enable_progress_bar"] is not False and not has_progress_bar:
        callbacks.append(StepProgressBar())
    environment = resolve_hardware(trainer_kwargs)
    plugins = [*to_list(trainer_kwargs["plugins"]), UninterruptedCheckpointIO(), environment]
    if type(trainer_kwargs["val_check_interval"]) is int:  # it counts optimizer steps, across epochs
        trainer_kwargs["val_check_interval"] *= trainer_kwargs["accumulate_grad_batches"]
        trainer_kwargs["check_val_every_n_epoch"] = None
    trainer_kwargs |= {
        "default_root_dir": output_directory,
        "strategy": resolve_strategy(trainer_kwargs["strategy"]),
        "callbacks": callbacks,
        "plugins": plugins,
        "logger": list(loggers) or False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
    }
    _validate_strategy_compatibility(experiment, trainer_kwargs["strategy"])
    try:
        trainer = Trainer(**trainer_kwargs)
    except (MisconfigurationException, ValueError) as error:
        raise XPropsError(f"Invalid trainer config: {' '.join(str(error).split())}") from error
    disable_signal_connector(trainer)
    environment.attach_trainer(trainer)
    return trainer


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Convert a `torch.OutOfMemoryError` that smaller micro-batches could not avoid to an `XPropsError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise XPropsError(
            "The device is out of memory. Add --model.backbone.activation_checkpointing=true, or the overlay nf4.yaml"
            " or fsdp.yaml from configs/hardware. Under FSDP or DeepSpeed, increase --trainer.accumulate_grad_batches"
            " or decrease --data.eval_batch_tokens."
        ) from error


def to_list(value: Any) -> list[Any]:
    """Convert a Trainer argument that takes one object, a list or None to a list."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _validate_strategy_compatibility(experiment: XPropsCLI, strategy: Strategy | str) -> None:
    module = experiment.model
    if not isinstance(strategy, BlockFSDPStrategy | Zero):
        return
    if module.backbone_config.quantization:
        raise XPropsError(
            f"Quantized weights (model.backbone.quantization={module.backbone_config.quantization}) cannot be sharded"
            " by FSDP or DeepSpeed. Pass --trainer.strategy=ddp."
        )
    if optimizer_config := experiment.config.get("optimizer"):
        optimizer_name = optimizer_config.class_path
        base_classes = resolve_name(optimizer_name).__mro__
        is_bitsandbytes = any(base_class.__module__.startswith("bitsandbytes.") for base_class in base_classes)
    else:
        optimizer_name = module.optimizer_name
        is_bitsandbytes = optimizer_name == "adamw_8bit"
    if is_bitsandbytes:
        raise XPropsError(
            f"The state of the bitsandbytes optimizer {optimizer_name} cannot be sharded by FSDP or DeepSpeed."
            " Pass --trainer.strategy=ddp, or use another optimizer."
        )
