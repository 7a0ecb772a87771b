"""Runs a model on the meta device, without weights, and records its attention calls and its output head."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xprops.backbone import transformers_internals

TRACE_IMPLEMENTATION = "xprops_trace"
MARKER_KEYWORD = "xprops_marker"  # reaches an attention call if the model forwards its keyword arguments
LM_HEAD_OPERATION = "lm_head"
BATCH_SIZE = 2
SOURCE_LENGTH = 5
TARGET_LENGTH = 3


class AttentionCall(NamedTuple):
    """One call of the attention function, with the arguments of `attention.attention_forward`."""

    module: Any
    key: Tensor
    value: Tensor
    mask: Tensor | None
    kwargs: dict[str, Any]


class Operation(NamedTuple):
    """A call of a torch function, with its positional arguments after the first, or a call of the LM head."""

    name: str
    operands: tuple[Any, ...]


@dataclass
class Trace:
    """The record of one forward pass.

    Args:
        attention_calls: In the order of execution.
        window_by_mask: The local attention window, or None, of each mask that transformers has built.
        head_operations: The chain from the decoder's output to the logits; empty if there is no such chain.
        cache: The cache that the model has created and filled.
    """

    attention_calls: list[AttentionCall] = field(default_factory=list)
    window_by_mask: dict[Tensor | None, int | None] = field(default_factory=dict)
    head_operations: list[Operation] = field(default_factory=list)
    cache: Any = None


_active_trace: ContextVar[Trace] = ContextVar("active_trace")


class _OperationRecorder(TorchFunctionMode):
    """Records the chain of operations that starts at `tensor`, which is then the chain's latest result."""

    def __init__(self) -> None:
        super().__init__()
        self.tensor: Tensor | None = None
        self.operations: list[Operation] = []

    def run_lm_head(self, forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
        """Record the linear layer as one operation, since DeepSpeed replaces `functional.linear` in the process."""
        is_chained = hidden_states is self.tensor
        self.tensor = None
        logits = forward(hidden_states)
        if is_chained:
            self.operations.append(Operation(LM_HEAD_OPERATION, ()))
            self.tensor = logits
        return logits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and args[0].is_meta:  # checks for padding or overflow require data
            return False
        result = func(*args, **kwargs or {})
        if args and args[0] is self.tensor and isinstance(result, Tensor):
            self.operations.append(Operation(func.__name__.strip("_"), tuple(args[1:])))
            self.tensor = result
        return result


def trace_forward_pass(model: Any, decoder: nn.Module) -> Trace:
    """Run `model`, which is on the meta device and has `attn_implementation=TRACE_IMPLEMENTATION`."""
    recorder = _OperationRecorder()
    inputs = {"input_ids": _create_ones(BATCH_SIZE, TARGET_LENGTH)}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": _create_ones(BATCH_SIZE, SOURCE_LENGTH), "decoder_input_ids": inputs["input_ids"]}
    attention_mask = torch.ones_like(inputs["input_ids"])
    _bypass_data_dependent_modules(model)
    if type(lm_head := model.get_output_embeddings()) is nn.Linear:
        lm_head.forward = partial(recorder.run_lm_head, lm_head.forward)  # type: ignore[method-assign]

    def start_recording(_module: nn.Module, _inputs: Any, output: Any) -> None:
        recorder.tensor = output[0]

    with _active_trace.set(trace := Trace()), decoder.register_forward_hook(start_recording), recorder, torch.no_grad():
        output = model(**inputs, attention_mask=attention_mask, use_cache=True, **{MARKER_KEYWORD: True})
    trace.cache = output.get("cache")
    if output.logits is recorder.tensor:
        trace.head_operations = recorder.operations
    return trace


def accepts_shared_encoder_output(decoder: nn.Module, encoder_hidden_size: int) -> bool:
    """Return whether a traced decoder runs on a batch that has two beams for each sequence of the encoder's output."""
    try:
        with _active_trace.set(Trace()), _OperationRecorder(), torch.no_grad():
            decoder(
                _create_ones(2 * BATCH_SIZE, TARGET_LENGTH),
                encoder_hidden_states=_create_ones(BATCH_SIZE, SOURCE_LENGTH, encoder_hidden_size).float(),
                encoder_attention_mask=_create_ones(BATCH_SIZE, SOURCE_LENGTH),
                use_cache=False,
            )
    except RuntimeError:
        return False
    return True


def _create_ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long, device="meta")


def _bypass_data_dependent_modules(model: nn.Module) -> None:
    """Replace experts, whose routing requires data, and recurrent layers, which may call CUDA, with the identity."""
    for path, module in model.named_modules():
        has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
        if path.endswith(".experts") or (has_convolution and "Attention" not in type(module).__name__):
            module.forward = _return_hidden_states


def _return_hidden_states(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states


def _record_attention_call(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None and attention_mask._base is not None:  # Gemma 4 passes a view of its mask
        attention_mask = attention_mask._base
    _active_trace.get().attention_calls.append(AttentionCall(module, key, value, attention_mask, kwargs))
    batch_size, num_heads, query_length, _ = query.shape
    return query.new_empty(batch_size, query_length, num_heads, value.shape[-1]), None


def _record_mask(*, batch_size: int, q_length: int, kv_length: int, local_size: int | None = None, **_: Any) -> Tensor:
    mask = torch.empty(batch_size, 1, q_length, kv_length, device="meta")
    _active_trace.get().window_by_mask[mask] = local_size
    return mask


transformers_internals.register_attention(TRACE_IMPLEMENTATION, _record_attention_call, _record_mask)
