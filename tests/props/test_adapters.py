"""Parity tests of LoRA, MAM and PROPS-ADAPTER against PEFT and reference implementations."""

from dataclasses import replace

import peft
import pytest
import torch
from torch import nn

from tests.backbone.test_beam_search import force_eos_pseudorandomly, record_batch_sizes
from tests.props.conftest import EXAMPLES
from xprops import baselines
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.props.rule_adapters import PropsAdapter

METHODS = {
    "lora": baselines.Lora,
    "adapter_pp": baselines.AdapterPlusPlus,
    "props_adapter": PropsAdapter,
}
CONDITION_TEXTS = ["copy", "warm bread", "the sea"]


def compute_reference_nll(reference_model, model, example):
    (tokenized_example,) = model.tokenize_examples([example])
    labels = torch.tensor([tokenized_example.target_ids])
    return reference_model(torch.tensor([tokenized_example.prompt_ids]), labels=labels).loss * labels.numel()


def compute_reference_update(adapter, hidden_states, output, gates=1.0):
    units = nn.functional.gelu(adapter.down(nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], eps=1e-6)))
    return adapter.up(units * gates) * (output.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def record_t5_feed_forward(model, examples):
    """Return the first encoder block's feed-forward input, and its output without and with the adapter."""
    feed_forward = model.backbone.model.encoder.block[0].layer[1].DenseReluDense
    recorded_tensors = []
    with feed_forward.register_forward_hook(lambda _, inputs, output: recorded_tensors.extend([inputs[0], output])):
        model(examples)
    hidden_states, adapted_output = recorded_tensors
    return hidden_states, feed_forward.forward(hidden_states), adapted_output


@pytest.mark.parametrize("method_name", METHODS)
def test_untrained_method_equals_backbone_on_source_with_conditions(
    make_adapted_model, load_reference_model, method_name
):
    model = make_adapted_model("t5", METHODS[method_name]())
    assert model.method.source_of(EXAMPLES[0]) == f"{EXAMPLES[0].task}: {EXAMPLES[0].source}"
    expected = compute_reference_nll(load_reference_model("t5"), model, EXAMPLES[0])
    torch.testing.assert_close(model(EXAMPLES[:1]).nll[0], expected)


def test_lora_matches_peft_model(make_adapted_model, load_reference_model):
    model = make_adapted_model("t5", baselines.Lora(rank=2), perturbation_std=0.1)
    lora_config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    peft_model = peft.get_peft_model(load_reference_model("t5"), lora_config)
    peft_model.base_model.model.load_state_dict(model.backbone.model.state_dict())
    torch.testing.assert_close(model(EXAMPLES[:1]).nll[0], compute_reference_nll(peft_model, model, EXAMPLES[0]))


def test_lora_adapts_only_selected_layers(make_adapted_model):
    parameter_names = make_adapted_model("bart", baselines.Lora(layers=[-1])).get_trainable_parameters()
    assert all(".layers.1." in name for name in parameter_names)
    assert len(parameter_names) == 2 * (6 + 10)  # 2 matrices for 6 encoder and 10 decoder linear layers


def test_mam_adds_scaled_adapter_in_parallel_with_feed_forward(make_adapted_model):
    model = make_adapted_model("t5", baselines.Mam(width=8, bottleneck=4, scale=3), perturbation_std=0.1)
    hidden_states, output, adapted_output = record_t5_feed_forward(model, EXAMPLES)
    expected = output + 3 * compute_reference_update(model.method.adapters[0], hidden_states, output)
    torch.testing.assert_close(adapted_output, expected)
    assert len(model.method.adapters) == 4


def test_props_adapter_gates_units_by_mean_of_selected_rules(make_adapted_model):
    method = PropsAdapter(width=32, k=3, units_per_rule=2, shared_units=5)
    model = make_adapted_model("t5", method, perturbation_std=0.1)
    rules_by_condition = model.rules(CONDITION_TEXTS)
    assert len({tuple(rules) for rules in rules_by_condition.values()}) > 1
    condition_lists = [CONDITION_TEXTS[:1], CONDITION_TEXTS, CONDITION_TEXTS[1:], []]
    examples = [replace(EXAMPLES[0], conditions={text: text for text in texts}) for texts in condition_lists]
    gates = torch.zeros(len(examples), 1, 5 + 8 * 2)
    gates[..., :5] = 1
    gates[-1, :, 5:] = 3 / 8
    for index, texts in enumerate(condition_lists):
        for rule in (rule for text in texts for rule in rules_by_condition[text]):
            gates[index, :, 5 + 2 * rule : 7 + 2 * rule] += 1 / len(texts)

    hidden_states, output, adapted_output = record_t5_feed_forward(model, examples)
    expected = output + compute_reference_update(method.adapters[1], hidden_states, output, gates)
    torch.testing.assert_close(adapted_output, expected)
    assert len(method.adapters) == 2 * 2 + 2 * 3  # 2 encoder layers with 2 sublayers, 2 decoder layers with 3


def test_props_adapter_trains_only_selected_units_and_rule_embeddings(make_adapted_model):
    method = PropsAdapter(width=32, units_per_rule=1, shared_units=0)
    model = make_adapted_model("bart", method, perturbation_std=0.1)
    model(EXAMPLES[:1]).nll.sum().backward()
    (selected_rules,) = model.rules(list(EXAMPLES[0].conditions.values())).values()
    for adapter in method.adapters:
        assert adapter.up.weight.grad.any(0).nonzero().flatten().tolist() == selected_rules
    assert method.rule_embeddings.grad.any()


@pytest.mark.parametrize(("k", "is_conditional"), [(4, True), (8, False)])
def test_all_rules_ablation_removes_dependence_on_conditions(make_adapted_model, k, is_conditional):
    model = make_adapted_model("t5", PropsAdapter(width=32, k=k, join_conditions=False), perturbation_std=0.1)
    losses = model([replace(EXAMPLES[0], conditions={"instruction": text}) for text in CONDITION_TEXTS], 7).nll
    assert torch.allclose(losses, losses[0]) != is_conditional


@pytest.mark.parametrize("family", ["t5", "opt"])
@pytest.mark.parametrize("use_prefix", [False, True])
def test_hidden_state_condition_is_independent_of_previous_batch(make_adapted_model, family, use_prefix):
    method = PropsAdapter(width=32, hidden_states=True, prefix=use_prefix)
    model = make_adapted_model(family, method, perturbation_std=0.1)
    expected = model(EXAMPLES, 7).nll
    model(EXAMPLES[:3])
    actual = model(EXAMPLES, 7).nll
    assert torch.equal(actual, expected)
    assert all(gradient.any() for gradient in torch.autograd.grad(actual.sum(), list(method.of_states.parameters())))


@pytest.mark.parametrize("family", ["bart", "opt"])
def test_gates_are_reindexed_when_finished_sequences_are_removed(make_adapted_model, monkeypatch, family):
    monkeypatch.setattr("xprops.backbone.generation.MIN_FINISHED_COUNT", 1)
    model = make_adapted_model(family, PropsAdapter(width=32, shared_units=0), perturbation_std=0.2)
    examples = [replace(example, conditions={"type": text}) for example in EXAMPLES for text in CONDITION_TEXTS]
    force_eos_pseudorandomly(model.backbone.model, model.backbone.tokenizer.eos_token_id)
    batch_sizes = record_batch_sizes(model.backbone.model)
    outputs = model.generate_from_examples(examples, DecodingConfig(8))
    assert batch_sizes[-1] < batch_sizes[0]
    assert outputs == [model.generate_from_examples([example], DecodingConfig(8))[0] for example in examples]


def test_prefix_option_without_prefix_logs_warning(make_adapted_model, caplog):
    make_adapted_model("t5", PropsAdapter(depth=3, prefix=True))
    assert not caplog.text
    make_adapted_model("t5", PropsAdapter(depth=3))
    assert "model.method.depth=3 has no effect without model.method.prefix=true" in caplog.text


@pytest.mark.parametrize(
    ("method_class", "field_name", "value"),
    [
        (baselines.Lora, "rank", 0),
        (baselines.Mam, "bottleneck", 0),
        (baselines.Adapter, "bottleneck", 0),
        (PropsAdapter, "units_per_rule", 0),
        (PropsAdapter, "shared_units", -1),
    ],
)
def test_invalid_size_is_rejected(method_class, field_name, value):
    with pytest.raises(XPropsError, match=f"model.method.{field_name} must be at least .*, got {value}"):
        method_class(**{field_name: value})
