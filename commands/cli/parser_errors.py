"""Reduces jsonargparse's nested error reports to one line: the key, the innermost cause and a remedy."""

import re

from commands.cli.string_escaping import unescape_string
from xprops.errors import XPropsError, format_list
from xprops.props.method import Method

# The lines that jsonargparse adds at each nesting level and for each union type, and its attempt to read a class
# name as the path of a config file.
SKIPPED_PREFIXES = (
    *("Parser key", "Problem with given", "Does not validate", "Subtypes", "Errors", "Given value"),
    "Expected a path but",
)


def format_parser_error(error: BaseException) -> str:
    """Return a one-line message for an error that jsonargparse or OmegaConf raised."""
    report = unescape_string(str(error))
    key = ".".join(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', report))).replace(".init_args", "")
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
        if isinstance(cause, XPropsError):
            return str(cause)

    lines = (line.strip(" -") for line in report.splitlines())
    reason = next((line for line in lines if line and not line.startswith(SKIPPED_PREFIXES)), report).rstrip(".")
    reason = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", reason).replace("typing.Literal", "value in ")
    message = f"{reason}. {_get_remedy(key, reason, cause)}."
    return f"--{key}: {message}" if key else message


def _get_remedy(key: str, reason: str, cause: BaseException) -> str:
    if isinstance(cause, ModuleNotFoundError):
        return f"Run the command in the directory that contains the module {cause.name}, or install its package"
    if isinstance(cause, AttributeError) or "import path" in reason.lower() or "valid subclass" in reason:
        if key.endswith("method"):
            method_names = (
                method_name
                for method_name, method in Method.registry.items()
                if method.__module__.startswith("xprops.") and method.attach is not Method.attach
            )
            return f"Pass one of {format_list(sorted(method_names))}, or MODULE.CLASS for a custom method"
        if key == "trainer.logger":
            return "Pass --config=configs/logger/wandb.yaml for W&B, or a logger class as MODULE.CLASS"
        return "Pass the class as MODULE.CLASS, as class_path does in the shipped configs"
    if "is not accepted" in reason:
        return "Check the key against --print_config. An overlay must follow an experiment config that it applies to"
    if "Unable to load config" in reason:
        return f"Set one of its keys as --{key}.KEY=VALUE; --print_config lists them"
    if re.match("unrecognized arguments: [^-]", reason):
        return "Pass a config as --config=FILE, a run as --config=RUN/config.yaml, and quote values with spaces"
    if "required: " in reason:
        parameter_name = reason.rpartition("required: ")[2].split(",")[0]
        if key:
            return f"Pass --{key}.{parameter_name}"
        return "Begin with an experiment, such as --config configs/xprompt_demo.yaml"
    if key == "seed_everything" or "numpy accepts" in reason:
        return "Pass --seed_everything an integer from 0 to 4294967295"
    if "Expected a str" in reason:
        return "In a config file, quote the string"
    if reason.startswith(("Expected a list", "Expected a Sequence")):
        return "Write it as [a, b]"
    return "Add --print_config to a working command to see all keys and their values"
