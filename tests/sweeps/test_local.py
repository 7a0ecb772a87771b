import json
import signal
import sys
from pathlib import Path

import pytest

from commands.sweeps.local import run_sweep
from xprops.errors import XPropsError

# A mock run.py that sends SIGTERM to the sweep process, and simulates a checkpoint write 0.3 s after it receives
# the forwarded SIGTERM.
SLOW_SHUTDOWN_TRIAL_SOURCE = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
time.sleep(0.2)
os.kill(os.getppid(), signal.SIGTERM)
if signal.sigtimedwait([signal.SIGTERM], 10):
    time.sleep(0.3)
    print("saved", file=open("checkpoint.txt", "a"))
"""


@pytest.mark.slow
def test_sweep_continues_after_failure_and_retries_only_failed_trial(write_sweep, tiny_fit_arguments, capfd):
    sweep_path = write_sweep(
        {"experiment": {"value": "props_custom"}, "method": {"values": ["props", "prefix"]}}, *tiny_fit_arguments
    )
    run_sweep([sweep_path, "--list"])
    failing_directory, passing_directory = map(Path, capfd.readouterr().out.split())
    failing_directory.mkdir(parents=True)
    (failing_directory / "predictions.jsonl").touch()

    with pytest.raises(XPropsError, match=f"1 of 2 trials failed: {failing_directory.name}"):
        run_sweep([sweep_path])
    assert "is not a run directory" in capfd.readouterr().err
    assert "test/exact_match" in json.loads((passing_directory / "metrics.json").read_text())
    run_sweep([sweep_path, "--list"])
    assert capfd.readouterr().out.split() == [str(failing_directory)]


def test_sigterm_waits_for_checkpoint_and_starts_no_further_trial(write_sweep, monkeypatch):
    Path("trial.py").write_text(SLOW_SHUTDOWN_TRIAL_SOURCE)
    monkeypatch.setattr(sys, "argv", ["trial.py"])
    with pytest.raises(SystemExit) as exit_info:
        run_sweep([write_sweep({"seed_everything": {"values": [0, 1]}})])
    assert exit_info.value.code == 128 + signal.SIGTERM
    assert Path("checkpoint.txt").read_text() == "saved\n"


@pytest.mark.parametrize(
    ("statement", "expected_status"),
    [
        ("sys.exit(138)", 138),
        ("sys.exit(130)", 130),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143),
        ("os.kill(os.getppid(), signal.SIGINT); time.sleep(60)", 130),
    ],
)
def test_signal_during_trial_stops_sweep(write_sweep, monkeypatch, statement, expected_status):
    Path("trial.py").write_text(f"import os, signal, sys, time\nos.mkdir(f'trial-{{os.getpid()}}')\n{statement}")
    monkeypatch.setattr(sys, "argv", ["trial.py"])
    with pytest.raises(SystemExit) as exit_info:
        run_sweep([write_sweep({"seed_everything": {"values": [0, 1]}})])
    assert exit_info.value.code == expected_status
    assert len(list(Path().glob("trial-*"))) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signal_between_trials_stops_sweep(write_sweep, monkeypatch, signal_number):
    Path("trial.py").touch()
    monkeypatch.setattr(sys, "argv", ["trial.py"])

    def raise_signal_before_second_trial(_message, trial_number, *_):
        if trial_number == 2:
            signal.raise_signal(signal_number)

    monkeypatch.setattr("commands.sweeps.local.log.info", raise_signal_before_second_trial)
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(SystemExit) as exit_info:
        run_sweep([write_sweep({"seed_everything": {"values": [0, 1]}})])
    assert exit_info.value.code == 128 + signal_number
    assert signal.getsignal(signal_number) == previous_handler
