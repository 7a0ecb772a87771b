"""4-bit and 8-bit frozen weights. All uses of bitsandbytes' internals are here."""

import logging
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from transformers import BitsAndBytesConfig


def import_bitsandbytes() -> Any:
    """Import bitsandbytes without the inference kernel that, on some CPUs, it would download from the Hub and run."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with patch("kernels.get_kernel", side_effect=ImportError) if find_spec("kernels") else nullcontext():
        return import_module("bitsandbytes")


def get_quantization_kwargs(quantization: str, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the `from_pretrained` keywords for `quantization`, which is "nf4" or "int8"."""
    import_bitsandbytes()
    if quantization == "nf4":
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    else:
        config = BitsAndBytesConfig(load_in_8bit=True)
    return {"quantization_config": config, "device_map": {"": device}}


def disable_cpu_weight_repacking(model: torch.nn.Module) -> None:
    """Disable the repacking of 4-bit weights for inference on AVX512-BF16 CPUs, which corrupts later gradients."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
