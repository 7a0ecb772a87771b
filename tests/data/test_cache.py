"""The corpus cache: equality with an uncached read, invalidation, eviction and corruption."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch

from commands.runs import leakage
from datamodules import keyword_stage
from datamodules.base import CorpusDataModule
from datamodules.caching import corpus_cache, dependencies, store
from datamodules.caching.keyword_files import KeywordFile
from datamodules.corpus import SPLITS
from datamodules.europarl import EuroparlDataModule
from datamodules.readers.task_tables import TaskSpec
from datamodules.readers.xsum import SPLIT_FILE, URL_FILE
from datamodules.scan import ScanDataModule
from datamodules.style import StyleDataModule
from datamodules.support_tasks import SupportTasksDataModule
from datamodules.tables import TableDataModule
from datamodules.text_hashes import hash_text
from datamodules.topic_cnndm import TopicCnnDmDataModule
from datamodules.xsum import XSumDataModule
from tests.helpers.tiny_models import make_author_rows, make_task_rows, write_table
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.baselines.full_tuning import FullTuning
from xprops.distributed import map_across_ranks
from xprops.errors import XPropsError
from xprops.props.generator import Props
from xprops.props.model import AdaptedModel
from xprops.storage import format_jsonl

ARTICLE_IDS = [str(1_000_000 + index) for index in range(40)]
ARTICLES = [
    {"id": article_id, "document": f"It rained in Leeds {article_id}.", "summary": f"Rain in Leeds {article_id}."}
    for article_id in ARTICLE_IDS
]
URL_LIST = "".join(f"http://www.bbc.co.uk/news/world-{article_id}\n" for article_id in ARTICLE_IDS)


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def replace_in_file(path, old_text, new_text):
    """Replace `old_text` with `new_text` of equal length in `path`, and restore the file's mtime."""
    original_stat = Path(path).stat()
    while Path(path).stat().st_ctime_ns == original_stat.st_ctime_ns:  # Repeat until ctime advances.
        Path(path).write_bytes(Path(path).read_bytes().replace(old_text.encode(), new_text.encode()))
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def list_cache_entries():
    return sorted(Path("cache/corpora").glob("*"))


def snapshot_corpus(datamodule):
    return (
        datamodule.splits,
        datamodule.hashes,
        json.dumps(datamodule.build_preview()),
        [record.identity_key for record in datamodule.splits["train"]],
    )


def disable_cache(datamodule):
    datamodule.cache = corpus_cache.CorpusCache(None)
    return datamodule


@pytest.fixture(autouse=True)
def corpus_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XPROPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus_cache, "MIN_CACHED_BYTES", 1)
    monkeypatch.setattr(corpus_cache, "RECORDS_PER_CHUNK", 16)
    monkeypatch.setattr(corpus_cache, "get_code_hash", lambda: "original")
    Path("authors").mkdir()
    write_table(Path("authors/all.csv"), ["author", "text"], make_author_rows())
    write_table(Path("tasks.csv"), ["source", "target", "instruction"], make_task_rows())
    write_file(
        "unicode_edge_cases.jsonl",
        "".join(
            json.dumps({"source": f"\ud800\0é{article_id}", "target": "\u2028a"}) + "\n" for article_id in ARTICLE_IDS
        ),
    )
    write_file("news/xsum/all.jsonl", format_jsonl(ARTICLES))
    write_file("pair/a_articles.json", json.dumps({row["id"]: row["document"] for row in ARTICLES}))
    write_file("pair/a_summaries.json", json.dumps({row["id"]: row["summary"] for row in ARTICLES}))
    write_file("urls.txt", URL_LIST)
    write_file(
        "x/tweets.js",
        "window.YTD.tweets.part0 = " + json.dumps([{"full_text": f"Note {article_id}"} for article_id in ARTICLE_IDS]),
    )
    for language in ("en", "fr"):
        write_file(f"parallel/talks.{language}", "".join(f"{language} {article_id}\n" for article_id in ARTICLE_IDS))


