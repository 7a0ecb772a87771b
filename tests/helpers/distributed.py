"""Runs a list of commands in one process group, since starting a process takes longer than a tiny run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

from commands.main import main


def run_distributed(commands, output_directory, world_size, device):
    """Run `commands` in order on `world_size` ranks, and assert that every rank succeeds."""
    commands_path = output_directory / "commands.json"
    commands_path.write_text(json.dumps(commands))
    log_path = output_directory / "log"
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "DS_ACCELERATOR": device}
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with log_path.open("w") as log_file:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, commands_path, str(world_size), "gloo" if device == "cpu" else "nccl"],
                cwd=Path(__file__).parents[2],
                env=environment | {"LOCAL_RANK": str(rank)},
                stdout=log_file,
                stderr=log_file,
            )
            for rank in range(world_size)
        ]
    try:
        assert [process.wait(400) for process in processes] == [0] * world_size, log_path.read_text()[-6000:]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    _, commands_path, world_size, backend = sys.argv
    # Use a FileStore, since TCPStore listens on every network interface.
    dist.init_process_group(
        backend, f"file://{commands_path}.rendezvous", rank=int(os.environ["LOCAL_RANK"]), world_size=int(world_size)
    )
    for arguments in json.loads(Path(commands_path).read_text()):
        try:
            main(arguments)
        except SystemExit as exit_error:
            if exit_error.code != 143:  # 128 + SIGTERM, which SendSignalAtStep sends
                raise
    os._exit(0)  # skips the slow shutdown of FSDP and DeepSpeed
