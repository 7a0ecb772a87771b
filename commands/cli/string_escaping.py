"""Escaping that keeps jsonargparse from reinterpreting string values.

jsonargparse parses and interpolates every string again at each nesting level. "Note: be brief" would become a mapping,
"#1" null, and an escaped `${` an interpolation. Such strings are hex-encoded during parsing.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import jsonargparse
import yaml

PARSER_MODE = "omegaconf+"
_ESCAPED_PATTERN = re.compile("__xprops_((?:[0-9a-f]{2})*)__")
_SAFE_PATTERN = re.compile(r"(?!null$)[\w./+-]*", re.IGNORECASE)


def escape_string(text: str) -> str:
    """Hex-encode `text` if the parser could change it. `unescape_string` is the inverse."""
    return text if _SAFE_PATTERN.fullmatch(text) else f"__xprops_{text.encode(errors='surrogateescape').hex()}__"


def unescape_string(text: str) -> str:
    return _ESCAPED_PATTERN.sub(lambda match: bytes.fromhex(match[1]).decode(errors="surrogateescape"), text)


def map_strings(function: Callable[[str], Any], value: Any) -> Any:
    """Return a copy of a config with `function` applied to each string."""
    if isinstance(value, jsonargparse.Namespace):
        namespace_copy = value.clone()
        for key, item in value.items():
            namespace_copy[key] = map_strings(function, item)
        return namespace_copy
    if isinstance(value, dict):
        return {key: map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_strings(function, item) for item in value)
    return function(value) if isinstance(value, str) else value


def dump_config_yaml(config: Any) -> str:
    """Serialize a resolved config so that parsing the result returns the same values."""
    return yaml.safe_dump(
        map_strings(lambda text: text.replace("${", r"\${"), config), sort_keys=False, allow_unicode=True
    )


def escape_argument(value: str) -> str:
    """Escape a command-line value, which is null, a [list], a {key: value} mapping, or else a literal string."""
    if value == "null":
        return value
    try:
        # BaseLoader keeps scalars such as 007 as strings.
        parsed_value = yaml.load(value, yaml.BaseLoader) if value.startswith(("[", "{")) else None
    except yaml.YAMLError:
        parsed_value = None
    if isinstance(parsed_value, list) or (isinstance(parsed_value, dict) and any(parsed_value.values())):
        return json.dumps(_escape_items(parsed_value))
    return escape_string(value)


def _escape_items(value: Any) -> Any:
    """Escape nested strings. "null" becomes None in a mapping, but not in a list, where it may be an author name."""
    if isinstance(value, dict):
        return {key: None if item == "null" else _escape_items(item) for key, item in value.items()}
    return [_escape_items(item) for item in value] if isinstance(value, list) else escape_string(value)


def configure_parser() -> None:
    """Register the loader that escapes a config file's strings. jsonargparse stores it globally, so call this once."""
    jsonargparse.set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
    jsonargparse.ArgumentParser(parser_mode=PARSER_MODE).parse_string("{}")  # the first use registers the loader
    load_with_interpolation = jsonargparse.get_loader(PARSER_MODE)

    def escape_unless_interpolated(text: str) -> str:
        return text if re.search(r"(?<!\\)\$\{", text) else escape_string(text.replace(r"\${", "${"))

    def load_escaped(content: str) -> Any:
        parsed_config = jsonargparse.get_loader("yaml")(content)
        if not isinstance(parsed_config, dict | list):
            return parsed_config
        escaped_config = map_strings(escape_unless_interpolated, parsed_config)
        if "${" not in content:
            return escaped_config
        return load_with_interpolation(yaml.safe_dump(escaped_config, sort_keys=False))

    jsonargparse.set_loader(PARSER_MODE, load_escaped, (yaml.YAMLError,))
