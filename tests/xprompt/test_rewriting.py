"""Synthetic drafts, the rewrite objective, and rewriting with a word."""

import math
from functools import partial
from random import Random

import pytest
import torch

from datamodules import substitute_stage
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.xprompt.prompts import WordReference
from xprops.xprompt.rewriting import inference, substitutes
from xprops.xprompt.rewriting.drafts import DraftSampler, NeutralizedSentence, count_word_edits, neutralize_sentences
from xprops.xprompt.rewriting.inference import MAX_SEGMENT_WORDS, split_draft
from xprops.xprompt.rewriting.substitutes import Substitute, find_substitutes
from xprops.xprompt.rewriting.training import REWRITE_TEMPLATE, prepare_rewrite_training, select_sentences
from xprops.xprompt.templates import Templates, render_template
from xprops.xprompt.transfer import rewrite_texts

TRAIN_TEMPLATE = Templates().train[0]
SENTENCES = ["the old sailor mended his net", "bread, butter and salt", "a storm came over the harbour"]
TEXTS = [Text(author, f"{sentence} {author}") for author in ("Sailor", "Baker") for sentence in SENTENCES]


@pytest.fixture(autouse=True)
def use_short_prompt(monkeypatch):
    monkeypatch.setattr(substitutes, "PROMPT", "Text:")  # a tiny tokenizer makes the default exceed the context


def build_objective(model, length_ratio=1.0):
    return prepare_rewrite_training(model, TEXTS, length_ratio, 10, lambda sentences: [[] for _ in sentences])


def test_substitute_scores_match_reference_model(make_backbone, load_reference_model):
    backbone, reference_model = make_backbone("llama"), load_reference_model("llama")
    tokenizer = backbone.tokenizer

    def predict_next_token(text):
        input_ids = torch.tensor([[backbone.bos_token_id, *tokenizer.encode([text])[0]]])
        return reference_model(input_ids).logits[0, -1].log_softmax(-1)

    substitute_lists = find_substitutes(backbone, SENTENCES)
    assert any(substitute_lists)
    for sentence, sentence_substitutes in zip(SENTENCES, substitute_lists, strict=True):
        words = sentence.split()
        for word_index, word, score, log_rank_difference in sentence_substitutes:
            context = "".join(f" {previous_word}" for previous_word in words[:word_index])
            prior_log_probs = predict_next_token(f"Text:{context}")
            log_probs = predict_next_token(f"Text: {sentence}\nPlain:{context}")
            token_id = tokenizer.hf_tokenizer.convert_tokens_to_ids(f"▁{word}")
            original_id = tokenizer.encode_after(["John"], [f" {words[word_index]}"])[0][0]
            log_ratio = log_probs[token_id] - prior_log_probs[token_id]
            expected_score = log_probs[token_id] - log_probs[original_id] + log_ratio / 2
            assert score == pytest.approx(float(expected_score), abs=0.01)
            assert word not in words
            assert log_rank_difference >= 0


def test_substitutes_depend_on_neither_batch_nor_packing(make_backbone):
    backbone = make_backbone("gpt2")
    expected = find_substitutes(backbone, SENTENCES)
    backbone.use_packing = False
    assert any(expected)
    assert [find_substitutes(backbone, [sentence])[0] for sentence in SENTENCES] == expected


def test_sentence_over_context_length_has_no_substitutes(make_backbone):
    backbone = make_backbone("gpt2")
    long_sentence = " ".join(["harbour"] * backbone.max_position_embeddings)
    assert find_substitutes(backbone, [long_sentence, SENTENCES[0]]) == [[], *find_substitutes(backbone, SENTENCES[:1])]


def test_substitutes_are_cached_per_backbone(make_backbone, monkeypatch, tmp_path):
    monkeypatch.setenv("XPROPS_CACHE", str(tmp_path))
    monkeypatch.setattr(substitute_stage, "get_code_hash", lambda: "code")
    computed_chunks = []

    def map_inference(function, items):
        computed_chunks.append(items)
        return function(items)

    computed_result, cached_result, other_backbone_result = (
        substitute_stage.get_or_find_substitutes(SENTENCES, make_backbone("gpt2", seed), map_inference)
        for seed in (0, 0, 1)
    )
    assert computed_result == cached_result != other_backbone_result
    assert len(computed_chunks) == 2


def test_recurring_rare_word_is_substituted_more_often_than_unique_one():
    sentences = ["thou art late", "thou art kind", "thou, my lantern"]
    substitute_lists = [[], [], [Substitute(0, "you", -3.0, 4.0), Substitute(2, "lamp", -3.0, 4.0)]]
    *_, last_sentence = neutralize_sentences(sentences, substitute_lists)
    (_, _, recurring_probability), (_, _, unique_probability) = last_sentence.substitutions
    assert unique_probability == pytest.approx(1 / (1 + math.exp(3.5)))
    assert recurring_probability > 0.8


