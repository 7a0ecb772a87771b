"""A run extracts only the keywords that it depends on, and its records match those of a full extraction."""

from itertools import islice
from random import Random
from types import SimpleNamespace

import pytest

from datamodules import keyword_stage
from datamodules.style import StyleDataModule
from xprops.distributed import map_across_ranks
from xprops.records import Text
from xprops.xprompt.keywords import can_select_keyword, parse_candidates


@pytest.fixture
def extracted_texts(monkeypatch):
    """Mock `select_keywords` to select each text's first word, and return the list of texts that it receives."""
    texts = []

    def mock_select_keywords(backbone, chunk, config):
        texts.extend(chunk)
        return [text.split()[0] for text in chunk]

    monkeypatch.setattr(keyword_stage, "select_keywords", mock_select_keywords)
    monkeypatch.setattr(keyword_stage, "EXTRACTION_CHUNK_SIZE", 8)
    return texts


@pytest.fixture
def make_datamodule(make_backbone, tmp_path):
    rng = Random(0)
    words = [f"{prefix}{index}" for prefix in ("word", "WORD") for index in range(150)]
    texts = [Text(author, " ".join(rng.sample(words, 3))) for author in ("Ann", "Bob") for _ in range(200)]
    model = SimpleNamespace(backbone=make_backbone("gpt2"), count_tokens=lambda records: [(4, 4)] * len(records))

    def build_datamodule(filename):
        datamodule = StyleDataModule(texts, keyword_file=str(tmp_path / filename), min_ood=1, batch_tokens=40)
        datamodule.set_model(model)
        return datamodule

    return build_datamodule


def collect_records(datamodule, step_count, stage="fit"):
    """Return the records of the first `step_count` steps, and those of the held-out splits."""
    datamodule.trainer = SimpleNamespace(
        state=SimpleNamespace(fn=stage),
        max_steps=step_count,
        global_step=0,
        global_rank=0,
        world_size=1,
        accumulate_grad_batches=1,
    )
    datamodule.prepare_records(map_across_ranks)
    batches = [batch.records for batch in islice(datamodule.train_dataloader(), step_count if stage == "fit" else 0)]
    return batches, list(datamodule.get_records("validation")), list(datamodule.get_records("test"))


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_short_run_extracts_fewer_keywords_and_returns_same_records(make_datamodule, extracted_texts, stage):
    reference_datamodule = make_datamodule("all.jsonl")
    reference_datamodule.prepare_records(map_across_ranks)  # extracts every keyword, since no trainer is set
    expected_records = collect_records(reference_datamodule, 4, stage)
    assert len(extracted_texts) == 400
    assert len({text.keyword is None for text in expected_records[2]}) == 2

    extracted_texts.clear()
    for _ in range(2):  # the second run extracts nothing
        assert collect_records(make_datamodule("required.jsonl"), 4, stage) == expected_records
    assert len(set(extracted_texts)) == len(extracted_texts) < 200


def test_longer_fit_with_same_datamodule_extracts_missing_keywords(make_datamodule, extracted_texts):
    datamodule = make_datamodule("keywords.jsonl")
    collect_records(datamodule, 2, "test")
    for step_count in (2, 1000):
        batches, _, _ = collect_records(datamodule, step_count)
        assert all(text.keyword == text.text.split()[0] for batch in batches for text in batch)
    assert len(extracted_texts) == 400


@pytest.mark.parametrize(
    ("text", "keyword"),
    [("The US said", "US"), ("Die Straße ist", "Straße"), ("großfoo bar", "foo"), ("我爱北京", "北京")],
)
def test_can_select_keyword_accepts_every_candidate(text, keyword):
    assert parse_candidates(text, keyword) == [keyword]
    assert can_select_keyword(text, ["other", keyword.casefold()])


def test_can_select_keyword_rejects_substring_of_word():
    assert not can_select_keyword("She said because", ["ai", "us"])
