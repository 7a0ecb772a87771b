"""Listening sockets and failure propagation, with two rank processes."""

import json
import socket
import sys

import pytest

from tests.launch.conftest import NETWORK_NAMESPACE_PREFIX, TORCHRUN_COMMAND, require_namespaces, wait_for_processes
from tests.launch.environments import build_srun_variables

pytestmark = pytest.mark.slow


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def run_scenario(start_process, tmp_path):
    def launch_scenario(launcher, scenario_name, **variables):
        program_arguments = ["-m", "tests.launch.scenarios", scenario_name, tmp_path]
        if launcher == "torchrun":
            require_namespaces()
            processes = [
                start_process(
                    [*NETWORK_NAMESPACE_PREFIX, *TORCHRUN_COMMAND, "--nproc-per-node=2", *program_arguments], variables
                )
            ]
        elif launcher == "srun":
            variables["MASTER_PORT"] = find_free_port()
            environments = [build_srun_variables(rank, 2, **variables) for rank in range(2)]
            processes = [start_process([sys.executable, *program_arguments], environ) for environ in environments]
        else:
            processes = [start_process([sys.executable, *program_arguments], variables)]
        return wait_for_processes(processes)

    return launch_scenario


@pytest.mark.parametrize("launcher", ["python", "srun"])
def test_single_node_listens_on_loopback_only(run_scenario, tmp_path, launcher):
    exit_statuses, output = run_scenario(
        launcher, "record_listening_addresses", GLOO_SOCKET_IFNAME="ib0"
    )  # an InfiniBand interface
    assert set(exit_statuses) == {0}, output
    rank_0_addresses, rank_1_addresses = (
        json.loads((tmp_path / f"sockets{rank}.json").read_text()) for rank in range(2)
    )
    assert len(rank_0_addresses) > len(rank_1_addresses) > 0  # Gloo on both ranks, TCPStore on rank 0
    assert {*rank_0_addresses, *rank_1_addresses} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("launcher", "scenario_name"),
    [
        ("python", "fail_on_last_rank"),
        ("srun", "fail_on_last_rank"),
        ("srun", "fail_on_every_rank"),
        ("srun", "fail_before_process_group"),
        ("torchrun", "fail_before_process_group"),
    ],
)
def test_failure_terminates_all_ranks_and_is_printed_once(run_scenario, launcher, scenario_name):
    exit_statuses, output = run_scenario(launcher, scenario_name)
    assert set(exit_statuses) == {1}, output
    assert output.count("Error: injected failure") == 1, output
    if scenario_name == "fail_on_last_rank":
        assert "injected failure (rank 1 on " in output


@pytest.mark.parametrize(
    ("launcher", "scenario_name"), [("python", "signal_blocked_rank"), ("srun", "suppress_system_exit")]
)
def test_signal_to_one_rank_terminates_blocked_ranks(run_scenario, launcher, scenario_name):
    exit_statuses, output = run_scenario(launcher, scenario_name)
    assert set(exit_statuses) == {138}, output
    assert "Error" not in output


def test_checkpoint_write_and_cleanup_complete_after_another_rank_exits(run_scenario, tmp_path):
    exit_statuses, output = run_scenario("srun", "exit_during_checkpoint")
    assert exit_statuses == [143, 143], output
    assert (tmp_path / "checkpoint").exists()
    assert (tmp_path / "cleanup").exists()


@pytest.mark.parametrize(
    ("launcher", "scenario_name", "expected_statuses", "expected_message"),
    [
        ("python", "kill_last_rank", [137], "Rank 1 was killed by SIGKILL"),
        ("python", "kill_first_rank", [-9], "connection to rank 0 is lost"),
        ("srun", "kill_last_rank", [1, -9], "has not responded"),
    ],
)
def test_killed_rank_terminates_other_rank(run_scenario, launcher, scenario_name, expected_statuses, expected_message):
    exit_statuses, output = run_scenario(launcher, scenario_name)
    assert exit_statuses == expected_statuses, output
    assert expected_message in output
