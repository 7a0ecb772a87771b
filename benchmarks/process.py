"""The client of `worker.py`. It does not import torch, because a child process inherits its parent's peak RSS."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryFile
from typing import Any

from xprops.errors import XPropsError

type JsonObject = Mapping[str, Any]

REPOSITORY_ROOT = Path(__file__).parents[1]
MAX_LOG_CHARACTERS = 3000
HUGE_PAGE_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}  # the xprops command sets this too
ENVIRONMENT_BY_IMPLEMENTATION = {
    "default": {},
    "ours": HUGE_PAGE_ENVIRONMENT,
    # glibc retains freed memory with these values, which avoids most of the baseline's page faults.
    "tuned": HUGE_PAGE_ENVIRONMENT | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)},
}


@contextmanager
def start_worker(
    request: JsonObject, implementation: str = "default", python_executable: str = sys.executable
) -> Iterator[Callable[[], Any]]:
    """Start a worker process and send it `request`.

    Yields:
        For a timed request, a function that runs one iteration and returns the worker's response. Otherwise, a
        function that returns the requested function's result.
    """
    environment = os.environ | ENVIRONMENT_BY_IMPLEMENTATION[implementation] | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    command = [python_executable, "-m", "benchmarks.worker"]
    with (
        TemporaryFile("w+") as log_file,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log_file, env=environment, text=True) as process,
    ):

        def send_line(line: str) -> Any:
            assert process.stdin and process.stdout
            print(line, file=process.stdin, flush=True)
            response = process.stdout.readline()
            if response:
                return json.loads(response)
            exit_code = process.wait()
            log_file.seek(0)
            log_tail = log_file.read()[-MAX_LOG_CHARACTERS:]
            raise XPropsError(f"{request['function']} failed with exit code {exit_code}:\n{log_tail}")

        try:
            first_response = send_line(json.dumps(request))
            yield (lambda: send_line("")) if request["is_timed"] else (lambda: first_response)
        except BaseException:
            process.kill()
            raise


def call_in_subprocess(
    function_path: str, job_config: JsonObject | None = None, *, implementation: str = "default", **kwargs: Any
) -> Any:
    """Call `benchmarks.<function_path>` in a worker process and return its result.

    Args:
        function_path: A dotted path, relative to this package.
        job_config: The fields of a `Job`, which is passed as the first argument.
        implementation: A key of `ENVIRONMENT_BY_IMPLEMENTATION`.
        kwargs: Keyword arguments of the function, as JSON values.
    """
    request = {"function": function_path, "job": job_config, "kwargs": kwargs, "is_timed": False}
    with start_worker(request, implementation) as get_result:
        return get_result()
