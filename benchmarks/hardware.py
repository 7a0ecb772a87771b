"""Device and dtype selection, and the device's peak matmul throughput."""

import torch
from torch.utils.benchmark import Timer
from transformers import AutoConfig

from benchmarks.worker import Job
from xprops.backbone.config import BackboneConfig
from xprops.backbone.device_selection import resolve_device
from xprops.backbone.loading import resolve_dtype

CPU_MATRIX_DIMS = (1024, 2048, 4096)
GPU_MATRIX_DIMS = (4096, 8192)


def resolve_device_and_dtype(model_name: str, device: str | None, dtype: str) -> dict[str, str]:
    """Return the device and dtype that xprops selects. All implementations use them."""
    resolved_device = resolve_device(device)
    backbone_config = BackboneConfig(model_name, dtype=dtype)  # type: ignore[arg-type]
    resolved_dtype = resolve_dtype(backbone_config, AutoConfig.from_pretrained(model_name).model_type, resolved_device)
    return {"device": str(resolved_device), "dtype": str(resolved_dtype).removeprefix("torch.")}


def measure_peak_flops(job: Job) -> float:
    """Return the FLOP/s of the fastest square matmul on `job.device` in `job.dtype`."""
    throughputs = []
    for dim in CPU_MATRIX_DIMS if job.device == "cpu" else GPU_MATRIX_DIMS:
        matrix = torch.randn(dim, dim, device=job.device).to(getattr(torch, job.dtype))
        namespace = {"linear": torch.nn.functional.linear, "matrix": matrix}
        timer = Timer("linear(matrix, matrix)", globals=namespace, num_threads=torch.get_num_threads())
        min_seconds = min(timer.blocked_autorange(min_run_time=0.3).times)
        throughputs.append(2 * dim**3 / min_seconds)
    return max(throughputs)
