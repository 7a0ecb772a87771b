from dataclasses import replace

import pytest
import torch

import xprops
from tests.helpers.tiny_models import CAUSAL, SEQ2SEQ
from tests.props.conftest import EXAMPLES
from xprops import baselines
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.props.generator import Props
from xprops.props.rule_adapters import PropsAdapter

METHODS = {
    "props": lambda: Props(width=32, rules=4),
    "props_adapter": lambda: PropsAdapter(width=32, rules=4, shared_units=16),
    "s_trsf_p": lambda: baselines.SharedTransformerPrompt(width=32, rules=4),
    "trsf_p": lambda: baselines.TransformerPrompt(width=32, rules=4),
    "prefix": lambda: baselines.Prefix(width=64, prompt_length=32),
    "prefix_pp": lambda: baselines.PrefixPlusPlus(width=64, prompt_length=32),
    "adapter": lambda: baselines.Adapter(bottleneck=32),
    "adapter_pp": lambda: baselines.AdapterPlusPlus(bottleneck=32),
    "lora": lambda: baselines.Lora(rank=8),
    "mam": lambda: baselines.Mam(width=16, bottleneck=32, scale=1),
    "ca_mtl": lambda: baselines.CaMtl(bottleneck=32),
    "fft": baselines.FullTuning,
}
parametrize_method = pytest.mark.parametrize("method_name", METHODS)


@parametrize_method
@pytest.mark.parametrize("family", [*SEQ2SEQ, *CAUSAL])
def test_method_overfits_round_trips_export_and_does_not_update_frozen_backbone(
    make_adapted_model, load_reference_model, tmp_path, family, method_name
):
    model = make_adapted_model(family, METHODS[method_name]())
    targets = [example.target for example in EXAMPLES]
    optimizer = torch.optim.Adam(model.get_trainable_parameters().values(), 0.004)
    for step in range(1000):
        scores = model(EXAMPLES, step)
        if (
            torch.equal(scores.num_correct, scores.num_tokens.float())
            and model.generate_from_examples(EXAMPLES, model.decoding) == targets
        ):
            break
        optimizer.zero_grad()
        scores.nll.mean().backward()
        assert all(parameter.grad is not None for parameter in model.get_trainable_parameters().values())
        torch.nn.utils.clip_grad_norm_(model.get_trainable_parameters().values(), 1.0)
        optimizer.step()
    assert model.generate_from_examples(EXAMPLES, model.decoding) == targets

    model.save(tmp_path)
    loaded_model = xprops.load(tmp_path)
    assert torch.equal(loaded_model(EXAMPLES).nll, model(EXAMPLES).nll)
    assert [
        loaded_model.generate(example.source, example.conditions, task=example.task) for example in EXAMPLES
    ] == targets
    pretrained_state_dict = load_reference_model(family).state_dict()
    state_dict = {
        key.replace(".base_layer", ""): weight
        for key, weight in model.backbone.model.state_dict().items()
        if ".lora_" not in key
    }
    is_backbone_unchanged = all(torch.equal(weight, pretrained_state_dict[key]) for key, weight in state_dict.items())
    assert is_backbone_unchanged == (method_name != "fft")


@parametrize_method
@pytest.mark.parametrize("family", ["t5", "mbart", "opt"])
def test_results_are_independent_of_batch_composition_and_order(make_adapted_model, family, method_name):
    model = make_adapted_model(family, METHODS[method_name](), perturbation_std=0.1)
    for seed in (None, 7):  # None disables the Gumbel noise, as in evaluation; 7 seeds it, as in training.
        unbatched_nll = torch.cat([model([example], seed).nll for example in EXAMPLES])
        torch.testing.assert_close(model(EXAMPLES[::-1], seed).nll.flip(0), unbatched_nll, atol=1e-4, rtol=1e-4)
    beam_decoding = DecodingConfig(5, beams=3)
    assert model.generate_from_examples(EXAMPLES, beam_decoding) == [
        model.generate_from_examples([example], beam_decoding)[0] for example in EXAMPLES
    ]