def test_draft_edit_count_is_within_limits():
    sampler = DraftSampler([" cat", " ox", "ing", "<s>"])
    sentence = NeutralizedSentence("I will fetch thee water, friend.", [(3, "you", 1.0), (4, "tea", 0.5)])
    drafts = [sampler.sample_draft(sentence, Random(seed)) for seed in range(100)]
    assert all(1 <= count_word_edits(sentence.text, draft) <= 3 for draft in filter(None, drafts))
    for expected_fragment in ("I'll fetch you", "tea,", "i will", "friend .", "oxing"):
        assert any(expected_fragment in draft for draft in filter(None, drafts))

    assert DraftSampler([]).sample_draft(NeutralizedSentence("nothing to change", []), Random(0)) is None
    replaced_sentence = NeutralizedSentence("one two three", [(index, "other", 1.0) for index in range(3)])
    assert sampler.sample_draft(replaced_sentence, Random(0)) is None


def test_sentence_selection_is_bounded_and_independent_of_order():
    texts = [Text("long", f"Dear Ann,\n\nThis is letter {index}. It has {index} more parts.") for index in range(20)]
    texts += [Text("short_sentence", "Yes."), Text("long_sentence", "word " * 50)]
    sentences_by_author = select_sentences(texts, 15)
    assert sentences_by_author == select_sentences(texts[::-1], 15)
    assert sentences_by_author.keys() == {"long"}
    assert len(sentences_by_author["long"]) == 5
    assert all(
        sentence.startswith(("This", "It")) and sentence.count(".") == 1 for sentence in sentences_by_author["long"]
    )


def test_rewrite_targets_have_expected_length_ratio(make_xprompt_model):
    objective = build_objective(make_xprompt_model(), length_ratio=0.3)
    targets = [target for seed in range(1000) for _, target in objective.sample_pairs(TEXTS[0], seed)]
    assert sum(map(len, targets)) / (1000 * len(TEXTS[0].text)) == pytest.approx(0.3, abs=0.04)
    assert set(targets) == {text.text for text in TEXTS if text.author == "Sailor"}


def test_rewrite_examples_add_their_loss_and_train_only_prefix(make_xprompt_model):
    model = make_xprompt_model("llama")
    model.add_kv_prefixes(TEXTS, 3, seed=0)
    objective = build_objective(model, length_ratio=2)
    prompts = [model.render_prompt("{word} wrote:", text.author) for text in TEXTS]
    parameters = [model.words.table, model.words.prefix_table]
    text_nll = model(prompts, TEXTS).nll
    nll = model.prepare_forward_pass(prompts, TEXTS, objective.sample_examples(TEXTS, seed=1))().nll

    for index, text in enumerate(TEXTS):
        drafts, targets = zip(*objective.sample_pairs(text, 1), strict=True)
        rewrite_prompts = [model.render_prompt(REWRITE_TEMPLATE, text.author, text=draft) for draft in drafts]
        torch.testing.assert_close(nll[index], text_nll[index] + model.score_texts(rewrite_prompts, targets).nll.sum())
    text_gradients, gradients = (torch.autograd.grad(loss.sum(), parameters) for loss in (text_nll, nll))
    torch.testing.assert_close(gradients[0], text_gradients[0], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(gradients[1], text_gradients[1], rtol=0.1)


def test_frozen_words_are_not_trained_for_rewriting(make_xprompt_model):
    model = make_xprompt_model(authors=["Sailor"])
    model.add_authors(["Baker"], 1, "John")
    assert build_objective(model).sample_pairs(TEXTS[0], 0) == []
    assert model.rewrite_templates.keys() == {"Baker"}


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("", []),
        (
            "  Hi Mr. Lee.  It works!\r\n\r\n- Ann\n",
            ["  ", "Hi Mr. Lee.", "  ", "It works!", "\r\n\r\n", "- Ann", "\n"],
        ),
        ('"Why?"   she\tasked. Bye', ['"Why?"   she\tasked.', " ", "Bye"]),
        ("好。再见。", ["好。", "再见。"]),
        ("a " * MAX_SEGMENT_WORDS + "b", [" ".join("a" * MAX_SEGMENT_WORDS), " ", "b"]),
    ],
)
def test_draft_is_split_into_sentences_and_whitespace(draft, expected):
    assert split_draft(draft) == expected


