"""Adds PEFT's LoRA layers to a backbone's model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
lazy from peft import LoraConfig, inject_adapter_in_model
lazy from peft.tuners.lora import LoraLayer
lazy from transformers.pytorch_utils import Conv1D

ALPHA_PER_RANK = 2
# Mamba's fused kernels read these weights without calling their modules, so they would ignore an adapter.
FUSED_MIXER_LAYERS = ("dt_proj", "out_proj")


def inject_lora_adapter(model: Any, adapter_name: str, rank: int, blocks: Iterable[nn.Module]) -> list[Any]:
    """Add a LoRA adapter to `model`, and make the parameters of all its adapters float32 and trainable.

    Args:
        model: The Hugging Face model, which is modified in place.
        adapter_name: A valid module name, which becomes part of the parameter names.
        rank: The adapter's rank. Its output is scaled by ALPHA_PER_RANK.
        blocks: The blocks of `model` whose linear layers get the adapter.

    Returns:
        The model's LoRA layers.
    """
    lora_config = LoraConfig(
        r=rank,
        lora_alpha=ALPHA_PER_RANK * rank,
        target_modules=_find_target_names(model, blocks),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    inject_adapter_in_model(lora_config, model, adapter_name=adapter_name)
    del model.peft_config  # otherwise PEFT warns about every further adapter
    lora_layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in lora_layers:
        # PEFT casts an adapter to its layer's dtype, and leaves only the active adapter trainable.
        nn.ModuleList([layer.lora_A, layer.lora_B]).float().requires_grad_(True)
    return lora_layers


def _find_target_names(model: nn.Module, blocks: Iterable[nn.Module]) -> list[str]:
    linear_layers = {layer for block in blocks for layer in _iter_linear_layers(block)}
    return [name for name, module in model.named_modules() if module in linear_layers]


def _iter_linear_layers(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the linear layers under `parent`. A `LoraLayer` counts as a linear layer."""
    for name, module in parent.named_children():
        if not isinstance(module, nn.Linear | Conv1D | LoraLayer):
            yield from _iter_linear_layers(module)
        elif not (type(parent).__name__.endswith("Mixer") and name in FUSED_MIXER_LAYERS):
            yield module
