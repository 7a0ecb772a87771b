"""`model.compile` selects which runs compile, and changes no result."""

import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import xprops
from lightning_modules import compilation
from lightning_modules.strategies.deepspeed import Zero
from tests.helpers.distributed import run_distributed
from tests.runs.test_fit import make_callback_argument
from tests.runs.test_micro_batches import assert_runs_match
from xprops import loading
from xprops.backbone.compilation import compile_blocks


@pytest.fixture
def compile_counter(monkeypatch):
    """Replace Inductor with a backend that counts graphs and generates no code."""
    counter = CompileCounterWithBackend("eager")
    for module in (compilation, loading):
        monkeypatch.setattr(module, "compile_blocks", partial(compile_blocks, backend=counter))
    yield counter
    torch.compiler.reset()


@pytest.mark.parametrize(("family", "threshold"), [("llama", compilation.MIN_AUTO_PARAMETER_TOKENS), ("bart", 1)])
def test_auto_does_not_compile_short_run_or_encoder_decoder(
    run_fit, tmp_path, monkeypatch, compile_counter, family, threshold
):
    monkeypatch.setattr(compilation, "MIN_AUTO_PARAMETER_TOKENS", threshold)
    run_fit("props", tmp_path, "--trainer.max_steps=2", family=family)
    assert compile_counter.frame_count == 0


@pytest.mark.parametrize(("model_type", "mode"), [("props", "true"), ("xprompt", "auto")])
def test_compiled_run_matches_uncompiled_run(
    run_fit, finished_runs, tmp_path, monkeypatch, caplog, compile_counter, model_type, mode
):
    monkeypatch.setattr(compilation, "MIN_AUTO_PARAMETER_TOKENS", 1e6)
    with caplog.at_level(logging.WARNING):
        run_fit(model_type, tmp_path, f"--model.compile={mode}")
    assert_runs_match(tmp_path, finished_runs[model_type])
    assert 0 < compile_counter.frame_count <= 8
    assert "torch.compile failed" not in caplog.text


def test_load_compiles_decoding_step(finished_runs, compile_counter):
    expected_text = xprops.load(finished_runs["xprompt"]).generate("As <sailor>:", seed=0)
    assert xprops.load(finished_runs["xprompt"], compile=True).generate("As <sailor>:", seed=0) == expected_text
    assert compile_counter.frame_count == 1


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_compiled_two_rank_run_matches_single_process(make_fit_arguments, finished_runs, tmp_path, strategy):
    options = [f"--trainer.strategy={strategy}", "--trainer.devices=2", make_callback_argument("SkipCodeGeneration")]
    arguments = make_fit_arguments("xprompt", tmp_path / "run", "--model.compile=true", *options)
    run_distributed([["fit", *arguments]], tmp_path, 2, "cpu")
    assert_runs_match(tmp_path / "run", finished_runs["xprompt"])
    assert "torch.compile failed" not in (tmp_path / "log").read_text()


def test_deepspeed_stage_3_rejects_compilation(make_backbone):
    trainer = SimpleNamespace(strategy=Zero(stage=3))
    with pytest.raises(xprops.XPropsError, match="Use FSDP"):
        compilation.configure_compilation(True, trainer, make_backbone("llama"), 1)
