"""Micro-batch size adapts to the available device memory without changing losses or metrics."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from datamodules.base import CorpusDataModule
from datamodules.voices import VoicesDataModule
from lightning_modules import PropsModule, XPromptModule
from tests.runs.conftest import read_metrics, run_expecting_error
from tests.runs.test_fit import load_last_state_dict, make_callback_argument, parametrize_model_type
from tests.runs.test_strategies import read_train_losses
from xprops import memory
from xprops.backbone.config import BackboneConfig

MODULE_CLASSES = {"xprompt": XPromptModule, "props": PropsModule}


class RaiseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad_output):
        raise torch.OutOfMemoryError("injected")


def patch_max_records(monkeypatch, model_type, method_name, max_records, *, in_backward=False):
    """Patch `method_name` to raise OutOfMemoryError above `max_records`. Return the successful batch sizes."""
    original_method = getattr(MODULE_CLASSES[model_type], method_name)
    batch_sizes = []

    def check_limit(records, result):
        if len(records) <= max_records:
            batch_sizes.append(len(records))
            return result
        if in_backward:
            return result._replace(nll=RaiseInBackward.apply(result.nll))
        raise torch.OutOfMemoryError("injected")

    def call_within_limit(pl_module, records, *args):
        result = original_method(pl_module, records, *args)
        if callable(result):  # a prepared forward pass runs out of memory only when it is called
            return lambda: check_limit(records, result())
        return check_limit(records, result)

    monkeypatch.setattr(MODULE_CLASSES[model_type], method_name, call_within_limit)
    return batch_sizes


def assert_runs_match(actual_directory, expected_directory):
    assert read_train_losses(actual_directory) == pytest.approx(read_train_losses(expected_directory), rel=1e-4)
    assert read_metrics(actual_directory) == pytest.approx(read_metrics(expected_directory), rel=1e-3)


@parametrize_model_type
@pytest.mark.parametrize("in_backward", [False, True])
def test_out_of_memory_retry_matches_full_batch(run_fit, finished_runs, tmp_path, monkeypatch, model_type, in_backward):
    training_batch_sizes = patch_max_records(
        monkeypatch, model_type, "prepare_forward_pass", 3, in_backward=in_backward
    )
    evaluation_batch_sizes = patch_max_records(monkeypatch, model_type, "evaluate_records", 2)
    assert_runs_match(run_fit(model_type, tmp_path), finished_runs[model_type])
    assert len(training_batch_sizes) >= 2 * 12
    assert evaluation_batch_sizes


def test_out_of_memory_on_single_record_recommends_activation_checkpointing(make_fit_arguments, tmp_path, monkeypatch):
    patch_max_records(monkeypatch, "props", "prepare_forward_pass", 0)
    assert "activation_checkpointing=true" in run_expecting_error("fit", *make_fit_arguments("props", tmp_path))


@parametrize_model_type
def test_cpu_micro_batches_match_full_batch(run_fit, finished_runs, tmp_path, monkeypatch, model_type):
    for datamodule_class in (CorpusDataModule, VoicesDataModule):
        monkeypatch.setattr(datamodule_class, "cpu_micro_batch_tokens", 20)
    batch_sizes = patch_max_records(monkeypatch, model_type, "prepare_forward_pass", 1000)
    assert_runs_match(run_fit(model_type, tmp_path), finished_runs[model_type])
    assert len(batch_sizes) >= 2 * 12


def test_low_memory_device_starts_with_micro_batches(run_fit, finished_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory_bytes", lambda device: 600_000)
    monkeypatch.setattr(VoicesDataModule, "cpu_micro_batch_tokens", 512)
    batch_sizes = patch_max_records(monkeypatch, "xprompt", "prepare_forward_pass", 1000)
    assert_runs_match(run_fit("xprompt", tmp_path), finished_runs["xprompt"])
    assert len(batch_sizes) >= 2 * 12


def test_estimate_fits_opt_6_7b_in_24_gb():
    config = transformers.OPTConfig(hidden_size=4096, ffn_dim=16384, num_hidden_layers=32, num_attention_heads=32)
    with torch.device("meta"):
        opt_model = transformers.OPTForCausalLM(config).bfloat16()
    backbone = SimpleNamespace(config=config, backbone_config=BackboneConfig("opt"), dtype=torch.bfloat16)
    model = SimpleNamespace(backbone=backbone, parameters=opt_model.parameters, get_trainable_parameters=dict)
    token_count = memory.estimate_max_training_tokens(model, 24 * 10**9)
    # An OPT block stores about 17 hidden states per token, and prompts increase the token count by up to 50%.
    activation_bytes = 1.5 * token_count * 32 * 17 * 4096 * 2
    assert token_count > 512
    assert 2 * opt_model.num_parameters() + activation_bytes < 24 * 10**9


@parametrize_model_type
def test_float16_training_is_close_to_float32_and_resumes_exactly(run_fit, finished_runs, tmp_path, model_type):
    options = ["--trainer.precision=16-mixed"]
    uninterrupted_directory = run_fit(model_type, tmp_path / "uninterrupted", *options)
    assert read_train_losses(uninterrupted_directory) == pytest.approx(
        read_train_losses(finished_runs[model_type]), rel=0.02
    )
    with pytest.raises(SystemExit):
        run_fit(model_type, tmp_path / "resumed", *options, make_callback_argument("SendSignalAtStep", step=3))
    resumed_directory = run_fit(model_type, tmp_path / "resumed", *options)
    torch.testing.assert_close(
        load_last_state_dict(resumed_directory), load_last_state_dict(uninterrupted_directory), atol=0, rtol=0
    )


def test_float16_overflow_skips_steps_and_lowers_loss_scale(run_fit, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_modules.base.INITIAL_LOSS_SCALE", 2.0**24)
    run_directory = run_fit("props", tmp_path, "--model.backbone.dtype=float16")
    checkpoint = torch.load(run_directory / "checkpoints/last.ckpt")
    optimizer_step_count = checkpoint["optimizer_states"][0]["state"][0]["step"]
    assert 0 < optimizer_step_count < 12
    assert checkpoint["loss_scaler"]["scale"] == 2.0 ** (24 - (12 - optimizer_step_count))
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_float16_is_rejected_for_t5(make_fit_arguments, tmp_path):
    assert "float16" in run_expecting_error(
        "fit", *make_fit_arguments("props", tmp_path, "--trainer.precision=16-mixed", family="t5")
    )


def test_fit_logs_hardware_and_eta(run_fit, tmp_path, capsys):
    run_fit("props", tmp_path, "--trainer.enable_progress_bar=true")
    stderr = capsys.readouterr().err
    assert "Device: cpu; dtype: float32; world size: 1." in stderr
    assert "Step 5 of 12 takes" in stderr
    assert "ETA of training" in stderr
