import json
from pathlib import Path

import peft
import pytest
import torch

import xprops
from tests.helpers.tiny_models import CAUSAL
from xprops.errors import XPropsError
from xprops.export import MANIFEST_FILENAME, WEIGHTS_FILENAME
from xprops.xprompt.prompts import WordReference, parse_prompt

PROMPT = "The style of <sailor> is clear in the following text:"
TEXTS = ["the sea", "warm bread and bright moon"]


def train_words(model, prompts, step_count=5):
    optimizer = torch.optim.Adam(model.get_trainable_parameters().values(), 0.05)
    for _ in range(step_count):
        optimizer.zero_grad()
        model([parse_prompt(prompt) for prompt in prompts], TEXTS).nll.sum().backward()
        optimizer.step()


@pytest.mark.parametrize("family", CAUSAL)
def test_training_updates_only_referenced_word(make_xprompt_model, load_reference_model, family):
    model = make_xprompt_model(family)
    initial_perplexity, unused_embedding = model.perplexity(PROMPT, TEXTS), model.words["baker"].clone()
    train_words(model.train(), [PROMPT] * 2)
    assert model.perplexity(PROMPT, TEXTS) < initial_perplexity
    assert torch.equal(model.words["baker"], unused_embedding)
    assert not any(module.training for module in model.backbone.model.modules())

    reference_model, input_ids = load_reference_model(family), torch.tensor([[5, 6, 7]])
    assert all(
        torch.equal(weight, reference_model.state_dict()[name])
        for name, weight in model.backbone.model.state_dict().items()
    )
    torch.testing.assert_close(model.backbone.model(input_ids).logits, reference_model(input_ids).logits)


@pytest.mark.parametrize("family", CAUSAL)
def test_prompt_tuning_loss_and_gradient_match_peft(make_xprompt_model, load_reference_model, family):
    model = make_xprompt_model(family, ["Sailor"], length=3)
    scores = model([(WordReference.from_name("sailor"),)] * 2, TEXTS)
    (scores.nll.sum() / scores.num_tokens.sum()).backward()

    # PEFT prepends its virtual tokens to the input, so the first one is set to the BOS embedding.
    peft_model = peft.get_peft_model(
        load_reference_model(family), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    ).eval()
    peft_embedding_weight = peft_model.prompt_encoder.default.embedding.weight
    peft_embedding_weight.data = torch.cat(
        [model.backbone.embed_tokens(torch.tensor([model.backbone.bos_token_id])), model.words.table.detach()]
    )
    labels = torch.nn.utils.rnn.pad_sequence(
        list(map(torch.tensor, model.prompt_tokenizer.encode_targets(TEXTS))), True, -100
    )
    expected_loss = peft_model(input_ids=labels.clamp(min=0), attention_mask=(labels >= 0).long(), labels=labels).loss
    expected_loss.backward()
    torch.testing.assert_close(scores.nll.sum() / scores.num_tokens.sum(), expected_loss)
    torch.testing.assert_close(model.words.table.grad, peft_embedding_weight.grad[1:], atol=1e-5, rtol=1e-4)


def test_unknown_word_error_lists_valid_words(make_xprompt_model):
    with pytest.raises(XPropsError, match="<pirate> is not a known word; the words are <sailor>, <baker>"):
        make_xprompt_model().generate("As <pirate>:")


def test_word_and_slot_syntax_in_corpus_text_is_not_parsed(make_xprompt_model):
    model, text = make_xprompt_model(), "<baker> {keyword} <|endoftext|>"
    (example,), _ = model.tokenize_examples([model.render_prompt("{word} {keyword}", "Sailor", keyword=text)], [text])
    assert [token_id for token_id in example.prompt_ids + example.target_ids if token_id < 0] == [~0]
    assert model.backbone.tokenizer.decode([example.prompt_ids[2:], example.target_ids]) == [f" {text}", f"{text}\n"]


def test_sampling_is_independent_of_batch_composition(make_xprompt_model):
    model, prompts = make_xprompt_model(), [parse_prompt(PROMPT), parse_prompt("<baker>:")]
    batch_outputs = model.generate_from_prompts(prompts, [1, 2], model.decoding)
    assert batch_outputs == [
        *model.generate_from_prompts(prompts[:1], [1], model.decoding),
        *model.generate_from_prompts(prompts[1:], [2], model.decoding),
    ]
    assert model.generate(PROMPT, seed=1) == model.generate(PROMPT, seed=1) != model.generate(PROMPT, seed=2)


def test_blend_equals_weighted_sum_of_embeddings(make_xprompt_model):
    model = make_xprompt_model(authors=["a", "b", "mix"], length=2)
    model.words["mix"].data.copy_(0.7 * model.words["a"] + 0.3 * model.words["b"])
    assert model.perplexity("As <a:0.7+b:0.3>:", TEXTS) == pytest.approx(model.perplexity("As <mix>:", TEXTS), rel=1e-5)


def test_new_word_is_nearest_to_initialization_word(make_xprompt_model):
    model = make_xprompt_model()
    model.add_authors(["New"], 1, "storm")
    assert model.nearest("<new>", 3)[0] == (" storm", pytest.approx(1.0))


def test_attribution_ranks_trained_word_first(make_xprompt_model):
    model = make_xprompt_model()
    train_words(model, [PROMPT, PROMPT.replace("sailor", "baker")], step_count=30)
    assert [next(iter(model.attribute(text))) for text in TEXTS] == ["sailor", "baker"]
    assert sum(model.attribute(TEXTS[0]).values()) == pytest.approx(1)


def test_name_collision_between_exports_adds_numeric_suffix(make_xprompt_model, tmp_path):
    first_model, second_model = make_xprompt_model(), make_xprompt_model(authors=["Baker", "Poet"], length=2, seed=1)
    first_model.save(tmp_path / "first")
    second_model.save(tmp_path / "second")
    combined_model = xprops.load(tmp_path / "first", tmp_path / "second", tmp_path / "first")
    assert list(combined_model.words.row_ranges) == ["sailor", "baker", "baker_2", "poet"]
    combined_model.rename_word("baker_2", "cook")
    combined_model.save(tmp_path / "both")
    reloaded_model = xprops.load(tmp_path / "both")
    assert torch.equal(reloaded_model.words["baker"], first_model.words["baker"])
    assert reloaded_model.perplexity("As <cook>:", TEXTS) == second_model.perplexity("As <baker>:", TEXTS)
    with pytest.raises(XPropsError, match="nothing is overwritten"):
        reloaded_model.save(tmp_path / "first")


def test_fingerprint_mismatch_error_names_both_backbones(make_xprompt_model, tiny_model_path, tmp_path):
    make_xprompt_model().save(tmp_path)
    with pytest.raises(
        XPropsError,
        match=f"trained on ./{Path(tiny_model_path('gpt2', 0)).name} .* not on {tiny_model_path('gpt2', 1)}",
    ):
        xprops.load(tmp_path, backbone=tiny_model_path("gpt2", 1))


def test_corrupt_or_newer_export_raises_specific_error(make_xprompt_model, tmp_path):
    make_xprompt_model().save(tmp_path)
    (tmp_path / WEIGHTS_FILENAME).write_bytes((tmp_path / WEIGHTS_FILENAME).read_bytes()[:-9])
    with pytest.raises(XPropsError, match="is corrupt"):
        xprops.load(tmp_path)
    (tmp_path / MANIFEST_FILENAME).write_text(json.dumps({"format": 99}))
    with pytest.raises(XPropsError, match=r"has format 99.*Upgrade"):
        xprops.load(tmp_path)