def test_rewrite_preserves_whitespace_and_is_independent_of_batch(make_xprompt_model):
    model = make_xprompt_model("llama", multiline=True)
    rewrite_text = partial(model.rewrite_text, word="baker", min_overlap=0)
    first_rewrite, second_rewrite = rewrite_text("The <sailor> left."), rewrite_text("Bread is good.")
    drafts = ["The <sailor> left.  Bread is good.\n\n---\n", " ", "Bread is good."]
    assert rewrite_text(drafts) == [f"{first_rewrite}  {second_rewrite}\n\n---\n", " ", second_rewrite]
    assert second_rewrite not in ("Bread is good.", rewrite_text("Bread is good.", word="sailor"))


def test_low_overlap_rewrite_is_retried_without_guidance(make_xprompt_model, monkeypatch, caplog):
    guided_outputs = {"You are late.": "Thou art late, you.", "It rains here.": "Fie!", "Bread is good.": "Fie!"}
    unguided_outputs = {"It rains here.": "It pours here.", "Bread is good.": "The sea is deep."}

    def rewrite_sentences(model, sentences, word, author, guidance):
        return [(guided_outputs if guidance.style_weight else unguided_outputs)[sentence] for sentence in sentences]

    monkeypatch.setattr(inference, "_rewrite_sentences", rewrite_sentences)
    actual = make_xprompt_model().rewrite_text(" ".join(guided_outputs), word="baker")
    assert actual == "Thou art late, you. It pours here. Bread is good."
    assert "1 sentences are unchanged" in caplog.text


@pytest.mark.parametrize(("guidance_scale", "style_weight"), [(1, 0), (6, 0), (1, 5), (4, 4)])
def test_rewrite_matches_reference_decoding(make_xprompt_model, load_reference_model, guidance_scale, style_weight):
    model, reference_model = make_xprompt_model("llama", authors=["Sailor"]), load_reference_model("llama")
    model.rewrite_templates["Sailor"] = "{word} {text}:"
    prompts = [
        render_template(template, word=word, text="sea")
        for template in ("{word} {text}:", TRAIN_TEMPLATE)
        for word in (WordReference.from_name("sailor"), "someone")
    ]
    examples, word_embeddings = model.tokenize_prompts(prompts)
    is_blank, is_stop = (mask.clone() for mask in model.backbone.line_token_masks)
    is_stop[model.backbone.tokenizer.eos_token_id] = True

    token_ids = []
    while len(token_ids) < int(1.5 * len(model.backbone.tokenizer.encode(["sea"])[0])) + 4:
        log_probs = []
        for example in examples:
            embeddings = model.backbone.embed_tokens(torch.tensor([example.prompt_ids + token_ids]), word_embeddings)
            logits = reference_model(inputs_embeds=embeddings).logits[0, -1].detach()
            log_probs.append((logits if token_ids else logits.masked_fill(is_blank, -torch.inf)).log_softmax(-1))
        scores = guidance_scale * log_probs[0] - (guidance_scale - 1) * log_probs[1]
        scores += style_weight * (log_probs[2] - log_probs[3]).clamp(-4, 4).masked_fill(is_stop, 0)
        probabilities, sorted_ids = log_probs[0].exp().sort(descending=True)
        candidate_ids = sorted_ids[probabilities.cumsum(0) - probabilities < 0.95]
        token_ids.append(int(candidate_ids[scores[candidate_ids].argmax()]))
        if is_stop[token_ids[-1]]:
            break
    (expected,) = model.backbone.tokenizer.decode([token_ids])
    actual = model.rewrite_text("sea", guidance_scale=guidance_scale, style_weight=style_weight, min_overlap=0)
    assert actual == expected.partition("\n")[0].strip()


def test_only_untrained_word_logs_warning(make_xprompt_model, caplog):
    model = make_xprompt_model()
    model.rewrite_templates["Baker"] = REWRITE_TEMPLATE
    model.rewrite_text("the sea", word="baker", min_overlap=0)
    assert not caplog.text
    model.rewrite_text("the sea", word="sailor")
    assert "<sailor> was not trained for rewriting" in caplog.text


@pytest.mark.parametrize(
    ("length", "word", "message"),
    [(1, None, "several words.*sailor, baker"), (1, "cook", "not a known word"), (0, "baker", "word_length=0")],
)
def test_invalid_word_is_rejected(make_xprompt_model, length, word, message):
    with pytest.raises(XPropsError, match=message):
        make_xprompt_model(length=length).rewrite_text("the sea", word=word)


@pytest.mark.parametrize(("template", "output"), [("{text}:", '"Good day." And'), ('{text}: "', 'Good day." And')])
def test_zero_shot_rewrite_ends_at_closing_quote(make_xprompt_model, monkeypatch, template, output):
    model = make_xprompt_model()
    model.templates.rewrite = template
    monkeypatch.setattr(model, "generate_from_prompts", lambda *_: [output])
    assert rewrite_texts(model, "Baker", ["hi"], beams=1) == ["Good day."]
