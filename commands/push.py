"""`push`: upload an export and its model card to a Hugging Face hub repository, which is private by default."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from rich.console import Console
from rich.prompt import Confirm

from commands.cli.model_arguments import expand_path
from xprops.errors import XPropsError
lazy from xprops.export import read_export
lazy from xprops.hub import push_export


def run_push(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("xprops push", description=__doc__)
    parser.add_argument("source", type=expand_path, help="the directory of a run or an export")
    parser.add_argument("repository", metavar="OWNER/REPOSITORY", help="created if it does not exist")
    parser.add_argument("--public", action="store_true", help="create a public repository, or upload to one")
    parser.add_argument("--yes", action="store_true", help="upload training text without a confirmation prompt")
    options = parser.parse_args(arguments)
    if not options.source.exists():  # `read_export` would look for it on the hub
        raise XPropsError(f"{options.source} does not exist. Pass the directory of a run or of an export.")

    requires_confirmation = (options.public or sys.stdin.isatty()) and not options.yes
    confirm = _confirm_upload if requires_confirmation else None
    print(push_export(read_export(options.source), options.repository, private=not options.public, confirm=confirm))


def _confirm_upload() -> None:
    if not sys.stdin.isatty():
        raise XPropsError("--public would publish the training text above, so nothing was sent. Add --yes to confirm.")
    try:
        is_confirmed = Confirm.ask("Upload this text?", default=False, console=Console(stderr=True))
    except EOFError:
        is_confirmed = False
    if not is_confirmed:
        raise XPropsError("The upload was cancelled. Nothing was sent.")