@pytest.fixture
def read_calls(monkeypatch):
    """A list with one item per uncached corpus read."""
    original_read, recorded_calls = CorpusDataModule._read_and_subsample, []
    monkeypatch.setattr(
        CorpusDataModule,
        "_read_and_subsample",
        lambda datamodule: recorded_calls.append(datamodule) or original_read(datamodule),
    )
    return recorded_calls


@pytest.mark.parametrize(
    "build_datamodule",
    [
        lambda: StyleDataModule("authors", max_train=9, top_authors=2),
        lambda: TableDataModule("unicode_edge_cases.jsonl"),
        lambda: TableDataModule("tasks.csv", condition_columns=["instruction"], tasks=[TaskSpec("a"), TaskSpec("b")]),
        lambda: XSumDataModule("news/xsum", urls="urls.txt"),
        lambda: TopicCnnDmDataModule("news/xsum"),
        lambda: SupportTasksDataModule("news/xsum", paraphrases="tasks.csv"),
        lambda: EuroparlDataModule("parallel", ["fr-en", "en-fr"], held_out=["fr-en"]),
    ],
)
def test_second_read_hits_cache_and_matches_first_read(build_datamodule, read_calls):
    assert snapshot_corpus(build_datamodule()) == snapshot_corpus(build_datamodule())
    assert len(read_calls) == 1


@pytest.mark.parametrize("mtime_resolution_seconds", [0, 60], ids=["stat_signature", "content_hash"])
@pytest.mark.parametrize(
    ("build_datamodule", "modify_files"),
    [
        (lambda: StyleDataModule("authors/all.csv"), lambda: replace_in_file("authors/all.csv", "sea", "sky")),
        (lambda: StyleDataModule("authors"), lambda: write_file("authors/more/ann.txt", "One\nTwo\nThree\n")),
        (lambda: StyleDataModule("authors/*"), lambda: write_file("authors/ann.txt", "One\nTwo\nThree\n")),
        (lambda: StyleDataModule("x/tweets.js"), lambda: write_file("x/account.js", 'a = [{"username": "ann"}]')),
        (lambda: XSumDataModule("news/xsum"), lambda: write_file(f"news/{URL_FILE}", URL_LIST)),
        (
            lambda: XSumDataModule("news/xsum/all.jsonl"),
            lambda: write_file(
                f"news/{SPLIT_FILE}", json.dumps({"train": ARTICLE_IDS[9:], "validation": [], "test": ARTICLE_IDS[:9]})
            ),
        ),
        (lambda: XSumDataModule("news/xsum", urls="urls.txt"), lambda: replace_in_file("urls.txt", "world", "wales")),
        (
            lambda: XSumDataModule("pair/a_articles.json"),
            lambda: replace_in_file("pair/a_summaries.json", "Rain", "Snow"),
        ),
        (
            lambda: SupportTasksDataModule("news/xsum", paraphrases="tasks.csv"),
            lambda: replace_in_file("tasks.csv", "sky", "sun"),
        ),
    ],
)
def test_changed_dependency_replaces_entry(build_datamodule, modify_files, mtime_resolution_seconds, monkeypatch):
    monkeypatch.setattr(dependencies, "MTIME_RESOLUTION_SECONDS", mtime_resolution_seconds)
    original_snapshot = snapshot_corpus(build_datamodule())
    modify_files()
    assert (
        original_snapshot != snapshot_corpus(build_datamodule()) == snapshot_corpus(disable_cache(build_datamodule()))
    )
    assert len(list_cache_entries()) == 1


@pytest.mark.parametrize(
    ("modify_files", "message"),
    [
        (lambda: write_file("pair/a_highlights.json", "{}"), "exactly one paired file"),
        (Path("pair/a_articles.json").unlink, "does not exist"),
    ],
)
def test_invalidated_input_raises_reader_error(modify_files, message):
    XSumDataModule("pair/a_articles.json").validate_corpus()
    modify_files()
    with pytest.raises(XPropsError, match=message):
        XSumDataModule("pair/a_articles.json").validate_corpus()


