"""The features that a model supports, inferred before its weights load from a copy on the meta device."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from xprops.backbone import tracing, transformers_internals
from xprops.backbone.families import AttentionType, get_family
from xprops.backbone.output_head import OutputHead, parse_output_head
from xprops.backbone.stacks import Stack, find_stacks
from xprops.backbone.sublayers import find_sublayers
from xprops.backbone.tracing import AttentionCall, Trace
from xprops.errors import XPropsError

type Feature = Literal["scoring", "sublayers", "attention", "in_place_cache", "packing", "kv_prefixes", "left_padding"]

ERROR_MESSAGES: dict[Feature, str] = {
    "scoring": "{name} cannot be a backbone, since {reason}. Set model.backbone.name to another model.",
    "sublayers": "{name} cannot take adapters, since {reason}. Use another model.method, such as FullTuning.",
    "attention": "{name} cannot take attention prefixes, since {reason}. Use another model.method, such as Adapter.",
    "kv_prefixes": "{name} cannot take KV prefixes, since {reason}. Set model.kv_prefix_length=0.",
    "left_padding": "{name} cannot decode with guidance, since {reason}. Set decoding.guidance_scale=1.",
}
# `attention.attention_forward` implements these. The mask already encodes `sliding_window`.
IMPLEMENTED_KEYWORDS = {"scaling", "dropout", "position_bias", "softcap", "s_aux", "sliding_window"}
PASS_THROUGH_KEYWORDS = {"position_ids", "logits_to_keep"}  # the model's own arguments, which attention ignores
PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}


class AttentionSpec(NamedTuple):
    """An attention module's position in the model, and the shape of its keys and values.

    Args:
        path: Relative to the model.
        kind: The attention type.
        layer_idx: The index of the module's block in its stack.
        num_key_value_heads: The number of heads of the keys and the values.
        head_dim: The dimension of a key.
        value_dim: The dimension of a value. It differs from `head_dim` in latent attention.
        kv_index: The index of the keys among all distinct keys of this kind. KV-shared layers repeat an index.
        sliding_window: The number of most recent keys that a query attends to. None is all.
    """

    path: str
    kind: AttentionType
    layer_idx: int
    num_key_value_heads: int
    head_dim: int
    value_dim: int
    kv_index: int
    sliding_window: int | None


@dataclass(frozen=True)
class Architecture:
    """A model's structure, as module paths.

    Args:
        stacks: The encoder, if there is one, and the decoder.
        attention_specs: The modules that call transformers' attention interface, in the order of execution.
        output_head: None if the logits must come from the model's own forward pass.
        limitations: For each feature that the model does not support, the reason.
    """

    stacks: tuple[Stack, ...]
    attention_specs: tuple[AttentionSpec, ...]
    output_head: OutputHead | None
    limitations: Mapping[Feature, str]

    def supports(self, feature: Feature) -> bool:
        return feature not in self.limitations

    def require(self, feature: Feature, backbone_name: str) -> None:
        """Raise `XPropsError` with the reason and the remedy, unless the model supports `feature`."""
        if reason := self.limitations.get(feature):
            raise XPropsError(ERROR_MESSAGES[feature].format(name=backbone_name, reason=reason))


def get_auto_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def inspect_architecture(config: Any, *, trust_remote_code: bool = False) -> Architecture:
    """Build the model of a transformers `config` without weights, and trace one forward pass."""
    with torch.random.fork_rng([]), torch.device("meta"):
        model = get_auto_class(config).from_config(
            deepcopy(config), dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
        )
    stacks = find_stacks(model)
    if not stacks:
        return Architecture((), (), None, dict.fromkeys(ERROR_MESSAGES, "it has no list of Transformer blocks"))
    decoder = model.get_submodule(stacks[-1].path)
    transformers_internals.select_attention_implementation(model, decoder, tracing.TRACE_IMPLEMENTATION)
    try:
        trace = tracing.trace_forward_pass(model.eval(), decoder)
        attention_reason = _check_attention(model, stacks, trace)
    except Exception as error:  # a data-dependent model falls back to its unmodified forward pass
        trace = Trace()
        attention_reason = f"its forward pass cannot be traced without weights ({type(error).__name__})"
    specs = () if attention_reason else tuple(_build_attention_specs(model, stacks, trace))
    output_head = parse_output_head(model, trace.head_operations)

    cache_reason = attention_reason or _check_cache(model, stacks, trace, specs)
    position_reason = attention_reason or _check_positions(decoder, trace)
    packing_reason = cache_reason or position_reason or _check_packing(decoder, output_head)
    reasons: dict[Feature, str | None] = {
        "scoring": get_family(config.model_type).rejection_reason or _check_scoring(model, trace),
        "left_padding": _check_left_padding(model, decoder),
        "sublayers": _check_sublayers(model, stacks),
        "attention": attention_reason,
        "in_place_cache": cache_reason,
        "packing": packing_reason,
        "kv_prefixes": position_reason or _check_unpacked_prefixes(specs, packing_reason),
    }
    return Architecture(stacks, specs, output_head, {feature: reason for feature, reason in reasons.items() if reason})


def _build_attention_specs(model: nn.Module, stacks: Sequence[Stack], trace: Trace) -> Iterator[AttentionSpec]:
    path_by_module = {module: path for path, module in model.named_modules()}
    kv_indices: dict[AttentionType, dict[Tensor, int]] = {"encoder": {}, "decoder": {}, "cross": {}}
    for module, key, value, mask, _ in trace.attention_calls:
        path = path_by_module[module]
        stack = next(stack for stack in stacks if path.startswith(f"{stack.blocks}."))
        layer_idx = int(path.removeprefix(f"{stack.blocks}.").partition(".")[0])
        _, num_heads, key_length, head_dim = key.shape
        kind: AttentionType = "encoder"
        if stack is stacks[-1]:
            kind = "decoder" if key_length == tracing.TARGET_LENGTH else "cross"
        kv_index = kv_indices[kind].setdefault(key, len(kv_indices[kind]))
        sliding_window = trace.window_by_mask.get(mask)
        yield AttentionSpec(path, kind, layer_idx, num_heads, head_dim, value.shape[-1], kv_index, sliding_window)


# Each check returns the reason why a feature is unsupported, or None.


def _check_scoring(model: Any, trace: Trace) -> str | None:
    config = model.config
    if config.is_encoder_decoder:
        return None
    is_masked_lm = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_masked_lm or any(getattr(call.module, "is_causal", True) is False for call in trace.attention_calls):
        return "its attention is bidirectional, so it would see the tokens that it predicts"
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        return "its positions start after its padding index, as RoBERTa's do, but `generate` starts them at 0"
    return None


def _check_left_padding(model: Any, decoder: nn.Module) -> str | None:
    if model.config.is_encoder_decoder:  # its decoder's prompts have equal lengths
        return None
    has_position_embeddings = any("PositionalEmbedding" in type(module).__name__ for module in decoder.modules())
    has_fixed_positions = has_position_embeddings and not _takes_position_ids(decoder)
    if has_fixed_positions or get_family(model.config.model_type).is_padding_sensitive:
        return "padding before a prompt changes its output"
    return None


def _takes_position_ids(decoder: nn.Module) -> bool:
    return "position_ids" in inspect.signature(decoder.forward).parameters


def _check_sublayers(model: nn.Module, stacks: Sequence[Stack]) -> str | None:
    for stack in stacks:
        sublayers = [
            sublayer
            for layer_idx, block in enumerate(model.get_submodule(stack.blocks).children())
            for sublayer in find_sublayers(block, layer_idx, stack.hidden_size)
        ]
        if not any(sublayer.kind == "feed_forward" for sublayer in sublayers):
            return f"the blocks in {stack.blocks} have no feed-forward module"
    return None


def _check_attention(model: nn.Module, stacks: Sequence[Stack], trace: Trace) -> str | None:
    calls = trace.attention_calls
    if not calls:
        return "none of its layers uses transformers' attention interface"
    if len({call.module for call in calls}) < len(calls):
        return "it calls an attention module several times in one forward pass"
    block_modules = {module for stack in stacks for module in model.get_submodule(stack.blocks).modules()}
    for call in calls:
        if call.module not in block_modules:
            return "it has attention modules outside its blocks"
        for keyword, value in call.kwargs.items():
            is_flag = value is None or isinstance(value, bool)
            if not is_flag and keyword not in IMPLEMENTED_KEYWORDS | PASS_THROUGH_KEYWORDS:
                return f"its attention takes the argument `{keyword}`, which xprops does not implement"
        if call.key.shape[2] not in (tracing.SOURCE_LENGTH, tracing.TARGET_LENGTH) or call.key.ndim != 4:
            return "its attention does not have one key for each token"
        if call.mask is None or not call.mask.is_floating_point():
            return "its attention does not take an additive mask"
    return None


def _check_cache(model: Any, stacks: Sequence[Stack], trace: Trace, specs: Sequence[AttentionSpec]) -> str | None:
    cached_layers = transformers_internals.get_cached_key_values(trace.cache)
    if cached_layers is None:
        return "its cache contains a state other than keys and values"
    for call, spec in zip(trace.attention_calls, specs, strict=True):
        if spec.kind == "decoder" and not _is_cached(call, cached_layers[spec.kv_index :]):
            return "its cache does not contain the keys and values of its attention"
    decoder = model.get_submodule(stacks[-1].path)
    if len(stacks) > 1 and not tracing.accepts_shared_encoder_output(decoder, stacks[0].hidden_size):
        return "its decoder requires a copy of the encoder's output for each beam"
    return None


def _is_cached(call: AttentionCall, cached_layers: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Return whether the first of `cached_layers` has the keys and values of `call`, with equal shapes."""
    if not cached_layers:
        return False
    keys, values = cached_layers[0]
    return keys is call.key and values is call.value and keys.shape == values.shape


def _check_positions(decoder: Any, trace: Trace) -> str | None:
    """Check that `position_ids` alone determine the positions, and that attention receives xprops's arguments."""
    if not _takes_position_ids(decoder):
        return "it does not take position_ids"
    for call in trace.attention_calls:
        if tracing.MARKER_KEYWORD not in call.kwargs:
            return "it does not pass keyword arguments to its attention"
        if call.mask not in trace.window_by_mask or call.kwargs.get("position_bias") is not None:
            return "it adds a bias to its attention scores"
    return None


def _check_packing(decoder: Any, output_head: OutputHead | None) -> str | None:
    layer_types = set(getattr(decoder.config, "layer_types", None) or ())
    if other_types := sorted(layer_types - PACKABLE_LAYER_TYPES):
        return f"it has {other_types[0]} layers"
    if any(isinstance(module, nn.Conv1d) for module in decoder.modules()):
        return "it has convolutions"
    return None if output_head else "its output head is not a linear layer"


def _check_unpacked_prefixes(specs: Sequence[AttentionSpec], packing_reason: str | None) -> str | None:
    if packing_reason and any(spec.sliding_window for spec in specs):
        return f"its local attention requires packed batches, but {packing_reason}"
    return None
