import json
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.corpus import SPLITS, split_by_key
from datamodules.style import StyleDataModule
from datamodules.transfer import TransferDataModule
from tests.helpers.tiny_models import write_table
from xprops.distributed import map_across_ranks
from xprops.errors import XPropsError


@pytest.fixture
def corpus_path(tmp_path):
    rows = [
        (author, f"{author} says {index}")
        for author, text_count in (("Sailor", 200), ("Baker", 40), ("Rare", 2))
        for index in range(text_count)
    ]
    rows += [("BAKER", "sailor SAYS 7!"), ("Baker", "RT @sailor: ahoy"), ("Baker", "long " * 200)]
    return str(write_table(tmp_path / "tweets.csv", ["author", "text"], rows))


def test_each_author_is_split_90_5_5_and_dropped_records_are_counted(corpus_path):
    datamodule = StyleDataModule(corpus_path)
    assert [Counter(text.author for text in datamodule.splits[split]) for split in SPLITS] == [
        {"Sailor": 180, "Baker": 36},
        *[{"Sailor": 10, "Baker": 2}] * 2,
    ]
    preview = datamodule.build_preview()
    assert (preview["examples"], preview["groups"]) == (240, {"Baker": 40, "Sailor": 200})
    assert preview["notes"] == ["Excluded authors with fewer than 3 texts: Rare."]
    assert preview["dropped"] == {"retweet": 1, "over max_characters": 1, "duplicate": 1, "author under min_texts": 2}


def test_splits_depend_on_split_seed_and_max_train_preserves_test_split(corpus_path):
    hashes = StyleDataModule(corpus_path).hashes
    assert StyleDataModule(corpus_path, split_seed=1).hashes["test"] != hashes["test"]
    small_datamodule, large_datamodule = (StyleDataModule(corpus_path, max_train=max_train) for max_train in (5, 20))
    assert small_datamodule.hashes["test"] == hashes["test"]
    assert small_datamodule.hashes["data"] != hashes["data"]
    assert set(small_datamodule.splits["train"]) < set(large_datamodule.splits["train"])
    assert small_datamodule.build_preview()["dropped"]["over max_train"] == 206


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("abc", max_size=3), max_size=60), st.integers(0, 5))
def test_split_by_key_is_complete_disjoint_and_order_independent(items, seed):
    splits, reversed_splits = (
        split_by_key(ordered_items, {"validation": 0.1, "test": 0.2}, key=str, seed=seed)
        for ordered_items in (items, items[::-1])
    )
    assert sorted(item for split_items in splits.values() for item in split_items) == sorted(items)
    assert sum(len(set(split_items)) for split_items in splits.values()) == len(set(items))
    assert {split_name: set(split_items) for split_name, split_items in splits.items()} == {
        split_name: set(split_items) for split_name, split_items in reversed_splits.items()
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"authors": ["Pirate"]}, "has no author Pirate; it has Sailor, Baker, Rare"),
        ({"authors": ["rare"]}, "rare has 2 usable texts .* Add texts: each"),
        ({"max_characters": 1, "authors": ["Baker"], "min_texts": 9}, "Add texts: each"),
        ({"min_texts": 500}, "No author .* has min_texts=500 usable texts. Add texts, or lower --data.min_texts"),
        ({"max_test": 0}, "The test split is empty"),
    ],
)
def test_invalid_options_raise_before_model_loading(corpus_path, options, message):
    with pytest.raises(XPropsError, match=message):
        StyleDataModule(corpus_path, **options).validate_corpus()


@pytest.mark.parametrize(("min_ood", "expected_keywords"), [(1, {"Fresh", "bread"}), (11, set())])
def test_ood_keywords_exclude_same_author_training_keywords(
    corpus_path, tmp_path, make_backbone, min_ood, expected_keywords
):
    keyword_path = tmp_path / "keywords.jsonl"
    datamodule = StyleDataModule(corpus_path, keyword_file=str(keyword_path), min_ood=min_ood)
    keyword_by_text = {
        text.text: "Sea" if text.author == "Sailor" else "bread"
        for split in SPLITS
        for text in datamodule.splits[split]
    }
    sailor_texts = [text.text for text in datamodule.splits["test"] if text.author == "Sailor"]
    keyword_by_text |= dict(zip(sailor_texts, ["Fresh", "bread", "SEA", None], strict=False))
    keyword_path.write_text(
        "".join(json.dumps({"text": text, "keyword": keyword}) + "\n" for text, keyword in keyword_by_text.items())
    )
    datamodule.set_model(SimpleNamespace(backbone=make_backbone("gpt2")))
    datamodule.prepare_records(map_across_ranks)
    assert {text.keyword for text in datamodule.get_records("test")} - {None} == expected_keywords
    assert all(text.keyword for text in datamodule.get_records("train"))


def test_transfer_trains_on_target_style_with_disjoint_splits(tmp_path):
    rows = [(f"rude {index}", f"kind {index}", f"gentle {index % 30}") for index in range(100)]
    datamodule = TransferDataModule(
        str(write_table(tmp_path / "pairs.csv", ["rude", "polite1", "polite2"], rows)), "rude", "polite"
    )
    assert all(text.author == "polite" and text.text.startswith("kind") for text in datamodule.splits["train"])
    text_sets = [
        {text for pair in datamodule.rewrites[split] for text in (pair.source, *pair.references)} for split in SPLITS
    ]
    assert sum(map(len, text_sets)) == len(set.union(*text_sets))
    preview = datamodule.build_preview()
    assert preview["examples"] + sum(preview["dropped"].values()) == 100


def test_transfer_test_hash_depends_on_sources(tmp_path):
    def compute_test_hash(source_prefix):
        for split in SPLITS:
            rows = [(f"{source_prefix} {split} {index}", f"kind {split} {index}") for index in range(5)]
            write_table(tmp_path / f"{split}.csv", ["rude", "polite"], rows)
        return TransferDataModule(str(tmp_path), "rude", "polite").hashes["test"]

    assert compute_test_hash("rude") == compute_test_hash("rude") != compute_test_hash("curt")