def test_key_includes_reader_options_and_excludes_batch_options(read_calls):
    datamodule_builders = [
        *(
            lambda options=options: StyleDataModule("authors", **options)
            for options in ({}, {"split_seed": 1}, {"max_characters": 30})
        ),
        *(
            lambda options=options: StyleDataModule("authors", **options)
            for options in ({"max_test": 1}, {"format": "lines"})
        ),
        *(
            lambda directions=directions: EuroparlDataModule("parallel", directions)
            for directions in (["en-fr", "fr-en"], ["fr-en", "en-fr"])
        ),
        *(lambda urls=urls: SupportTasksDataModule("news/xsum", shots=5, urls=urls) for urls in (None, "urls.txt")),
    ]
    assert len({build_datamodule().hashes["data"] for build_datamodule in datamodule_builders}) == len(
        datamodule_builders
    )
    StyleDataModule("authors", batch_tokens=7, ood=False, keywords=None).validate_corpus()
    assert len(read_calls) == len(datamodule_builders)


@pytest.mark.parametrize(("code_hash", "expected_read_count"), [("upgraded", 2), (None, 3)])
def test_code_change_invalidates_entry(code_hash, expected_read_count, read_calls, monkeypatch):
    StyleDataModule("authors").validate_corpus()
    monkeypatch.setattr(corpus_cache, "get_code_hash", lambda: code_hash)
    for _ in range(2):
        StyleDataModule("authors").validate_corpus()
    assert len(read_calls) == expected_read_count


def test_code_hash_tracks_source_and_is_none_after_edit_since_import(monkeypatch):
    for package in ("datamodules", "xprops"):
        monkeypatch.setattr(corpus_cache, package, SimpleNamespace(__file__="package/__init__.py"))
    monkeypatch.setattr(corpus_cache, "IMPORT_TIME", 100)
    code_hashes = []
    for source, mtime in (("a = 1", 50), ("a = 2", 50), ("a = 2", 150)):
        write_file("package/__init__.py", source)
        os.utime("package/__init__.py", (mtime, mtime))
        code_hashes.append(corpus_cache.compute_code_hash())
    original_hash, upgraded_hash, hash_after_edit = code_hashes
    assert original_hash and upgraded_hash and original_hash != upgraded_hash
    assert hash_after_edit is None


def test_subclass_pipe_and_small_corpus_are_not_cached(monkeypatch):
    class CustomDataModule(StyleDataModule):
        pass

    CustomDataModule("authors").validate_corpus()
    os.mkfifo("pipe.csv")
    Thread(target=write_file, args=("pipe.csv", Path("tasks.csv").read_text()), daemon=True).start()
    TableDataModule("tasks.csv", tasks=[TaskSpec("file"), TaskSpec("pipe", "pipe.csv")]).validate_corpus()
    monkeypatch.setattr(corpus_cache, "MIN_CACHED_BYTES", 10**6)
    StyleDataModule("authors").validate_corpus()
    assert not list_cache_entries()


def test_hub_entry_is_invalidated_by_new_revision_or_local_path(read_calls, monkeypatch):
    def publish_revision(revision, rows):
        datasets.Dataset.from_list(rows).save_to_disk(revision)
        monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": datasets.load_from_disk(revision)})

    def count_examples():
        return TopicCnnDmDataModule("owner/news").build_preview()["examples"]

    publish_revision("first", ARTICLES)
    assert (count_examples(), count_examples(), len(read_calls)) == (40, 40, 1)
    publish_revision("second", ARTICLES[:30])
    assert count_examples() == 30
    write_file("owner/news/all.jsonl", format_jsonl(ARTICLES[:20]))
    assert count_examples() == 20


