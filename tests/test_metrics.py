import math

import pytest
import sacrebleu
import torch
from nltk import wordpunct_tokenize
from rouge_score.rouge_scorer import RougeScorer

from xprops.backbone.base import SequenceScores
from xprops.metrics.aggregation import aggregate_statistics
from xprops.metrics.likelihood import GroupedPerplexity
from xprops.metrics.meteor import compute_meteor_statistics, has_wordnet
from xprops.metrics.segmentation import insert_sentence_breaks, split_words_and_punctuation
from xprops.metrics.text import (
    compute_bleu_statistics,
    compute_chrf_statistics,
    compute_exact_match_statistics,
    compute_rouge_statistics,
    compute_text_metrics,
)
from xprops.records import Example

OUTPUTS = ["the cats sat on the mat today", "a dog barks.\nit runs home"]
REFERENCES = [
    ["the cat sat on the mat", "a cat was sitting on the mat today"],
    ["it ran home.\nthe dog barked", "a dog barks loudly"],
]


def compute_bleu(outputs, references):
    return aggregate_statistics(compute_bleu_statistics(outputs, references))


def compute_rouge(outputs, references):
    return aggregate_statistics(compute_rouge_statistics(outputs, references))


def test_perplexity_is_weighted_by_tokens_overall_and_for_each_group():
    metric = GroupedPerplexity(["a", "b", "absent"])
    metric.update(SequenceScores(torch.tensor([2.0, 30.0]), torch.tensor([1.0, 2.0]), torch.tensor([1, 6])), ["a", "b"])
    metric.update(SequenceScores(torch.tensor([4.0]), torch.tensor([0.0]), torch.tensor([3])), ["a"])
    expected = {
        "ppl": math.exp(3.6),
        "accuracy": 30,
        "ppl/a": math.exp(1.5),
        "accuracy/a": 25,
        "ppl/b": math.exp(5),
        "accuracy/b": 100 / 3,
    }
    assert {name: float(value) for name, value in metric.compute().items()} == pytest.approx(expected)


def test_bleu_equals_sacrebleu_with_variable_reference_counts():
    assert (
        compute_bleu(OUTPUTS, REFERENCES)["bleu"]
        == sacrebleu.corpus_bleu(OUTPUTS, list(zip(*REFERENCES, strict=True))).score
    )
    expected = sacrebleu.corpus_bleu(OUTPUTS, list(zip(REFERENCES[0], REFERENCES[1][:1] * 2, strict=True))).score
    assert compute_bleu(OUTPUTS, [REFERENCES[0], REFERENCES[1][:1]])["bleu"] == expected


def test_chrf_equals_sacrebleu():
    outputs, references = [*OUTPUTS, ""], [*REFERENCES, ["no output", "none"]]
    expected = sacrebleu.corpus_chrf(outputs, list(zip(*references, strict=True))).score
    assert aggregate_statistics(compute_chrf_statistics(outputs, references)) == {"chrf": expected}


def test_task_bleu_uses_tokenizer_of_task_references():
    chinese_text = "我们乘坐今天早上的第一班火车去北京"
    examples = [Example("", chinese_text, task="zh"), Example("", "it's 5 o'clock &amp; time for tea", task="en")]
    output = "it's 5 o'clock & time for coffee"
    metrics, _ = compute_text_metrics(["bleu"], examples, [chinese_text, output])
    assert metrics["bleu/en"] == sacrebleu.corpus_bleu([output], [[examples[1].target]]).score


def test_rouge_equals_rouge_score_and_downloads_nothing(monkeypatch):
    monkeypatch.setattr("nltk.download", lambda *_: pytest.fail("ROUGE tried a download"))
    actual = compute_rouge(OUTPUTS, [references[:1] for references in REFERENCES])
    scorer = RougeScorer(list(actual), use_stemmer=True)
    scores = [scorer.score(references[0], output) for output, references in zip(OUTPUTS, REFERENCES, strict=True)]
    assert actual == pytest.approx({name: 50 * sum(score[name].fmeasure for score in scores) for name in actual})
    assert actual["rougeLsum"] > actual["rougeL"]


@pytest.mark.skipif(not has_wordnet(), reason="WordNet is not installed")
def test_meteor_matches_synonyms():
    statistics = compute_meteor_statistics(["the big auto stopped"], [["the big car stopped"]])
    assert aggregate_statistics(statistics)["meteor"] == pytest.approx(100 * (1 - 0.5 / 4**3))


def test_text_metrics_are_reported_overall_and_per_task():
    german_text, french_text = "das ist ein sehr schönes haus", "nous avons une très belle maison"
    examples = [
        Example("", german_text, task="en-de", languages=("en", "de")),
        Example("", french_text, task="en-fr", languages=("en", "fr")),
    ]
    metrics, statistics = compute_text_metrics(["exact_match", "language"], examples, [german_text + " ", german_text])
    assert statistics == [{"exact_match": [value], "right_language": [value]} for value in (1, 0)]
    assert metrics == {
        f"{name}{suffix}": value
        for suffix, value in (("", 50), ("/en-de", 100), ("/en-fr", 0))
        for name in ("exact_match", "right_language")
    }


