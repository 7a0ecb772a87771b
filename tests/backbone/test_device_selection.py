"""Device selection, tested against a mock nvidia-smi and a mock torch.cuda."""

import pytest
import torch

from xprops.backbone.device_selection import SLURM_GPU_VARIABLES, resolve_device
from xprops.errors import XPropsError


@pytest.fixture(autouse=True)
def disable_gpus(monkeypatch, tmp_path):
    for variable_name in ("CUDA_VISIBLE_DEVICES", *SLURM_GPU_VARIABLES):
        monkeypatch.delenv(variable_name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch, "__version__", "2.16.0+cu132")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def write_mock_nvidia_smi(directory, output, exit_status=0):
    path = directory / "nvidia-smi"
    path.write_text(f"#!/bin/sh\necho '{output}'\nexit {exit_status}\n")
    path.chmod(0o755)


def mock_gpu(monkeypatch, device_name, capability):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: device_name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])


@pytest.mark.parametrize(
    ("driver_output", "expected_message"),
    [
        ("NVIDIA A100, 535.104.05, 8.0", r"NVIDIA A100 with NVIDIA driver 535.104.05. Install torch==2.16.0\+cu126"),
        ("Tesla T4, 470.57.02", r"470.57.02. Upgrade the driver to 525 or newer, and install torch==2.16.0\+cu126"),
        ("NVIDIA B200, 570.86.10, 10.0", r"Upgrade the driver to 580 or newer, and install torch==2.16.0\+cu132"),
        ("Tesla K80, 470.57.02, 3.7", "No wheel of this PyTorch release supports sm_37"),
        ("NVIDIA A100, 580.65.06, 8.0", "This wheel supports both"),
    ],
)
def test_incompatible_driver_error_names_wheel(tmp_path, driver_output, expected_message):
    write_mock_nvidia_smi(tmp_path, driver_output)
    with pytest.raises(XPropsError, match=f"{expected_message}.* pass --trainer.accelerator=cpu"):
        resolve_device(None, "--trainer.accelerator=cpu")
    assert resolve_device("cpu").type == "cpu"


def test_unsupported_architecture_error_names_wheel(monkeypatch, tmp_path):
    write_mock_nvidia_smi(tmp_path, "Tesla V100, 580.65.06, 7.0")
    mock_gpu(monkeypatch, "Tesla V100", (7, 0))
    with pytest.raises(XPropsError, match=r"sm_70, NVIDIA driver 580.65.06\). Install torch==2.16.0\+cu126"):
        resolve_device()


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_supported_gpu_is_default(monkeypatch, capability):
    mock_gpu(monkeypatch, "GPU", capability)
    assert resolve_device() == torch.device("cuda")
    with pytest.raises(XPropsError, match="highest index is cuda:0"):
        resolve_device("cuda:1")


@pytest.mark.parametrize("assignment", ["CUDA_VISIBLE_DEVICES=0", "SLURM_JOB_GPUS=0", "SLURM_GPUS_ON_NODE=2"])
def test_gpu_job_does_not_fall_back_to_cpu(monkeypatch, assignment):
    monkeypatch.setenv(*assignment.split("="))
    with pytest.raises(XPropsError, match=assignment):
        resolve_device()


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_empty_visible_device_list_selects_cpu(monkeypatch, tmp_path, value):
    write_mock_nvidia_smi(tmp_path, "NVIDIA A100, 535.104.05, 8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert resolve_device().type == "cpu"


def test_cpu_job_on_gpu_node_selects_cpu(monkeypatch, tmp_path):
    write_mock_nvidia_smi(tmp_path, "No devices were found", exit_status=6)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "0")
    assert resolve_device().type == "cpu"


@pytest.mark.parametrize(
    ("device_name", "expected_message"),
    [("gpu", "Use cpu, cuda"), ("cuda", "no accessible NVIDIA GPU.*--device cpu"), ("xpu", "xpu is not available")],
)
def test_unavailable_device_is_rejected(device_name, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        resolve_device(device_name)
