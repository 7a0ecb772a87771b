import pytest
import torch

from xprops.open_ended.quality import FluencyScorer, compute_overlap, compute_repetition, detect_copies

TRAIN_TEXTS = ["We will build the great ships of our proud nation again, believe me.", "Fresh bread at last!", "Thanks"]


def test_repetition_counts_repeated_trigrams_within_each_text():
    assert compute_repetition(["So sad, so sad, so sad!"]) == 0.5
    assert compute_repetition(["one two three four", "one two three four", "", "short"]) == 0


def test_overlap_counts_trigrams_shared_between_texts():
    assert compute_overlap(["make it great today", "Make it great!", "so sad so sad so sad"]) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes: BUILD the great ships, of our proud nation! Soon.", True),
        ("Yes: build the great ships of our proud city.", False),
        ("fresh bread, at last", True),
        ("Thanks", False),
        ("", False),
    ],
)
def test_copy_detection_requires_eight_consecutive_words_or_complete_text(text, expected):
    assert detect_copies([text], TRAIN_TEXTS) == [expected]


def test_perplexity_matches_transformers_loss(make_backbone, load_reference_model):
    backbone = make_backbone("llama")
    scorer = FluencyScorer(backbone, torch.device("cpu"))
    input_ids = torch.tensor([[backbone.bos_token_id, *backbone.tokenizer.encode(TRAIN_TEXTS)[0]]])
    expected = load_reference_model("llama")(input_ids, labels=input_ids).loss.exp()
    assert scorer.compute_perplexity([TRAIN_TEXTS[0], ""]) == pytest.approx(float(expected), rel=1e-4)
    assert scorer.compute_perplexity([""]) is None


def test_text_longer_than_context_is_truncated(make_backbone):
    backbone = make_backbone("gpt2")
    text = "sea " * backbone.max_position_embeddings
    scorer = FluencyScorer(backbone, torch.device("cpu"))
    assert scorer.compute_perplexity([text + "bread"]) == scorer.compute_perplexity([text + "sea"])