def test_cache_hit_logs_reader_warnings(read_calls, monkeypatch):
    warnings = []
    monkeypatch.setattr(dependencies.log, "warning", lambda _, message: warnings.append(message))
    write_file("authors/photo.png", "")
    for _ in range(2):
        StyleDataModule("authors").validate_corpus()
    assert (warnings, len(read_calls)) == (["Not read from authors: photo.png"] * 2, 1)


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda _: b"", lambda content: content[:-30], lambda content: content.replace(b"storm", b"stork")],
)
def test_corrupt_entry_is_rebuilt(corrupt_content, read_calls):
    expected = snapshot_corpus(StyleDataModule("authors"))
    (entry_path,) = list_cache_entries()
    entry_path.write_bytes(corrupt_content(entry_path.read_bytes()))
    assert snapshot_corpus(StyleDataModule("authors")) == snapshot_corpus(StyleDataModule("authors")) == expected
    assert len(read_calls) == 2


def test_unwritable_cache_falls_back_to_reading():
    write_file("cache", "not a directory")
    assert snapshot_corpus(StyleDataModule("authors")) == snapshot_corpus(disable_cache(StyleDataModule("authors")))


def test_concurrent_readers_create_one_entry_in_owner_only_directory():
    with ThreadPoolExecutor(4) as pool:
        snapshots = list(pool.map(lambda _: snapshot_corpus(StyleDataModule("authors")), range(12)))
    assert snapshots == [snapshot_corpus(disable_cache(StyleDataModule("authors")))] * 12
    (entry_path,) = list_cache_entries()
    assert stat.S_IMODE(entry_path.parent.stat().st_mode) == 0o700


def test_full_cache_evicts_least_recently_used_entry(read_calls, monkeypatch):
    for seed in (0, 1):
        StyleDataModule("authors", split_seed=seed).validate_corpus()
    monkeypatch.setattr(store, "MAX_BYTES", 1.2 * sum(entry_path.stat().st_size for entry_path in list_cache_entries()))
    for entry_path in list_cache_entries():
        os.utime(entry_path, (0, 0))
    for seed in (0, 2, 0, 2):
        StyleDataModule("authors", split_seed=seed).validate_corpus()
    assert (len(list_cache_entries()), len(read_calls)) == (2, 3)


def test_token_count_key_covers_tokenizer_method_limit_and_corpus(tiny_model_path, monkeypatch):
    class CustomMethod(Props):
        pass

    original_count_tokens, count_calls = AdaptedModel.count_tokens, []
    monkeypatch.setattr(
        AdaptedModel, "count_tokens", lambda *args: count_calls.append(1) or original_count_tokens(*args)
    )

    def is_cache_miss(family="bart", method=Props, max_source_tokens=64, split="train"):
        backbone_config = BackboneConfig(tiny_model_path(family), dtype="float32")
        model = AdaptedModel(
            backbone_config, torch.device("cpu"), method(), {}, DecodingConfig(), max_source_tokens, 64
        )
        datamodule = TableDataModule("tasks.csv", condition_columns=["instruction"])
        datamodule.set_model(model)
        count_calls.clear()
        assert datamodule.get_token_counts(split).tolist() == list(
            map(list, original_count_tokens(model, datamodule.splits[split]))
        )
        return bool(count_calls)

    variants = [{}, {"family": "mbart"}, {"method": FullTuning}, {"max_source_tokens": 2}, {"split": "test"}]
    assert [is_cache_miss(**variant) for variant in variants * 2] == [True] * 5 + [False] * 5
    assert [is_cache_miss(method=CustomMethod) for _ in range(2)] == [True, True]
    replace_in_file("tasks.csv", "sky", "zqx")
    assert is_cache_miss()


