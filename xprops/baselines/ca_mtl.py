"""CA-MTL (Pilault et al., 2021). It was published for BERT, and is ported here to generative models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from xprops.backbone.architecture import Feature
from xprops.backbone.attention import AttentionOverride
from xprops.backbone.base import Backbone
from xprops.backbone.devices import copy_to_device
from xprops.backbone.sublayers import find_norm_layers, find_sublayers
from xprops.props.adapters import BottleneckAdapter
from xprops.props.method import Method, Request
from xprops.seeding import hash_json


class FiLM(nn.Module):
    """Feature-wise modulation by a task embedding z: (1 + gamma(z)) x + beta(z). Initialized as the identity."""

    def __init__(self, task_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(task_dim, 2 * hidden_size)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, hidden_states: Tensor, task_embeddings: Tensor) -> Tensor:
        """Modulate `hidden_states`, and return the same shape.

        Args:
            hidden_states: (..., hidden_size). The beams and tokens of each example are contiguous.
            task_embeddings: (batch_size, task_dim).
        """
        gamma, beta = self.linear(task_embeddings)[:, None].chunk(2, -1)
        hidden_states_by_example = hidden_states.reshape(len(task_embeddings), -1, hidden_states.shape[-1])
        return (hidden_states_by_example * (1 + gamma) + beta).to(hidden_states.dtype).view_as(hidden_states)


@dataclass(eq=False, repr=False)
class CaMtl(Method):
    """CA-MTL: a task embedding modulates the embeddings, attention, layer norms and a bottleneck.

    Args:
        task_size: The dimension of the task embedding. An unseen task gets only the component that all tasks share.
        bottleneck: The inner dimension of the conditional bottleneck.
        max_distance: The maximum relative position that the conditional attention bias distinguishes.
    """

    task_size: int = 32
    bottleneck: int = 64
    max_distance: int = 16

    required_features: ClassVar[tuple[Feature, ...]] = ("attention", "sublayers")

    def __post_init__(self) -> None:
        super().__post_init__()
        # (batch_size, task_size). Set by `forward` for the current batch, and read by the hooks.
        self.task_embeddings: Tensor | None = None

    def attach(self, backbone: Backbone, tasks: Sequence[str]) -> None:
        self.shared = nn.Parameter(torch.randn(self.task_size) * self.task_size**-0.5)
        self.of_task = nn.ParameterDict(
            {hash_json(task): torch.randn_like(self.shared) * self.task_size**-0.5 for task in tasks}
        )
        self.parts = nn.ModuleList()
        for stack, layer_idx, block in backbone.iter_blocks():
            if layer_idx == 0:
                block.register_forward_pre_hook(partial(self._modulate_input, self._add_film(stack.hidden_size)))
        for stack, layer_idx, block in self.get_adapted_blocks(backbone):
            for norm in find_norm_layers(block, stack.hidden_size):
                norm.register_forward_hook(partial(self._modulate_norm_output, self._add_film(stack.hidden_size)))
            for sublayer in find_sublayers(block, layer_idx, stack.hidden_size):
                if sublayer.kind == "feed_forward":
                    film = self._add_film(stack.hidden_size)
                    adapter = BottleneckAdapter(stack.hidden_size, self.bottleneck)
                    self.parts.append(adapter)
                    sublayer.register_output_hook(partial(self._apply_conditional_adapter, backbone, film, adapter))

        self.attention_modules = self.get_adapted_attention_modules(backbone, ("encoder", "decoder"))
        num_distances = 2 * self.max_distance + 1
        self.biases = nn.Parameter(torch.zeros(len(self.attention_modules), num_distances))
        self.bias_films = nn.ModuleList(FiLM(self.task_size, num_distances) for _ in self.attention_modules)

    def forward(self, backbone: Backbone, request: Request) -> None:
        index_by_hash = {task_hash: index for index, task_hash in enumerate(self.of_task)}
        task_offsets = torch.stack([*self.of_task.values(), torch.zeros_like(self.shared)])  # last row: unseen tasks
        task_indices = [index_by_hash.get(hash_json(task), -1) for task in request.tasks]
        self.task_embeddings = self.shared + task_offsets[copy_to_device(task_indices, task_offsets.device)]
        for module_info, bias, film in zip(self.attention_modules, self.biases, self.bias_films, strict=True):
            bias_by_distance = film(bias.repeat(len(task_indices), 1), self.task_embeddings)
            compute_bias = partial(self._build_relative_position_bias, bias_by_distance)
            backbone.attention_overrides.set(module_info.module, AttentionOverride(bias=compute_bias))

    def _add_film(self, hidden_size: int) -> FiLM:
        film = FiLM(self.task_size, hidden_size)
        self.parts.append(film)
        return film

    def _modulate_input(self, film: FiLM, _block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return film(inputs[0], self.task_embeddings), *inputs[1:]

    def _modulate_norm_output(self, film: FiLM, _norm: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return film(output, self.task_embeddings)

    def _apply_conditional_adapter(self, backbone: Backbone, film: FiLM, adapter: nn.Module, output: Tensor) -> Tensor:
        with backbone.autocast():
            return output + adapter(film(output, self.task_embeddings)).to(output.dtype)

    def _build_relative_position_bias(self, bias_by_distance: Tensor, query_length: int, key_length: int) -> Tensor:
        """Map (batch_size, 2 * max_distance + 1) to (batch_size, 1, query_length, key_length)."""
        positions = torch.arange(key_length, device=bias_by_distance.device)
        distances = (positions - positions[-query_length:, None]).clamp(-self.max_distance, self.max_distance)
        return bias_by_distance[:, None, distances + self.max_distance]
