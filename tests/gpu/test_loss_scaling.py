"""float16 training with dynamic loss scaling, on CUDA kernels."""

import pytest
import torch

from tests.gpu import SINGLE_GPU_ARGUMENTS, requires_gpu
from tests.runs.test_fit import load_last_state_dict, make_callback_argument
from tests.runs.test_strategies import read_train_losses

pytestmark = requires_gpu

FLOAT16_ARGUMENTS = [*SINGLE_GPU_ARGUMENTS, "--model.backbone.dtype=float16"]


def load_last_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoints/last.ckpt", map_location="cpu")


@pytest.mark.parametrize("model_type", ["xprompt", "props"])
def test_float16_losses_are_close_to_float32(run_fit, tmp_path, model_type):
    expected_losses = read_train_losses(run_fit(model_type, tmp_path / "float32", *SINGLE_GPU_ARGUMENTS))
    run_directory = run_fit(model_type, tmp_path / "float16", *FLOAT16_ARGUMENTS)
    assert read_train_losses(run_directory) == pytest.approx(expected_losses, rel=0.02)
    assert load_last_checkpoint(run_directory)["loss_scaler"]["scale"] > 1


def test_overflow_skips_steps_and_scale_is_restored_on_resume(run_fit, tmp_path, monkeypatch):
    initial_scale = 2.0**24  # far above 65504, the largest float16 value
    monkeypatch.setattr("lightning_modules.base.INITIAL_LOSS_SCALE", initial_scale)
    uninterrupted_directory = run_fit("props", tmp_path / "uninterrupted", *FLOAT16_ARGUMENTS)
    checkpoint = load_last_checkpoint(uninterrupted_directory)
    skipped_step_count = checkpoint["global_step"] - int(checkpoint["optimizer_states"][0]["state"][0]["step"])
    assert 0 < skipped_step_count < checkpoint["global_step"]
    assert checkpoint["loss_scaler"]["scale"] == initial_scale / 2**skipped_step_count
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())

    with pytest.raises(SystemExit):
        run_fit("props", tmp_path / "resumed", *FLOAT16_ARGUMENTS, make_callback_argument("SendSignalAtStep", step=3))
    resumed_directory = run_fit("props", tmp_path / "resumed", *FLOAT16_ARGUMENTS)
    assert load_last_checkpoint(resumed_directory)["loss_scaler"] == checkpoint["loss_scaler"]
    torch.testing.assert_close(load_last_state_dict(resumed_directory), load_last_state_dict(uninterrupted_directory))
