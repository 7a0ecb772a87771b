"""A user's method: `xprops/baselines/prefix.py` of version 0.3.0 under other class names. Never update this file."""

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
class UserPrefix(PrefixMethod):
    """PREFIX: the same prefix for every example, from free vectors through an MLP."""

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        self.attach_sites(backbone)
        self.free = nn.Parameter(torch.randn(self.prompt_length, self.width))
        self.hidden = nn.Linear(self.width, self.width)

    def forward(self, backbone: Backbone, request: Request) -> None:
        self.steer(
            self.hidden(self.free).tanh(), *pad([range(self.prompt_length)] * len(request.sources), backbone.device)
        )


@dataclass(eq=False, repr=False)
class UserPrefixPlusPlus(UserPrefix):
    """PREFIX++: PREFIX, with the conditions' text joined to the input."""

    def source_of(self, example: Example) -> str:
        return example.with_conditions
