"""`serve`: serve imaginary words and PROPS tasks through OpenAI's chat completions API, selected by `model`."""

import os
import socket
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import fields
from importlib.util import find_spec

from commands.cli.model_arguments import add_model_loading_arguments
from commands.server.access import API_KEY_VARIABLE, require_api_key
from commands.server.schema import ServerLimits
from xprops.errors import XPropsError
lazy from commands.server.app import run_server

LIMIT_DESCRIPTIONS = {
    "max_prompt_tokens": "the maximum length of a prompt",
    "max_tokens": "the maximum of a request's max_tokens",
    "max_batch_size": "the maximum number of sequences that are generated together",
    "max_queue_size": "the maximum number of sequences that are running or waiting",
}


def run_serve(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("xprops serve", description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="RUN", help="a run directory, an export or a hub repository")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"default: %(default)s; a non-loopback address requires {API_KEY_VARIABLE}"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 selects a free port")
    for field in fields(ServerLimits):
        description = f"{LIMIT_DESCRIPTIONS[field.name]} (default: %(default)s)"
        parser.add_argument(f"--{field.name}", type=int, default=field.default, help=description)
    add_model_loading_arguments(parser)
    options = parser.parse_intermixed_args(arguments)

    limits = ServerLimits(**{name: getattr(options, name) for name in LIMIT_DESCRIPTIONS})
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    require_api_key(options.host, api_key)
    if find_spec("litserve") is None:
        raise XPropsError('`serve` requires LitServe. In the clone of xprops, run `pip install ".[serve]"`.')
    with _create_listener(options.host, options.port) as listener:
        run_server(listener, options, limits, api_key)


def _create_listener(host: str, port: int) -> socket.socket:
    """Bind before the models load, so that a port in use fails immediately, and connections are queued."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = str(error).rstrip(".")
        raise XPropsError(f"Cannot listen on --host={host} --port={port}: {reason}. Pass other values.") from error
    # Connections inherit this option, which sends each token without delay.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
