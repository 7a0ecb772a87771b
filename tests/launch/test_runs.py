"""`fit` on two hosts in network namespaces and on a Slurm cluster, compared with a single process."""

import os
import shlex
import subprocess
import sys

import pytest

from commands.main import main
from tests.launch.conftest import NETWORK_NAMESPACE_PREFIX, TORCHRUN_COMMAND, require_namespaces, wait_for_processes
from tests.launch.environments import build_srun_variables
from tests.runs.conftest import read_metrics
from tests.runs.test_fit import make_callback_argument
from tests.runs.test_strategies import read_train_losses

pytestmark = pytest.mark.slow
requires_slurm = pytest.mark.skipif(
    "xprops-slurm" not in os.environ.get("SLURM_CONF", ""), reason="`.ci/slurm start` has not started a cluster"
)

STEP_COUNT = 6
HOST_IP_ADDRESSES = ["10.77.0.1", "10.77.0.2"]  # reachable only within the test's network namespaces


@pytest.fixture(scope="module")
def build_command(make_fit_arguments):
    def build_fit_command(run_directory, *overrides):
        # Without a keyword file, the keyword stage runs, and uses each node's cache.
        options = [
            f"--trainer.max_steps={STEP_COUNT}",
            "--data.keyword_file=null",
            make_callback_argument("RecordRank"),
        ]
        return ["run.py", "fit", *make_fit_arguments("xprompt", run_directory, *options, *overrides)]

    return build_fit_command


@pytest.fixture(scope="module")
def assert_matches_single_process(build_command, tmp_path_factory):
    reference_directory = tmp_path_factory.mktemp("single") / "run"
    main(build_command(reference_directory)[1:])
    assert len(read_train_losses(reference_directory)) == STEP_COUNT

    def assert_matches(run_directory):
        assert sorted(path.name for path in run_directory.glob("rank*")) == ["rank0of2", "rank1of2"]
        assert read_train_losses(run_directory) == pytest.approx(read_train_losses(reference_directory), rel=1e-4)
        assert read_metrics(run_directory) == pytest.approx(read_metrics(reference_directory), rel=1e-4)

    return assert_matches


def start_namespace_process(command):
    """Start a process under the prefix `command`. It holds its namespaces open until its stdin closes."""
    process = subprocess.Popen(
        [*command, "sh", "-c", "echo && exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert process.stdout.readline()
    return process


@pytest.fixture
def host_command_prefixes(tmp_path):
    """Command prefixes for two hosts that are connected by a veth pair and have separate cache directories."""
    require_namespaces()
    nsenter_command = ["nsenter", "--preserve-credentials", "--user", "--net", "--target"]
    with (
        start_namespace_process(["unshare", "--map-root-user", "--net"]) as first_process,
        start_namespace_process([*nsenter_command, str(first_process.pid), "unshare", "--net"]) as second_process,
    ):
        prefixes = [[*nsenter_command, str(process.pid)] for process in (first_process, second_process)]
        create_pair_command = f"ip link add veth type veth peer name veth netns {second_process.pid}"
        if subprocess.run([*prefixes[0], *create_pair_command.split()]).returncode:
            pytest.skip("veth devices are not available")
        for index, prefix in enumerate(prefixes):
            configure_command = (
                f"ip link set lo up && ip address add {HOST_IP_ADDRESSES[index]}/24 dev veth && ip link set veth up"
            )
            subprocess.run([*prefix, "sh", "-c", configure_command], check=True)
            prefix += ["env", f"XPROPS_CACHE={tmp_path}/cache{index}", "GLOO_SOCKET_IFNAME=veth"]
        yield prefixes


def test_two_nodes_match_single_process_across_sigterm_and_resume(
    host_command_prefixes, start_process, build_command, assert_matches_single_process, tmp_path
):
    """The run is stopped under srun (FSDP) and under a manual launch (DDP), and finishes under torchrun (FSDP)."""
    run_directory = tmp_path / "run"

    def run_attempt(build_launcher, *options):
        command = build_command(run_directory, *options)
        return wait_for_processes(
            [
                start_process([*host_command_prefixes[node_rank], *build_launcher(node_rank), *command])
                for node_rank in (0, 1)
            ]
        )

    def build_srun_launcher(node_rank):
        variables = build_srun_variables(node_rank, 1, 2, SLURM_STEP_NODELIST="10.77.0.[1-2]")
        return [*(f"{name}={value}" for name, value in variables.items()), sys.executable]

    def build_manual_launcher(node_rank):
        return [f"NODE_RANK={node_rank}", f"MASTER_ADDR={HOST_IP_ADDRESSES[0]}", sys.executable]

    def build_torchrun_launcher(node_rank):
        return [*TORCHRUN_COMMAND, "--nnodes=2", f"--node-rank={node_rank}", f"--master-addr={HOST_IP_ADDRESSES[0]}"]

    exit_statuses, output = run_attempt(
        build_srun_launcher, "--trainer.strategy=fsdp", make_callback_argument("SendSignalAtStep", rank=1, step=2)
    )
    assert (exit_statuses, len(read_train_losses(run_directory))) == ([143, 143], 2), output
    exit_statuses, output = run_attempt(
        build_manual_launcher, "--trainer.num_nodes=2", make_callback_argument("SendSignalAtStep", rank=0, step=4)
    )
    assert (exit_statuses, len(read_train_losses(run_directory))) == ([143, 143], 4), output
    exit_statuses, output = run_attempt(build_torchrun_launcher, "--trainer.strategy=fsdp")
    assert exit_statuses == [0, 0], output
    assert_matches_single_process(run_directory)


@requires_slurm
@pytest.mark.parametrize(
    ("allocation_option", "launcher", "options"),
    [
        # The device count is not auto-detected on CPU, so --trainer.devices is set explicitly.
        ("--ntasks-per-node=1", [sys.executable], ["--trainer.devices=2"]),
        ("--ntasks=2", ["srun", sys.executable], []),
        ("--ntasks-per-node=1", ["srun", *NETWORK_NAMESPACE_PREFIX, *TORCHRUN_COMMAND, "--nproc-per-node=2"], []),
    ],
    ids=["sbatch", "srun", "srun_torchrun"],
)
def test_slurm_launchers_match_single_process(
    start_process, build_command, assert_matches_single_process, tmp_path, allocation_option, launcher, options
):
    if "unshare" in launcher:
        require_namespaces()
    script = shlex.join([*launcher, *build_command(tmp_path / "run", *options)])
    sbatch_command = [
        "sbatch",
        "--wait",
        "--time=10",
        allocation_option,
        f"--output={tmp_path}/log",
        f"--wrap={script}",
    ]
    exit_statuses, output = wait_for_processes([start_process(sbatch_command)])
    assert exit_statuses == [0], output + (tmp_path / "log").read_text()
    assert_matches_single_process(tmp_path / "run")


def test_signal_to_launching_process_stops_test_stage_on_all_ranks(start_process, build_command, tmp_path):
    signal_option = make_callback_argument("SendSignalAtEvaluationBatch", stage="test", batch_idx=0, name="SIGUSR1")
    options = ["--trainer.devices=2", "--trainer.strategy=deepspeed_stage_2", signal_option]
    process = start_process([sys.executable, *build_command(tmp_path, *options)], {"DS_ACCELERATOR": "cpu"})
    exit_statuses, output = wait_for_processes([process])
    assert (exit_statuses, len(read_train_losses(tmp_path))) == ([138], STEP_COUNT), output
    assert "Traceback" not in output
    assert not (tmp_path / "metrics.json").exists()
