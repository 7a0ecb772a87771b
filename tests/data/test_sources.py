"""In-memory data and `os.PathLike` values as a DataModule's `path`."""

from pathlib import Path

import datasets
import pytest
from jsonargparse import ArgumentParser

from datamodules.downloads import list_data_downloads
from datamodules.readers.sources import normalize_data_source, normalize_path
from datamodules.readers.split_tables import read_split_tables
from datamodules.tables import TableDataModule, TaskSpec
from datamodules.topic_cnndm import TopicCnnDmDataModule
from datamodules.xsum import XSumDataModule
from xprops.errors import XPropsError
from xprops.records import Example, Text
from xprops.storage import format_jsonl

ARTICLES = [{"document": f"It rained in Leeds {index}.", "summary": f"Rain in Leeds {index}."} for index in range(40)]
DATAMODULE_CLASSES = [TableDataModule, XSumDataModule, TopicCnnDmDataModule]


def read_rows_by_split(source):
    tables, _ = read_split_tables(normalize_data_source(source), expected_columns=(), encoding=None)
    return {split: [dict(zip(table.columns, row, strict=True)) for row in table.rows] for split, table in tables}


def test_in_memory_sources_convert_to_tables():
    rows = [{"author": "ann", "text": "007"}]
    dataset = datasets.Dataset.from_list(rows)
    for source in (rows, dataset, dataset.with_format("numpy"), [Text("ann", "007")]):
        assert read_rows_by_split(source) == {None: rows}
    assert read_rows_by_split(datasets.DatasetDict(train=dataset, dev=dataset)) == {"train": rows, "validation": rows}
    assert read_rows_by_split({"test": [Example("a", "b", {"topic": "c"})], "train": []}) == {
        "test": [{"topic": "c", "source": "a", "target": "b"}]
    }


def test_path_objects_convert_to_strings():
    assert normalize_data_source(Path("a/b.csv")) == normalize_path(Path("a/b.csv")) == "a/b.csv"
    with pytest.raises(XPropsError, match=r"topics must be a str or an os\.PathLike, got list"):
        normalize_path([], "topics")


@pytest.mark.parametrize(
    ("source", "message"), [([], "has 0 records"), (3, "got int"), (["text"], "record 1"), ({"text": "a"}, "got str")]
)
def test_invalid_in_memory_source_raises(source, message):
    with pytest.raises(XPropsError, match=message):
        read_rows_by_split(source)


@pytest.mark.parametrize("datamodule_class", DATAMODULE_CLASSES)
def test_in_memory_records_match_file(tmp_path, datamodule_class):
    path = tmp_path / "news.jsonl"
    path.write_text(format_jsonl(ARTICLES))
    expected = datamodule_class(path).splits
    assert [len(examples) for examples in expected.values()] == [36, 2, 2]
    examples = [Example(row["document"], row["summary"]) for row in ARTICLES]
    for source in (ARTICLES, datasets.Dataset.from_list(ARTICLES), examples):
        datamodule = datamodule_class(source)
        assert datamodule.splits == expected
        assert list_data_downloads(datamodule) == []


@pytest.mark.parametrize("datamodule_class", DATAMODULE_CLASSES)
def test_dataset_dict_splits_are_preserved(datamodule_class):
    rows_by_split = {"train": ARTICLES[:30], "validation": ARTICLES[30:33], "test": ARTICLES[33:]}
    source = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in rows_by_split.items()})
    for split, examples in datamodule_class(source).splits.items():
        assert [example.source for example in examples] == [row["document"] for row in rows_by_split[split]]


def test_example_records_preserve_all_fields():
    complete_example = Example("a", "b", {"instruction": "Copy", "tone": "dry"}, "copy", ("en", "fr"), ("c",))
    source = {"train": [complete_example], "dev": [Example("d", "e")], "test": [Example("f", "g"), Example("h", "")]}
    corpus = TableDataModule(source, instruction="Edit").read()
    assert corpus.splits["train"] == [complete_example]
    assert corpus.splits["validation"] == [Example("d", "e", {"instruction": "Edit"})]
    assert corpus.dropped == {"no target": 1}
    assert TableDataModule(tasks=[TaskSpec("renamed", source)]).splits["train"][0].task == "renamed"


def test_mixed_record_types_raise():
    with pytest.raises(XPropsError, match="mixes Example records"):
        TableDataModule([Example("a", "b"), {"source": "c", "target": "d"}]).read()


@pytest.mark.parametrize("datamodule_class", DATAMODULE_CLASSES)
def test_command_line_path_is_parsed_as_string(datamodule_class):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(datamodule_class, "data")
    assert parser.parse_args(["--data.path=[ab]"]).data.path == "[ab]"
