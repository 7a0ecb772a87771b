"""Conditional prompt generators (PROPS, section 3): a small Transformer that attends within each condition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from xprops.backbone.base import Backbone
from xprops.backbone.devices import copy_to_device
from xprops.backbone.tokens import pad
from xprops.errors import XPropsError
from xprops.props.conditions import ConditionBatch, ConditionGroup, HiddenStateConditionEncoder, TextConditionEncoder
from xprops.props.method import Request, validate_positive
from xprops.props.prefixes import PrefixMethod
from xprops.props.rules import attentive_max_pool, compute_load_balancing_loss, sample_gumbel_noise, select_rules
from xprops.seeding import derive_seed


class RuleLayer(nn.Module):
    """u = c + concat(selected heads(LN(c))) W_o, then P = u + g(LN(u)). A rule is a head."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.transition = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, gates: Tensor) -> Tensor:
        """Apply the layer, and return the shape of `hidden_states`.

        Args:
            hidden_states: (num_conditions, seq_length, width).
            attention_mask: Boolean, (num_conditions, seq_length).
            gates: (num_conditions, num_heads). The factor of each head's output.
        """
        query_key_value = self.query_key_value(self.norm(hidden_states))
        query, key, value = query_key_value.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(~attention_mask[:, None, None], -torch.inf)
        head_outputs = scores.softmax(-1) @ value * gates[..., None, None]
        hidden_states = hidden_states + self.output(head_outputs.transpose(1, 2).flatten(2))
        return hidden_states + self.transition(hidden_states)


@dataclass(eq=False, repr=False)
class ConditionalPrefixGenerator(PrefixMethod):
    """Computes each example's prefix from its conditions and `prompt_length` learned vectors.

    Args:
        rules: The number of attention heads, n.
        depth: The number of times that the layer is applied, L.
        max_condition_tokens: The length at which a condition is truncated.
        hidden_states: Add the backbone's hidden states over the source as a condition.
    """

    rules: int = 8
    depth: int = 2
    max_condition_tokens: int = 64
    hidden_states: bool = False

    share_layer_weights: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(rules=self.rules, depth=self.depth)
        if self.width % self.rules:
            raise XPropsError(f"model.method.width={self.width} must be a multiple of model.method.rules={self.rules}.")

    @property
    def condition_token_limit(self) -> int:
        return self.max_condition_tokens

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        self.attach_sites(backbone)
        self.free = nn.Parameter(torch.randn(self.prompt_length, self.width))
        self.attach_condition_encoders(backbone)
        self.stack = nn.ModuleList(
            RuleLayer(self.width, self.rules) for _ in range(1 if self.share_layer_weights else self.depth)
        )
        self.norm = nn.LayerNorm(self.width)

    def attach_condition_encoders(self, backbone: Backbone) -> None:
        """Create the parameters that `embed_conditions` uses."""
        self.of_text = TextConditionEncoder(backbone.embedding_dim, self.width, self.max_condition_tokens)
        if self.hidden_states:
            self.of_states = HiddenStateConditionEncoder(backbone.embedding_dim, self.width, self.max_condition_tokens)

    def compute_gates(self, conditions: ConditionBatch, seed: int | None) -> Tensor:
        """Return the heads that each condition uses, (num_conditions, rules). This class uses all of them."""
        return conditions.hidden_states.new_ones(len(conditions.hidden_states), self.rules)

    def forward(self, backbone: Backbone, request: Request) -> None:
        self.set_prefixes(backbone, self.embed_conditions(backbone, request), request.seed)

    def embed_conditions(self, backbone: Backbone, request: Request) -> list[ConditionGroup]:
        """Return the batch's text conditions and, if `hidden_states` is set, those of the sources."""
        distinct_texts = list(dict.fromkeys(text for texts in request.conditions for text in texts))
        index_by_text = {text: index for index, text in enumerate(distinct_texts)}
        text_indices = [[index_by_text[text] for text in texts] for texts in request.conditions]
        # Without texts, an unused condition keeps every parameter in the graph, as distributed training requires.
        condition_groups = [ConditionGroup(self.of_text(backbone, distinct_texts or [""]), text_indices)]
        if self.hidden_states:
            source_indices = [[index] for index in range(len(request.sources))]
            condition_groups.append(ConditionGroup(self.of_states(backbone, request.sources), source_indices))
        return condition_groups

    def set_prefixes(self, backbone: Backbone, condition_groups: Sequence[ConditionGroup], seed: int | None) -> None:
        """Set each example's prefix: the free vectors, followed by those of its conditions."""
        batch_size = len(condition_groups[0].indices_by_example)
        free_group = ConditionGroup(ConditionBatch(self.free[None], [self.prompt_length], [""]), [[0]] * batch_size)
        prefix_vectors = []
        offset = 0
        prefix_indices: list[list[int]] = [[] for _ in range(batch_size)]
        for conditions, indices_by_example in (free_group, *condition_groups):
            seq_length = conditions.hidden_states.shape[1]
            for example_prefix_indices, condition_indices in zip(prefix_indices, indices_by_example, strict=True):
                for index in condition_indices:
                    start = offset + index * seq_length
                    example_prefix_indices.extend(range(start, start + conditions.lengths[index]))
            prefix_vectors.append(self.encode_conditions(conditions, seed).flatten(0, 1))
            offset += len(prefix_vectors[-1])
        self.steer(torch.cat(prefix_vectors), *pad(prefix_indices, backbone.device))

    def encode_conditions(self, conditions: ConditionBatch, seed: int | None) -> Tensor:
        """Return the prefix vectors, (num_conditions, seq_length, width). `seed` enables the training noise."""
        hidden_states = conditions.hidden_states
        attention_mask = conditions.attention_mask
        gates = self.compute_gates(conditions, seed)
        for layer_idx in range(self.depth):
            hidden_states = self.stack[layer_idx % len(self.stack)](hidden_states, attention_mask, gates)
        return self.norm(hidden_states)


