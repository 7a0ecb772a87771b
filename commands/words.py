"""`words`: inspect, rename and export imaginary words. By default, list them."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from commands.cli.console import print_table
from commands.cli.model_arguments import (
    add_model_loading_arguments,
    expand_path,
    load_xprompt_model,
    parse_key_value_pairs,
)
from xprops.errors import XPropsError
from xprops.storage import require_empty_directory
lazy from xprops.xprompt.nearest_tokens import find_nearest_tokens

DEFAULT_NEAREST_COUNT = 5


def run_words(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("xprops words", description=__doc__)
    parser.add_argument("sources", nargs="+", help="runs, exports or hub repositories, whose words are used together")
    parser.add_argument("--rename", action="append", default=[], metavar="OLD=NEW", help="rename a word in the output")
    parser.add_argument("--attribute", metavar="TEXT", help="rank the words by their likelihood of this text")
    parser.add_argument("--save", type=expand_path, metavar="DIRECTORY", help="write all the words as one export")
    parser.add_argument(
        "--bake", type=expand_path, metavar="DIRECTORY", help="write a Hugging Face model with the words merged in"
    )
    parser.add_argument(
        "--nearest", type=int, metavar="N", help=f"tokens to list for each word; default: {DEFAULT_NEAREST_COUNT}"
    )
    add_model_loading_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    _validate_options(options)

    model = load_xprompt_model(options.sources, options)
    for old_name, new_name in parse_key_value_pairs(options.rename, "--rename").items():
        model.rename_word(old_name.strip("<>"), new_name.strip("<>"))
    if options.save:
        model.save(options.save)
    if options.bake:
        model.bake(options.bake)
    if options.attribute:
        print_table(
            ["word", "probability"],
            ((f"<{name}>", f"{probability:.3f}") for name, probability in model.attribute(options.attribute).items()),
        )
    elif not (options.save or options.bake):
        _print_words(model, DEFAULT_NEAREST_COUNT if options.nearest is None else options.nearest)


def _print_words(model: Any, nearest_count: int) -> None:
    author_by_word = {name: author for author, name in model.authors.items() if name in model.words.row_ranges}
    nearest_tokens = find_nearest_tokens(model.backbone, [model.words[name] for name in author_by_word], nearest_count)
    rows = (
        (f"<{name}>", author, " ".join(repr(token) for token, _ in tokens))
        for (name, author), tokens in zip(author_by_word.items(), nearest_tokens, strict=True)
    )
    print_table(["word", "author", "nearest tokens"], rows)


def _validate_options(options: Namespace) -> None:
    """Reject invalid option combinations before a model is loaded or a file is written."""
    output_directories = [path.resolve() for path in (options.save, options.bake) if path]
    if options.rename and not output_directories:
        raise XPropsError(
            "--rename never modifies its source. Pass --save=DIRECTORY or --bake=DIRECTORY for the result."
        )
    if options.attribute is not None and not options.attribute.strip():
        raise XPropsError("--attribute is empty. Pass the text to attribute.")
    if options.nearest is not None and (output_directories or options.attribute):
        raise XPropsError("--nearest applies to the word list, which --save, --bake and --attribute omit. Remove it.")
    if options.nearest is not None and options.nearest < 0:
        raise XPropsError(f"--nearest must be >= 0, got {options.nearest}.")
    if len(set(output_directories)) < len(output_directories):
        raise XPropsError(f"--save and --bake are both {options.save}. Pass a different directory to each.")
    for directory in output_directories:
        require_empty_directory(directory)
