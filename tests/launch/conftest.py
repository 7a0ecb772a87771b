import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.runs.conftest import corpus_directory, make_fit_arguments  # noqa: F401

REPOSITORY_ROOT = Path(__file__).parents[2]
PROCESS_TIMEOUT_SECONDS = 600  # below the 30-minute timeout of collective operations
TORCHRUN_COMMAND = [sys.executable, "-m", "torch.distributed.run"]
# torchrun's TCPStore listens on all interfaces, so the tests run torchrun only in a network namespace.
NETWORK_NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def require_namespaces():
    if (
        not shutil.which("unshare")
        or subprocess.run([*NETWORK_NAMESPACE_PREFIX, "true"], capture_output=True).returncode
    ):
        pytest.skip("network namespaces are not available")


def wait_for_processes(processes):
    """Block until `processes` and their descendants exit. Return the exit statuses and the combined output."""
    output = "".join(process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)[0] for process in processes)
    return [process.returncode for process in processes], output


@pytest.fixture
def start_process():
    processes = []

    def start_in_new_session(command, environment_variables=None):
        environ = {name: value for name, value in os.environ.items() if name == "SLURM_CONF" or "SLURM_" not in name}
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=REPOSITORY_ROOT,
            env=environ | (environment_variables or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start_in_new_session
    for process in processes:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
