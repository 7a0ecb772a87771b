"""Layer-wise distillation of a many-shot prompt into a KV prefix.

The teacher is the backbone on a concatenation of an author's texts. The student is the backbone on each of those texts
alone, after the prefix. Both run in one forward pass, as one sequence. In each layer, the prefix is optimized until the
student's attention output approximates the teacher's, so the next layer's fit starts from the student's actual hidden
states. An optimizer step involves one layer's attention only, and no gradient passes through the backbone.
"""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xprops.backbone.attention import ATTENTION_IMPLEMENTATION
from xprops.backbone.attention_transforms import SpecByModule, build_prefix
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.kernels.eager_attention import KeyValues
from xprops.backbone.transformers_internals import register_attention, select_attention_implementation

DISTILLATION_IMPLEMENTATION = "xprops_distillation"
MAX_CONTEXT_TOKENS = 2048
MAX_TEXT_TOKENS = 128  # so that a context has many texts, and the prefix fits their style rather than one topic
MIN_CONTEXT_FRACTION = 0.15  # the texts in this initial fraction of a context have too few examples to be targets
STEP_COUNT = 100
QUERIES_PER_STEP = 256
LR_PER_RMS = 0.07


class _StopForwardPass(Exception):
    """The last prefix is fitted, so the remaining sublayers cannot affect the result."""


class DistillationBatch(NamedTuple):
    """The sequences of the forward pass.

    Args:
        contexts: Token ids that start with BOS. The first context yields the initial prefix, and the others are the
            teacher's.
        target_spans: The student's sequences, as ranges of indices into the concatenated contexts. Each covers the
            positions that predict one text.
    """

    contexts: list[list[int]]
    target_spans: list[range]


class StudentAttention(NamedTuple):
    """The student's attention in one layer, without the prefix. Query heads that share keys form a group.

    Args:
        queries: Scaled, (num_key_value_heads, group_size, num_tokens, head_dim).
        outputs: (num_key_value_heads, group_size, num_tokens, value_dim).
        logsumexp: Of the scores, (num_key_value_heads, group_size, num_tokens, 1).
    """

    queries: Tensor
    outputs: Tensor
    logsumexp: Tensor

    def compute_prefixed_outputs(self, keys: Tensor, values: Tensor) -> Tensor:
        """Return `outputs` as they would be with a prefix, (num_key_value_heads, prefix_length, dim)."""
        queries, outputs, logsumexp = (tensor.flatten(1, 2) for tensor in self)
        weights = torch.cat([queries @ keys.mT, logsumexp], -1).softmax(-1)
        return (weights[..., :-1] @ values + weights[..., -1:] * outputs).view_as(self.outputs)


@torch.no_grad()
def distill_prefix(
    backbone: CausalBackbone, start_ids: list[int], text_ids: Sequence[list[int]], max_tokens: int, seed: int
) -> Tensor:
    """Fit a KV prefix so that it has the effect of an author's texts in the prompt.

    Args:
        backbone: The frozen model.
        start_ids: BOS, then one token per prefix position. The fit starts from those tokens' keys and values. They are
            returned unchanged if no context has two texts, or if the backbone cannot run packed batches.
        text_ids: The token ids of each text, with its final newline, in random order.
        max_tokens: The approximate number of text tokens in the teacher's contexts.
        seed: Seeds the sampling of queries.

    Returns:
        The prefix, in the format of `PrefixedEmbeddings.key_values`.
    """
    batch = build_distillation_batch(start_ids, text_ids, max_tokens, _get_max_length(backbone))
    if not (batch.target_spans and backbone.use_packing):
        return backbone.compute_kv_prefix(start_ids)[1:]
    context_ids = [token_id for context in batch.contexts for token_id in context]
    input_ids = context_ids + [context_ids[index] for span in batch.target_spans for index in span]
    position_ids = [position for context in batch.contexts for position in range(len(context))]
    position_ids += [len(start_ids) + offset for span in batch.target_spans for offset in range(len(span))]
    distiller = PrefixDistiller(backbone.spec_by_module, batch, seed)
    decoder = backbone.get_decoder()
    select_attention_implementation(backbone.model, decoder, DISTILLATION_IMPLEMENTATION)
    try:
        with suppress(_StopForwardPass):
            decoder(
                torch.tensor([input_ids], device=backbone.device),
                position_ids=torch.tensor([position_ids], device=backbone.device),
                use_cache=False,
                compute_attention=distiller.compute_attention,
            )
    finally:
        select_attention_implementation(backbone.model, decoder, ATTENTION_IMPLEMENTATION)
    return build_prefix([KeyValues(keys[None], values[None], None) for keys, values in distiller.layer_prefixes])


