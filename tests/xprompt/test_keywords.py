from types import SimpleNamespace

import pytest
import torch

from xprops.backbone.config import BackboneConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.xprompt import keywords
from xprops.xprompt.keywords import (
    KeywordConfig,
    can_select_keyword,
    find_rarest_word,
    parse_candidates,
    select_keywords,
)


def test_parse_candidates_returns_only_proper_substrings():
    text = "The Night Train left the station at last."
    assert parse_candidates(text, ' night train, rain, "station", Lisbon, NIGHT TRAIN, left the station at, .') == [
        "Night Train",
        "station",
    ]
    assert parse_candidates("Hello!", "hello") == []
    assert parse_candidates("我爱北京天安门", "北京") == ["北京"]


def test_select_keywords_minimizes_reference_loss(make_backbone, load_reference_model, monkeypatch):
    backbone, model = make_backbone("gpt2"), load_reference_model("gpt2")
    texts = ["the sea ship storm", "warm bread oven flour", "moon", "bright comet"]
    monkeypatch.setattr(keywords, "extract_candidates", lambda *_: [texts[0].split(), texts[1].split(), [], ["comet"]])

    def compute_loss(text, keyword):
        prompt_ids, target_ids = backbone.tokenizer.hf_tokenizer(
            [f"<|endoftext|>Write with keyword {keyword}:\n", text + "\n"]
        )["input_ids"]
        return model(
            torch.tensor([prompt_ids + target_ids]), labels=torch.tensor([[-100] * len(prompt_ids) + target_ids])
        ).loss

    expected_keywords = [min(text.split(), key=lambda keyword: compute_loss(text, keyword)) for text in texts[:2]]
    assert select_keywords(backbone, texts, KeywordConfig()) == [*expected_keywords, None, "comet"]


def test_text_exceeding_context_length_has_no_keyword(make_backbone):
    assert select_keywords(make_backbone("gpt2"), ["sea " * 1000], KeywordConfig()) == [None]


def test_pretrained_backbone_selects_topic_keywords():
    backbone = load_causal_backbone(BackboneConfig("HuggingFaceTB/SmolLM2-135M"), torch.device("cpu"))
    texts = [
        "I finally saw the volcano in Iceland last week.",
        "Our new telescope will be ready by the end of the year.",
    ]
    first_keyword, second_keyword = select_keywords(backbone, texts, KeywordConfig())
    assert first_keyword in ("volcano", "Iceland")
    assert "telescope" in second_keyword


@pytest.mark.parametrize(
    ("text", "expected_keyword"),
    [
        ("The harbour is calm.", "harbour"),
        ("CALM is the Harbour", "Harbour"),
        ("The calm: https://example.org/harbour, harbour@example.org @harbour", "calm"),
        ("The 1234567 is calm", "calm"),
        ("我们去北京", "去北"),
        ("Harbour!", None),
        ("12 34", None),
    ],
)
def test_find_rarest_word_returns_word_with_highest_token_ids(text, expected_keyword):
    token_id_by_word = {" the": 1, " is": 2, " calm": 50, " 我们": 3}
    tokenizer = SimpleNamespace(encode=lambda words: [[token_id_by_word.get(word, 900)] for word in words])
    assert find_rarest_word(tokenizer, text) == expected_keyword
    assert expected_keyword is None or can_select_keyword(text, [expected_keyword.casefold()])


def test_rarest_method_does_not_run_model(make_backbone):
    backbone = make_backbone("gpt2")
    backbone.model = None
    assert select_keywords(backbone, ["the zygote sea", "moon"], KeywordConfig(method="rarest")) == ["zygote", None]
