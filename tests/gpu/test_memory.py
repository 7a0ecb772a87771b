"""Tests the micro-batch size estimate and out-of-memory recovery with the CUDA allocator."""

import gc
from functools import cache
from random import Random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_modules import XPromptModule
from tests.gpu import GPU, SINGLE_GPU_ARGUMENTS, requires_gpu
from tests.helpers.tiny_models import WORDS
from tests.runs.test_strategies import read_train_losses
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.memory import estimate_max_training_tokens
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import parse_prompt
from xprops.xprompt.templates import Templates

pytestmark = requires_gpu

# About 200 million parameters, so that activations exceed the allocator's block sizes and the cuBLAS workspaces.
MEDIUM_MODEL_CONFIG = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16}
CONFIG_BY_FAMILY = {"opt": {"ffn_dim": 4096}, "llama": {"intermediate_size": 3584}}
AVAILABLE_BYTES = 4 * 10**9
MIN_MEMORY_UTILIZATION = 0.25  # peak bytes / AVAILABLE_BYTES; a lower ratio means undersized micro-batches


@pytest.fixture(scope="module")
def medium_model_path(tiny_model_path, tmp_path_factory):
    """Return a function that maps a family to the directory of a medium-sized random model."""

    @cache
    def save_model(family):
        directory = tmp_path_factory.mktemp(f"medium_{family}")
        AutoTokenizer.from_pretrained(tiny_model_path(family)).save_pretrained(directory)
        tiny_config = AutoConfig.from_pretrained(tiny_model_path(family))
        token_ids = {name: getattr(tiny_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        config = AutoConfig.for_model(family, **MEDIUM_MODEL_CONFIG, **CONFIG_BY_FAMILY[family], **token_ids)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        return str(directory)

    return save_model


def reset_allocator():
    """Release cached blocks and reset the peak memory statistics. Return the bytes that remain allocated."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def sample_texts(model, max_tokens):
    """Return random texts of 10 to 40 words, with at most `max_tokens` target tokens in total."""
    rng = Random(0)
    texts = []
    token_count = 0
    while True:
        text = " ".join(rng.choices(WORDS, k=rng.randint(10, 40)))
        token_count += len(model.prompt_tokenizer.encode_targets([text])[0])
        if token_count > max_tokens:
            return texts
        texts.append(text)


@pytest.mark.parametrize("activation_checkpointing", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", CONFIG_BY_FAMILY)
def test_estimated_micro_batch_fits_available_memory(medium_model_path, family, dtype, activation_checkpointing):
    config = BackboneConfig(medium_model_path(family), dtype=dtype, activation_checkpointing=activation_checkpointing)
    initial_bytes = reset_allocator()
    model = XPrompt(load_causal_backbone(config, torch.device(GPU)), Templates(), DecodingConfig())
    model.add_authors(["Sailor"], 1, "John")
    model.to(GPU).train()
    texts = sample_texts(model, estimate_max_training_tokens(model, AVAILABLE_BYTES))

    model([parse_prompt("As <sailor>:")] * len(texts), texts).nll.sum().backward()

    peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
    assert MIN_MEMORY_UTILIZATION * AVAILABLE_BYTES < peak_bytes <= AVAILABLE_BYTES


def test_out_of_memory_increases_micro_batch_count_and_preserves_losses(
    run_fit, medium_model_path, tmp_path, monkeypatch
):
    arguments = [
        *SINGLE_GPU_ARGUMENTS,
        f"--model.backbone.name={medium_model_path('llama')}",
        "--data.batch_tokens=1024",
        "--trainer.max_steps=2",
        "--trainer.val_check_interval=2",
        "--trainer.callbacks=[]",
    ]
    original_training_step = XPromptModule.training_step
    step_peak_bytes = []
    micro_batch_counts = {}

    def run_measured_step(pl_module, batch, batch_idx):
        initial_bytes = reset_allocator()
        loss = original_training_step(pl_module, batch, batch_idx)
        step_peak_bytes.append(torch.cuda.max_memory_allocated() - initial_bytes)
        micro_batch_counts["unlimited"] = pl_module.micro_batch_count
        return loss

    def run_limited_step(pl_module, batch, batch_idx):
        reset_allocator()
        limit_bytes = torch.cuda.memory_reserved() + max(step_peak_bytes) / 2
        _, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(limit_bytes / total_bytes)
        try:
            loss = original_training_step(pl_module, batch, batch_idx)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        micro_batch_counts["limited"] = pl_module.micro_batch_count
        return loss

    monkeypatch.setattr(XPromptModule, "training_step", run_measured_step)
    expected_losses = read_train_losses(run_fit("xprompt", tmp_path / "unlimited", *arguments))
    initial_error_count = torch.cuda.memory_stats()["num_ooms"]
    monkeypatch.setattr(XPromptModule, "training_step", run_limited_step)
    actual_losses = read_train_losses(run_fit("xprompt", tmp_path / "limited", *arguments))

    assert torch.cuda.memory_stats()["num_ooms"] > initial_error_count
    assert micro_batch_counts["limited"] > micro_batch_counts["unlimited"]
    assert actual_losses == pytest.approx(expected_losses, rel=1e-3)
