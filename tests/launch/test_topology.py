import pytest

from commands.launch.topology import build_worker_variables, detect_task, detect_topology
from tests.launch.environments import build_sbatch_variables as sbatch
from tests.launch.environments import build_srun_variables as srun
from tests.launch.environments import build_torchrun_variables as torchrun
from xprops.errors import XPropsError

SECOND_NODE_VARIABLES = {"NODE_RANK": "1", "MASTER_ADDR": "gpu07"}

# Each value holds the inputs (environment, devices, num_nodes, gpu_count) and the expected
# (devices, num_nodes, world_size, rank, local_rank, worker_count).
TOPOLOGY_CASES = {
    "cpu": (({}, "auto", 1, 0), (1, 1, 1, 0, 0, 0)),
    "cpu_ranks": (({}, "2", 1, 0), (2, 1, 2, 0, 0, 1)),
    "workstation": (({}, "auto", 1, 4), (4, 1, 4, 0, 0, 3)),
    "gpu_indices": (({}, "1,3", 1, 4), ([1, 3], 1, 2, 0, 0, 1)),
    "sbatch_one_task": ((sbatch(), "auto", 1, 2), (2, 1, 2, 0, 0, 1)),
    "sbatch_one_task_per_node": ((sbatch(SLURM_NTASKS_PER_NODE=1), -1, 1, 2), (2, 1, 2, 0, 0, 1)),
    "sbatch_tasks_without_srun": ((sbatch(task_count=4), "auto", 1, 4), (4, 1, 4, 0, 0, 3)),
    "srun_one_task": ((srun(), "auto", 1, 4), (4, 1, 4, 0, 0, 3)),
    "srun_on_one_of_two_nodes": ((srun(SLURM_JOB_NUM_NODES=2), "auto", 1, 4), (4, 1, 4, 0, 0, 3)),
    "srun_shell": ((srun(0, 4, SLURM_PTY_PORT=4000), "auto", 1, 4), (4, 1, 4, 0, 0, 3)),
    "srun_task_per_node": ((srun(1, 1, 2), "auto", 1, 4), (4, 2, 8, 4, 0, 3)),
    "srun_task_per_gpu": ((srun(6, 4, 2), "auto", 1, 4), (4, 2, 8, 6, 2, 0)),
    "srun_cyclic": ((srun(1, 2, 2, SLURM_LOCALID=0, SLURM_NODEID=1), "auto", 1, 2), (2, 2, 4, 1, 0, 0)),
    "srun_bound_gpus": ((srun(6, 4, 2), "auto", 1, 1), (1, 8, 8, 6, 0, 0)),
    "srun_cpu": ((srun(1, 2), "auto", 1, 0), (2, 1, 2, 1, 1, 0)),
    "slurm_command": ((srun(6, 4, 2), 4, 2, 4), (4, 2, 8, 6, 2, 0)),
    "slurm_command_bound_gpus": ((srun(6, 4, 2), 4, 2, 1), (1, 8, 8, 6, 0, 0)),
    "slurm_command_fewer_ranks": ((srun(1, 2), 2, 1, 4), (2, 1, 2, 1, 1, 0)),
    "torchrun": ((torchrun(1, 2), "auto", 1, 8), (2, 1, 2, 1, 1, 0)),
    "torchrun_one_process": ((torchrun(), "auto", 1, 4), (4, 1, 4, 0, 0, 3)),
    "srun_torchrun": ((srun(1, 1, 2) | torchrun(7, 4, 2), "auto", 1, 4), (4, 2, 8, 7, 3, 0)),
    "manual_node": ((SECOND_NODE_VARIABLES, "auto", 2, 4), (4, 2, 8, 4, 0, 3)),
    "manual_rank": ((SECOND_NODE_VARIABLES | {"LOCAL_RANK": "1"}, 2, 2, 0), (2, 2, 4, 3, 1, 0)),
}
INVALID_TOPOLOGY_CASES = {
    "nodes_without_srun": ((sbatch(2, 2), "auto", 1, 4), "`srun python run.py"),
    "torchrun_without_nnodes": ((srun(1, 1, 2) | torchrun(0, 4), "auto", 1, 4), "--nnodes=2"),
    "uneven_tasks": ((srun(0, 2, 2, SLURM_STEP_TASKS_PER_NODE="2,1"), "auto", 1, 2), "--ntasks-per-node"),
    "uneven_torchrun": ((torchrun(0, 2, 2, WORLD_SIZE=3), "auto", 1, 2), "same --nproc-per-node"),
    "idle_gpus": ((srun(0, 2), "auto", 1, 4), "--ntasks-per-node=4"),
    "idle_bound_gpus": ((srun(0, 2, SLURM_GPUS_PER_TASK=2), "auto", 1, 2), "--gpus-per-task=1"),
    "too_few_gpus": ((torchrun(0, 4), "auto", 1, 2), "--nproc-per-node=2"),
    "devices_mismatch": ((srun(0, 2), 4, 1, 4), "--trainer.devices=auto"),
    "nodes_mismatch": ((srun(0, 2, 2), "auto", 3, 2), "--trainer.num_nodes=2"),
    "nodes_without_launcher": (({}, "auto", 2, 4), "NODE_RANK"),
    "node_rank_out_of_range": ((SECOND_NODE_VARIABLES | {"NODE_RANK": "2"}, "auto", 2, 4), "NODE_RANK=2"),
    "zero_devices": (({}, 0, 1, 4), "got 0"),
    "zero_nodes": (({}, "auto", 0, 4), "got 0"),
}


