"""Two-rank scenarios that do not import Lightning. Usage: python -m tests.launch.scenarios SCENARIO DIRECTORY."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from commands.launch import watchdog
from commands.launch.job import job, supervise_ranks
from commands.launch.topology import detect_topology

BLOCKING_SECONDS = 3600


def record_listening_addresses(rank, output_directory):
    dist.barrier()
    connections = psutil.Process().net_connections("tcp")
    addresses = [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]
    (output_directory / f"sockets{rank}.json").write_text(json.dumps(addresses))


def fail_on_last_rank(rank, output_directory):
    if rank == 1:
        raise RuntimeError("injected failure")
    dist.barrier()


def fail_on_every_rank(rank, output_directory):
    sys.exit("Error: injected failure")


def signal_blocked_rank(rank, output_directory):
    """Send SIGUSR1 to rank 0 while it blocks in a barrier that rank 1 never joins."""
    dist.barrier()
    if rank == 0:
        dist.barrier()
    time.sleep(0.5)
    os.kill(int((output_directory / "pid0").read_text()), signal.SIGUSR1)
    time.sleep(BLOCKING_SECONDS)


def suppress_system_exit(rank, output_directory):
    """Suppress the SystemExit that SIGUSR1 raises and return normally, as the `trial` command does."""
    if rank == 0:
        dist.barrier()
    with suppress(SystemExit):
        signal.raise_signal(signal.SIGUSR1)


def exit_during_checkpoint(rank, output_directory):
    if rank == 1:
        dist.barrier()
        sys.exit(128 + signal.SIGTERM)
    try:
        with watchdog.checkpoint_lock:
            dist.barrier()
            time.sleep(watchdog.INTERRUPT_DELAY + watchdog.INTERRUPT_TIMEOUT + 1)
            (output_directory / "checkpoint").touch()
        time.sleep(BLOCKING_SECONDS)
    finally:
        (output_directory / "cleanup").touch()


def kill_first_rank(rank, output_directory):
    kill_rank(rank == 0)


def kill_last_rank(rank, output_directory):
    kill_rank(rank == 1)


def kill_rank(is_target):
    dist.barrier()
    if is_target:
        time.sleep(0.5)  # wait for the other rank to return from the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(BLOCKING_SECONDS)


def run_scenario(scenario_name, output_directory):
    for signal_number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
    if scenario_name == "kill_last_rank" and "SLURM_PROCID" in os.environ:
        watchdog.HEARTBEAT_TIMEOUT = 3
    with supervise_ranks():
        topology = detect_topology(os.environ, 2, 1, 0)
        (output_directory / f"pid{topology.rank}").write_text(str(os.getpid()))
        if scenario_name == "fail_before_process_group" and topology.rank == 0:
            sys.exit("Error: injected failure")
        job.assign_rank(topology)
        job.init_process_group(topology, torch.device("cpu"), "gloo", timedelta(seconds=BLOCKING_SECONDS))
        globals()[scenario_name](topology.rank, output_directory)


if __name__ == "__main__":
    run_scenario(sys.argv[1], Path(sys.argv[2]))
