"""The generator of PROPS without rule selection."""

from dataclasses import dataclass
from typing import ClassVar

from xprops.props.generator import ConditionalPrefixGenerator


@dataclass(eq=False, repr=False)
class SharedTransformerPrompt(ConditionalPrefixGenerator):
    """S-TRSF-P: every head is used, and the layers share their weights."""


@dataclass(eq=False, repr=False)
class TransformerPrompt(ConditionalPrefixGenerator):
    """TRSF-P: every head is used, and each layer has separate weights."""

    share_layer_weights: ClassVar[bool] = False
