"""Builders for the environment variables that sbatch, srun and torchrun set."""


def build_sbatch_variables(node_count=1, task_count=1, **overrides):
    variables = {"SLURM_JOB_ID": 4217, "SLURM_JOB_NUM_NODES": node_count, "SLURM_NTASKS": task_count, "SLURM_PROCID": 0}
    return {name: str(value) for name, value in (variables | overrides).items()}


def build_srun_variables(rank=0, tasks_per_node=1, node_count=1, **overrides):
    variables = {
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_NODES": node_count,
        "SLURM_STEP_NUM_TASKS": tasks_per_node * node_count,
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{node_count})" if node_count > 1 else tasks_per_node,
        "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu1",
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank % tasks_per_node,
        "SLURM_NODEID": rank // tasks_per_node,
    }
    return build_sbatch_variables(node_count, tasks_per_node * node_count, **variables | overrides)


def build_torchrun_variables(rank=0, tasks_per_node=1, node_count=1, **overrides):
    variables = {
        "TORCHELASTIC_RUN_ID": "none",
        "RANK": rank,
        "WORLD_SIZE": tasks_per_node * node_count,
        "LOCAL_RANK": rank % tasks_per_node,
        "LOCAL_WORLD_SIZE": tasks_per_node,
        "GROUP_RANK": rank // tasks_per_node,
        "GROUP_WORLD_SIZE": node_count,
        "MASTER_ADDR": "gpu07",
        "MASTER_PORT": 29400,
    }
    return {name: str(value) for name, value in (variables | overrides).items()}
