"""Runs of every method stored by xprops 0.3.0 load, resume and report with the same metrics.

The directory `1_methods` was written by commit 22ec8e3 and is never rewritten. It holds two tiny backbones with
byte-level BPE tokenizers, synthetic corpora, and one finished run per method, without `last.ckpt`. `NAME_unfinished` is
the run `NAME` stopped by SIGTERM at step 4 of 6. Manifests name the backbone by a relative path.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import xprops
from commands.main import main
from tests.runs.conftest import read_jsonl, read_metrics

FIXTURE_DIRECTORY = Path(__file__).with_name("1_methods")
UNTRAINED_METHODS = ["no_prompt", "named_author", "k_shot"]
WORD_METHODS = ["xprompt", "prompt_tuning", "no_cal"]
PROPS_METHODS = [
    "props",
    "props_hidden_states",
    "trsf_p",
    "s_trsf_p",
    "prefix",
    "prefix_pp",
    "adapter",
    "ca_mtl",
    "fft",
]
TRAINED_METHODS = [*WORD_METHODS, "transfer", *PROPS_METHODS]
ALL_METHODS = [*UNTRAINED_METHODS, *TRAINED_METHODS]


@pytest.fixture(autouse=True)
def change_to_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


def assert_stored_metrics(output_directory, method, key_prefix):
    expected = read_metrics(FIXTURE_DIRECTORY / method, key_prefix)
    actual = read_metrics(output_directory, key_prefix)
    assert expected
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def read_export_config(method):
    return json.loads(Path(method, "export/xprops.json").read_text())["settings"]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_trainable_parameter_names_match_stored_order(method):
    """Exports store tensors by name, and checkpoints store optimizer state by index."""
    expected = json.loads(Path("parameter_names.json").read_text())[method]
    model = xprops.load(method)
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == expected


@pytest.mark.parametrize("method", PROPS_METHODS)
def test_props_export_generates_stored_predictions(method):
    model, rows = xprops.load(f"{method}/export"), read_jsonl(method)
    assert rows
    assert [model.generate(row["source"], row["conditions"]) for row in rows] == [row["prediction"] for row in rows]


@pytest.mark.parametrize("method", [*WORD_METHODS, "no_prompt", "named_author"])
def test_xprompt_export_reproduces_stored_ood_perplexities(method):
    model, config = xprops.load(f"{method}/export"), read_export_config(method)
    word_by_author = {entry["author"]: f"<{entry['name']}>" for entry in config["words"]}
    rows = [row for row in read_jsonl(method) if row["keyword"]]
    assert rows
    for row in rows:
        prompt = config["templates"]["test"].format(word=word_by_author[row["author"]], **row)
        assert model.perplexity(prompt, [row["text"]]) == pytest.approx(row["ood/ppl"], rel=1e-4)


def test_k_shot_export_reproduces_stored_perplexities_without_examples():
    """The export holds no training texts, so only the `no_prompt` control can be recomputed from it."""
    model, rows = xprops.load("k_shot/export"), read_jsonl("k_shot")
    actual = [model.perplexity("", [row["text"]]) for row in rows]
    assert actual == pytest.approx([row["id/no_prompt/ppl"] for row in rows], rel=1e-4)


def test_transfer_export_generates_stored_rewrites():
    model, template = xprops.load("transfer/export"), read_export_config("transfer")["templates"]["rewrite"]
    tokenizer, rows = AutoTokenizer.from_pretrained("gpt2"), read_jsonl("transfer")
    assert rows
    for row in rows:
        prompt = template.format(word="<polite>", text=row["source"])
        max_tokens = int(1.5 * len(tokenizer.tokenize(row["source"])))
        assert model.generate(prompt, max_tokens=max_tokens, beams=5, top_p=None) == row["prediction"]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_test_command_reproduces_stored_metrics(method):
    main(["test", f"--config={method}/config.yaml"])
    assert_stored_metrics(f"{method}/test", method, "test/")
    assert [row.get("prediction") for row in read_jsonl(f"{method}/test")] == [
        row.get("prediction") for row in read_jsonl(method)
    ]


def test_test_command_writes_samples_of_untrained_method():
    main(["test", "--config=no_prompt/config.yaml"])
    assert len(read_jsonl("no_prompt/test", "samples")) == 3


@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_unfinished_run_resumes_to_metrics_of_finished_run(method, capsys):
    main(["fit", f"--config={method}_unfinished/config.yaml"])
    assert "Resuming from" in capsys.readouterr().err
    assert_stored_metrics(f"{method}_unfinished", method, ("test/", "val/"))


@pytest.mark.slow
def test_report_includes_stored_metric_of_every_method():
    main(["report", *ALL_METHODS, "--output=report"])
    with Path("report/report.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    reported_values = [float(cell) for cell in cells if cell.replace(".", "", 1).isdigit()]
    for method in ALL_METHODS:
        if method in PROPS_METHODS:
            metric_name = "test/rouge1"
        elif method == "transfer":
            metric_name = "test/bleu"
        else:
            metric_name = "test/id/ppl"
        assert pytest.approx(read_metrics(method)[metric_name], abs=0.01) in reported_values, method


def test_user_method_written_for_0_3_0_trains_to_metrics_of_stored_prefix_run():
    method_class = "tests.formats.user_method.UserPrefix"
    config = Path("prefix/config.yaml").read_text().replace("xprops.baselines.Prefix", method_class)
    assert method_class in config
    Path("user.yaml").write_text(config)
    main(["fit", "--config=user.yaml", "--trainer.default_root_dir=user"])
    assert read_export_config("user")["method"]["name"] == "UserPrefix"
    assert_stored_metrics("user", "prefix", ("test/", "val/"))


def test_user_datamodule_written_for_0_3_0_trains():
    main(
        [
            "fit",
            "--config=configs/props_custom.yaml",
            "--data=tests.formats.user_datamodule.ReversalDataModule",
            "--data.batch_tokens=50",
            "--model.backbone.name=bart",
            "--model.backbone.dtype=float32",
            "--model.method.width=8",
            "--model.max_source_tokens=16",
            "--model.max_target_tokens=16",
            "--model.decoding.max_tokens=16",
            "--trainer.max_steps=2",
            "--trainer.val_check_interval=2",
            "--trainer.default_root_dir=user",
        ]
    )
    assert [row["source"] for row in read_jsonl("user")] == ["sky moon", "sky ship", "sky oven"]
    assert read_metrics("user", "best_step") == {"best_step": 2}
