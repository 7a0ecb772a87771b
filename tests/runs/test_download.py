"""The full-size configs, `download` and offline mode, against a mock hub on loopback that serves tiny models."""

import os
import re
import subprocess
import sys
from pathlib import Path
from random import Random

import datasets
import pytest
import torch
import transformers as hf
from huggingface_hub import HfFileSystem, constants

import xprops
from commands import download
from commands.main import main
from datamodules.readers import xsum
from datamodules.readers.hub import read_hub_dataset
from tests.checkpoint_formats import copy_as_bin_checkpoint
from tests.helpers.hub_server import run_hub_server
from tests.helpers.tiny_models import WORDS, make_author_rows, save_tiny_model, write_table
from tests.runs.conftest import read_jsonl, read_metrics, run_expecting_error
from xprops import downloads
from xprops.backbone.config import BackboneConfig
from xprops.backbone.loading import load_backbone
from xprops.errors import XPropsError
from xprops.metrics.style import PretrainedStyleClassifier

REPOSITORY_ROOT = Path(__file__).parents[2]
URL_LIST_PATH = "/EdinburghNLP/XSum/master/XSum-Dataset/XSum-WebArxiveUrls.txt"
LANGUAGE_PAIRS = ("de-en", "de-es", "de-fr", "en-fr", "es-fr")
SHORT_RUN_OPTIONS = ["--trainer.max_steps=1", "--data.max_test=1"]
CPU = torch.device("cpu")


def make_sentence(seed, word_count=4):
    return " ".join(Random(seed).choices(WORDS, k=word_count))


def publish_corpora(server):
    articles = [
        {"document": make_sentence(index, 12), "summary": make_sentence(f"s{index}"), "id": str(30_000_000 + index)}
        for index in range(12)
    ]
    splits = {"train": articles[:8], "validation": articles[8:10], "test": articles[10:]}
    server.add_dataset("EdinburghNLP/xsum", {"default": splits})
    url_prefix = "http://web.archive.org/web/20170101000000/http://www.bbc.co.uk/news/world-europe-"
    server.static_files[URL_LIST_PATH] = "".join(f"{url_prefix}{row['id']}\n" for row in articles).encode()

    rows_by_config = {}
    for language_pair in LANGUAGE_PAIRS:
        translations = [
            {language_code: make_sentence(f"{language_code}{index}") for language_code in language_pair.split("-")}
            for index in range(40)
        ]
        rows_by_config[language_pair] = {"train": [{"translation": translation} for translation in translations]}
    server.add_dataset("Helsinki-NLP/europarl", rows_by_config)


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory, tiny_model_path):
    directory = tmp_path_factory.mktemp("hub_models")
    # The full-size configs' `layers` option requires up to six layers.
    bart_path, mbart_path = (save_tiny_model(family, directory / family, layers=6) for family in ("bart", "mbart"))
    return {
        "facebook/bart-large": copy_as_bin_checkpoint(bart_path, directory / "bart-bin"),
        "facebook/mbart-large-cc25": copy_as_bin_checkpoint(mbart_path, directory / "mbart-bin"),
        "facebook/opt-6.7b": copy_as_bin_checkpoint(tiny_model_path("opt"), directory / "opt-bin", shard_count=2),
    }


@pytest.fixture
def server(model_directories, monkeypatch, tmp_path):
    """A running mock hub with the corpora and models of the full-size configs."""
    with run_hub_server(monkeypatch, tmp_path) as server:
        publish_corpora(server)
        for name, directory in model_directories.items():
            server.add_model(name, directory)
        for target_module, name, value in [
            (hf.utils.hub, "_hf_api", None),
            (datasets.config, "HF_ENDPOINT", server.url),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf" / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "hf" / "datasets" / "downloads"),
            (datasets.config, "USE_PARQUET_EXPORT", False),  # This flag and the next enable external requests.
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
            (xsum, "AUTHORS_URLS", server.url + URL_LIST_PATH),
            (download, "has_wordnet", lambda: True),
        ]:
            monkeypatch.setattr(target_module, name, value)
        monkeypatch.chdir(tmp_path)
        set_offline(monkeypatch, False)
        yield server


