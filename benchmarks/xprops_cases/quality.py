"""The time-to-quality cases: a run of the default config, and the same examples as the baseline's batches."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from benchmarks import workloads
from benchmarks.worker import Job, Workload
from benchmarks.xprops_cases.training import parse_experiment
from commands.cli.lightning_cli import XPropsCLI
from commands.runs.trainer_factory import make_trainer
from datamodules.corpus import group_records
from datamodules.sampler import TokenBudgetBatchSampler
from lightning_modules import PropsModule
from lightning_modules.base import PromptModule
from xprops.backbone.devices import get_peak_memory_bytes
from xprops.backbone.tokens import TokenizedExample
from xprops.baselines import FullTuning
from xprops.props.model import AdaptedModel

MAX_VALIDATION_EXAMPLES = 128
VALIDATION_INTERVAL_STEPS = 5
SAMPLE_TEXT_COUNT = 32  # of one author, to initialize the baseline's prefix


def build_quality_workload(job: Job, is_causal: bool) -> Workload:
    """Return the baseline's length-grouped batches for each author or task, with xprops's target tokens."""
    experiment = _parse_default_experiment(job, is_causal)
    splits = experiment.datamodule.splits
    tokenize_records = _build_xprompt_tokenizer(job) if is_causal else _build_props_tokenizer(experiment)
    validation_records = group_records(splits["validation"])

    def build_batches(records: Sequence[Any]) -> list[list[TokenizedExample]]:
        examples = tokenize_records(records)
        lengths = np.array([len(example.prompt_ids) + len(example.target_ids) for example in examples])
        sampler = TokenBudgetBatchSampler(lengths, experiment.datamodule.batch_tokens, seed=0, group_by_length=True)
        return [[examples[index] for index in batch.tolist()] for batch in sampler.build_epoch(0)]

    groups = [
        {
            "train_batches": build_batches(records),
            "validation_batches": build_batches(validation_records[group]),
            "sample_text": "\n".join(record.text for record in records[:SAMPLE_TEXT_COUNT]) if is_causal else None,
        }
        for group, records in group_records(splits["train"]).items()
    ]
    return {"is_causal": is_causal, "groups": groups}


def train_until_loss(job: Job, start_time: float, target_loss: float, max_seconds: float) -> dict[str, Any]:
    """Train with an empty cache, until the validation loss reaches `target_loss`, for at most `max_seconds`.

    Returns:
        The peak memory, and the "curve": each validation's loss, and the seconds since `start_time` without validation.
    """
    os.environ["XPROPS_CACHE"] = str(Path(job.directory, "cache"))
    experiment = _parse_default_experiment(job, job.workload["is_causal"])
    recorder = _LossCurveRecorder(start_time, target_loss, max_seconds)
    make_trainer(experiment, Path(job.directory), [recorder]).fit(experiment.model, experiment.datamodule)
    return {"curve": recorder.curve, "memory_bytes": get_peak_memory_bytes(torch.device(job.device))}


def _parse_default_experiment(job: Job, is_causal: bool) -> XPropsCLI:
    trainer_config = {"val_check_interval": VALIDATION_INTERVAL_STEPS}
    validation_count = min(MAX_VALIDATION_EXAMPLES, job.example_count // 2)
    if is_causal:
        data_config = workloads.build_style_data_config(job)
        data_config |= {"max_validation": validation_count // workloads.AUTHOR_COUNT, "multiline": False}
        return parse_experiment(job, "xprompt_custom", {"chat": False}, data_config, trainer_config)
    data_config = {"class_path": "datamodules.xsum.XSumDataModule", **workloads.build_xsum_data_config(job)}
    data_config["max_validation"] = validation_count
    return parse_experiment(job, "props_custom", {"select_by": "loss"}, data_config, trainer_config)


def _build_xprompt_tokenizer(job: Job) -> Any:
    tokenizer = workloads.load_xprompt_model(job).prompt_tokenizer
    return lambda records: tokenizer.encode_pairs(
        [(f"{record.author} wrote:",) for record in records], [record.text for record in records]
    )


def _build_props_tokenizer(experiment: XPropsCLI) -> Any:
    module = experiment.model
    assert isinstance(module, PropsModule)
    limits = (module.max_source_tokens, module.max_target_tokens)
    model = AdaptedModel(module.backbone_config, torch.device("cpu"), FullTuning(), {}, module.decoding, *limits)
    return model.tokenize_examples


class _LossCurveRecorder(Callback):
    def __init__(self, start_time: float, target_loss: float, max_seconds: float) -> None:
        self.start_time = start_time
        self.target_loss = target_loss
        self.max_seconds = max_seconds
        self.curve: list[dict[str, float]] = []
        self.seconds = 0.0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type != "cpu":
            torch.accelerator.synchronize(pl_module.device)
        self.seconds += time.time() - self.start_time

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PromptModule)
        metrics = pl_module.eval_metrics
        # X-Prompt's `val/loss` is out of distribution, where the prompt reveals a keyword that the baseline lacks.
        loss = math.log(metrics["val/id/ppl"]) if "val/id/ppl" in metrics else metrics["val/loss"]
        self.curve.append({"loss": loss, "seconds": self.seconds})
        trainer.should_stop = loss <= self.target_loss or self.seconds > self.max_seconds
        self.start_time = time.time()
