"""The base class of the prefix methods, which projects vectors to the keys and values of attention modules."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from xprops.backbone.architecture import Feature
from xprops.backbone.attention import AttentionOverride, PrefixKeyValues, to_additive_mask
from xprops.backbone.base import Backbone
from xprops.backbone.families import AttentionType
from xprops.errors import XPropsError
from xprops.props.method import Method, validate_positive


@dataclass(eq=False, repr=False)
class PrefixMethod(Method):
    """A method that prepends keys and values in the backbone's attention.

    Args:
        kinds: The attention types that get a prefix. A decoder-only model has only "decoder".
        prompt_length: The number of learned vectors that do not depend on a condition.
        width: The dimension of the vectors before their projection to keys and values.
    """

    kinds: list[AttentionType] = field(default_factory=lambda: ["encoder", "decoder", "cross"])
    prompt_length: int = 10
    width: int = 256

    required_features: ClassVar[tuple[Feature, ...]] = ("attention",)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(prompt_length=self.prompt_length, width=self.width)

    def attach_sites(self, backbone: Backbone) -> None:
        """Select the attention modules, and create the projection to their keys and values. Call it in `attach`."""
        self.attention_modules = self.get_adapted_attention_modules(backbone, self.kinds)
        if not self.attention_modules:
            layer_indices = [info.layer_idx for info in backbone.get_attention_modules() if info.kind == "decoder"]
            raise XPropsError(
                f"{backbone.backbone_config.name} has no attention module of model.method.kinds={self.kinds} in"
                f' model.method.layers={self.layers}. Include "decoder", and one of the layers {layer_indices}.'
            )
        self._attention_overrides = backbone.attention_overrides
        self._projection_dims = [
            module_info.num_key_value_heads * (module_info.head_dim + module_info.value_dim)
            for module_info in self.attention_modules
        ]
        self.to_sites = nn.Linear(self.width, sum(self._projection_dims))
        nn.init.normal_(self.to_sites.weight, std=0.01)
        nn.init.zeros_(self.to_sites.bias)

    def share_adapted(self, backbone: Backbone) -> float:
        adapted_layers = {
            (module_info.kind == "encoder", module_info.layer_idx) for module_info in self.attention_modules
        }
        return len(adapted_layers) / len(list(backbone.iter_blocks()))

    def steer(self, vectors: Tensor, indices: Tensor, attention_mask: Tensor) -> None:
        """Set each example's prefix in the selected attention modules. Call it in `forward`.

        Args:
            vectors: (num_vectors, width). Each is projected once, however many examples use it.
            indices: (batch_size, prefix_length). Each example's prefix, as indices into `vectors`.
            attention_mask: Boolean, (batch_size, prefix_length). False at padding.
        """
        projected_vectors = self.to_sites(vectors)
        additive_mask = to_additive_mask(attention_mask, projected_vectors.dtype)[:, None, None]
        for module_info, module_vectors in zip(
            self.attention_modules, projected_vectors.split(self._projection_dims, -1), strict=True
        ):
            num_heads = module_info.num_key_value_heads
            prefix_vectors = module_vectors.index_select(0, indices.flatten()).unflatten(0, indices.shape)
            keys, values = (
                segment.unflatten(-1, (num_heads, -1)).transpose(1, 2)
                for segment in prefix_vectors.split(
                    [num_heads * module_info.head_dim, num_heads * module_info.value_dim], -1
                )
            )
            self._attention_overrides.set(
                module_info.module, AttentionOverride(PrefixKeyValues(keys, values, additive_mask))
            )
