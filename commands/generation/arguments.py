"""The command-line arguments that `generate` and `rewrite` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from commands.cli.model_arguments import add_model_loading_arguments, expand_path
from commands.generation.rows import InputRow, read_rows
from xprops.errors import XPropsError


def create_parser(command: str, description: str | None, input_name: str, input_help: str) -> ArgumentParser:
    """Return a parser for the model, the inputs and the output file.

    Args:
        command: The command's name.
        description: The command's help text.
        input_name: The name of one input, such as "prompt".
        input_help: The help text of the positional inputs.
    """
    parser = ArgumentParser(f"xprops {command}", description=description)
    parser.add_argument("source", help="a run directory, an export or a hub repository")
    parser.add_argument("inputs", nargs="*", metavar=f"{input_name}s", help=input_help)
    parser.add_argument(
        "--file", type=expand_path, help=f"more {input_name}s: a .jsonl file, or a text file with one per line"
    )
    parser.add_argument("--output", type=expand_path, help="a new JSONL file for the input's fields and the outputs")
    parser.add_argument(
        "--also", action="append", default=[], metavar="SOURCE", help="X-Prompt: use this export's words too"
    )
    add_model_loading_arguments(parser)
    parser.set_defaults(input_name=input_name)
    return parser


def parse_arguments(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    options = parser.parse_intermixed_args(arguments)
    for argument in arguments:
        if argument != argument.encode(errors="replace").decode():
            raise XPropsError(f"The argument {argument!r} is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    if options.output and options.output.exists(follow_symlinks=False):
        raise XPropsError(f"--output={options.output} exists, and nothing is overwritten. Pass a new path.")
    return options


def read_input_rows(options: Namespace) -> list[InputRow]:
    """Return a row for each positional input, followed by the rows of `--file`."""
    input_name = options.input_name
    rows = [InputRow(f"{input_name} {number}", {input_name: text}) for number, text in enumerate(options.inputs, 1)]
    if options.file:
        rows += read_rows(options.file, input_name)
    if not rows:
        raise XPropsError(f"No {input_name} was passed. Pass a {input_name}, or a file of {input_name}s with --file.")
    return rows
