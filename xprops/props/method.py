"""The interface through which PROPS and its baselines adapt a backbone.

A method is both a config dataclass and an `nn.Module`. `attach` creates its parameters for a backbone. Calling it
prepares the backbone for one batch, usually through `Backbone.attention_overrides`, which `AdaptedModel` clears before
each call.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor, nn

from xprops.backbone.architecture import Feature
from xprops.backbone.base import AttentionModuleInfo, Backbone
from xprops.backbone.stacks import Stack
from xprops.backbone.sublayers import Sublayer, find_sublayers
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError, format_list
from xprops.records import Example


@dataclass(frozen=True)
class Request:
    """A method's input: a batch without its targets.

    Args:
        conditions: Each example's condition texts.
        tasks: Each example's task name.
        sources: Each example's token ids, with empty `target_ids`.
        seed: The seed of the training noise; None in evaluation.
    """

    conditions: Sequence[Sequence[str]]
    tasks: Sequence[str]
    sources: Sequence[TokenizedExample]
    seed: int | None = None


@dataclass(eq=False, repr=False)
class Method(nn.Module):
    """The base class of adaptation methods.

    Args:
        layers: The indices of the layers to adapt in each stack; negative indices count from the end. Null is all.
    """

    layers: list[int] | None = None

    registry: ClassVar[dict[str, type[Method]]] = {}
    tunes_backbone: ClassVar[bool] = False
    export_format: ClassVar[int] = 1  # 2 if xprops 0.3.0 lacks the class
    required_features: ClassVar[tuple[Feature, ...]] = ()  # checked before the backbone's weights load
    default_lr: ClassVar[float] = 1e-3

    def __init_subclass__(cls) -> None:
        Method.registry[cls.__name__] = cls

    def __post_init__(self) -> None:
        nn.Module.__init__(self)

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        """Create the parameters. Do not register any of the backbone's modules as a submodule."""
        raise NotImplementedError

    def forward(self, backbone: Backbone, request: Request) -> None:
        """Prepare the backbone for this batch."""

    def penalty(self, backbone: Backbone, conditions: Sequence[str]) -> Tensor | float:
        """Return an auxiliary term to add to the training loss, given a sample of the corpus's distinct conditions."""
        return 0.0

    def source_of(self, example: Example) -> str:
        """Return the backbone's input text for `example`."""
        return example.source

    @property
    def condition_token_limit(self) -> int | None:
        """The length at which the method truncates a condition, or None for no limit."""
        return None

    def get_adapted_blocks(self, backbone: Backbone) -> list[tuple[Stack, int, nn.Module]]:
        """Return the entries of `Backbone.iter_blocks` that `layers` selects."""
        blocks = list(backbone.iter_blocks())
        if self.layers is None:
            return blocks
        num_layers_by_stack = {stack.blocks: layer_idx + 1 for stack, layer_idx, _ in blocks}
        num_layers = max(num_layers_by_stack.values())
        if not self.layers or not all(-num_layers <= layer_idx < num_layers for layer_idx in self.layers):
            raise XPropsError(
                f"model.method.layers={self.layers} is empty or out of range: {backbone.backbone_config.name} has"
                f" layers 0 to {num_layers - 1}."
            )
        return [
            (stack, layer_idx, block)
            for stack, layer_idx, block in blocks
            if layer_idx in self.layers or layer_idx - num_layers_by_stack[stack.blocks] in self.layers
        ]

    def get_adapted_sublayers(self, backbone: Backbone, *, include_cross_attention: bool = False) -> list[Sublayer]:
        """Return the result of `find_sublayers` for each adapted block."""
        backbone.require_feature("sublayers")
        return [
            sublayer
            for stack, layer_idx, block in self.get_adapted_blocks(backbone)
            for sublayer in find_sublayers(
                block, layer_idx, stack.hidden_size, include_cross_attention=include_cross_attention
            )
        ]

    def get_adapted_attention_modules(self, backbone: Backbone, kinds: Collection[str]) -> list[AttentionModuleInfo]:
        """Return the attention modules of `kinds` in the adapted blocks."""
        backbone.require_feature("attention")
        adapted_modules = {module for _, _, block in self.get_adapted_blocks(backbone) for module in block.modules()}
        return [
            module_info
            for module_info in backbone.get_attention_modules()
            if module_info.module in adapted_modules and module_info.kind in kinds
        ]

    def share_adapted(self, backbone: Backbone) -> float:
        """Return the fraction of the backbone's layers that the method changes (PROPS, Table 2)."""
        return len(self.get_adapted_blocks(backbone)) / len(list(backbone.iter_blocks()))

    def get_config(self) -> dict[str, Any]:
        """Return the class name and the dataclass fields, as an export stores them."""
        return {"name": type(self).__name__, **{field.name: getattr(self, field.name) for field in fields(self)}}

    @staticmethod
    def from_config(config: dict[str, Any]) -> Method:
        """Invert `get_config`. Only classes that are already imported can be named, so an export runs no code."""
        kwargs = dict(config)
        class_name = kwargs.pop("name")
        if class_name not in Method.registry:
            raise XPropsError(
                f"The export's method {class_name} is not one of {format_list(Method.registry)}."
                " Import its class first."
            )
        return Method.registry[class_name](**kwargs)


def validate_positive(**values: int) -> None:
    """Raise `XPropsError` if any of `values`, a method's fields by name, is below 1."""
    for field_name, value in values.items():
        if value < 1:
            raise XPropsError(f"model.method.{field_name} must be at least 1, got {value}.")
