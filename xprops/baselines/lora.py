"""LoRA (Hu et al., 2022), through PEFT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xprops.backbone.base import Backbone
from xprops.backbone.lora import inject_lora_adapter
from xprops.props.method import Method, validate_positive
from xprops.records import Example


@dataclass(eq=False, repr=False)
class Lora(Method):
    """LoRA on every linear layer of the adapted blocks, with the conditions concatenated with the source.

    Args:
        rank: The rank of each weight update.
    """

    rank: int = 16

    export_format: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(rank=self.rank)

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        blocks = [block for *_, block in self.get_adapted_blocks(backbone)]
        inject_lora_adapter(backbone.model, "default", self.rank, blocks)

    def source_of(self, example: Example) -> str:
        return example.with_conditions
