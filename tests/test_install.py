"""The installed `xprops` command works in an empty directory, with only the wheel's declared dependencies."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
TINY_RUN_OPTIONS = [
    "--trainer.max_steps=2",
    "--data.max_train=4",
    "--data.max_validation=2",
    "--data.max_test=2",
    "--model.decoding.max_tokens=4",
]

pytestmark = pytest.mark.skipif(
    not os.environ.get("XPROPS_TEST_INSTALL"), reason="requires XPROPS_TEST_INSTALL=1; reinstalls all dependencies"
)


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_wheel_and_git_installs_run_demo_and_scan(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    pip_path, xprops_path = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/xprops"
    run_command("git", "clone", REPOSITORY_ROOT, "clone", cwd=tmp_path)
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path)
    (torch_requirement,) = (
        line for line in (REPOSITORY_ROOT / "requirements.txt").read_text().splitlines() if line.startswith("torch==")
    )

    source_by_install_method = {
        "wheel": next(tmp_path.glob("xprops-*.whl")),
        "git": f"git+file://{REPOSITORY_ROOT}",
    }
    for install_method, source in source_by_install_method.items():
        run_command(pip_path, "install", "--no-compile", torch_requirement, source, cwd=tmp_path)
        working_directory = tmp_path / install_method
        working_directory.mkdir()
        run_command(
            xprops_path, "fit", "--config", "configs/xprompt_demo.yaml", *TINY_RUN_OPTIONS, cwd=working_directory
        )
        run_command(
            xprops_path,
            "fit",
            "--config",
            "configs/props_scan.yaml",
            "--config",
            "configs/small/props_scan.yaml",
            *TINY_RUN_OPTIONS,
            cwd=working_directory,
        )
        assert run_command(
            xprops_path, "generate", "runs/xprompt_demo", "In the style of <lincoln>:", cwd=working_directory
        ).strip()
        assert "test/exact_match" in json.loads((working_directory / "runs/props_scan/metrics.json").read_text())
        run_command(pip_path, "uninstall", "--yes", "xprops", cwd=tmp_path)
