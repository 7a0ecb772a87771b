"""Executes job scripts with bash, using mocks of the Slurm commands and of the W&B agent."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from commands.sweeps.plan import SweepPlan
from commands.sweeps.slurm import run_slurm
from commands.sweeps.sweep_config import SweepConfig
from tests.sweeps.conftest import RUN_PY
from xprops.errors import XPropsError

SCRIPT_PATH = Path("runs/slurm/example.sbatch")
SEED_GRID = {"seed_everything": {"values": [0, 1, 2]}}
SHELL_METACHARACTER_TEXT = 'it\'s "$(touch injected)" `touch injected` {a} \\ #1\nnext'

MOCK_SLURM_COMMAND = """\
#!/bin/bash
printf '%s\\0' "$@" > "$(basename "$0").arguments"
echo "$WANDB_RUN_ID" > "$(basename "$0").run_id"
[[ $0 == */srun ]] || exit 0
[[ -z $RANK_RECEIVED_USR1 ]] || touch "$XPROPS_REQUEUE_FILE"
exit "$STATUS"
"""
MOCK_SBATCH = """\
#!/bin/bash
job_id=$(($(ls | grep -c '^submitted') + 1))
cat > "submitted-$job_id"
echo "$job_id;cluster"
"""
MOCK_WANDB_AGENT = f"""\
import os, subprocess, sys
print(*sys.argv[1:], file=open("agents", "a"))
open("values.json", "w").write('{{"model.lr": 1e-05}}')
agent_env = {{f"WANDB_{{name}}": "sampled" for name in ("ENTITY", "PROJECT", "SWEEP_ID", "RUN_ID", "SWEEP_PARAM_PATH")}}
subprocess.run(["python", {str(RUN_PY)!r}, "trial", "example", "values.json"], env=os.environ | agent_env)
"""


@pytest.fixture
def run_task(tmp_path):
    """Return a function that runs one array task, in which srun exits with `status`.

    The function returns the arguments of each mock command by name, and the script's exit status under "status".
    """
    mock_directory = tmp_path / "bin"
    mock_directory.mkdir()
    (mock_directory / "wandb.py").write_text(MOCK_WANDB_AGENT)
    for name in ("srun", "scontrol"):
        (mock_directory / name).write_text(MOCK_SLURM_COMMAND)
        (mock_directory / name).chmod(0o755)

    def run_job_script(task_id=0, status=0, restart_count=0, rank_received_usr1=False):
        slurm_variables = {
            "ARRAY_JOB_ID": 7,
            "ARRAY_TASK_ID": task_id,
            "RESTART_COUNT": restart_count,
            "CPUS_PER_TASK": 4,
        }
        env = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm_variables.items()}
        env |= {"STATUS": str(status), "PATH": f"{mock_directory}:{os.defpath}", "PYTHONPATH": str(mock_directory)}
        env["RANK_RECEIVED_USR1"] = "1" if rank_received_usr1 else ""
        calls = {"status": subprocess.run(["bash", SCRIPT_PATH], env=env).returncode}
        for arguments_path in Path().glob("*.arguments"):
            calls[arguments_path.stem] = arguments_path.read_text().split("\0")[:-1]
            arguments_path.unlink()
        return calls

    return run_job_script


def test_options_set_sbatch_directives_and_trainer_arguments(write_sweep, run_task):
    options = ["--partition=gpu", "--gpus=4", "--nodes=2", "--time=1-00", "--concurrency=2", "--sbatch=exclusive"]
    run_slurm([write_sweep(SEED_GRID), *options, "--sbatch", "comment=a b"])
    expected = {"--array=0-2%2", "--partition=gpu", "--gpus-per-node=4", "--ntasks-per-node=4", "--nodes=2"}
    expected |= {"--time=1-00", "--signal=USR1@300", "--requeue", "--exclusive", "--comment='a b'"}
    assert {f"#SBATCH {option}" for option in expected} <= set(SCRIPT_PATH.read_text().splitlines())
    assert run_task()["srun"][-2:] == ["--trainer.devices=4", "--trainer.num_nodes=2"]


def test_shell_metacharacters_are_quoted(write_sweep, run_task):
    run_slurm(
        [
            write_sweep({"data.instruction": {"value": SHELL_METACHARACTER_TEXT}}),
            "--data.path",
            SHELL_METACHARACTER_TEXT,
        ]
    )
    *_, parameters_json, path_argument, _, _ = run_task()["srun"]
    assert (json.loads(parameters_json), path_argument) == (
        {"data.instruction": SHELL_METACHARACTER_TEXT},
        f"--data.path={SHELL_METACHARACTER_TEXT}",
    )
    assert not Path("injected").exists()


def test_only_unfinished_trials_become_tasks(write_sweep, run_task):
    sweep_path = write_sweep(SEED_GRID)
    metrics_paths = [
        SweepPlan.from_arguments("example", []).get_run_directory(parameters) / "metrics.json"
        for parameters in SweepConfig.from_file(sweep_path).expand_grid()
    ]
    for metrics_path in metrics_paths:
        metrics_path.parent.mkdir(parents=True)
    metrics_paths[1].touch()
    run_slurm([sweep_path])
    assert "#SBATCH --array=0-1\n" in SCRIPT_PATH.read_text()
    assert [json.loads(run_task(task_id)["srun"][-3])["seed_everything"] for task_id in (0, 1)] == [0, 2]

    for metrics_path in metrics_paths:
        metrics_path.touch()
    SCRIPT_PATH.unlink()
    run_slurm([sweep_path])
    assert not SCRIPT_PATH.exists()


def test_task_requeues_only_after_usr1_up_to_limit(write_sweep, run_task):
    run_slurm([write_sweep(SEED_GRID), "--requeues=3"])
    assert run_task(task_id=2, status=138, restart_count=2)["scontrol"] == ["requeue", "7_2"]
    for status, restart_count in [(0, 0), (1, 0), (143, 0), (138, 3)]:
        calls = run_task(status=status, restart_count=restart_count)
        assert calls["status"] == status
        assert "scontrol" not in calls


def test_requeued_agent_task_resumes_same_trial(write_sweep, run_task):
    run_slurm([write_sweep({}, method="bayes", run_cap=5), "--sweep_id=me/xprops/abc", "--data.path=a b"])
    assert "#SBATCH --array=0-4\n" in SCRIPT_PATH.read_text()
    first_calls = run_task(status=138)
    second_calls = run_task(restart_count=1)
    assert first_calls["scontrol"] == ["requeue", "7_0"]
    assert first_calls["srun"] == second_calls["srun"]
    assert first_calls["srun"][3:7] == ["trial", "example", '{"model.lr": 1e-05}', "--data.path=a b"]
    assert Path("srun.run_id").read_text() == "sampled\n"
    assert Path("agents").read_text() == "agent --count=1 -- me/xprops/abc\n"


@pytest.mark.parametrize(
    ("sweep_fields", "option", "expected_message"),
    [
        ({}, "--partition=a\ntouch injected", "without newlines"),
        ({}, "--sbatch=-p gpu", "long option name"),
        ({}, "--submit", "sbatch was not found"),
        ({"method": "bayes"}, "--gpus=1", "random or bayes sweep"),
        ({"method": "bayes"}, "--sweep_id=a/b/c", "Pass --trials"),
    ],
)
def test_invalid_slurm_option_raises_error(write_sweep, monkeypatch, tmp_path, sweep_fields, option, expected_message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(XPropsError, match=expected_message):
        run_slurm([write_sweep(SEED_GRID, **sweep_fields), option])


@pytest.mark.parametrize("argument", ["--help", "configs/sweeps/props_scan.yaml"])
def test_slurm_command_does_not_import_torch(argument):
    command = [sys.executable, "-X", "importtime", RUN_PY, "slurm", argument]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "commands.sweeps.plan" in imported_modules
    assert not imported_modules & {"torch", "lightning", "transformers", "wandb"}


@pytest.fixture
def submit_jobs(tmp_path, monkeypatch):
    """Return a function that submits a sweep while squeue lists the IDs in `queue`. It returns the script or None."""
    mock_directory = tmp_path / "mocks"
    mock_directory.mkdir()
    for name, script in {"sbatch": MOCK_SBATCH, "squeue": '#!/bin/bash\necho "$QUEUE"\n'}.items():
        (mock_directory / name).write_text(script)
        (mock_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{mock_directory}:{os.defpath}")

    def submit_sweep(*arguments, queue=()):
        monkeypatch.setenv("QUEUE", "\n".join(queue))
        previous_submissions = set(Path().glob("submitted-*"))
        run_slurm([*arguments, "--submit"])
        return next((path.read_text() for path in set(Path().glob("submitted-*")) - previous_submissions), None)

    return submit_sweep


def test_second_submission_skips_queued_and_running_trials(write_sweep, submit_jobs):
    sweep_path = write_sweep(SEED_GRID)
    assert "--array=0-2\n" in submit_jobs(sweep_path)
    assert submit_jobs(sweep_path, "--gpus=2", queue=["1_0", "1_1", "1_2"]) is None
    assert re.findall(r'"seed_everything": (\d)', submit_jobs(sweep_path, queue=["1_0", "1_2", "99_1"])) == ["1"]
    assert submit_jobs(sweep_path, queue=["1_0", "1_2", "2_0"]) is None
    assert "--array=0-2\n" in submit_jobs(sweep_path, "--model.lr=0.1", queue=["1_0", "1_2", "2_0"])


def test_second_submission_counts_active_agents(write_sweep, submit_jobs):
    arguments = [write_sweep({}, method="bayes", run_cap=3), "--sweep_id=me/xprops/abc"]
    submit_jobs(*arguments)
    assert submit_jobs(*arguments, queue=["1_0", "1_1", "1_2"]) is None
    assert "--array=0-1\n" in submit_jobs(*arguments, queue=["1_2"])


@pytest.mark.parametrize(
    ("options", "expected_memory_values"),
    [
        ([], ["32G"]),
        (["--gpus=8", "--nodes=2"], ["256G"]),
        (["--gpus=0"], []),
        (["--mem=10G"], ["10G"]),
        (["--mem=default"], []),
        (["--sbatch=mem-per-gpu=40G"], []),
    ],
)
def test_default_memory_scales_with_gpu_ranks(write_sweep, options, expected_memory_values):
    run_slurm([write_sweep(SEED_GRID), *options])
    assert re.findall(r"#SBATCH --mem=(.*)", SCRIPT_PATH.read_text()) == expected_memory_values


@pytest.mark.parametrize("srun_status", [0, 137, 143])
def test_requeue_is_independent_of_srun_status(write_sweep, run_task, srun_status):
    run_slurm([write_sweep(SEED_GRID)])
    calls = run_task(status=srun_status, rank_received_usr1=True)
    assert (calls["status"], calls["scontrol"]) == (138, ["requeue", "7_0"])
    assert "scontrol" not in run_task(status=1, restart_count=1)


@pytest.mark.parametrize("trial_status", [0, 3])
def test_agent_task_exits_with_trial_status(write_sweep, run_task, trial_status):
    run_slurm([write_sweep({}, method="bayes", run_cap=1), "--sweep_id=me/xprops/abc"])
    assert run_task(status=trial_status)["status"] == trial_status
