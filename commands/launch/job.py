"""Starts a command's worker processes, creates their process group, and synchronizes their exit."""

import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

lazy import torch
lazy import torch.distributed as dist

from callbacks.signals import exit_on_stop_signals
from commands.launch.topology import Task, Topology, build_worker_variables, detect_task
from xprops.errors import XPropsError
lazy from commands.launch.rendezvous import is_store_host, open_store, wait_for_tasks
lazy from commands.launch.watchdog import Watchdog


class Job:
    """This process's connection to the other ranks. A single-process run opens no connection."""

    def __init__(self) -> None:
        self.watchdog: Watchdog | None = None
        self._rank = 0
        self._owns_process_group = False

    def connect(self, task: Task) -> None:
        """Join the rendezvous. After this call, a failure of any rank terminates this process."""
        if self.watchdog or dist.is_initialized():  # an externally created process group is not monitored
            return
        self._rank = task.index
        self._store, self._port = open_store(task)
        self.watchdog = Watchdog(self._store, is_store_host(task))
        self.watchdog.start()
        wait_for_tasks(self._store, task)

    def assign_rank(self, topology: Topology) -> None:
        """Set this process's global rank. Call this before anything is logged or written."""
        if topology.task.count > 1:
            self.connect(topology.task)
        if self.watchdog:
            self._rank = topology.rank
            os.environ["RANK"] = str(topology.rank)  # loggers read it

    def init_process_group(
        self, topology: Topology, device: torch.device, backend: str, timeout: timedelta | None
    ) -> None:
        """Start this node's workers, and create the default process group."""
        if dist.is_initialized():
            return
        if topology.task.node_count == 1:
            loopback_interface = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback_interface, NCCL_SOCKET_IFNAME=loopback_interface)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store: dist.Store = dist.HashStore()
        if topology.world_size > 1:
            self.connect(topology.task)
            self._check_devices(topology, device)
            self._start_workers(topology)
            store = dist.PrefixStore("process_group", self._store)
        dist.init_process_group(
            backend,
            store=store,
            rank=topology.rank,
            world_size=topology.world_size,
            timeout=timeout,
            device_id=device if device.type == "cuda" else None,
        )
        self._owns_process_group = True

    def finish(self, error: BaseException | None) -> None:
        """Wait for the other ranks. If any rank has failed, exit the process."""
        if self.watchdog:
            status, message = _describe_exit(error)
            if message and self._rank:
                message += f" (rank {self._rank} on {socket.gethostname()})"
            self.watchdog.finish(status, message)
            self.watchdog = None
        if self._owns_process_group:
            self._owns_process_group = False
            dist.destroy_process_group()

    def _start_workers(self, topology: Topology) -> None:
        assert self.watchdog is not None
        for local_rank in range(1, topology.worker_count + 1):
            environ = os.environ | build_worker_variables(topology, local_rank, self._port)
            worker = subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=environ)
            self.watchdog.workers[topology.rank + local_rank] = worker

    def _check_devices(self, topology: Topology, device: torch.device) -> None:
        """Check that all tasks have the same world size and device type, and that no two share a GPU."""
        layout = f"{topology.world_size} {device.type} devices"
        first_layout = self._store.compare_set("layout", "", layout).decode()
        if first_layout != layout:
            raise XPropsError(
                f"The nodes disagree on the world size: {layout} versus {first_layout}."
                " Allocate the same number of GPUs on each node (--gpus-per-node), or pass --trainer.devices."
            )
        if device.type == "cuda":
            uuid = torch.cuda.get_device_properties(device).uuid
            if self._store.add(f"gpu/{uuid}", 1) > 1:
                raise XPropsError(f"Several ranks were assigned the GPU {uuid}. Start at most one task for each GPU.")


job = Job()


@contextmanager
def supervise_ranks() -> Iterator[None]:
    """Run a command so that all of its ranks exit together, with the status of the first rank that fails."""
    try:
        with exit_on_stop_signals():
            _connect_tasks()
        yield
    except BaseException as error:
        job.finish(error)
        raise
    job.finish(None)


def _connect_tasks() -> None:
    """Connect before the config is parsed, so that a parse error on one node propagates to all ranks."""
    try:
        task = detect_task(os.environ)
        if task.count > 1:
            job.connect(task)
    except XPropsError as error:
        sys.exit(f"Error: {error}")


def _describe_exit(error: BaseException | None) -> tuple[int, str]:
    """Return the exit status and the message that the interpreter would report for `error`."""
    match error:
        case None | SystemExit(code=None):
            return 0, ""
        case SystemExit(code=int(status)):
            return status, ""
        case SystemExit(code=message):
            return 1, str(message)
        case KeyboardInterrupt():
            return 128 + signal.SIGINT, ""
        case _:
            return 1, "".join(traceback.format_exception(error)).rstrip()