@pytest.mark.parametrize("method_name", ["props", "props_adapter", "ca_mtl", "adapter", "lora", "mam"])
@pytest.mark.parametrize("family", [*SEQ2SEQ, *CAUSAL])
def test_cached_beam_search_scores_match_uncached_forward(make_adapted_model, monkeypatch, family, method_name):
    model = make_adapted_model(family, METHODS[method_name](), perturbation_std=0.1)
    outputs = []
    original_generate = model.backbone.model.generate

    def record_generate(*args, **kwargs):
        outputs.append(original_generate(*args, **kwargs, return_dict_in_generate=True, output_scores=True))
        return outputs[-1].sequences

    monkeypatch.setattr(model.backbone.model, "generate", record_generate)
    # Generation batches are sorted by prompt length.
    examples = sorted(EXAMPLES, key=lambda example: len(model.tokenize_examples([example])[0].prompt_ids))
    tokenized_examples = model.tokenize_examples(examples)
    model.generate_from_examples(examples, DecodingConfig(5, beams=3, length_penalty=0.0))
    eos_token_id = model.backbone.tokenizer.hf_tokenizer.eos_token_id
    hypotheses = []
    for sequence, example in zip(outputs[0].sequences.tolist(), tokenized_examples, strict=True):
        target_ids = sequence[len(example.decoder_start_ids) :]
        if eos_token_id in target_ids:
            target_ids = target_ids[: target_ids.index(eos_token_id) + 1]
        hypotheses.append(example._replace(target_ids=target_ids))
    torch.testing.assert_close(outputs[0].sequences_scores, -model.backbone(hypotheses).nll, atol=1e-4, rtol=1e-4)


@parametrize_method
def test_dropout_is_enabled_only_for_trainable_backbone(make_adapted_model, method_name):
    model = make_adapted_model("bart", METHODS[method_name]())
    for is_training in (True, False, True):
        model.train(is_training)
        is_stochastic = not torch.equal(model(EXAMPLES).nll, model(EXAMPLES).nll)
        assert is_stochastic == (is_training and method_name == "fft")


@parametrize_method
@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_bfloat16_is_close_to_float32_and_trained_parameters_remain_float32(make_adapted_model, family, method_name):
    float32_model, bfloat16_model = (
        make_adapted_model(family, METHODS[method_name](), perturbation_std=0.02, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    loss = bfloat16_model(EXAMPLES).nll
    loss.sum().backward()
    torch.testing.assert_close(loss, float32_model(EXAMPLES).nll, atol=0, rtol=0.03)
    assert {
        (parameter.dtype, parameter.grad.dtype) for parameter in bfloat16_model.get_trainable_parameters().values()
    } == {(torch.float32, torch.float32)}
    assert len(bfloat16_model.generate_from_examples(EXAMPLES, DecodingConfig(3, beams=2))) == len(EXAMPLES)


@pytest.mark.parametrize("method_name", ["props", "props_adapter", "ca_mtl", "adapter", "lora", "mam"])
@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_activation_checkpointing_preserves_gradients_and_saves_memory(make_adapted_model, family, method_name):
    def compute_gradients(use_checkpointing):
        model = make_adapted_model(
            family, METHODS[method_name](), perturbation_std=0.1, activation_checkpointing=use_checkpointing
        ).train()
        saved_bytes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_bytes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            loss = model(EXAMPLES * 8, 0).nll.sum()
        return torch.autograd.grad(loss, list(model.get_trainable_parameters().values())), sum(saved_bytes)

    expected_gradients, baseline_bytes = compute_gradients(False)
    actual_gradients, checkpointed_bytes = compute_gradients(True)
    torch.testing.assert_close(actual_gradients, expected_gradients)
    assert checkpointed_bytes < 0.6 * baseline_bytes


@pytest.mark.parametrize(
    ("method_name", "is_conditional"),
    [("props", True), ("s_trsf_p", True), ("prefix_pp", True), ("fft", True), ("prefix", False), ("adapter", False)],
)
def test_only_conditional_methods_depend_on_conditions(make_adapted_model, method_name, is_conditional):
    model = make_adapted_model("t5", METHODS[method_name](), perturbation_std=0.1)
    losses = model([EXAMPLES[0], replace(EXAMPLES[0], conditions={"instruction": "bright moon"})]).nll
    assert torch.isclose(*losses) != is_conditional


def test_ca_mtl_distinguishes_tasks_and_accepts_unseen_tasks(make_adapted_model):
    model = make_adapted_model("t5", METHODS["ca_mtl"](), perturbation_std=0.1)
    losses = model([replace(EXAMPLES[0], task=task) for task in ("copy", "reverse", "new", "newer")]).nll.tolist()
    assert len({round(loss, 3) for loss in losses}) == 3


def test_adapted_layer_fraction_and_config_validation(make_adapted_model):
    for method, expected_fraction in (
        (Props(layers=[-1]), 0.5),
        (Props(kinds=["cross"]), 0.5),
        (baselines.Adapter(layers=[0, 1]), 1.0),
    ):
        assert method.share_adapted(make_adapted_model("bart", method).backbone) == expected_fraction
    with pytest.raises(XPropsError, match="has layers 0 to 1"):
        make_adapted_model("bart", Props(layers=[2]))
    with pytest.raises(XPropsError, match=r"k must be from 1 to .*rules=8, got 9"):
        Props(k=9)
