from dataclasses import replace

import peft
import pytest
import torch

from tests.helpers.tiny_models import CAUSAL, SEQ2SEQ
from tests.props.conftest import EXAMPLES
from xprops.backbone import attention
from xprops.baselines import Prefix, SharedTransformerPrompt, TransformerPrompt
from xprops.errors import XPropsError
from xprops.props.generator import Props
from xprops.props.rules import attentive_max_pool, sample_gumbel_noise, select_rules


def compute_prefix_keys(model, example):
    model([example])
    return model.backbone.attention_overrides.get(model.method.attention_modules[0].module).prefix.keys


@pytest.mark.parametrize("family", SEQ2SEQ)
@pytest.mark.parametrize("attention_type", ["encoder", "decoder", "cross"])
def test_prefix_of_each_attention_type_changes_loss_and_receives_gradient(make_adapted_model, family, attention_type):
    model = make_adapted_model(family, Props(kinds=[attention_type], width=32), perturbation_std=0.1)
    loss = model(EXAMPLES).nll
    loss.sum().backward()
    grad_by_module = model.method.to_sites.bias.grad.view(len(model.method.attention_modules), 2, -1)
    assert [module_info.kind for module_info in model.method.attention_modules] == [attention_type] * 2
    assert grad_by_module.abs().amax(-1).min() > 0
    model.backbone.attention_overrides.clear()
    assert not torch.allclose(loss, model.backbone(model.tokenize_examples(EXAMPLES)).nll)


@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_sdpa_matches_eager_attention(make_adapted_model, monkeypatch, family):
    model = make_adapted_model(family, Props(width=32), perturbation_std=0.1)
    beam_decoding = replace(model.decoding, beams=3)
    eager_loss = model(EXAMPLES).nll
    eager_texts = model.generate_from_examples(EXAMPLES, beam_decoding)
    monkeypatch.setattr(attention, "MAX_EAGER_SCORES_PER_HEAD", 0)
    torch.testing.assert_close(model(EXAMPLES).nll, eager_loss, atol=1e-4, rtol=1e-4)
    assert model.generate_from_examples(EXAMPLES, beam_decoding) == eager_texts


