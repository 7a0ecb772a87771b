"""Prefix tuning (Li and Liang, 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from xprops.backbone.base import Backbone
from xprops.backbone.tokens import pad
from xprops.props.method import Request
from xprops.props.prefixes import PrefixMethod
from xprops.records import Example


@dataclass(eq=False, repr=False)
class Prefix(PrefixMethod):
    """PREFIX: the same prefix for every example, computed from learned vectors by an MLP."""

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        self.attach_sites(backbone)
        self.free = nn.Parameter(torch.randn(self.prompt_length, self.width))
        self.hidden = nn.Linear(self.width, self.width)

    def forward(self, backbone: Backbone, request: Request) -> None:
        indices, attention_mask = pad([range(self.prompt_length)] * len(request.sources), backbone.device)
        self.steer(self.hidden(self.free).tanh(), indices, attention_mask)


@dataclass(eq=False, repr=False)
class PrefixPlusPlus(Prefix):
    """PREFIX++: PREFIX, with the conditions concatenated with the source."""

    def source_of(self, example: Example) -> str:
        return example.with_conditions
