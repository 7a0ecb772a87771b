"""Compiled blocks equal uncompiled blocks, have no graph break, and share their graphs across layers and shapes."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.props.conftest import EXAMPLES, make_adapted_model  # noqa: F401
from tests.props.test_methods import METHODS
from tests.xprompt.conftest import make_xprompt_model  # noqa: F401
from tests.xprompt.test_kv_prefix import PROMPTS, TEXTS, make_prefixed_model  # noqa: F401
from xprops import baselines
from xprops.backbone import compilation, packing
from xprops.backbone.compilation import compile_blocks
from xprops.backbone.decoding import DecodingConfig

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()


def compile_with_counter(model, backend="eager"):
    counter = CompileCounterWithBackend(backend)
    compile_blocks(model.backbone, include_decoding=True, backend=counter)
    return counter


def compute_loss_and_gradients(model, *inputs):
    losses = model(*inputs).nll
    parameters = list(model.get_trainable_parameters().values())
    return losses, torch.autograd.grad(losses.sum(), parameters, materialize_grads=True)


def assert_compiled_step_matches(model, batches, caplog, backend="eager"):
    """Return the number of graphs."""
    expected = [compute_loss_and_gradients(model, *batch) for batch in batches]
    counter = compile_with_counter(model, backend)
    actual = [compute_loss_and_gradients(model, *batch) for batch in batches]
    assert "torch.compile failed" not in caplog.text
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert counter.frame_count > 0
    return counter.frame_count


@pytest.mark.parametrize(
    ("family", "method_name"), [*(("bart", method_name) for method_name in METHODS), ("t5", "mam"), ("gpt2", "props")]
)
def test_compiled_method_matches_uncompiled(make_adapted_model, caplog, family, method_name):  # noqa: F811
    model = make_adapted_model(family, METHODS[method_name](), perturbation_std=0.1)
    graph_count = assert_compiled_step_matches(model, [(EXAMPLES, 0), (EXAMPLES[1:], 1)], caplog)
    assert graph_count <= 4  # each stack's first block differs, since its input has no gradient


def test_block_without_adapter_does_not_share_graph_with_adapted_block(make_adapted_model, caplog):  # noqa: F811
    model = make_adapted_model("llama", baselines.Adapter(layers=[-1]), perturbation_std=0.1)
    assert_compiled_step_matches(model, [(EXAMPLES, 0)], caplog)


def test_compilation_supports_activation_checkpointing(make_adapted_model, caplog):  # noqa: F811
    model = make_adapted_model("llama", METHODS["mam"](), perturbation_std=0.1, activation_checkpointing=True)
    assert_compiled_step_matches(model, [(EXAMPLES, 0)], caplog, "aot_eager")


@pytest.mark.parametrize(("use_packing", "backend"), [(True, "inductor"), (False, "eager")])
def test_kv_prefixes_of_all_layers_share_one_graph(make_prefixed_model, caplog, use_packing, backend):  # noqa: F811
    model = make_prefixed_model()
    model.backbone.use_packing = use_packing
    batches = [(PROMPTS, TEXTS), (PROMPTS[1:], TEXTS[1:]), (PROMPTS[:5], TEXTS[2:])]
    assert assert_compiled_step_matches(model, batches, caplog, backend) == 1


@pytest.mark.parametrize(
    ("family", "beams", "shares_prompt", "backend"),
    [("llama", 1, False, "inductor"), ("gpt2", 2, False, "aot_eager"), ("opt", 1, True, "aot_eager")],
)
def test_compiled_decoding_matches_uncompiled(
    make_prefixed_model,  # noqa: F811
    monkeypatch,
    caplog,
    family,
    beams,
    shares_prompt,
    backend,
):
    if shares_prompt:
        monkeypatch.setattr(packing, "MIN_SHARED_PROMPT_TOKENS", 1)
    model = make_prefixed_model(family).eval()
    logits = []
    model.backbone.model.register_forward_hook(lambda _, __, output: logits.append(output.logits.clone()))
    decoding = DecodingConfig(40, beams=beams)  # the cache's buffer grows twice
    prompts = PROMPTS[:1] * 4 if shares_prompt else PROMPTS
    expected_texts = model.generate_from_prompts(prompts, [], decoding)
    expected_logits = logits.copy()
    logits.clear()
    counter = compile_with_counter(model, backend)
    assert model.generate_from_prompts(prompts, [], decoding) == expected_texts
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=1e-3)
    assert "torch.compile failed" not in caplog.text
    assert counter.frame_count == 1


def test_failed_compilation_warns_once_and_runs_uncompiled(make_adapted_model, caplog):  # noqa: F811
    def raise_compiler_error(*_):
        raise RuntimeError("no C++ compiler")

    model = make_adapted_model("bart", METHODS["props_adapter"](), perturbation_std=0.1)
    expected = compute_loss_and_gradients(model, EXAMPLES, 0)
    compile_blocks(model.backbone, include_decoding=False, backend=raise_compiler_error)
    torch.testing.assert_close(compute_loss_and_gradients(model, EXAMPLES, 0), expected)
    assert caplog.text.count("torch.compile failed") == 1


def test_blocks_beyond_graph_limit_run_uncompiled(make_adapted_model, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setitem(compilation.DYNAMO_OPTIONS, "recompile_limit", 1)
    model = make_adapted_model("bart", METHODS["mam"](), perturbation_std=0.1, activation_checkpointing=True)
    expected = compute_loss_and_gradients(model, EXAMPLES, 0)
    counter = compile_with_counter(model, "aot_eager")
    torch.testing.assert_close(compute_loss_and_gradients(model, EXAMPLES, 0), expected, atol=1e-3, rtol=1e-3)
    assert counter.frame_count == 1
    assert caplog.text.count("torch.compile failed") == 1
