"""PROPS with adapters: the rules that an example's conditions select also gate units of bottleneck adapters."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from xprops.backbone.architecture import Feature
from xprops.backbone.base import Backbone
from xprops.backbone.tokens import pad
from xprops.errors import XPropsError
from xprops.props.adapters import BottleneckAdapter, register_parallel_adapter
from xprops.props.conditions import ConditionGroup
from xprops.props.generator import Props
from xprops.props.method import Method, Request, validate_positive
from xprops.records import Example

log = logging.getLogger(__name__)

PREFIX_FIELDS = ("kinds", "prompt_length", "depth")


@dataclass(eq=False, repr=False)
class PropsAdapter(Props):
    """PROPS-ADAPTER: each rule gates units of an adapter in parallel with every attention and feed-forward sublayer.

    The gate of a rule's units is the fraction of the example's conditions that select the rule. With k equal to
    `rules`, every gate is 1.

    Args:
        units_per_rule: The number of bottleneck units that each rule gates in each adapter.
        shared_units: The number of additional units, which have no gate.
        join_conditions: Also concatenate the conditions with the source.
        prefix: Also generate the prefix of PROPS. `kinds`, `prompt_length` and `depth` apply only to it.
    """

    units_per_rule: int = 4
    shared_units: int = 32
    join_conditions: bool = True
    prefix: bool = False

    export_format: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(units_per_rule=self.units_per_rule)
        if self.shared_units < 0:
            raise XPropsError(f"model.method.shared_units must be at least 0, got {self.shared_units}.")
        # (batch_size, bottleneck_dim). `forward` sets it for the current batch, and None disables the adapters.
        self.unit_gates: Tensor | None = None

    @property
    def required_features(self) -> tuple[Feature, ...]:  # type: ignore[override]
        return ("sublayers", "attention") if self.prefix else ("sublayers",)

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        if self.prefix:
            super().attach(backbone, tasks)
        else:
            self._warn_about_prefix_fields()
            self.attach_condition_encoders(backbone)
            self.create_rule_embeddings()
        self.adapters = nn.ModuleList()
        for sublayer in self.get_adapted_sublayers(backbone, include_cross_attention=True):
            adapter = BottleneckAdapter(sublayer.hidden_size, self.shared_units + self.rules * self.units_per_rule)
            self.adapters.append(adapter)
            register_parallel_adapter(backbone, sublayer, partial(self._compute_update, adapter))

    def forward(self, backbone: Backbone, request: Request) -> None:
        self.unit_gates = None  # the `hidden_states` condition comes from the unadapted backbone
        condition_groups = self.embed_conditions(backbone, request)
        if self.prefix:
            self.set_prefixes(backbone, condition_groups, request.seed)
        rule_gates = self._compute_example_gates(condition_groups, request.seed)
        rule_unit_gates = rule_gates.repeat_interleave(self.units_per_rule, 1)
        self.unit_gates = nn.functional.pad(rule_unit_gates, (self.shared_units, 0), value=1.0)

    def source_of(self, example: Example) -> str:
        return example.with_conditions if self.join_conditions else example.source

    def share_adapted(self, backbone: Backbone) -> float:
        return Method.share_adapted(self, backbone)

    def _compute_example_gates(self, condition_groups: Sequence[ConditionGroup], seed: int | None) -> Tensor:
        """Return the mean of each example's k-hot gates, (batch_size, rules). Without conditions, it is k / rules."""
        gate_sums = []
        condition_counts = []
        for conditions, indices_by_example in condition_groups:
            condition_gates = self.compute_gates(conditions, seed)
            indices, is_condition = pad(indices_by_example, condition_gates.device)
            gate_sums.append((condition_gates[indices] * is_condition[..., None]).sum(1))
            condition_counts.append(is_condition.sum(1, keepdim=True))
        condition_count = torch.stack(condition_counts).sum(0)
        mean_gates = torch.stack(gate_sums).sum(0) / condition_count.clamp(min=1)
        return mean_gates.masked_fill(condition_count == 0, self.effective_k / self.rules)

    def _compute_update(self, adapter: nn.Module, hidden_states: Tensor, output: Tensor) -> Tensor:
        if self.unit_gates is None:
            return torch.zeros_like(output)
        return adapter(hidden_states, output, self.unit_gates)

    def _warn_about_prefix_fields(self) -> None:
        defaults = Props()
        for field_name in PREFIX_FIELDS:
            value = getattr(self, field_name)
            if value != getattr(defaults, field_name):
                log.warning("model.method.%s=%s has no effect without model.method.prefix=true.", field_name, value)
