import pytest

from datamodules.readers import articles
from datamodules.readers.tables import Table
from datamodules.topic_cnndm import TopicCnnDmDataModule

STORY = "OSLO (CNN) -- On Monday a ferry left Port Elm. It passed Cape Ash, then lost Port Elm and Cape Ash in fog."
HIGHLIGHTS = ["Ferry leaves Port Elm on Monday", "Fog hides Cape Ash", "Port Elm stays open"]
TARGET_BY_TOPIC = {
    "Port Elm": "Ferry leaves Port Elm on Monday. Port Elm stays open.",
    "Cape Ash": "Fog hides Cape Ash.",
}


def list_examples(corpus):
    return [example for split in corpus.splits.values() for example in split]


def test_published_files_provide_topic_condition(tmp_path):
    sources_by_split = {
        "train": ["tides [SUBTOPIC] (CNN) High.", "gales [SUBTOPIC] Strong."],
        "val": ["fog [SUBTOPIC] Thick."],
    }
    sources_by_split["test"] = ["rain [SUBTOPIC] Strong.", "No mark."]
    for split, lines in sources_by_split.items():
        (tmp_path / f"{split}.source").write_text("\n".join(lines))
        (tmp_path / f"{split}.target").write_text("\n".join(f"{split} {index}" for index in range(len(lines))))
    corpus = TopicCnnDmDataModule(str(tmp_path)).read()
    assert [(example.conditions["topic"], example.source, example.target) for example in list_examples(corpus)] == [
        ("tides", "(CNN) High.", "train 0"),
        ("fog", "Thick.", "val 0"),
        ("rain", "Strong.", "test 0"),
    ]
    assert [example.conditions.get("outlet") for example in list_examples(corpus)] == ["CNN", None, None]
    assert corpus.dropped == {"no topic": 1, "also in a held-out split": 1}
    assert not corpus.notes


def test_constructed_target_contains_only_topic_highlights(tmp_path):
    (tmp_path / "a.story").write_text("\n\n@highlight\n\n".join([STORY, *HIGHLIGHTS]), newline="\r\n")
    (tmp_path / "b.story").write_text("@highlight\n\nNo article")
    (tmp_path / "c.story").write_text("It rained.\n\n@highlight\n\nIt rained")
    corpora = [TopicCnnDmDataModule(str(tmp_path), split_seed=seed).read() for seed in range(8)]
    assert {
        example.conditions["topic"]: example.target for corpus in corpora for example in list_examples(corpus)
    } == TARGET_BY_TOPIC
    assert [example.source for example in list_examples(corpora[0])] == [STORY]
    assert corpora[0].dropped == {"no article text": 1, "no topic": 1}
    assert "not comparable" in corpora[0].notes[-1]


def test_hub_dataset_splits_are_preserved(monkeypatch):
    def mock_read_hub_dataset(name, config):
        assert (name, config) == ("abisee/cnn_dailymail", "3.0.0")
        summary = "\n".join(f"{highlight} ." for highlight in HIGHLIGHTS)
        splits = ("train", "validation", "test")
        return {split: Table(name, ["article", "highlights"], [[f"{STORY} {split}", summary]]) for split in splits}

    monkeypatch.setattr(articles, "read_hub_dataset", mock_read_hub_dataset)
    for split, (example,) in TopicCnnDmDataModule().read().splits.items():
        assert example.source.endswith(split)
        assert example.target == TARGET_BY_TOPIC[example.conditions["topic"]]


@pytest.mark.parametrize(
    ("file_name", "article_count"), [("train_sample.csv", 100), ("cnn_train_articles.json.gz", 1_000)]
)
def test_cnndm_sample_topic_coverage_exceeds_95_percent(shared_data, file_name, article_count):
    corpus = TopicCnnDmDataModule(str(shared_data / "cnn_dailymail" / file_name)).read()
    assert len(list_examples(corpus)) + corpus.dropped.total() == article_count
    assert len(list_examples(corpus)) > 0.95 * article_count
    assert all(
        example.conditions["topic"] in example.source and example.conditions["topic"] in example.target
        for example in list_examples(corpus)
    )