def test_training_hashes_are_cached_until_corpus_changes(monkeypatch):
    original_hash_split, hash_calls = leakage.hash_training_split, []
    monkeypatch.setattr(
        leakage,
        "hash_training_split",
        lambda *args, **kwargs: hash_calls.append(1) or original_hash_split(*args, **kwargs),
    )

    def save_and_verify_hashes():
        datamodule = TableDataModule("tasks.csv", condition_columns=["instruction"])
        leakage.save_training_hashes(SimpleNamespace(path=Path()), datamodule)
        expected_hashes = {hash_text(example.source) for example in datamodule.splits["train"]}
        assert np.load("training_hashes.npy").tolist() == sorted(expected_hashes)

    save_and_verify_hashes()
    save_and_verify_hashes()
    assert len(hash_calls) == 1
    replace_in_file("tasks.csv", "sky", "zqx")
    save_and_verify_hashes()
    assert len(hash_calls) == 2


def test_keyword_file_change_invalidates_cached_keywords(make_backbone, monkeypatch):
    original_parse, parse_calls = KeywordFile.parse, []
    monkeypatch.setattr(KeywordFile, "parse", lambda *args: parse_calls.append(1) or original_parse(*args))
    monkeypatch.setattr(keyword_stage, "select_keywords", lambda _, texts, config: [text[:9] for text in texts])
    model = SimpleNamespace(backbone=make_backbone("gpt2"))

    def prepare_records(configure_datamodule=lambda datamodule: datamodule, **options):
        datamodule = configure_datamodule(
            StyleDataModule("authors", keyword_file="keywords.jsonl", min_ood=1, **options)
        )
        datamodule.set_model(model)
        datamodule.prepare_records(map_across_ranks)
        return [list(datamodule.get_records(split)) for split in SPLITS]

    assert all(text.keyword == text.text[:9] for text in prepare_records(ood=False)[0])
    initial_records = prepare_records()
    parse_calls.clear()
    assert prepare_records() == initial_records
    assert not parse_calls
    replace_in_file("keywords.jsonl", '"keyword": "s', '"keyword": "S')
    assert initial_records != prepare_records() == prepare_records(disable_cache)


def test_exception_in_build_callback_is_not_a_cache_miss():
    store.save_entry("entry", "1", [{}])
    with pytest.raises(KeyError, match="absent"):
        store.load_entry("entry", "1", lambda chunks: next(chunks)["absent"])


def test_in_memory_data_is_not_cached():
    rows = [{"source": row["document"], "target": row["summary"]} for row in ARTICLES]
    TableDataModule(rows).validate_corpus()
    TableDataModule(tasks=[TaskSpec("file", "tasks.csv"), TaskSpec("memory", rows)]).validate_corpus()
    XSumDataModule(ARTICLES, urls="urls.txt").validate_corpus()
    XSumDataModule("news/xsum", test_path=ARTICLES[:5]).validate_corpus()
    assert not list_cache_entries()


@pytest.mark.parametrize(
    "build_datamodule",
    [
        lambda path_type: TableDataModule(path_type("tasks.csv")),
        lambda path_type: TableDataModule(tasks=[TaskSpec("a", path_type("tasks.csv"))]),
        lambda path_type: XSumDataModule(
            path_type("news/xsum"), path_type("pair"), path_type("split.json"), path_type("urls.txt")
        ),
        lambda path_type: TopicCnnDmDataModule(path_type("news/xsum")),
        lambda path_type: SupportTasksDataModule(
            path_type("news/xsum"), paraphrases=path_type("tasks.csv"), urls=path_type("urls.txt")
        ),
        lambda path_type: EuroparlDataModule(path_type("parallel"), ["fr-en"]),
        lambda path_type: ScanDataModule(path_type("scan.txt")),
    ],
)
def test_path_objects_and_strings_share_cache_entry(build_datamodule, read_calls):
    write_file("split.json", json.dumps({"train": ARTICLE_IDS[9:], "validation": [], "test": ARTICLE_IDS[:9]}))
    write_file("scan.txt", "".join(f"IN: walk {article_id} OUT: I_WALK\n" for article_id in ARTICLE_IDS))
    assert snapshot_corpus(build_datamodule(Path)) == snapshot_corpus(build_datamodule(str))
    assert len(read_calls) == 1
