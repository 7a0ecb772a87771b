"""Losses, gradients and generated texts on a GPU match the CPU's, and a training step causes no host sync."""

from contextlib import contextmanager

import pytest
import torch

from tests.backbone.test_causal import CAUSAL_FAMILIES, make_random_examples
from tests.gpu import GPU, requires_gpu
from tests.helpers.tiny_models import CAUSAL, SEQ2SEQ
from tests.props.conftest import EXAMPLES
from tests.props.test_methods import METHODS
from xprops.backbone.compilation import compile_blocks
from xprops.backbone.decoding import DecodingConfig
from xprops.xprompt.prompts import parse_prompt

pytestmark = requires_gpu

DECODING_CONFIGS = [DecodingConfig(6), DecodingConfig(6, beams=3, no_repeat_ngram=2), DecodingConfig(6, top_p=0.9)]
FLOAT32_TOLERANCES = {"atol": 2e-3, "rtol": 2e-3, "check_device": False}


def compute_loss_and_gradient(loss, parameters):
    gradients = torch.autograd.grad(loss.sum(), list(parameters), materialize_grads=True)
    return loss.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()


def assert_close_in_bfloat16(actual, expected):
    """Assert that `actual` and `expected`, two (loss, gradient) tuples, agree within bfloat16 rounding error."""
    actual_loss, actual_gradient = actual
    expected_loss, expected_gradient = expected
    torch.testing.assert_close(actual_loss, expected_loss, rtol=0.05, atol=0)
    assert torch.cosine_similarity(actual_gradient, expected_gradient, 0) > 0.95


def make_word_embeddings(device):
    return (0.2 * torch.randn(2, 32, generator=torch.Generator().manual_seed(0))).to(device).requires_grad_()


def generate_with_each_config(backbone, examples, word_embeddings):
    seeds = range(len(examples))
    return [
        backbone.generate(examples, config, seeds, word_embeddings=word_embeddings, stop_at_newline=True)
        for config in DECODING_CONFIGS
    ]


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
@pytest.mark.parametrize("shared_prompt_length", [0, 80])
def test_causal_backbone_matches_cpu(make_backbone, family, shared_prompt_length):
    shared_prompt_ids = range(10, 10 + shared_prompt_length)
    examples = [
        example._replace(prompt_ids=[*shared_prompt_ids, *example.prompt_ids]) for example in make_random_examples(24)
    ]

    def compute_outputs(device):
        backbone = make_backbone(family).to(device)
        word_embeddings = make_word_embeddings(device)
        loss, gradient = compute_loss_and_gradient(backbone(examples, word_embeddings).nll, [word_embeddings])
        batched_loss = backbone.score_in_batches(examples, word_embeddings).nll
        return (loss, gradient, batched_loss), generate_with_each_config(backbone, examples, word_embeddings)

    actual_tensors, actual_texts = compute_outputs(GPU)
    expected_tensors, expected_texts = compute_outputs("cpu")
    torch.testing.assert_close(actual_tensors, expected_tensors, **FLOAT32_TOLERANCES)
    assert actual_texts == expected_texts


@pytest.mark.parametrize("family", [family for family in CAUSAL_FAMILIES if family != "gpt2"])
def test_causal_backbone_in_bfloat16_is_close_to_float32(make_backbone, family):
    examples = make_random_examples()
    word_embeddings = make_word_embeddings(GPU)
    bfloat16_backbone = make_backbone(family, dtype="bfloat16").to(GPU)
    float32_backbone = make_backbone(family, dtype="float32").to(GPU)
    assert_close_in_bfloat16(
        compute_loss_and_gradient(bfloat16_backbone(examples, word_embeddings).nll, [word_embeddings]),
        compute_loss_and_gradient(float32_backbone(examples, word_embeddings).nll, [word_embeddings]),
    )
    for texts in generate_with_each_config(bfloat16_backbone, examples, word_embeddings):
        assert all(texts)


@pytest.mark.parametrize("method_name", METHODS)
@pytest.mark.parametrize("family", [*SEQ2SEQ, "llama"])
def test_adapted_model_matches_cpu(make_adapted_model, family, method_name):
    def compute_outputs(device, dtype):
        model = make_adapted_model(family, METHODS[method_name](), perturbation_std=0.02, dtype=dtype).to(device)
        tensors = compute_loss_and_gradient(model(EXAMPLES, 0).nll, model.get_trainable_parameters().values())
        return tensors, [model.generate_from_examples(EXAMPLES, config) for config in DECODING_CONFIGS]

    actual_tensors, actual_texts = compute_outputs(GPU, "float32")
    expected_tensors, expected_texts = compute_outputs("cpu", "float32")
    torch.testing.assert_close(actual_tensors, expected_tensors, **FLOAT32_TOLERANCES)
    assert actual_texts == expected_texts
    bfloat16_tensors, _ = compute_outputs(GPU, "bfloat16")
    assert_close_in_bfloat16(bfloat16_tensors, actual_tensors)


@contextmanager
def forbid_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", CAUSAL)
def test_xprompt_step_does_not_synchronize(make_xprompt_model, family):
    model = make_xprompt_model(family).to(GPU).train()
    with forbid_host_sync():
        model([parse_prompt("As <sailor>:"), parse_prompt("<baker>")], ["the sea", "bread"]).nll.sum().backward()
    assert model.words.table.grad.any()


@pytest.mark.parametrize("method_name", METHODS)
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_props_step_does_not_synchronize(make_adapted_model, family, method_name):
    model = make_adapted_model(family, METHODS[method_name](), dtype="bfloat16").to(GPU).train()
    with forbid_host_sync():
        (model(EXAMPLES, 0).nll.sum() + model.method.penalty(model.backbone, ["copy", "reverse"])).backward()
    assert all(parameter.grad is not None for parameter in model.get_trainable_parameters().values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "method_name"), [("bart", "props"), ("t5", "props_adapter"), ("llama", "mam")])
def test_compiled_blocks_match_uncompiled(make_adapted_model, caplog, family, method_name, dtype):
    model = make_adapted_model(family, METHODS[method_name](), perturbation_std=0.1, dtype=dtype).to(GPU)
    parameters = model.get_trainable_parameters().values()
    expected = compute_loss_and_gradient(model(EXAMPLES, 0).nll, parameters)
    expected_texts = model.generate_from_examples(EXAMPLES, model.decoding)
    torch.compiler.reset()
    compile_blocks(model.backbone, include_decoding=True)
    assert_close_in_bfloat16(compute_loss_and_gradient(model(EXAMPLES, 0).nll, parameters), expected)
    assert model.generate_from_examples(EXAMPLES, model.decoding) == expected_texts or dtype == "bfloat16"
    assert "torch.compile failed" not in caplog.text
