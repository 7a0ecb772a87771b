"""The options of every command that loads an export."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

import xprops
from xprops.errors import XPropsError


def add_model_loading_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--backbone", help="the backbone's hub name or directory, overriding the export's")
    parser.add_argument("--device", help="the device (default: a GPU, if available)")
    parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="the backbone's dtype (default: the run's)"
    )
    parser.add_argument(
        "--trust_remote_code", action="store_true", help="allow custom code from the backbone's repository"
    )
    parser.add_argument("--compile", action="store_true", help="compile a causal backbone's decoding step")


def expand_path(argument: str) -> Path:
    """Convert an argument to a path. The shell does not expand the tilde in `--option=~/path`."""
    return Path(os.path.expanduser(argument))  # noqa: PTH111 - Path.expanduser raises on "~draft"


def load_model(sources: Sequence[str], options: Namespace) -> Any:
    """Call `xprops.load` on runs, exports or hub repositories, with the options of `add_model_loading_arguments`."""
    for source in sources:
        _import_run_method(expand_path(source))
    return xprops.load(
        *sources,
        backbone=options.backbone,
        device=options.device,
        dtype=options.dtype,
        trust_remote_code=options.trust_remote_code,
        compile=options.compile,
    )


def _import_run_method(run_directory: Path) -> None:
    """Import the module of a user's method class that a run's config.yaml names. An export has no such file."""
    config_path = run_directory / "config.yaml"
    if not (config_path.is_file() and (run_directory / "run.json").is_file() and (run_directory / "export").is_dir()):
        return
    try:
        class_path = yaml.safe_load(config_path.read_bytes())["model"]["init_args"]["method"]["class_path"]
    except yaml.YAMLError, KeyError, TypeError:  # X-Prompt has no method class, and the export may load without it
        return
    module_name = str(class_path).rpartition(".")[0]
    if not module_name or module_name.startswith("xprops."):
        return
    try:
        import_module(module_name)
    except ModuleNotFoundError as error:
        raise XPropsError(
            f"{config_path} names the method {class_path}: {error}."
            f" Run the command in the directory that contains the module {error.name}, or install its package."
        ) from error


def load_xprompt_model(sources: Sequence[str], options: Namespace) -> Any:
    model = load_model(sources, options)
    if model.model_type != "xprompt":
        raise XPropsError(f"{sources[0]} is a PROPS model, and this command is for X-Prompt. Pass an X-Prompt run.")
    return model


def parse_key_value_pairs(assignments: Sequence[str], option: str) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of a repeatable option. `option` is its name, for error messages."""
    values: dict[str, str] = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise XPropsError(f"{option} expects NAME=VALUE, got {assignment!r}.")
        if name in values:
            raise XPropsError(f"{option} sets {name!r} twice. Pass it once.")
        values[name] = value
    return values
