"""Job arrays on a live Slurm cluster. These tests run only on the test cluster that `.ci/slurm start` creates."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from commands.sweeps.slurm import run_slurm

pytestmark = pytest.mark.skipif(
    "xprops-slurm" not in os.environ.get("SLURM_CONF", ""), reason="`.ci/slurm start` has not started a cluster"
)

# Blocks a run's first attempt at its second step until a signal arrives, so the test does not depend on timing.
PAUSE_CALLBACK_SOURCE = """
import os, pathlib, signal
from lightning import Callback

class Pause(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1 and "SLURM_RESTART_COUNT" not in os.environ:
            pathlib.Path("paused").touch()
            signal.pause()
"""


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def read_job_logs():
    return "".join(path.read_text() for path in sorted(Path().glob("*/slurm/*.log")))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, read_job_logs()
        time.sleep(0.5)


@pytest.fixture
def submit_jobs():
    def submit_sweep(*arguments):
        run_slurm([*arguments, "--gpus=0", "--cpus=1", "--submit"])

    yield submit_sweep
    run_command("scancel", "--name=xprops-example")


def query_squeue(field, *options):
    return run_command("squeue", "--name=xprops-example", "--noheader", f"--format={field}", *options).split("\n")


def test_job_array_finishes_all_trials_with_one_requeue(
    write_sweep, tiny_fit_arguments, submit_jobs, monkeypatch, tmp_path
):
    Path("pause.py").write_text(PAUSE_CALLBACK_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    parameter_sets = [
        {"trainer.callbacks": [{"class_path": "pause.Pause"}]},
        {"method": "prefix"},
        {"method": "adapter"},
    ]
    sweep_path = write_sweep(
        {"experiment": {"value": "props_custom"}, "row": {"values": parameter_sets}}, *tiny_fit_arguments
    )
    root_directory = Path("it's 100% #1")
    comment = "a \"b\" 'c' #d $(e)"
    arguments = [
        sweep_path,
        "--trainer.max_steps=4",
        f"--trainer.default_root_dir={root_directory}",
        f"--sbatch=comment={comment}",
        "--config=configs/logger/wandb.yaml",
    ]

    submit_jobs(*arguments, "--concurrency=1")
    job_id = query_squeue("%F")[0]
    assert query_squeue("%k")[0] == comment
    submit_jobs(*arguments)
    assert set(query_squeue("%F")) == {job_id}
    run_slurm([*arguments, "--trials=1", "--model.lr=-1"])  # the queued tasks must not run this new script
    wait_until(lambda: Path("paused").exists() or "Error" in read_job_logs())
    assert "Error" not in read_job_logs()
    # Signal the job step: for an array task, Slurm 22.05 delivers the signal but returns EAGAIN, so scancel retries.
    run_command("scancel", "--signal=USR1", f"{job_id}_0.0")
    wait_until(lambda: f"{job_id}_0" in query_squeue("%i", "--states=PENDING"))
    run_command("scontrol", "update", f"JobId={job_id}_0", "StartTime=now")
    wait_until(lambda: query_squeue("%i") == [""])

    run_directories = list((root_directory / "example").iterdir())
    assert len(run_directories) == 3
    assert all(
        "test/exact_match" in json.loads((run_directory / "metrics.json").read_text())
        for run_directory in run_directories
    ), read_job_logs()
    (resumed_directory,) = re.findall(r"Resuming from (.*)/checkpoints", read_job_logs())
    first_wandb_path, second_wandb_path = Path(resumed_directory).glob("**/offline-run-*/*.wandb")
    assert first_wandb_path.name == second_wandb_path.name
    submit_jobs(*arguments)
    assert query_squeue("%i") == [""]