@pytest.mark.parametrize("family", CAUSAL)
def test_prefix_matches_peft_loss_and_gradient(make_adapted_model, load_reference_model, monkeypatch, family):
    """PEFT adapts only decoder self-attention, and shifts the tokens' positions by the prefix's length."""
    model = make_adapted_model(family, Prefix(width=16, prompt_length=3), perturbation_std=0.1)
    projection_outputs = []
    model.method.to_sites.register_forward_hook(lambda module, inputs, output: projection_outputs.append(output))
    actual_scores = model(EXAMPLES[:1])

    reference_model = load_reference_model(family)
    (example,) = model.tokenize_examples(EXAMPLES[:1])
    input_ids = torch.tensor([example.prompt_ids + example.target_ids])
    decoder = reference_model.base_model.decoder if family == "opt" else reference_model.base_model
    original_forward = decoder.forward
    monkeypatch.setattr(
        decoder,
        "forward",
        lambda *args, **inputs: original_forward(
            *args, **inputs | {"position_ids": torch.arange(input_ids.shape[1])[None]}
        ),
    )
    peft_model = peft.get_peft_model(
        reference_model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    peft_embedding_weight = peft_model.prompt_encoder.default.embedding.weight
    peft_embedding_weight.data.copy_(projection_outputs[0])
    labels = torch.tensor([[-100] * len(example.prompt_ids) + example.target_ids])
    expected_loss = peft_model(
        input_ids=input_ids, attention_mask=torch.ones_like(input_ids), labels=labels
    ).loss * len(example.target_ids)
    torch.testing.assert_close(actual_scores.nll[0], expected_loss, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(actual_scores.nll[0], projection_outputs),
        torch.autograd.grad(expected_loss, peft_embedding_weight),
        atol=1e-4,
        rtol=1e-4,
    )


def test_prefix_depends_on_condition_word_order(make_adapted_model):
    model = make_adapted_model("t5", Props(width=32))
    first_keys, second_keys = (
        compute_prefix_keys(model, replace(EXAMPLES[0], conditions={"instruction": text}))
        for text in ("sea the moon", "moon the sea")
    )
    assert not torch.allclose(first_keys.sum(2), second_keys.sum(2), atol=1e-3)


def test_clearing_overrides_restores_pretrained_scores(make_adapted_model, make_backbone):
    model = make_adapted_model("t5", Props(width=32), perturbation_std=0.1)
    examples = model.tokenize_examples(EXAMPLES)
    model(EXAMPLES)
    model.backbone.attention_overrides.clear()
    torch.testing.assert_close(model.backbone(examples).nll, make_backbone("t5")(examples).nll)


def test_conditions_do_not_attend_to_one_another(make_adapted_model):
    model = make_adapted_model("t5", Props(width=32, prompt_length=2))
    first_keys, second_keys = (
        compute_prefix_keys(model, replace(EXAMPLES[0], conditions={"instruction": "copy", "type": text}))
        for text in ("sea", "moon")
    )
    torch.testing.assert_close(first_keys[:, :, :3], second_keys[:, :, :3])
    assert not torch.allclose(first_keys[:, :, 3:], second_keys[:, :, 3:])


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_hidden_state_conditions_depend_on_source_but_not_target(make_adapted_model, family):
    model = make_adapted_model(family, Props(width=32, hidden_states=True))
    prefix_keys = compute_prefix_keys(model, EXAMPLES[0])
    assert torch.equal(prefix_keys, compute_prefix_keys(model, replace(EXAMPLES[0], target="warm bread and cake")))
    assert not torch.equal(prefix_keys, compute_prefix_keys(model, replace(EXAMPLES[0], source=EXAMPLES[3].source)))
    torch.testing.assert_close(model(EXAMPLES).nll[:1], model(EXAMPLES[:1]).nll)


def test_pooling_weights_unmasked_tokens_by_similarity_to_maximum():
    hidden_states = torch.tensor([[[3.0, 0.0], [0.0, 1.0], [9.0, 9.0]]])
    weights = (torch.tensor([3.0, 1.0]) / 10**0.5).softmax(0)
    torch.testing.assert_close(
        attentive_max_pool(hidden_states, torch.tensor([[True, True, False]]))[0], weights * torch.tensor([3.0, 1.0])
    )


def test_selection_is_k_hot_with_softmax_gradient():
    scores = torch.tensor([[0.1, 2.0, -1.0, 1.0]], requires_grad=True)
    grad_output = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    gates = select_rules(scores, 2)
    assert gates.tolist() == [[0, 1, 0, 1]]
    torch.testing.assert_close(
        *(torch.autograd.grad(value, scores, grad_output) for value in (gates, scores.softmax(-1)))
    )


def test_gumbel_noise_samples_rules_with_softmax_probabilities():
    probs = torch.tensor([0.6, 0.3, 0.1])
    frequencies = select_rules(probs.log() + sample_gumbel_noise(range(3000), 3), 1).mean(0)
    torch.testing.assert_close(frequencies, probs, atol=0.03, rtol=0)


def test_props_with_all_rules_matches_shared_generator(make_adapted_model):
    props_model, shared_model, unshared_model = (
        make_adapted_model("t5", method)
        for method in (Props(width=32, k=8), SharedTransformerPrompt(width=32), TransformerPrompt(width=32))
    )
    torch.testing.assert_close(props_model(EXAMPLES, 3).nll, shared_model(EXAMPLES).nll)
    assert [len(model.method.stack) for model in (shared_model, unshared_model)] == [1, 2]


def test_generate_uses_task_defaults_and_accepts_new_conditions(make_adapted_model):
    model = make_adapted_model("t5", Props(width=32), perturbation_std=0.3)
    assert model.generate("sea ship", task="reverse") == model.generate("sea ship", {"instruction": "reverse"})
    assert len(model.generate(["sea", "moon"], {"instruction": "never seen before"})) == 2
    with pytest.raises(XPropsError, match=r"several tasks \(copy, reverse\)"):
        model.generate("sea")


def test_load_balancing_loss_reverses_rule_collapse(make_adapted_model):
    model = make_adapted_model("t5", Props(width=32))
    conditions = ["copy the sea ship", "copy the sea moon"]
    model.method.of_text.project.bias.data *= 40  # The shared bias now dominates the rule scores.
    assert len(set(map(tuple, model.rules(conditions).values()))) == 1
    optimizer = torch.optim.Adam(model.get_trainable_parameters().values(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        model.method.penalty(model.backbone, conditions).backward()
        optimizer.step()
    selected_rules = {rule for rules in model.rules(conditions).values() for rule in rules}
    assert len(selected_rules) >= 6  # Before training, 4 of the 8 rules were selected.


def test_pooling_weights_are_scale_invariant():
    hidden_states = torch.randn(1, 4, 16, generator=torch.Generator().manual_seed(0))
    attention_mask = torch.ones(1, 4, dtype=torch.bool)
    torch.testing.assert_close(
        attentive_max_pool(1000 * hidden_states, attention_mask) / 1000,
        attentive_max_pool(hidden_states, attention_mask),
    )