SENTENCE_PAIRS = {
    "russian": ("Поезд уходит в девять утра", "Поезд уходит в десять утра"),
    "chinese": ("火车早上九点出发。", "火车早上十点出发。"),
    "japanese": ("でんしゃはくじにでます。", "でんしゃはごじにでます。"),
    "thai": ("รถไฟออกตอนเก้าโมงเช้า", "รถไฟออกตอนสิบโมงเช้า"),
    "khmer": ("រថភ្លើងចេញនៅម៉ោងប្រាំបួន", "រថភ្លើងចេញនៅម៉ោងដប់"),
    "korean": ("기차는 아침 아홉 시에 출발합니다", "기차는 아침 열 시에 출발합니다"),
    "hindi": ("ट्रेन सुबह नौ बजे की है", "ट्रेन सुबह नौ बजे का है"),
    "arabic": ("يغادر القطار في التاسعة صباحا", "يغادر القطار في العاشرة صباحا"),
    "vietnamese": ("Tàu khởi hành lúc chín giờ", "Tàu khởi hành lúc chín giò"),
}


@pytest.mark.parametrize("language", SENTENCE_PAIRS)
def test_identical_output_scores_100_and_similar_output_scores_lower(language):
    reference, similar_output = SENTENCE_PAIRS[language]
    for metric in (compute_bleu, compute_rouge):
        assert all(score == pytest.approx(100) for score in metric([reference], [[reference]]).values())
        assert all(20 < score < 99 for score in metric([similar_output], [[reference]]).values())


def test_non_latin_reference_in_english_corpus_is_scored():
    texts = ["We met at the café near the station on Monday and talked about the weather."] * 20 + ["Доброе утро"]
    assert compute_rouge(texts, [[text] for text in texts])["rouge1"] == pytest.approx(100)


def test_chinese_bleu_equals_sacrebleu_with_zh_tokenizer():
    outputs = ["他说：“火车9点出发”，对吗？", "我们坐G12次列车。", "OK, 3.5"]
    references = ["他说：“火车10点出发”，好吗？", "我们乘坐G12次列车……", "OK, 3.5"]
    expected = sacrebleu.corpus_bleu(outputs, [references], tokenize="zh").score
    assert compute_bleu(outputs, [[reference] for reference in references])["bleu"] == expected


def test_english_with_accents_and_symbols_equals_reference_libraries():
    output = "Dr. Muller's cafe in the U.S. charges £5 for a naive well-known tea"
    reference = "Dr. Müller’s café in the U.S. charges £5½ for naïve_guests — and well-known teas."
    scores = compute_rouge([output], [[reference]])
    expected = RougeScorer(list(scores), use_stemmer=True).score(reference, output)
    assert scores == pytest.approx({name: 100 * score.fmeasure for name, score in expected.items()})
    assert compute_bleu([output], [[reference]])["bleu"] == sacrebleu.corpus_bleu([output], [[reference]]).score
    assert split_words_and_punctuation(reference) == wordpunct_tokenize(reference)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. J. Smith left the U.S. at 3.15 today. ", '"Why now?" ', "Nobody knew."],
        ["the rain stopped . ", "we went out . "],
        ["雨停了。", "我们出门吧！"],
        ["बारिश रुक गई। ", "हम बाहर निकले।"],
    ],
)
def test_rouge_lsum_ignores_sentence_order(sentences):
    reference = "".join(sentences)
    assert insert_sentence_breaks(reference).strip().count("\n") == len(sentences) - 1
    scores = compute_rouge([" ".join(reversed(sentences))], [[reference]])
    assert scores["rougeL"] < scores["rougeLsum"] == pytest.approx(100)


def test_exact_match_ignores_normalization_form_and_spaces_between_unsegmented_characters():
    statistics = compute_exact_match_statistics(["cafe\u0301", "火车 出发", "a b"], [["café"], ["火车出发"], ["ab"]])
    assert aggregate_statistics(statistics) == {"exact_match": pytest.approx(200 / 3)}


def test_meteor_tokens_are_complete_words_or_unsegmented_characters():
    assert split_words_and_punctuation("ट्रेन आई! 火车ไม่") == ["ट्रेन", "आई", "!", "火", "车", "ไ", "ม่"]


def test_output_is_scored_against_every_reference():
    example = Example("Who wrote it?", "an unknown monk", extra_references=("the abbot of the monastery",))
    scores, _ = compute_text_metrics(["exact_match", "bleu", "rouge"], [example], ["the abbot of the monastery"])
    assert scores == pytest.approx(dict.fromkeys(scores, 100))