def set_offline(monkeypatch, is_offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", is_offline)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "metric_name", "download_first"),
    [
        ("props_xsum", "test/rouge2", False),
        ("props_xsum", "test/rouge2", True),
        ("props_europarl", "test/bleu/en-fr", True),
        ("xprompt_tweets", "test/id/ppl", False),
    ],
)
def test_full_size_config_trains_tests_and_exports(server, monkeypatch, experiment, metric_name, download_first):
    Path("data").mkdir()
    write_table(Path("data/tweets.csv"), ["author", "content"], make_author_rows())
    config_arguments = ["--config", f"configs/{experiment}.yaml"]
    if download_first:
        main(["download", *config_arguments])
        set_offline(monkeypatch, True)
        server.request_count = 0
    main(["fit", *config_arguments, *SHORT_RUN_OPTIONS])

    run_directory = Path("runs", experiment)
    assert metric_name in read_metrics(run_directory)
    assert read_jsonl(run_directory)
    assert xprops.load(run_directory).backbone.backbone_config.name.startswith("facebook/")
    assert set(server.download_counts.values()) == {1}
    assert (server.request_count == 0) == download_first


@pytest.mark.parametrize("command", ["fit", "download"])
def test_offline_error_lists_every_missing_resource(server, monkeypatch, command):
    set_offline(monkeypatch, True)
    message = run_expecting_error(command, "--config=configs/props_xsum.yaml", "--model.start_from=lab/export")
    for expected in ("facebook/bart-large", "EdinburghNLP/xsum", URL_LIST_PATH, "lab/export", "run.py download"):
        assert expected in message
    assert "--config configs/small/props_xsum.yaml" in message
    assert server.request_count == 0


@pytest.mark.parametrize(
    ("experiment", "overrides", "expected"),
    [
        ("props_topic_cnndm", [], ["abisee/cnn_dailymail (3.0.0)"]),
        ("props_support_tasks", [], ["EdinburghNLP/xsum", "nyu-mll/glue (mrpc)"]),
        ("props_custom", ["--data.path=lab/pairs", "--data.hub_config=small"], ["lab/pairs (small)"]),
        ("xprompt_custom", ["--data.path=lab/texts"], ["lab/texts"]),
        ("props_xsum", ["--data.path=articles.jsonl"], []),
    ],
)
def test_offline_error_lists_datasets_of_each_datamodule(server, monkeypatch, experiment, overrides, expected):
    set_offline(monkeypatch, True)
    message = run_expecting_error("download", f"--config=configs/{experiment}.yaml", *overrides)
    assert re.findall(r"the data set (.+?)[,.] ", message) == expected


def test_offline_error_omits_cached_resources(server, monkeypatch):
    main(["download", "--config=configs/props_europarl.yaml", "--data.directions=[fr-en]"])
    set_offline(monkeypatch, True)
    message = run_expecting_error("fit", "--config=configs/props_europarl.yaml", "--data.directions=[en-fr,en-de]")
    assert "lacks the data set Helsinki-NLP/europarl (de-en). " in message


def test_download_loads_no_weights_and_skips_other_formats(server, monkeypatch):
    files = server.repositories["models", "facebook/opt-6.7b"]
    expected = {f"facebook/opt-6.7b/{name}" for name in files}
    files |= {name: f"{name} is not loadable".encode() for name in files if name.endswith(".bin")}
    files |= {"tf_model.h5": b"", "flax_model.msgpack.index.json": b"", "onnx/config.json": b""}
    main(["download", "--config=configs/xprompt_tweets.yaml"])
    assert server.download_counts.keys() == expected


def test_download_continues_after_failure(server):
    message = run_expecting_error("download", "--config=configs/props_xsum.yaml", "--model.backbone.name=lab/missing")
    assert "1 of 4 downloads failed. Cannot load the backbone lab/missing" in message
    assert server.download_counts[URL_LIST_PATH] == 1


def test_download_requests_wordnet_for_meteor(server, monkeypatch):
    packages = []
    monkeypatch.setattr(download, "has_wordnet", lambda: False)
    monkeypatch.setattr("nltk.download", lambda package, **_: packages.append(package))
    main(["download", "--config=configs/props_xsum.yaml", "--model.metrics=[rouge]"])
    assert packages == []
    main(["download", "--config=configs/props_xsum.yaml"])
    assert packages == ["wordnet"]


