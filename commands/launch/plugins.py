"""The Lightning plugins that apply a topology."""

import os
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy

from callbacks.lightning_internals import get_process_group_timeout, set_threads_per_process
from commands.launch.job import job
from commands.launch.topology import DEFAULT_PORT, Topology, detect_topology
from commands.launch.watchdog import checkpoint_lock
from lightning_modules.checkpoint_io import SafeCheckpointIO
from xprops.backbone.device_selection import resolve_device
from xprops.errors import XPropsError


class UninterruptedCheckpointIO(SafeCheckpointIO):
    """Holds `checkpoint_lock` while saving, so that the watchdog cannot interrupt the write."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with checkpoint_lock:
            super().save_checkpoint(checkpoint, path, storage_options)


class TopologyEnvironment(ClusterEnvironment):
    """Replaces Lightning's launcher detection, worker start and rendezvous."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    def attach_trainer(self, trainer: Trainer) -> None:
        """Call once the trainer has selected its strategy."""
        self._strategy = trainer.strategy
        if self.topology.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
            raise XPropsError(
                f"The strategy {type(trainer.strategy).__name__} cannot run on {self.topology.world_size} devices."
                " Pass --trainer.strategy=ddp."
            )
        job.assign_rank(self.topology)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Lightning calls this as `fit` or `test` begins, and then reuses the process group created here."""
        strategy = self._strategy
        assert isinstance(strategy, DDPStrategy)
        set_threads_per_process(num_devices)  # set before the workers start, so that they inherit it
        backend = strategy.process_group_backend or torch.distributed.get_default_backend_for_device(
            strategy.root_device
        )
        job.init_process_group(self.topology, strategy.root_device, backend, get_process_group_timeout(strategy))

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self.topology.task.address

    @property
    def main_port(self) -> int:
        return self.topology.task.port or DEFAULT_PORT

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self.topology.world_size

    def global_rank(self) -> int:
        return self.topology.rank

    def local_rank(self) -> int:
        return self.topology.local_rank

    def node_rank(self) -> int:
        return self.topology.node_rank

    def set_world_size(self, size: int) -> None:
        """The topology is fixed."""

    def set_global_rank(self, rank: int) -> None:
        """The topology is fixed."""


def resolve_hardware(trainer_kwargs: dict[str, Any]) -> TopologyEnvironment:
    """Replace `accelerator`, `devices` and `num_nodes` in a Trainer's arguments with the job's allocation.

    Returns:
        The cluster environment, to pass in `plugins`.
    """
    accelerator = trainer_kwargs["accelerator"]
    if accelerator == "gpu":
        accelerator = "mps" if torch.backends.mps.is_available() else "cuda"
    if accelerator in ("auto", "cuda"):
        accelerator = resolve_device(None if accelerator == "auto" else "cuda", "--trainer.accelerator=cpu").type
    gpu_count = torch.cuda.device_count() if accelerator == "cuda" else 0
    topology = detect_topology(os.environ, trainer_kwargs["devices"], trainer_kwargs["num_nodes"], gpu_count)
    trainer_kwargs.update(accelerator=accelerator, devices=topology.devices, num_nodes=topology.num_nodes)
    return TopologyEnvironment(topology)