@dataclass(eq=False, repr=False)
class Props(ConditionalPrefixGenerator):
    """PROPS: each condition uses k of the n rules.

    Args:
        k: The number of rules that a condition uses. Null is half of them.
        noise: The scale of the Gumbel noise in training. Evaluation uses no noise.
        balance: The weight of the load-balancing loss, which prevents collapse onto the same k rules.
    """

    k: int | None = None
    noise: float = 1.0
    balance: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None and not 1 <= self.k <= self.rules:
            raise XPropsError(f"model.method.k must be from 1 to model.method.rules={self.rules}, got {self.k}.")

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        super().attach(backbone, tasks)
        self.create_rule_embeddings()

    def create_rule_embeddings(self) -> None:
        self.rule_embeddings = nn.Parameter(torch.randn(self.rules, self.width))

    def compute_gates(self, conditions: ConditionBatch, seed: int | None) -> Tensor:
        scores = self._compute_rule_scores(conditions)
        if seed is not None:
            noise = sample_gumbel_noise([derive_seed(seed, key) for key in conditions.keys], self.rules)
            scores = scores + self.noise * copy_to_device(noise, scores.device)
        return select_rules(scores, self.effective_k)

    def penalty(self, backbone: Backbone, conditions: Sequence[str]) -> Tensor | float:
        if len(conditions) < 2 or not self.balance:
            return 0.0
        return self.balance * compute_load_balancing_loss(
            self._compute_rule_scores(self.of_text(backbone, conditions)), self.effective_k
        )

    @property
    def effective_k(self) -> int:
        """The number of rules that a condition selects."""
        return self.k or max(1, self.rules // 2)

    def _compute_rule_scores(self, conditions: ConditionBatch) -> Tensor:
        """Return (num_conditions, rules), in float32 so that rounding does not change the selected rules."""
        with torch.autocast(conditions.hidden_states.device.type, enabled=False):
            pooled_states = attentive_max_pool(conditions.hidden_states.float(), conditions.attention_mask)
            # L2 normalization keeps the scores on the scale of the Gumbel noise, and prevents softmax saturation.
            return nn.functional.normalize(pooled_states, dim=-1) @ self.rule_embeddings.T
