"""The mix-and-match adapter (He et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from xprops.backbone.architecture import Feature
from xprops.backbone.base import Backbone
from xprops.baselines.prefix import PrefixPlusPlus
from xprops.props.adapters import BottleneckAdapter, register_parallel_adapter
from xprops.props.method import validate_positive


@dataclass(eq=False, repr=False)
class Mam(PrefixPlusPlus):
    """MAM: PREFIX++, and a scaled bottleneck MLP in parallel with each feed-forward block.

    Args:
        bottleneck: The MLP's inner dimension.
        scale: The factor of the MLP's output, relative to the root mean square of the feed-forward block's output.
    """

    bottleneck: int = 128
    scale: float = 4.0

    export_format: ClassVar[int] = 2
    required_features: ClassVar[tuple[Feature, ...]] = ("attention", "sublayers")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(bottleneck=self.bottleneck)

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        super().attach(backbone, tasks)
        self.adapters = nn.ModuleList()
        for sublayer in self.get_adapted_sublayers(backbone):
            if sublayer.kind == "feed_forward":
                adapter = BottleneckAdapter(sublayer.hidden_size, self.bottleneck)
                self.adapters.append(adapter)
                register_parallel_adapter(backbone, sublayer, partial(self._compute_update, adapter))

    def _compute_update(self, adapter: nn.Module, hidden_states: Tensor, output: Tensor) -> Tensor:
        return self.scale * adapter(hidden_states, output)
