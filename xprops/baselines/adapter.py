"""Bottleneck adapters (Houlsby et al., 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from xprops.backbone.architecture import Feature
from xprops.backbone.base import Backbone
from xprops.props.adapters import BottleneckAdapter
from xprops.props.method import Method, validate_positive
from xprops.records import Example


@dataclass(eq=False, repr=False)
class Adapter(Method):
    """ADAPTER: a bottleneck MLP after each self-attention and feed-forward block. It ignores conditions.

    Args:
        bottleneck: The MLP's inner dimension.
    """

    bottleneck: int = 64

    required_features: ClassVar[tuple[Feature, ...]] = ("sublayers",)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(bottleneck=self.bottleneck)

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        self.adapters = nn.ModuleList()
        for sublayer in self.get_adapted_sublayers(backbone):
            adapter = BottleneckAdapter(sublayer.hidden_size, self.bottleneck)
            self.adapters.append(adapter)
            sublayer.register_output_hook(partial(_add_adapter_output, backbone, adapter))


@dataclass(eq=False, repr=False)
class AdapterPlusPlus(Adapter):
    """ADAPTER++: ADAPTER, with the conditions concatenated with the source."""

    export_format: ClassVar[int] = 2

    def source_of(self, example: Example) -> str:
        return example.with_conditions


def _add_adapter_output(backbone: Backbone, adapter: nn.Module, output: Tensor) -> Tensor:
    with backbone.autocast():
        return output + adapter(output).to(output.dtype)
