"""The training cases, through the Trainer that `fit` builds. One iteration is one epoch."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.baselines.prefix_tuning import ATTENTION_TYPES, build_fixed_prefixes
from benchmarks.worker import IterationTimer, Job
from commands.cli.lightning_cli import XPropsCLI
from commands.runs.trainer_factory import make_trainer
from lightning_modules.base import PromptModule
from xprops.backbone.attention import AttentionOverride, PrefixKeyValues
from xprops.backbone.loading import load_backbone
from xprops.backbone.tokens import TokenizedExample


def run_xprompt_train(job: Job, timer: IterationTimer) -> None:
    model_config: dict[str, Any] = {"start_word": workloads.TRAINING_START_WORD}
    if job.is_verification:
        model_config |= {"template_augmentation": False, "keyword_share": 1.0}
    data_config = workloads.build_style_data_config(job)
    data_config |= {"ood": False, "keyword_file": f"{job.directory}/keywords.jsonl"}
    _run_fit(job, timer, "xprompt_tweets", model_config, data_config)


def run_props_train(job: Job, timer: IterationTimer) -> None:
    if job.is_verification:
        timer.run_iterations(lambda: _compute_fixed_prefix_outputs(job))
    model_config = {
        "method": {"init_args": workloads.PROPS_CONFIG},
        "max_source_tokens": workloads.MAX_SOURCE_TOKENS,
        "metrics": ["rouge"],
    }
    _run_fit(job, timer, "props_xsum", model_config, workloads.build_xsum_data_config(job))


def parse_experiment(
    job: Job,
    config_name: str,
    model_config: dict[str, Any],
    data_config: dict[str, Any],
    trainer_config: dict[str, Any],
) -> XPropsCLI:
    """Parse `configs/<config_name>.yaml` with the job's backbone and device, no callbacks, and these overrides."""
    device = torch.device(job.device)
    overrides_by_section = {
        "model": {**model_config, "backbone.name": job.model_name, "backbone.dtype": job.dtype},
        "data": data_config,
        "trainer": {
            **trainer_config,
            "accelerator": device.type,
            "devices": [device.index] if device.index else 1,
            "callbacks": None,
        },
    }
    arguments = [
        f"--{section}.{key}={value if isinstance(value, str) else json.dumps(value)}"
        for section, overrides in overrides_by_section.items()
        for key, value in overrides.items()
    ]
    return XPropsCLI("fit", [f"--config=configs/{config_name}.yaml", *arguments])


def _run_fit(
    job: Job, timer: IterationTimer, config_name: str, model_config: dict[str, Any], data_config: dict[str, Any]
) -> None:
    model_config = model_config | {"lr": job.workload["lr"], "warmup": 0}
    data_config = data_config | {"batch_tokens": job.workload["batch_tokens"]}
    experiment = parse_experiment(job, config_name, model_config, data_config, {"limit_val_batches": 0})
    trainer = make_trainer(experiment, Path(job.directory), [_EpochTimer(timer)])
    trainer.fit(experiment.model, experiment.datamodule)


class _EpochTimer(Callback):
    """Times each epoch, and counts the FLOPs of the backbone's linear layers and of its LM head at target positions."""

    def __init__(self, timer: IterationTimer) -> None:
        self.timer = timer
        self.flop_count = torch.zeros((), dtype=torch.long)  # a Python number would recompile a block at each change

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PromptModule)
        backbone = pl_module.prompted_model.backbone
        for layer in backbone.model.modules():
            if hasattr(layer, "weight") and layer.weight.ndim == 2 and not isinstance(layer, nn.Embedding):
                layer.register_forward_hook(self._count_linear_flops)
        head_weight = backbone.model.get_output_embeddings().weight
        backbone.register_forward_hook(lambda _module, inputs, _output: self._count_head_flops(head_weight, inputs[0]))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flop_count.zero_()
        self.timer.start_iteration()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PromptModule)
        self.timer.end_iteration([float(pl_module.step_loss)], flop_count=int(self.flop_count))

    def _count_linear_flops(self, layer: nn.Linear, inputs: tuple[Tensor], _output: Tensor) -> None:
        matmul_count = 2 if inputs[0].requires_grad else 1  # the backward pass of a frozen weight is one matmul
        num_tokens = inputs[0].numel() // inputs[0].shape[-1]
        self.flop_count.add_(2 * matmul_count * layer.weight.numel() * num_tokens)

    def _count_head_flops(self, weight: Tensor, examples: list[TokenizedExample]) -> None:
        # 2 FLOPs per multiply-add, for the forward and the backward matmul.
        self.flop_count.add_(4 * weight.numel() * sum(len(example.target_ids) for example in examples))


def _compute_fixed_prefix_outputs(job: Job) -> list[float]:
    """Return the loss with the baseline's fixed prefixes, and the norm of their gradient."""
    backbone = load_backbone(workloads.build_backbone_config(job), torch.device(job.device)).to(job.device)
    prefixes = build_fixed_prefixes(job, backbone.config)
    for attention in backbone.get_attention_modules():
        keys, values = prefixes[ATTENTION_TYPES.index(attention.kind), attention.layer_idx, :, None]
        prefix_mask = keys.new_zeros(1, 1, 1, keys.shape[2])
        backbone.attention_overrides.set(
            attention.module, AttentionOverride(PrefixKeyValues(keys, values, prefix_mask))
        )
    examples = [
        TokenizedExample(source_ids, target_ids, job.workload["decoder_start_ids"])
        for source_ids, target_ids in zip(job.workload["source_ids"], job.workload["target_ids"], strict=True)
    ]
    scores = backbone(examples)
    loss = scores.nll.sum() / scores.num_tokens.sum()
    (gradient,) = torch.autograd.grad(loss, prefixes)
    return [loss.item(), gradient.norm().item()]
