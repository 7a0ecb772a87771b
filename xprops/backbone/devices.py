"""Operations whose implementation depends on the device type."""

import resource
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class DeviceLimit(NamedTuple):
    """A size limit per device type.

    CPU throughput peaks when the working set fits in cache; accelerator throughput increases up to the memory limit.
    """

    cpu: int
    accelerator: int

    def get_limit(self, device: torch.device) -> int:
        return self.cpu if device.type == "cpu" else self.accelerator


def copy_to_device(values: Any, device: torch.device) -> Tensor:
    """Copy host values to `device` as a tensor. A blocking copy would first synchronize with the GPU."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:  # a large copy from pageable memory can also block
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "mps")


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak allocated memory of a CUDA device, or else this process's peak resident set size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
