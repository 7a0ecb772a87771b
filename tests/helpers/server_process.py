"""Runs `serve` in a subprocess, on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple

RUN_SCRIPT = Path(__file__).parents[2] / "run.py"


class RunningServer(NamedTuple):
    process: subprocess.Popen
    base_url: str
    log_lines: list[str]


@contextmanager
def start_server(arguments, working_directory, environment=None):
    """Yield a `RunningServer` for `serve ARGUMENTS`, and kill its process group on exit."""
    process = subprocess.Popen(
        [sys.executable, RUN_SCRIPT, "serve", *arguments, "--port=0"],
        cwd=working_directory,
        env=os.environ | {"XPROPS_API_KEY": ""} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    log_lines = []

    def read_log():
        for line in process.stdout:
            log_lines.append(line)  # append per line, so that other threads can read `log_lines` immediately

    try:
        for line in process.stdout:
            log_lines.append(line)
            if match := re.match(r"Serving .* at (http://\S+)", line):
                Thread(target=read_log, daemon=True).start()
                yield RunningServer(process, match[1], log_lines)
                return
        raise RuntimeError(f"The server exited with status {process.wait()}:\n{''.join(log_lines)}")
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
