"""Submits job arrays and records what each task runs, so that queued and running tasks are not submitted again."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from xprops.errors import XPropsError
from xprops.storage import write_json


def submit_array(script: str, task_keys: Sequence[str], records_directory: Path) -> str:
    """Submit a job script.

    Args:
        script: The text of the script.
        task_keys: For each array index, its run directory or its W&B sweep id.
        records_directory: The directory in which `task_keys` is stored under the job id.

    Returns:
        The job id.
    """
    job_id = _run_slurm_command(["sbatch", "--parsable"], script).partition(";")[0]  # the output is ID[;CLUSTER]
    write_json(records_directory / f"{job_id}.json", task_keys)
    return job_id


def get_active_task_keys(records_directory: Path) -> list[str]:
    """Return the key of each recorded task that is queued or running."""
    records = {path.stem: json.loads(path.read_bytes()) for path in records_directory.glob("[0-9]*.json")}
    if not records:
        return []
    active_tasks = set(_run_slurm_command(["squeue", "--all", "--array", "--noheader", "--format=%i"]).split())
    return [
        key for job_id, keys in records.items() for index, key in enumerate(keys) if f"{job_id}_{index}" in active_tasks
    ]


def _run_slurm_command(command: Sequence[str], stdin: str = "") -> str:
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=True)
    except FileNotFoundError as error:
        raise XPropsError(
            f"{command[0]} was not found on PATH. Run this command on the cluster's login node."
        ) from error
    except subprocess.CalledProcessError as error:
        raise XPropsError(f"{command[0]} failed, so nothing was submitted: {' '.join(error.stderr.split())}") from error
    return result.stdout.strip()
