"""Prefix tuning in every attention module of BART, with `adapters` if it is installed, or else with transformers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForSeq2SeqLM
from transformers.masking_utils import eager_mask
from transformers.models.bart.modeling_bart import eager_attention_forward
lazy import adapters

from benchmarks.baselines.common import (
    IGNORE_INDEX,
    BaselineOptions,
    compile_model,
    load_model,
    pad_token_ids,
    run_training_loop,
)
from benchmarks.worker import IterationTimer, Job

ATTENTION_TYPES = ("encoder", "decoder", "cross")
BOTTLENECK_DIM = 256  # equal to workloads.PROPS_CONFIG["width"]
BART_PAD_TOKEN_ID = 1


def get_prefix_shape(job: Job, config: Any) -> torch.Size:
    """Return (attention_type_count, num_layers, 2, num_heads, prefix_length, head_dim); 2 is for keys and values."""
    num_heads = config.encoder_attention_heads
    head_dim = config.d_model // num_heads
    prefix_length = job.workload["prefix_length"]
    return torch.Size((len(ATTENTION_TYPES), config.encoder_layers, 2, num_heads, prefix_length, head_dim))


def build_fixed_prefixes(job: Job, config: Any) -> Tensor:
    """Return the seeded random prefixes that all implementations use in verification. See `get_prefix_shape`."""
    prefixes = torch.randn(get_prefix_shape(job, config), generator=torch.Generator().manual_seed(0))
    return prefixes.to(job.device).requires_grad_()


def run_training(job: Job, timer: IterationTimer, **overrides: Any) -> None:
    options = replace(BaselineOptions(batch_size=32), **overrides)
    model = load_model(AutoModelForSeq2SeqLM, job, options.attention)
    fixed_prefixes = build_fixed_prefixes(job, model.config) if job.is_verification else None
    if find_spec("adapters"):
        _add_adapters_prefixes(job, model, fixed_prefixes)
    else:
        _add_mlp_prefixes(job, model, fixed_prefixes)
    model.to(job.device, getattr(torch, job.dtype)).eval()  # no dropout, as in xprops
    compile_model(model, options.compiled)
    source_ids = job.workload["source_ids"]
    decoder_start_ids = job.workload["decoder_start_ids"]
    pad_inputs = partial(pad_token_ids, device=job.device, padding_value=BART_PAD_TOKEN_ID)

    def compute_loss(batch_indices: Sequence[int]) -> Tensor:
        targets = [job.workload["target_ids"][index] for index in batch_indices]
        input_ids, attention_mask = pad_inputs([source_ids[index] for index in batch_indices])
        decoder_input_ids, decoder_attention_mask = pad_inputs([decoder_start_ids + target[:-1] for target in targets])
        label_ids = [[IGNORE_INDEX] * (len(decoder_start_ids) - 1) + target for target in targets]
        labels, _ = pad_token_ids(label_ids, job.device, padding_value=IGNORE_INDEX)
        return model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            labels=labels,
            use_cache=False,
        ).loss

    if fixed_prefixes is not None:
        loss = compute_loss(range(len(source_ids)))
        (gradient,) = torch.autograd.grad(loss, fixed_prefixes)
        timer.run_iterations(lambda: [loss.item(), gradient.norm().item()])
    run_training_loop(job, timer, model, compute_loss, [len(token_ids) for token_ids in source_ids], options)


def _add_adapters_prefixes(job: Job, model: Any, fixed_prefixes: Tensor | None) -> None:
    adapters.init(model)
    adapter_config = adapters.PrefixTuningConfig(
        prefix_length=job.workload["prefix_length"], bottleneck_size=BOTTLENECK_DIM
    )
    model.add_adapter("prefix", adapter_config)
    model.train_adapter("prefix")
    if fixed_prefixes is not None:
        prefix_modules = model.model.prefix_tuning.prefix_tunings["prefix"]
        for module_name, prefixes in zip(
            ("encoder_prefix", "self_prefix", "cross_prefix"), fixed_prefixes, strict=True
        ):
            prefix_modules[module_name].forward = partial(_expand_to_batch, prefixes)


def _expand_to_batch(prefixes: Tensor, batch_size: int) -> Tensor:
    """Return a view of shape (num_layers, 2, batch_size, num_heads, prefix_length, head_dim)."""
    return prefixes[:, :, None].expand(-1, -1, batch_size, -1, -1, -1)


def _add_mlp_prefixes(job: Job, model: Any, fixed_prefixes: Tensor | None) -> None:
    """Add Li and Liang's reparameterization: an MLP computes all prefixes from embeddings, once per batch."""
    prefix_shape = get_prefix_shape(job, model.config)
    prefix_length = job.workload["prefix_length"]
    model.requires_grad_(False)
    model.prefix_mlp = nn.Sequential(
        nn.Embedding(prefix_length, BOTTLENECK_DIM),
        nn.Tanh(),
        nn.Linear(BOTTLENECK_DIM, prefix_shape.numel() // prefix_length),
    )
    attention_modules_by_type = [  # in the order of ATTENTION_TYPES
        [block.self_attn for block in model.get_encoder().layers],
        [block.self_attn for block in model.get_decoder().layers],
        [block.encoder_attn for block in model.get_decoder().layers],
    ]

    def assign_prefixes(*_: Any) -> None:
        prefixes = fixed_prefixes
        if prefixes is None:
            flat_prefixes = model.prefix_mlp(torch.arange(prefix_length, device=job.device))
            prefixes = flat_prefixes.unflatten(1, (*prefix_shape[:4], -1)).movedim(0, 4)
        for attention_modules, layer_prefixes in zip(attention_modules_by_type, prefixes, strict=True):
            for module, prefix in zip(attention_modules, layer_prefixes, strict=True):
                module.prefix = prefix

    attention_forward = AttentionInterface().get(model.config._attn_implementation, eager_attention_forward)

    def prefixed_attention_forward(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        prefix_keys, prefix_values = module.prefix[:, None].expand(-1, len(key), -1, -1, -1)
        if attention_mask is not None:
            attention_mask = nn.functional.pad(attention_mask, (prefix_length, 0))
        key = torch.cat([prefix_keys, key], 2)
        value = torch.cat([prefix_values, value], 2)
        return attention_forward(module, query, key, value, attention_mask, **kwargs)

    AttentionInterface.register("prefixed", prefixed_attention_forward)
    AttentionMaskInterface.register("prefixed", eager_mask)
    model.set_attn_implementation("prefixed")
    model.register_forward_pre_hook(assign_prefixes)