@pytest.mark.parametrize(("inputs", "expected"), TOPOLOGY_CASES.values(), ids=TOPOLOGY_CASES)
def test_topology_uses_every_device(inputs, expected):
    topology = detect_topology(*inputs)
    attribute_names = ("devices", "num_nodes", "world_size", "rank", "local_rank", "worker_count")
    assert tuple(getattr(topology, name) for name in attribute_names) == expected


@pytest.mark.parametrize(("inputs", "expected_message"), INVALID_TOPOLOGY_CASES.values(), ids=INVALID_TOPOLOGY_CASES)
def test_invalid_topology_error_names_option_or_value(inputs, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        detect_topology(*inputs)


@pytest.mark.parametrize(
    "topology_name", [topology_name for topology_name, (_, expected) in TOPOLOGY_CASES.items() if expected[-1]]
)
def test_worker_ranks_follow_parent_rank(topology_name):
    environ, *hardware_arguments = TOPOLOGY_CASES[topology_name][0]
    parent = detect_topology(environ, *hardware_arguments)
    for local_rank in range(1, parent.worker_count + 1):
        worker = detect_topology(environ | build_worker_variables(parent, local_rank, 5000), *hardware_arguments)
        assert (worker.rank, worker.local_rank, worker.worker_count) == (parent.rank + local_rank, local_rank, 0)
        assert (worker.devices, worker.world_size) == (parent.devices, parent.world_size)
        assert (worker.task.address, worker.task.port) == (parent.task.address, 5000)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (srun(0, 2, MASTER_ADDR="gpu07"), "127.0.0.1"),
        (torchrun(0, 2), "127.0.0.1"),
        (srun(0, 1, 2), "gpu07"),
        (srun(0, 1, 2, SLURM_STEP_NODELIST="a1,b[2-3]"), "a1"),
        (srun(0, 1, 2, SLURM_STEP_NODELIST="rack[1-2]-node[03,05]"), "rack1-node03"),
        (srun(0, 1, 2, MASTER_ADDR="gpu07-ib"), "gpu07-ib"),
    ],
)
def test_rendezvous_address_is_loopback_or_first_node(environ, expected):
    assert detect_task(environ).address == expected


def test_concurrent_steps_and_jobs_use_different_ports():
    environments = [srun(0, 2), srun(0, 2, SLURM_STEP_ID=1), srun(0, 2, SLURM_JOB_ID=4218)]
    assert len({detect_task(environ).port for environ in environments}) == 3
