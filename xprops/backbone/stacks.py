"""Finds the encoder, the decoder and their blocks in a model's module tree."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder. Paths are relative to the model.

    Args:
        path: The module that maps token ids to the last hidden states.
        blocks: The path of the list of Transformer blocks.
        hidden_size: The dimension of the hidden states.
    """

    path: str
    blocks: str
    hidden_size: int


def find_stacks(model: Any) -> tuple[Stack, ...]:
    """Return the encoder, if there is one, and the decoder, without vision or audio encoders. Empty if not found."""
    roots = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model.get_decoder()]
    stacks = [_find_stack(model, root) for root in roots]
    return tuple(filter(None, stacks)) if all(stacks) else ()


def _find_stack(model: Any, root: nn.Module) -> Stack | None:
    """Return the stack whose blocks are a `ModuleList` under `root`: the largest in the outermost submodel."""
    if not any(root.children()):  # some models name their output head `decoder`
        root = model
    descendants = set(root.modules())
    list_paths = [
        path for path, module in model.named_modules() if module in descendants and isinstance(module, nn.ModuleList)
    ]
    if not list_paths:
        return None

    def get_priority(list_path: str) -> tuple[int, int]:
        parameter_count = sum(parameter.numel() for parameter in model.get_submodule(list_path).parameters())
        return -_find_submodel_path(model, list_path).count("."), parameter_count

    blocks_path = max(list_paths, key=get_priority)
    path = _find_submodel_path(model, blocks_path)
    return Stack(path, blocks_path, model.get_submodule(path).config.get_text_config().hidden_size)


def _find_submodel_path(model: nn.Module, path: str) -> str:
    """Return the path of the innermost `PreTrainedModel` that contains the module at `path`."""
    while not isinstance(model.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return path
