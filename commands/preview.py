"""`preview`: print a JSON summary of a config's corpus."""

import json
from collections.abc import Sequence

from commands.cli.lightning_cli import XPropsCLI
from xprops.terminal import escape_control_characters


def run_preview(arguments: Sequence[str]) -> None:
    summary = XPropsCLI("preview", arguments).datamodule.build_preview()
    print(escape_control_characters(json.dumps(summary, indent=2, ensure_ascii=False)))
