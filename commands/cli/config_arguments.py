"""Preprocessing of command-line arguments and config files for jsonargparse."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from commands.cli.string_escaping import escape_argument
from commands.runs.identity import normalize_key
from datamodules.readers.files import read_text
from xprops.errors import XPropsError

PACKAGE_ROOT = Path(__file__).parents[2]
STRING_OPTION_PREFIXES = ("--model.", "--data.", "--trainer.default_root_dir", "--ckpt_path")
BACKBONE_KEY = "model.backbone"
CONFIG_FILE_SUFFIXES = (".yaml", ".yml", ".json")


def preprocess_arguments(arguments: Sequence[str]) -> tuple[list[str], list[Path]]:
    """Inline each config file, and escape each string value.

    Returns:
        The arguments for the parser, and the config files in command-line order.
    """
    processed_arguments: list[str | Path] = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        option, has_value, value = argument.partition("=")
        if option in ("--config", "-c"):
            processed_arguments.append(find_config(value if has_value else next(remaining_arguments, "")))
        elif option.startswith(STRING_OPTION_PREFIXES) and not option.endswith(".help"):
            value = value if has_value else next(remaining_arguments, "")
            if _is_backbone_name(option.removeprefix("--"), value):
                option += ".name"
            processed_arguments.append(_format_override(option, escape_argument(value)))
        else:
            processed_arguments.append(argument)
    config_paths = [item for item in processed_arguments if isinstance(item, Path)]
    # A small/ overlay sets arguments of the experiment's method class, so it must precede a method/ overlay.
    overlays = [
        path for category in ("small", "method") for path in config_paths if _is_shipped_overlay(path, category)
    ]
    ordered_overlays = iter(overlays)
    processed_arguments = [next(ordered_overlays) if item in overlays else item for item in processed_arguments]
    parser_arguments = [
        f"--config={_read_config_text(item)}" if isinstance(item, Path) else item for item in processed_arguments
    ]
    return parser_arguments, config_paths


def find_config(name: str) -> Path:
    """Resolve `name` against the working directory, and then against the package root."""
    for path in (Path(os.path.expanduser(name)), PACKAGE_ROOT / name):  # noqa: PTH111 - Path raises on "~draft"
        if path.is_file():
            return path
        if (path / "config.yaml").is_file():
            raise XPropsError(f"--config={name} is a directory. Pass --config={path / 'config.yaml'}.")
    raise XPropsError(f"There is no config file {name}. The shipped configs are in {PACKAGE_ROOT / 'configs'}.")


def read_yaml(path: Path) -> Any:
    """Parse a YAML file in any text encoding. A syntax error raises XPropsError, with the file name and the line."""
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise XPropsError(f"{path} is not valid YAML: {reason}") from error
    except RecursionError:
        raise XPropsError(f"{path} exceeds the YAML parser's nesting limit. Check that it is a config file.") from None


def _is_shipped_overlay(path: Path, category: str) -> bool:
    shipped_name = Path("configs", category, path.name)
    return path.absolute().parts[-3:] == shipped_name.parts and (PACKAGE_ROOT / shipped_name).is_file()


def _format_override(option: str, value: str) -> str:
    """Format `option=value`. A nested null is wrapped in a mapping, since jsonargparse would parse it as "None"."""
    parent_key, _, field_name = normalize_key(option).rpartition(".")
    return f'{parent_key}={{"{field_name}": null}}' if value == "null" and "." in parent_key else f"{option}={value}"


def _read_config_text(path: Path) -> str:
    """Read and validate a config file. jsonargparse accepts only UTF-8, and its errors omit the file name."""
    content = read_yaml(path)
    text = read_text(path)
    if content is None:
        return "{}"
    if not isinstance(content, dict):
        raise XPropsError(f"--config={path} is not a YAML mapping. To train on a data file, pass it as --data.path.")
    for section in ("model", "data", "trainer"):
        if section in content and content[section] is None:  # an empty section parses as None
            text = re.sub(rf"^{section}:.*", "", text, flags=re.MULTILINE)
    document = yaml.compose(text, yaml.SafeLoader)  # nodes keep each scalar's quoting, which determines its type
    if document is None:
        return "{}"
    return yaml.serialize(document, allow_unicode=True) if _expand_backbone_name(document) else text


def _is_backbone_name(key: str, value: str) -> bool:
    """Return whether `key=value` is shorthand for `model.backbone.name=value`.

    jsonargparse cannot do this: with the type `BackboneConfig | str`, a later override of one field drops the name.
    """
    if normalize_key(key) != BACKBONE_KEY or value in ("", "null", "~"):
        return False
    return not (value.startswith("{") or value.endswith(CONFIG_FILE_SUFFIXES))


def _expand_backbone_name(node: yaml.Node, key_prefix: str = "") -> bool:
    """Replace `backbone: NAME` with `backbone: {name: NAME}` in place, and return whether `node` was modified."""
    if not isinstance(node, yaml.MappingNode):
        return False
    for index, (key_node, value_node) in enumerate(node.value):
        key = f"{key_prefix}{key_node.value}"
        if isinstance(value_node, yaml.ScalarNode) and _is_backbone_name(key, value_node.value):
            name_node = yaml.ScalarNode(yaml.SafeLoader.DEFAULT_SCALAR_TAG, "name")
            node.value[index] = (key_node, yaml.MappingNode(node.tag, [(name_node, value_node)]))
            return True
        if key in ("model", "model.init_args") and _expand_backbone_name(value_node, f"{key}."):
            return True
    return False
