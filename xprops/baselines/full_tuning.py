"""Full fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xprops.backbone.base import Backbone
from xprops.props.method import Method
from xprops.records import Example


@dataclass(eq=False, repr=False)
class FullTuning(Method):
    """FFT: trains every weight of the backbone, with dropout enabled. It ignores `layers`.

    Args:
        join_conditions: Concatenate the conditions with the source, so that the model can distinguish tasks.
    """

    join_conditions: bool = True

    tunes_backbone: ClassVar[bool] = True
    default_lr: ClassVar[float] = 1e-4

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        backbone.requires_grad_(True).train()

    def source_of(self, example: Example) -> str:
        return example.with_conditions if self.join_conditions else example.source

    def share_adapted(self, backbone: Backbone) -> float:
        return 1.0
