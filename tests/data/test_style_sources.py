"""Path objects and in-memory data as the `path` of the style DataModules."""

import datasets
import pytest

from datamodules.caching import corpus_cache
from datamodules.corpus import SPLITS
from datamodules.style import StyleDataModule
from datamodules.transfer import TransferDataModule
from tests.helpers.tiny_models import write_table
from xprops.errors import XPropsError
from xprops.records import RewritePair, Text

TEXT_RECORDS = [
    {"author": author, "text": f"{author} says {index}"} for author in ("Ida", "007") for index in range(20)
]
PAIR_RECORDS = [{"rude": f"go {index}", "polite": f"please go {index}"} for index in range(40)]
SOURCE_TYPES = ["path", "dataset", "dataset_dict", "dicts"]


def build_source(source_type, records, directory):
    match source_type:
        case "path":
            return write_table(directory / "corpus.csv", list(records[0]), [record.values() for record in records])
        case "dataset":
            return datasets.Dataset.from_list(records)
        case "dataset_dict":
            return datasets.DatasetDict(train=datasets.Dataset.from_list(records))
        case "texts":
            return [Text(**record) for record in records]
    return records


@pytest.mark.parametrize("source_type", [*SOURCE_TYPES, "texts"])
def test_style_source_matches_csv_file(tmp_path, source_type):
    expected_datamodule = StyleDataModule(str(build_source("path", TEXT_RECORDS, tmp_path)))
    datamodule = StyleDataModule(build_source(source_type, TEXT_RECORDS, tmp_path))
    assert datamodule.build_preview()["groups"] == {"007": 20, "Ida": 20}
    assert datamodule.hashes == expected_datamodule.hashes


@pytest.mark.parametrize("source_type", SOURCE_TYPES)
def test_transfer_source_matches_csv_file(tmp_path, source_type):
    expected_datamodule = TransferDataModule(str(build_source("path", PAIR_RECORDS, tmp_path)), "rude", "polite")
    datamodule = TransferDataModule(build_source(source_type, PAIR_RECORDS, tmp_path), "rude", "polite")
    assert datamodule.build_preview()["examples"] == 40
    assert datamodule.hashes == expected_datamodule.hashes


def test_style_merges_dataset_dict_splits():
    source = datasets.DatasetDict(
        train=datasets.Dataset.from_list(TEXT_RECORDS[:30]), test=datasets.Dataset.from_list(TEXT_RECORDS[30:])
    )
    assert StyleDataModule(source).hashes == StyleDataModule(TEXT_RECORDS).hashes


def test_transfer_preserves_dataset_dict_splits():
    source = datasets.DatasetDict(
        {split: datasets.Dataset.from_list([record]) for split, record in zip(SPLITS, PAIR_RECORDS, strict=False)}
    )
    expected = {split: [RewritePair(f"go {index}", (f"please go {index}",))] for index, split in enumerate(SPLITS)}
    assert TransferDataModule(source, "rude", "polite").rewrites == expected


def test_style_records_without_author_raise():
    with pytest.raises(XPropsError, match="has no author column; found text"):
        StyleDataModule([{"text": "Hello."}]).read()


def test_transfer_texts_without_pairs_raise():
    with pytest.raises(XPropsError, match="has no rude or polite column"):
        TransferDataModule([Text("polite", "Hello.")], "rude", "polite").read()


@pytest.mark.parametrize(("source_type", "is_cached"), [("path", True), ("dataset", False), ("dicts", False)])
def test_only_files_are_cached(tmp_path, monkeypatch, source_type, is_cached):
    monkeypatch.setenv("XPROPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus_cache, "MIN_CACHED_BYTES", 0)
    StyleDataModule(build_source(source_type, TEXT_RECORDS, tmp_path)).validate_corpus()
    assert any((tmp_path / "cache").rglob("*")) == is_cached
