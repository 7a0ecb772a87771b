from pathlib import Path

import pytest

from datamodules.corpus import Corpus
from datamodules.splitting import Splitter, infer_split_from_path, remove_leaks
from xprops.errors import XPropsError
from xprops.records import Example


@pytest.mark.parametrize(
    ("relative_path", "expected_split"),
    [
        ("news_Train.csv.gz", "train"),
        ("val.source", "validation"),
        ("test-00000-of-00001.parquet", "test"),
        ("dev/part1.jsonl", "validation"),
        ("tune/informal", "validation"),
        ("informal.testing", "test"),
        ("fine_tune.jsonl", None),
        ("prompt_tune_train.jsonl", "train"),
        ("latest.csv", None),
        ("train_and_test.csv", None),
        ("test_runs/data.csv", None),
    ],
)
def test_split_is_inferred_from_complete_words_in_path(relative_path, expected_split):
    assert infer_split_from_path(Path(relative_path)) == expected_split


@pytest.mark.parametrize(
    ("input_counts", "expected_counts", "expected_dropped_count"),
    [
        ({None: 100}, [70, 10, 20], 0),
        ({"test": 100}, [70, 10, 20], 0),
        ({"train": 50, None: 50}, [70, 10, 20], 0),
        ({"train": 100, "validation": 3}, [80, 3, 20], 0),
        ({None: 100, "test": 3}, [90, 10, 3], 0),
        ({"train": 100, "test": 3, None: 7}, [90, 10, 3], 7),
    ],
)
def test_existing_splits_are_preserved_and_missing_splits_sampled(
    input_counts, expected_counts, expected_dropped_count
):
    assigned_examples = [
        (split, Example(f"{split} {index}", "x"))
        for split, example_count in input_counts.items()
        for index in range(example_count)
    ]
    corpus = Splitter(0.1, 0.2, seed=0).split(assigned_examples)
    assert [len(examples) for examples in corpus.splits.values()] == expected_counts
    assert corpus.dropped.total() == expected_dropped_count


def test_leaks_are_removed_from_earlier_split():
    texts_by_split = {"train": ["a  b", "c", "d"], "validation": ["c", "e"], "test": ["A b", "e"]}
    corpus = remove_leaks(
        Corpus({split: [Example(text, "x") for text in split_texts] for split, split_texts in texts_by_split.items()})
    )
    sources_by_split = {split: [example.source for example in examples] for split, examples in corpus.splits.items()}
    assert sources_by_split == {"train": ["d"], "validation": ["c"], "test": ["A b", "e"]}
    assert corpus.dropped == {"also in a held-out split": 3}


def test_fraction_above_one_raises():
    with pytest.raises(XPropsError, match="Pass fractions"):
        Splitter(0.05, 20, seed=0)
