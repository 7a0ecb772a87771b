"""Measure the throughput of `serve` with concurrent clients on four imaginary words, relative to sequential requests.

The words are untrained, which does not change the cost of a token. Prints one JSON object.
"""

import json
import re
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from os import environ
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import NamedTuple

import torch
from openai import OpenAI

from commands.server.access import API_KEY_VARIABLE
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.xprompt.model import XPrompt
from xprops.xprompt.templates import Templates

RUN_SCRIPT = Path(__file__).parents[1] / "run.py"
WORDS = ("john", "mary", "peter", "anna")
PRODUCTS = ("kettle", "bicycle", "lamp", "jacket", "printer", "sofa", "camera", "ladder")
COMPLAINTS = ("arrived broken", "is three weeks late", "has the wrong color", "was charged twice", "stopped working")


class Reply(NamedTuple):
    text: str
    token_count: int
    first_token_seconds: float


def save_untrained_words(model_name: str, output_directory: str) -> None:
    backbone = load_causal_backbone(BackboneConfig(model_name), torch.device("cpu"))
    model = XPrompt(backbone, Templates(), DecodingConfig(), multiline=True)
    for word in WORDS:
        model.add_authors([word], 1, word.title())
    model.save(output_directory)


@contextmanager
def connect_to_new_server(export_directory: str) -> Iterator[OpenAI]:
    """Start `serve` on a free loopback port. Its log goes to standard error."""
    command = [sys.executable, str(RUN_SCRIPT), "serve", export_directory, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environ | {API_KEY_VARIABLE: ""}) as process:
        assert process.stderr is not None
        log_thread = Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if match := re.match(r"Serving .* at (http://\S+)", line):
                    log_thread.start()
                    yield OpenAI(base_url=match[1], api_key="unused", max_retries=0)
                    return
            sys.exit("The server did not start.")
        finally:
            process.terminate()
            if log_thread.is_alive():
                log_thread.join()


def stream_reply(client: OpenAI, max_tokens: int, request_index: int) -> Reply:
    """Send one streaming request. Each `request_index` has a distinct message, to prevent KV cache sharing."""
    product = PRODUCTS[request_index % len(PRODUCTS)]
    complaint = COMPLAINTS[request_index % len(COMPLAINTS)]
    message = f"{product.title()} order {request_index}: it {complaint}. Please help."
    start_time = time.perf_counter()
    stream = client.chat.completions.create(
        model=WORDS[request_index % len(WORDS)],
        messages=[{"role": "user", "content": message}],
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = ""
    token_count = 0
    first_token_seconds = 0.0
    for chunk in stream:
        if chunk.usage:
            token_count = chunk.usage.completion_tokens
        elif chunk.choices[0].delta.content:
            text += chunk.choices[0].delta.content
            first_token_seconds = first_token_seconds or time.perf_counter() - start_time
    return Reply(text, token_count, first_token_seconds)


def run_clients(client: OpenAI, max_tokens: int, client_count: int, request_count: int) -> tuple[list[Reply], float]:
    """Return the replies and the generated tokens per second. A failed request raises an exception."""
    start_time = time.perf_counter()
    with ThreadPoolExecutor(client_count) as executor:
        replies = list(executor.map(partial(stream_reply, client, max_tokens), range(request_count)))
    return replies, sum(reply.token_count for reply in replies) / (time.perf_counter() - start_time)


def summarize_replies(replies: Sequence[Reply], tokens_per_second: float) -> dict[str, float]:
    return {
        "requests": len(replies),
        "tokens": sum(reply.token_count for reply in replies),
        "tokens_per_second": round(tokens_per_second, 1),
        "max_first_token_seconds": round(max(reply.first_token_seconds for reply in replies), 2),
    }


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.serve", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the backbone (default: %(default)s)")
    parser.add_argument("--clients", type=int, default=16, help="concurrent clients, with two requests each")
    parser.add_argument("--max_tokens", type=int, default=64, help="maximum number of generated tokens per request")
    arguments = parser.parse_args()

    with TemporaryDirectory() as export_directory:
        save_untrained_words(arguments.model, export_directory)
        with connect_to_new_server(export_directory) as client:
            run_clients(client, 2, arguments.clients, arguments.clients)  # warm-up
            sequential_replies, sequential_throughput = run_clients(client, arguments.max_tokens, 1, len(WORDS))
            concurrent_replies, concurrent_throughput = run_clients(
                client, arguments.max_tokens, arguments.clients, 2 * arguments.clients
            )
    metrics = {
        "speedup": round(concurrent_throughput / sequential_throughput, 2),
        "texts_match": all(
            sequential_reply.text == concurrent_reply.text
            for sequential_reply, concurrent_reply in zip(sequential_replies, concurrent_replies, strict=False)
        ),
        "sequential": summarize_replies(sequential_replies, sequential_throughput),
        "concurrent": summarize_replies(concurrent_replies, concurrent_throughput),
    }
    print(json.dumps(metrics, indent=2))


if __name__ == "__main__":
    main()
