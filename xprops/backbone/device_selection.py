"""Device selection. A job with allocated GPUs never falls back to the CPU."""

import os
import shutil
import subprocess
from typing import NamedTuple

import torch

from xprops.errors import XPropsError

SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")  # Slurm sets NoDevFiles in a job without GPUs


class Wheel(NamedTuple):
    """A CUDA build of PyTorch. Compute capabilities are written as in `sm_75`."""

    tag: str
    min_driver: int
    min_capability: int
    max_capability: int


WHEELS = (Wheel("cu132", 580, 75, 129), Wheel("cu126", 525, 50, 90))


class Gpu(NamedTuple):
    """A GPU as the NVIDIA driver reports it. `capability` is None where the driver is too old to report it."""

    name: str
    driver_version: str
    capability: int | None = None


def resolve_device(name: str | torch.device | None = None, cpu_option: str = "--device cpu") -> torch.device:
    """Validate a device name, or select the default device.

    Args:
        name: A PyTorch device such as `cpu`, `cuda` or `cuda:1`. None selects CUDA if the job has GPUs, else the CPU.
        cpu_option: The caller's option that selects the CPU, for error messages.

    Returns:
        A device that this PyTorch build can run on.
    """
    if name is None:
        name = "cuda" if torch.cuda.is_available() or _is_gpu_job() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise XPropsError(f"{name!r} is not a device name. Use cpu, cuda, or cuda:INDEX.") from None
    if device.type == "cuda":
        error_message = _diagnose_cuda_error(device)
        if error_message:
            raise XPropsError(f"{error_message} To run on the CPU, pass {cpu_option}.")
    elif device.type not in ("cpu", "meta"):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != device.type:
            raise XPropsError(f"The device {device} is not available. To run on the CPU, pass {cpu_option}.")
    return device


def _is_gpu_job() -> bool:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return not _are_gpus_hidden()
    return _find_gpu_variable() is not None or _query_driver() is not None


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in NO_VISIBLE_DEVICES


def _find_gpu_variable() -> str | None:
    """Return the `NAME=value` that assigns GPUs to this job, or None."""
    for variable_name in ("CUDA_VISIBLE_DEVICES", *SLURM_GPU_VARIABLES):
        assignment = f"{variable_name}={os.environ.get(variable_name)}"
        # SLURM_GPUS_ON_NODE is a GPU count; in the other variables, 0 is a GPU index.
        if os.environ.get(variable_name) and assignment != "SLURM_GPUS_ON_NODE=0":
            return assignment
    return None


def _query_driver() -> Gpu | None:
    """Return the first accessible GPU, or None. /proc/driver/nvidia also exists in a container without GPUs."""
    if not shutil.which("nvidia-smi"):
        return None
    for query_fields in ("name,driver_version,compute_cap", "name,driver_version"):  # old drivers lack compute_cap
        command = ["nvidia-smi", f"--query-gpu={query_fields}", "--format=csv,noheader"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0 and result.stdout.strip():
            gpu_name, driver_version, *optional_fields = result.stdout.splitlines()[0].split(", ")
            capability_digits = "".join(optional_fields).replace(".", "")
            return Gpu(gpu_name, driver_version, int(capability_digits) if capability_digits.isdigit() else None)
    return None


def _diagnose_cuda_error(device: torch.device) -> str | None:
    """Return the reason why PyTorch cannot run on `device`, with the remedy."""
    if not torch.cuda.is_available():
        return _explain_unavailable_cuda()
    device_count = torch.cuda.device_count()
    if device.index is not None and device.index >= device_count:
        return f"The device {device} does not exist: the highest index is cuda:{device_count - 1}."
    if torch.version.hip:
        return None
    device_index = device.index or 0
    major, minor = torch.cuda.get_device_capability(device_index)
    capability = 10 * major + minor
    if any(_is_compatible(architecture, capability) for architecture in torch.cuda.get_arch_list()):
        return None
    driver_gpu = _query_driver()
    gpu = Gpu(
        torch.cuda.get_device_name(device_index), driver_gpu.driver_version if driver_gpu else "unknown", capability
    )
    return (
        f"torch {torch.__version__} has no kernels for {gpu.name} (sm_{capability}, NVIDIA driver"
        f" {gpu.driver_version}). {_recommend_wheel(gpu)}"
    )


def _explain_unavailable_cuda() -> str:
    if _are_gpus_hidden():
        return f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides every GPU. Unset it."
    gpu = _query_driver()
    if gpu:
        return (
            f"torch {torch.__version__} cannot use {gpu.name} with NVIDIA driver {gpu.driver_version}."
            f" {_recommend_wheel(gpu)}"
        )
    gpu_variable = _find_gpu_variable()
    if gpu_variable:
        wheel_requirements = " or ".join(
            f"{_format_requirement(wheel)} (driver {wheel.min_driver} or newer)" for wheel in WHEELS
        )
        return (
            f"This job has GPUs ({gpu_variable}), but torch {torch.__version__} cannot use them and nvidia-smi"
            f" reports no NVIDIA driver. Make the driver accessible, and install {wheel_requirements}."
        )
    return "The device cuda is not available: this machine has no accessible NVIDIA GPU."


def _is_compatible(architecture: str, capability: int) -> bool:
    """Return whether code compiled for `architecture` runs on a GPU with the compute capability `capability`.

    Machine code (`sm_80`) runs within its major version, and PTX (`compute_80`) on every later GPU.
    """
    code_type, _, version = architecture.partition("_")
    compiled_capability = int(version.rstrip("af"))
    return compiled_capability <= capability and (
        code_type == "compute" or compiled_capability // 10 == capability // 10
    )


def _recommend_wheel(gpu: Gpu) -> str:
    wheels = [
        wheel
        for wheel in WHEELS
        if gpu.capability is None or wheel.min_capability <= gpu.capability <= wheel.max_capability
    ]
    if not wheels:
        return f"No wheel of this PyTorch release supports sm_{gpu.capability}."
    driver_major = gpu.driver_version.partition(".")[0]
    for wheel in wheels:
        if driver_major.isdigit() and int(driver_major) < wheel.min_driver:
            continue
        if torch.__version__.endswith(wheel.tag):
            return "This wheel supports both, so check CUDA_VISIBLE_DEVICES and the state of the GPU in nvidia-smi."
        return f"Install {_format_requirement(wheel)} from PyTorch's wheel index."
    wheel = wheels[-1]
    return f"Upgrade the driver to {wheel.min_driver} or newer, and install {_format_requirement(wheel)}."


def _format_requirement(wheel: Wheel) -> str:
    return f"torch=={torch.__version__.partition('+')[0]}+{wheel.tag}"
