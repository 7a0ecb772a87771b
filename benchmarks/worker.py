"""Runs one implementation in a separate process, which isolates its peak memory and its environment variables.

The parent writes a JSON request to stdin, then one line per iteration. Responses are JSON lines on stdout. Of xprops's
dependencies this module requires only torch, so it also runs in the environment of the `adapters` baseline.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NoReturn

import torch

from xprops.backbone.devices import get_peak_memory_bytes

type Workload = dict[str, Any]


@dataclass
class Job:
    """The input of every implementation of a benchmark case.

    Attributes:
        is_verification: Whether this is the small float32 job whose outputs are compared between implementations.
        directory: The directory for temporary files.
        workload: The examples and hyperparameters, from `workloads.py`.
    """

    model_name: str
    dtype: str
    device: str
    corpus: str
    example_count: int
    is_verification: bool
    directory: str
    workload: Workload = field(default_factory=dict)


class IterationTimer:
    """Starts an iteration on each request from the parent and reports its duration. Exits when stdin closes."""

    def __init__(self, job: Job, send_response: Callable[[object], None]) -> None:
        self.device = torch.device(job.device)
        self.send_response = send_response
        self.start_time: float | None = None

    def run_iterations(self, function: Callable[[], object]) -> NoReturn:
        while True:
            self.start_iteration()
            self.end_iteration(function())

    def start_iteration(self) -> None:
        if self.start_time is None:
            self.send_response("ready")
        if not sys.stdin.readline():
            sys.exit()
        self.start_time = self._read_synchronized_clock()

    def end_iteration(self, outputs: object, **metrics: float) -> None:
        assert self.start_time is not None
        seconds = self._read_synchronized_clock() - self.start_time
        memory_bytes = get_peak_memory_bytes(self.device)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the other implementations use the same device
        self.send_response({"seconds": seconds, "memory_bytes": memory_bytes, "outputs": outputs, **metrics})

    def _read_synchronized_clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def import_function(function_path: str) -> Callable[..., Any]:
    """Import a function by its dotted path, relative to this package."""
    module_name, _, function_name = function_path.rpartition(".")
    return getattr(import_module(f"benchmarks.{module_name}"), function_name)


def main() -> None:
    response_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirect stdout to stderr, so that library output cannot corrupt the responses

    def send_response(response: object) -> None:
        print(json.dumps(response), file=response_file, flush=True)

    request = json.loads(sys.stdin.readline())
    function = import_function(request["function"])
    args: list[object] = []
    if request["job"]:
        job = Job(**request["job"])
        args.append(job)
        if request["is_timed"]:
            args.append(IterationTimer(job, send_response))
    send_response(function(*args, **request["kwargs"]))


if __name__ == "__main__":
    main()
