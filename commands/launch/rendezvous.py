"""The rendezvous store. On a single node it listens on loopback only."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from commands.launch.topology import LOOPBACK, Task
from xprops.errors import XPropsError

STARTUP_TIMEOUT = 900  # seconds; imports from a network file system can take minutes
WORKER_TIMEOUT = 10  # seconds; the store exists before a worker starts
STORE_TIMEOUT = timedelta(minutes=30)


def is_store_host(task: Task) -> bool:
    """Rank 0 hosts the store, unless torchrun's agent does."""
    return task.index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def open_store(task: Task) -> tuple[dist.Store, int]:
    """Host the store, or connect to it.

    Returns:
        The store and its port.
    """
    if is_store_host(task):
        tcp_store = _host_store(task)
    else:
        # TCPStore's own retries would block signal handlers.
        _wait_until(lambda: _is_listening(task), task, "rank 0")
        tcp_store = dist.TCPStore(task.address, task.port, timeout=STORE_TIMEOUT)
    # torchrun's store outlives a restart of its processes.
    store = dist.PrefixStore(f"xprops/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", tcp_store)
    return store, tcp_store.port


def wait_for_tasks(store: dist.Store, task: Task) -> None:
    """Block until every task has connected, so that every task is notified of a later failure."""
    if task.launcher != "worker":
        store.add("task_count", 1)
        _wait_until(lambda: store.add("task_count", 0) >= task.count, task, f"all {task.count} tasks")


def _host_store(task: Task) -> dist.TCPStore:
    try:
        if task.node_count > 1:
            return dist.TCPStore(task.address, task.port, is_master=True, timeout=STORE_TIMEOUT, wait_for_workers=False)
        # Without `master_listen_fd`, TCPStore listens on every interface, regardless of `host_name`.
        listener = socket.create_server((LOOPBACK, task.port))
    except (OSError, dist.DistError) as error:
        reason = str(error).partition("\n")[0]
        raise XPropsError(f"Cannot listen on port {task.port} ({reason}). Set MASTER_PORT to a free port.") from error
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _is_listening(task: Task) -> bool:
    try:
        socket.create_connection((task.address, task.port), timeout=5).close()
    except socket.gaierror as error:
        raise XPropsError(
            f"Cannot resolve {task.address} ({error}). Set MASTER_ADDR to the address of the first node."
        ) from error
    except OSError:
        return False
    return True


def _wait_until(condition: Callable[[], bool], task: Task, description: str) -> None:
    timeout = WORKER_TIMEOUT if task.launcher == "worker" else STARTUP_TIMEOUT
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise XPropsError(
                f"Waited {timeout} s for {description} at {task.address}:{task.port}."
                " Check the other tasks' logs, MASTER_ADDR and MASTER_PORT."
            )
        time.sleep(0.1)