def build_distillation_batch(
    start_ids: list[int], text_ids: Sequence[list[int]], max_tokens: int, max_length: int
) -> DistillationBatch:
    """Divide about `max_tokens` tokens of texts into equal contexts. No position reaches `max_length`."""
    batch = DistillationBatch([start_ids], [])
    max_text_tokens = min(MAX_TEXT_TOKENS, (max_length - len(start_ids)) // 4)
    if max_text_tokens < 1:
        return batch
    excerpts = [ids if len(ids) <= max_text_tokens else [*ids[:max_text_tokens], ids[-1]] for ids in text_ids]
    token_count = min(max_tokens, sum(map(len, excerpts)))
    context_count = math.ceil(token_count / min(MAX_CONTEXT_TOKENS, max_length - max_text_tokens - 1))
    for _ in range(context_count):
        offset = sum(map(len, batch.contexts))
        context = start_ids[:1]
        context_length = token_count // context_count
        while excerpts and len(context) <= context_length:
            excerpt = excerpts.pop(0)
            if len(context) > 1 + MIN_CONTEXT_FRACTION * context_length:
                start = offset + len(context) - 1
                batch.target_spans.append(range(start, start + len(excerpt)))
            context += excerpt
        batch.contexts.append(context)
    return batch


def _get_max_length(backbone: CausalBackbone) -> int:
    """Return the length up to which every layer attends to a whole sequence."""
    limits = [backbone.max_position_embeddings, *(spec.sliding_window for spec in backbone.spec_by_module.values())]
    return min(filter(None, limits), default=sys.maxsize)


class PrefixDistiller:
    """The attention of the forward pass. It omits score capping and attention sinks, in teacher and student alike.

    Attributes:
        layer_prefixes: The fitted keys and values of each layer so far, (num_key_value_heads, prefix_length, dim).
    """

    def __init__(self, spec_by_module: SpecByModule, batch: DistillationBatch, seed: int) -> None:
        self.spec_by_module = spec_by_module
        self.last_kv_index = max(spec.kv_index for spec in spec_by_module.values())
        self.context_lengths = [len(context) for context in batch.contexts]
        self.text_lengths = [len(span) for span in batch.target_spans]
        self.target_indices = [index for span in batch.target_spans for index in span]
        self.generator = torch.Generator().manual_seed(seed)
        self.layer_prefixes: list[list[Tensor]] = []

    def compute_attention(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        """Map (num_heads or num_key_value_heads, num_tokens, dim) to the output, (num_heads, num_tokens, value_dim)."""
        lengths = self.context_lengths + self.text_lengths
        sequences = list(zip(*(tensor.split(lengths, 1) for tensor in (query, key, value)), strict=True))
        context_count = len(self.context_lengths)
        teacher_outputs = torch.cat([_attend_causally(scaling, *context) for context in sequences[:context_count]], 1)
        student = _attend_after_bos(sequences[context_count:], key[:, :1], value[:, :1], scaling)
        kv_index = self.spec_by_module[module].kv_index
        if kv_index == len(self.layer_prefixes):  # a KV-shared layer reuses an earlier layer's prefix
            initial_prefix = [tensor[:, 1 : lengths[0]] for tensor in (key, value)]
            targets = teacher_outputs[:, self.target_indices].float().reshape(student.outputs.shape)
            self.layer_prefixes.append(self._fit_layer(initial_prefix, student, targets))
        if kv_index == self.last_kv_index:
            raise _StopForwardPass
        student_outputs = student.compute_prefixed_outputs(*self.layer_prefixes[kv_index]).flatten(0, 1)
        return torch.cat([teacher_outputs, student_outputs.to(query.dtype)], 1)

    @torch.enable_grad()
    def _fit_layer(self, initial_prefix: list[Tensor], student: StudentAttention, targets: Tensor) -> list[Tensor]:
        """Return the keys and values, in float32, that minimize the squared error of the student's outputs."""
        parameters = [tensor.float().contiguous().clone().requires_grad_() for tensor in initial_prefix]
        # Magnitudes differ up to 50-fold between layers, so the learning rates are relative to them.
        parameter_groups = [
            {"params": [parameter], "lr": LR_PER_RMS * parameter.square().mean().sqrt().item()}
            for parameter in parameters
        ]
        optimizer = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / STEP_COUNT)))
        token_count = targets.shape[2]
        sample_shape = (STEP_COUNT, min(QUERIES_PER_STEP, token_count))
        for indices in torch.randint(token_count, sample_shape, generator=self.generator).to(targets.device):
            sample = StudentAttention(*(tensor.index_select(2, indices) for tensor in student))
            outputs = sample.compute_prefixed_outputs(*parameters)
            optimizer.zero_grad()
            nn.functional.mse_loss(outputs, targets.index_select(2, indices)).backward()
            optimizer.step()
            schedule.step()
        return [parameter.detach() for parameter in parameters]


def _attend_causally(scaling: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], is_causal=True, scale=scaling, enable_gqa=True
    )[0]


def _attend_after_bos(
    texts: Sequence[tuple[Tensor, ...]], bos_key: Tensor, bos_value: Tensor, scaling: float
) -> StudentAttention:
    """Compute, in float32, the causal attention of each text's (query, key, value) to BOS and to itself."""
    results = []
    for query, key, value in texts:
        queries = query.float().unflatten(0, (len(key), -1)) * scaling
        scores = queries @ torch.cat([bos_key, key], 1).float()[:, None].mT
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu(2)
        outputs = scores.softmax(-1) @ torch.cat([bos_value, value], 1).float()[:, None]
        results.append((queries, outputs, scores.logsumexp(-1, keepdim=True)))
    return StudentAttention(*(torch.cat(tensors, 2) for tensors in zip(*results, strict=True)))


def _forward_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, compute_attention: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Adapt `PrefixDistiller.compute_attention` to transformers' `AttentionInterface`."""
    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return compute_attention(module, query[0], key[0], value[0], scaling).transpose(0, 1)[None], None


def _skip_mask(**_: Any) -> Any:
    """Build no mask: it would be quadratic in the length of the concatenated sequences."""


register_attention(DISTILLATION_IMPLEMENTATION, _forward_attention, _skip_mask)
