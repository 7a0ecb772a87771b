"""The LightningCLI subclass, which parses configs and overrides and instantiates the module and the DataModule."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class
from omegaconf.errors import OmegaConfBaseException
from torch.optim import Optimizer

import xprops.baselines
import xprops.props.rule_adapters  # noqa: F401  (so that a method can be named without its module)
from commands.cli.config_arguments import preprocess_arguments
from commands.cli.parser_errors import format_parser_error
from commands.cli.string_escaping import PARSER_MODE, configure_parser, dump_config_yaml, map_strings, unescape_string
from commands.runs.directory import CONFIG_FILENAME, RunDirectory
from commands.runs.identity import normalize_key
from commands.runs.local_paths import resolve_local_paths
from datamodules.base import CorpusDataModule
from lightning_modules.base import PromptModule
from xprops.backbone.quantization import import_bitsandbytes
from xprops.errors import XPropsError
from xprops.local_paths import LocalPaths

TRAINER_DEFAULTS = {
    "enable_model_summary": False,
    "inference_mode": False,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
}
DTYPE_BY_PRECISION = {
    f"{precision}{suffix}": dtype
    for precision, dtype in (("32", "float32"), ("bf16", "bfloat16"), ("16", "float16"))
    for suffix in ("", "-true", "-mixed")
}
# The options of the default optimizer, and their counterparts when the config has an `optimizer:` section.
OPTIMIZER_SECTION_OPTIONS = {
    "--model.lr": "--optimizer.lr",
    "--model.weight_decay": "--optimizer.weight_decay",
    "--model.optimizer": "--optimizer",
}

configure_parser()


class XPropsCLI(LightningCLI):
    """Parses its arguments on construction. `model` and `datamodule` load nothing until a trainer runs them.

    Args:
        command: The command's name, for usage messages.
        arguments: The command-line arguments after that name.

    Attributes:
        resolved_config: The complete config as JSON values, as config.yaml stores it.
        config_files: The files passed as `--config`, in order.
        local_paths: The absolute paths of the config's local files.
    """

    model: PromptModule[Any]
    datamodule: CorpusDataModule[Any]

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        self.command_line_values = {argument.split("=", 1)[-1] for argument in arguments}
        self.command_line_options = {
            normalize_key(argument.partition("=")[0]) for argument in arguments if not argument.endswith("=null")
        }
        self.has_root_argument = any(argument.startswith("--trainer.default_root_dir") for argument in arguments)
        self.prints_config = "--print_config" in arguments  # jsonargparse's action would print escaped strings
        parser_arguments, self.config_files = preprocess_arguments(
            [argument for argument in arguments if argument != "--print_config"]
        )
        if any("bitsandbytes.optim" in argument for argument in parser_arguments):
            import_bitsandbytes()  # importing it directly, as the parser does, could download and run a kernel
        try:
            super().__init__(
                PromptModule,
                CorpusDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                seed_everything_default=0,
                trainer_defaults=TRAINER_DEFAULTS,
                parser_kwargs={"parser_mode": PARSER_MODE, "prog": f"xprops {command}", "exit_on_error": False},
                args=parser_arguments,
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
        except XPropsError:
            raise
        except (jsonargparse.ArgumentError, OmegaConfBaseException, ValueError) as error:
            raise XPropsError(format_parser_error(error)) from error

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args()
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to load instead of the run's.")
        parser.add_argument(
            "--checkpoint_minutes", type=float, default=10.0, help="The maximum interval between checkpoints."
        )

    def before_instantiate_classes(self) -> None:
        if self.config.checkpoint_minutes < 0:
            raise XPropsError(f"--checkpoint_minutes must be >= 0, got {self.config.checkpoint_minutes}.")
        for option, replacement in OPTIMIZER_SECTION_OPTIONS.items():
            if self.config.get("optimizer") and option in self.command_line_options:
                raise XPropsError(
                    f"{option} has no effect with an `optimizer:` section ({self.config.optimizer.class_path})."
                    f" Pass {replacement} instead."
                )
        trainer_config = self.config.trainer
        if trainer_config.default_root_dir is None:
            trainer_config.default_root_dir = str(Path("runs", self.name))
        if trainer_config.precision is not None:
            # The model applies mixed precision itself, so that an export produces the same outputs as the run.
            if str(trainer_config.precision) not in DTYPE_BY_PRECISION:
                raise XPropsError(
                    f"--trainer.precision={trainer_config.precision} is not supported."
                    " Use 32-true, bf16-mixed or 16-mixed."
                )
            self.config.model.init_args.backbone.dtype = DTYPE_BY_PRECISION[str(trainer_config.precision)]
            trainer_config.precision = None
        self.resolved_config: dict[str, Any] = map_strings(
            unescape_string, yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        )
        self.config = map_strings(unescape_string, self.config)
        if self.prints_config:
            print(dump_config_yaml(self.resolved_config), end="")
            sys.exit()
        recorded_paths = LocalPaths.read(self.stored_run_directory) if self.stored_run_directory else LocalPaths()
        self.local_paths = resolve_local_paths(self.config, recorded_paths.absolute_paths, self.command_line_values)

    def after_instantiate_classes(self) -> None:
        # LightningCLI would instantiate the optimizer and the scheduler before the module has parameters.
        if optimizer_config := self.config_init.get("optimizer"):
            self.model.optimizer_factory = partial(instantiate_class, init=optimizer_config)
        if scheduler_config := self.config_init.get("lr_scheduler"):
            self.model.lr_scheduler_factory = partial(instantiate_class, init=scheduler_config)

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """Deferred until the command has resolved its output directory: see `commands.runs.trainer_factory`."""

    def instantiate_module(self) -> PromptModule[Any]:
        return self.parser.instantiate(self.config).model

    @property
    def stored_run_directory(self) -> Path | None:
        """The directory of the run whose config.yaml was passed as `--config`, or None."""
        directories = (path.parent for path in self.config_files if path.name == CONFIG_FILENAME)
        return next((directory for directory in directories if RunDirectory(directory).exists), None)

    @property
    def output_directory(self) -> Path:
        """`trainer.default_root_dir`, or a stored run's current directory if the value comes from its config.yaml."""
        stored_directory = self.stored_run_directory
        if stored_directory and not self.has_root_argument:
            stored_config = yaml.safe_load((stored_directory / CONFIG_FILENAME).read_bytes())
            if stored_config["trainer"]["default_root_dir"] == self.config.trainer.default_root_dir:
                return stored_directory
        return Path(self.config.trainer.default_root_dir).expanduser()

    @property
    def name(self) -> str:
        return self.config_files[0].stem if self.config_files else "experiment"

    @property
    def should_train(self) -> bool:
        trainer_config = self.config.trainer
        return self.model.has_trainable_parameters and trainer_config.max_steps != 0 and trainer_config.max_epochs != 0