def test_downloaded_classifier_and_export_load_offline(server, monkeypatch, tiny_model_path, tmp_path):
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(tiny_model_path("opt"), pad_token_id=0)
    classifier.config.save_pretrained("classifier")
    hf.AutoTokenizer.from_pretrained(tiny_model_path("opt"), pad_token="<|endoftext|>").save_pretrained("classifier")
    torch.save(classifier.state_dict(), "classifier/pytorch_model.bin", _use_new_zipfile_serialization=False)
    server.add_model("lab/classifier", tmp_path / "classifier")
    server.add_model("lab/export", REPOSITORY_ROOT / "tests/formats/1/xprompt/export")
    options = ["--model.classifier=lab/classifier", "--model.start_from=lab/export", "--data.path=pairs.csv"]
    main(["download", "--config=configs/xprompt_transfer.yaml", *options])

    set_offline(monkeypatch, True)
    style_classifier = PretrainedStyleClassifier("lab/classifier", "LABEL_1", "plain", "formal")
    assert style_classifier(["the sea"])[0] in ("plain", "formal")
    assert download.read_export("lab/export").model_type == "xprompt"


def test_transient_errors_are_retried_with_backoff(server, monkeypatch):
    delays = []
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (1, 2, 4))
    monkeypatch.setattr(downloads, "sleep", delays.append)
    server.failures = {URL_LIST_PATH: [503, 429, 500], "api/models": [502], "api/datasets/.*/tree": [403]}
    message = run_expecting_error("download", "--config=configs/props_xsum.yaml")
    assert "1 of 4 downloads failed. EdinburghNLP/xsum" in message
    assert delays == [1, 1, 2, 4]
    assert server.download_counts[URL_LIST_PATH] == server.download_counts["facebook/bart-large/pytorch_model.bin"] == 1


def test_retries_stop_after_last_delay(server):
    server.failures = {URL_LIST_PATH: [503] * 20}
    with pytest.raises(XPropsError, match=r"Could not download .*503.*--data.urls=FILE"):
        xsum.download_url_list(None)
    assert server.request_count == len(downloads.RETRY_DELAYS_SECONDS) + 1


def test_dataset_config_is_retried_when_another_config_is_cached(server):
    read_hub_dataset("Helsinki-NLP/europarl", "de-en")
    HfFileSystem.clear_instance_cache()
    server.failures = {"api/datasets": [503]}
    assert len(read_hub_dataset("Helsinki-NLP/europarl", "en-fr")["train"].rows) == 40
    assert server.failures == {"api/datasets": []}


def test_cached_backbone_loads_while_hub_is_unavailable(server, make_backbone):
    load_backbone(BackboneConfig("facebook/opt-6.7b"), CPU)
    server.failures = {"api/models/[^/]+/[^/]+(/revision/.*)?$": [503] * 100}
    assert load_backbone(BackboneConfig("facebook/opt-6.7b"), CPU).fingerprint == make_backbone("opt").fingerprint


def test_only_gated_backbone_error_recommends_login(server):
    server.gated_names.add("facebook/opt-6.7b")
    with pytest.raises(XPropsError, match=r"^Cannot load the backbone facebook/opt-6.7b: .*gated.*hf auth login`.$"):
        load_backbone(BackboneConfig("facebook/opt-6.7b"), CPU)
    with pytest.raises(XPropsError, match=r"^Cannot load the backbone models/moved: .*--backbone") as exception_info:
        load_backbone(BackboneConfig("models/moved"), CPU)
    assert "login" not in str(exception_info.value)


CONCURRENT_DOWNLOAD_SCRIPT = """
import sys
import datasets
from datamodules.readers.hub import load_hub_dataset
from datamodules.readers.xsum import download_url_list
from xprops.pretrained import download_model

datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
print("ready", flush=True)
url = input()
download_url_list(url)
download_model("facebook/opt-6.7b")
load_hub_dataset("EdinburghNLP/xsum", None)
"""


@pytest.mark.slow
def test_concurrent_processes_download_each_file_once(server):
    command = [sys.executable, "-c", CONCURRENT_DOWNLOAD_SCRIPT]
    environment = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    options = {
        "cwd": REPOSITORY_ROOT,
        "env": environment,
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
    }
    # The first process to take the lock waits one retry delay, during which the second finds an empty cache.
    server.failures = {URL_LIST_PATH: [503]}
    with subprocess.Popen(command, **options) as first_process, subprocess.Popen(command, **options) as second_process:
        for process in (first_process, second_process):
            assert process.stdout.readline() == "ready\n"
        for process in (first_process, second_process):
            print(server.url + URL_LIST_PATH, file=process.stdin, flush=True)
        assert (first_process.wait(), second_process.wait()) == (0, 0)
    assert set(server.download_counts.values()) == {1}
    for name in (URL_LIST_PATH, "pytorch_model-00002-of-00002.bin", "train-00000-of-00001.parquet"):
        assert any(path.endswith(name) for path in server.download_counts)
