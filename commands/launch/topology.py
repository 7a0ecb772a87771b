"""The topology of a run, as a pure function of the environment variables and the Trainer's arguments.

A task is a process that a launcher started. With one task per node, there is one rank for each device, and the task
starts the other ranks as workers. With several tasks per node, each task is one rank.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from xprops.errors import XPropsError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
WORKER_VARIABLE = "XPROPS_WORKER"

type Devices = int | str | list[int]


@dataclass(frozen=True)
class Task:
    """This process, among those that its launcher started.

    Args:
        launcher: `worker` if another rank started the process, and `manual` if the user started it on each node.
        index: The task's index among the tasks on all nodes.
        count: The number of tasks on all nodes.
        local_index: The task's index among the tasks on this node.
        local_count: The number of tasks per node.
        node_index: The index of this node.
        address: Host of the rendezvous store.
        port: Port of the rendezvous store; 0 selects a free port.
    """

    launcher: Literal["none", "srun", "torchrun", "manual", "worker"] = "none"
    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1
    node_index: int = 0
    address: str = LOOPBACK
    port: int = 0

    @property
    def node_count(self) -> int:
        return self.count // self.local_count


@dataclass(frozen=True)
class Topology:
    """This process's rank, and the `devices` and `num_nodes` to pass to Lightning.

    A task that is bound to its own GPU counts as a node, since Lightning indexes the visible GPUs by `local_rank`.

    Args:
        worker_count: The number of worker processes that this process must start on its node.
    """

    task: Task
    devices: int | list[int]
    num_nodes: int
    world_size: int
    rank: int
    local_rank: int
    node_rank: int
    worker_count: int = 0


def detect_task(environ: Mapping[str, str]) -> Task:
    """Identify srun, torchrun or a parent rank. A manual launch also depends on the config: see `detect_topology`."""
    if WORKER_VARIABLE in environ:
        return _read_torch_variables(environ, "worker")
    if "TORCHELASTIC_RUN_ID" in environ:
        return _read_torch_variables(environ, "torchrun")
    # A batch script has SLURM_NTASKS too, but no step. Under `srun --pty`, only the first task has the user's shell.
    is_step = int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environ
    if is_step and "LOCAL_RANK" not in environ:
        return _read_slurm_variables(environ)
    return Task()


def detect_topology(environ: Mapping[str, str], devices: Devices, num_nodes: int, gpu_count: int) -> Topology:
    """Assign ranks to every device and node of the job.

    Args:
        environ: The environment variables.
        devices: `trainer.devices`.
        num_nodes: `trainer.num_nodes`. The default, 1, takes the launcher's value.
        gpu_count: The number of GPUs visible to this process; 0 for a run on the CPU.

    Returns:
        This process's rank and devices.
    """
    if num_nodes < 1:
        raise XPropsError(f"--trainer.num_nodes must be >= 1, got {num_nodes}.")
    requested_devices = _parse_devices(devices)
    task = detect_task(environ)
    if task.launcher == "none":
        task = _detect_manual_task(environ, _count_devices(requested_devices or gpu_count or 1), num_nodes)
    if task.launcher != "worker":
        _check_node_count(environ, task, num_nodes)

    if task.local_count == 1:
        selected_devices = requested_devices or gpu_count or 1
        device_count = _count_devices(selected_devices)
        world_size = task.count * device_count
        rank = task.index * device_count
        return Topology(task, selected_devices, task.count, world_size, rank, 0, task.index, device_count - 1)

    is_gpu_bound = task.launcher == "srun" and gpu_count == 1
    if is_gpu_bound and requested_devices in (None, 1, task.local_count):
        return Topology(task, 1, task.count, task.count, task.index, 0, task.index)
    _check_device_count(environ, task, requested_devices, gpu_count)
    selected_devices = requested_devices or task.local_count
    return Topology(task, selected_devices, task.node_count, task.count, task.index, task.local_index, task.node_index)


def build_worker_variables(topology: Topology, local_rank: int, port: int) -> dict[str, str]:
    """Return the environment variables from which `detect_task` identifies the worker with this `local_rank`."""
    variables = {
        WORKER_VARIABLE: 1,
        "RANK": topology.rank + local_rank,
        "WORLD_SIZE": topology.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": topology.worker_count + 1,
        "GROUP_RANK": topology.node_rank,
        "MASTER_ADDR": topology.task.address,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def _read_torch_variables(environ: Mapping[str, str], launcher: Literal["torchrun", "worker"]) -> Task:
    task_count = int(environ["WORLD_SIZE"])
    local_count = int(environ["LOCAL_WORLD_SIZE"])
    if launcher == "torchrun" and task_count != local_count * int(environ["GROUP_WORLD_SIZE"]):
        raise XPropsError(
            f"torchrun started {task_count} processes, of which {local_count} are on this node."
            " Pass the same --nproc-per-node on every node."
        )
    return Task(
        launcher,
        index=int(environ["RANK"]),
        count=task_count,
        local_index=int(environ["LOCAL_RANK"]),
        local_count=local_count,
        node_index=int(environ["GROUP_RANK"]),
        address=LOOPBACK if task_count == local_count else environ["MASTER_ADDR"],
        port=int(environ["MASTER_PORT"]),
    )


def _read_slurm_variables(environ: Mapping[str, str]) -> Task:
    tasks_per_node = environ["SLURM_STEP_TASKS_PER_NODE"]  # such as 4(x2),3
    local_counts = {int(entry.partition("(")[0]) for entry in tasks_per_node.split(",")}
    if len(local_counts) > 1:
        raise XPropsError(
            f"srun started different numbers of tasks on the nodes (SLURM_STEP_TASKS_PER_NODE={tasks_per_node})."
            " Pass --ntasks-per-node to srun, instead of --ntasks."
        )
    task_count = int(environ["SLURM_STEP_NUM_TASKS"])
    local_count = local_counts.pop()
    address = environ.get("MASTER_ADDR") or _parse_first_host(environ["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node need different ports, below the kernel's ephemeral range (from 32768).
    port = 15000 + (int(environ["SLURM_JOB_ID"]) + 1009 * int(environ["SLURM_STEP_ID"])) % 14000
    return Task(
        "srun",
        index=int(environ["SLURM_PROCID"]),
        count=task_count,
        local_index=int(environ["SLURM_LOCALID"]),
        local_count=local_count,
        node_index=int(environ["SLURM_NODEID"]),
        address=LOOPBACK if task_count == local_count else address,
        port=int(environ.get("MASTER_PORT", port)),
    )


def _parse_first_host(node_list: str) -> str:
    """Return the first host of a Slurm node list, such as `gpu07` for `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).partition(",")[0]


def _detect_manual_task(environ: Mapping[str, str], device_count: int, num_nodes: int) -> Task:
    """Read Lightning's manual-launch variables: NODE_RANK, and LOCAL_RANK if the user starts every rank."""
    local_count = device_count if "LOCAL_RANK" in environ else 1
    if num_nodes * local_count == 1:
        return Task()
    if num_nodes > 1 and not ("NODE_RANK" in environ and "MASTER_ADDR" in environ):
        raise XPropsError(
            f"--trainer.num_nodes={num_nodes}, but no launcher started this process on several nodes. Use srun or"
            " torchrun, set MASTER_ADDR and NODE_RANK on each node, or pass --trainer.num_nodes=1."
        )
    node_index = int(environ["NODE_RANK"]) if num_nodes > 1 else 0
    if not 0 <= node_index < num_nodes:
        raise XPropsError(f"NODE_RANK={node_index} must be from 0 to {num_nodes - 1}, for num_nodes={num_nodes}.")
    local_index = int(environ.get("LOCAL_RANK", 0))
    return Task(
        "manual",
        index=node_index * local_count + local_index,
        count=num_nodes * local_count,
        local_index=local_index,
        local_count=local_count,
        node_index=node_index,
        address=environ["MASTER_ADDR"] if num_nodes > 1 else LOOPBACK,
        port=int(environ.get("MASTER_PORT", DEFAULT_PORT)),
    )


def _parse_devices(devices: Devices) -> int | list[int] | None:
    """Return a count, a list of GPU indices, or None for all devices."""
    if devices in ("auto", -1, "-1"):
        return None
    if isinstance(devices, list) and devices:
        return devices
    text = str(devices).replace(" ", "")
    if re.fullmatch(r"[1-9]\d*", text):
        return int(text)
    if re.fullmatch(r"(\d+,)+\d*", text):
        return [int(index) for index in text.split(",") if index]
    raise XPropsError(f"--trainer.devices must be auto, a count >= 1 or a list of GPU indices, got {devices!r}.")


def _count_devices(devices: int | list[int]) -> int:
    return len(devices) if isinstance(devices, list) else devices


def _check_node_count(environ: Mapping[str, str], task: Task, num_nodes: int) -> None:
    if num_nodes not in (1, task.node_count):
        raise XPropsError(
            f"--trainer.num_nodes={num_nodes}, but {task.launcher} started tasks on {task.node_count} node(s)."
            f" Pass --trainer.num_nodes={task.node_count}."
        )
    allocated_node_count = int(environ.get("SLURM_STEP_NUM_NODES") or environ.get("SLURM_JOB_NUM_NODES") or 1)
    if task.node_count < allocated_node_count:
        remedy = f"`srun --ntasks-per-node=1 torchrun --nnodes={allocated_node_count} ...`"
        if task.launcher != "torchrun":
            remedy = "`srun python run.py ...`"
        raise XPropsError(
            f"Slurm allocated {allocated_node_count} nodes, but this command would use {task.node_count}."
            f" Start it as {remedy}, or with `srun --nodes=1 --ntasks=1` to use one node."
        )


def _check_device_count(
    environ: Mapping[str, str], task: Task, requested_devices: int | list[int] | None, gpu_count: int
) -> None:
    option = {"srun": "--ntasks-per-node", "torchrun": "--nproc-per-node"}.get(task.launcher, "--trainer.devices")
    launch_description = f"{task.launcher} started {task.local_count} tasks on this node"
    if requested_devices is not None and _count_devices(requested_devices) != task.local_count:
        raise XPropsError(
            f"--trainer.devices={requested_devices}, but {launch_description}."
            f" Pass --trainer.devices=auto, or {option}={_count_devices(requested_devices)} to {task.launcher}."
        )
    if requested_devices is not None and gpu_count >= task.local_count:
        return
    if task.launcher == "srun" and gpu_count > 1 and "SLURM_GPUS_PER_TASK" in environ:
        raise XPropsError(
            f"{launch_description}, with {gpu_count} GPUs each, but a rank uses one."
            f" Pass --gpus-per-task=1 and {option}={task.local_count * gpu_count} to srun."
        )
    # Idle GPUs are an error only under srun, which allocated them to this job. torchrun may use a subset.
    has_idle_gpus = task.launcher == "srun" and gpu_count > task.local_count
    if has_idle_gpus or 0 < gpu_count < task.local_count:
        raise XPropsError(
            f"{launch_description}, which has {gpu_count} GPU(s). Pass {option}={gpu_count}, or {option}=1."
        )
