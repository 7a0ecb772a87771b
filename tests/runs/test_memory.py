"""Quantization and the 8-bit optimizer, with the bitsandbytes library."""

import subprocess
import sys

import pytest
import torch

import xprops
from tests.runs.conftest import read_jsonl, read_metrics
from tests.runs.test_fit import ROOT, make_callback_argument
from xprops.backbone.tokens import TokenizedExample

PROPS_METHODS = ["adapter", "s_trsf_p", "lora", "mam", "props_adapter"]


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_quantized_gradients_match_float32_after_validation(make_backbone, quantization):
    examples = [TokenizedExample([5, ~0, 7], list(range(10 + index, 40))) for index in range(4)]
    word_embeddings = (0.2 * torch.randn(1, 32, generator=torch.Generator().manual_seed(0))).requires_grad_()
    unquantized_backbone = make_backbone("llama")
    quantized_backbone = make_backbone("llama", quantization=quantization)
    weight_dtypes = {weight.dtype for weight in quantized_backbone.model.model.layers[0].mlp.parameters()}
    assert weight_dtypes <= {torch.uint8, torch.int8}

    def compute_gradient(backbone):
        return torch.autograd.grad(backbone(examples, word_embeddings).nll.sum(), word_embeddings)[0]

    initial_gradient = compute_gradient(quantized_backbone)
    quantized_backbone.score_in_batches(examples, word_embeddings)
    torch.testing.assert_close(compute_gradient(quantized_backbone), initial_gradient)
    assert torch.cosine_similarity(initial_gradient, compute_gradient(unquantized_backbone)) > 0.8


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@pytest.mark.parametrize(
    ("model_type", "method"), [("xprompt", "no_cal"), *(("props", method) for method in PROPS_METHODS)]
)
def test_quantized_run_resumes_and_export_loads_with_or_without_quantization(
    run_fit, tmp_path, quantization, model_type, method
):
    options = [
        f"--config=configs/hardware/{quantization}.yaml",
        f"--config=configs/method/{method}.yaml",
        "--trainer.max_steps=4",
    ]
    with pytest.raises(SystemExit):
        run_fit(model_type, tmp_path / "resumed", *options, make_callback_argument("SendSignalAtStep", step=2))
    resumed_directory, uninterrupted_directory = (
        run_fit(model_type, tmp_path / run_name, *options) for run_name in ("resumed", "uninterrupted")
    )
    assert read_metrics(resumed_directory) == read_metrics(uninterrupted_directory)
    quantized_model = xprops.load(resumed_directory)
    unquantized_model = xprops.load(resumed_directory, dtype="float32")
    assert quantized_model.backbone.backbone_config.quantization == quantization
    assert unquantized_model.backbone.backbone_config.quantization is None
    assert {parameter.dtype for parameter in quantized_model.get_trainable_parameters().values()} == {torch.float32}
    if model_type == "props":
        row = read_jsonl(resumed_directory)[0]
        assert quantized_model.generate(row["source"], row["conditions"]) == row["prediction"]


def test_8_bit_optimizer_stores_8_bit_moments_and_resumes(run_fit, tmp_path):
    options = ["--model.optimizer=adamw_8bit", "--model.method.width=64", "--trainer.max_steps=4"]
    with pytest.raises(SystemExit):
        run_fit("props", tmp_path / "resumed", *options, make_callback_argument("SendSignalAtStep", step=2))
    resumed_directory, uninterrupted_directory = (
        run_fit("props", tmp_path / run_name, *options) for run_name in ("resumed", "uninterrupted")
    )
    assert read_metrics(resumed_directory) == read_metrics(uninterrupted_directory)
    assert "torch.uint8" in repr(torch.load(resumed_directory / "checkpoints/last.ckpt")["optimizer_states"])


def test_import_bitsandbytes_downloads_no_kernel():
    code = "import kernels, os; kernels.get_kernel = lambda *_, **__: os._exit(9)\n"
    code += "from xprops.backbone.quantization import import_bitsandbytes; import_bitsandbytes()"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
