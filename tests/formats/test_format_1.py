"""Exports, checkpoints and run directories of format 1 load in every later version.

The directory `1` was written by commit 444719d and is never rewritten: a new format gets a new directory. It contains
runs on synthetic texts and their tiny random backbones, since seeded initialization differs between machines.
`NAME_unfinished` is the run `NAME`, stopped at step 7 of 12.

The X-Prompt run has a SentencePiece backbone, and its texts were tokenized separately from their prompts,
which added a leading space. These tests supply those token ids, so the stored metrics still verify the stored tensors,
optimizer state and data order.
"""

import shutil
from pathlib import Path

import pytest

import xprops
from commands.main import main
from tests.runs.conftest import read_jsonl, read_metrics
from xprops.backbone.tokens import TokenizedExample
from xprops.xprompt.prompts import PromptTokenizer

FIXTURE_DIRECTORY = Path(__file__).with_name("1")
parametrize_model_type = pytest.mark.parametrize("model_type", ["xprompt", "props"])


@pytest.fixture(autouse=True)
def change_to_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "1"))


@pytest.fixture(autouse=True)
def tokenize_texts_separately(monkeypatch):
    def encode_texts(prompt_tokenizer, texts):
        return prompt_tokenizer.tokenizer.encode([text + "\n" for text in texts])

    def encode_pairs(prompt_tokenizer, prompts, texts, encode_word, **_):
        return list(
            map(
                TokenizedExample,
                prompt_tokenizer.encode_prompts(prompts, encode_word),
                encode_texts(prompt_tokenizer, texts),
                strict=True,
            )
        )

    monkeypatch.setattr(PromptTokenizer, "encode_targets", encode_texts)
    monkeypatch.setattr(PromptTokenizer, "encode_pairs", encode_pairs)


def assert_stored_metrics(output_directory, model_type, key_prefix):
    expected = read_metrics(FIXTURE_DIRECTORY / model_type, key_prefix)
    actual = read_metrics(output_directory, key_prefix)
    assert expected
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_xprompt_export_reproduces_stored_perplexities():
    model, rows = xprops.load("xprompt/export"), [row for row in read_jsonl("xprompt") if row["keyword"]]
    prompts = [
        f"The following text about {row['keyword']} is in the style of <{model.authors[row['author']]}>:"
        for row in rows
    ]
    actual = [model.perplexity(prompt, [row["text"]]) for prompt, row in zip(prompts, rows, strict=True)]
    assert rows
    assert actual == pytest.approx([row["ood/ppl"] for row in rows], rel=1e-4)


def test_props_export_generates_stored_predictions():
    model, rows = xprops.load("props/export"), read_jsonl("props")
    assert [model.generate(row["source"], row["conditions"]) for row in rows] == [row["prediction"] for row in rows]


@parametrize_model_type
def test_best_checkpoint_reproduces_stored_metrics(model_type):
    main(["test", f"--config={model_type}/config.yaml"])
    assert_stored_metrics(f"{model_type}/test", model_type, "test/")


@parametrize_model_type
def test_fit_does_not_modify_finished_run(model_type, capsys):
    main(["fit", f"--config={model_type}/config.yaml"])
    assert "already finished" in capsys.readouterr().err
    for path in filter(Path.is_file, (FIXTURE_DIRECTORY / model_type).rglob("*")):
        assert path.relative_to(FIXTURE_DIRECTORY).read_bytes() == path.read_bytes()


@parametrize_model_type
def test_unfinished_run_resumes_to_metrics_of_finished_run(model_type, capsys):
    main(["fit", f"--config={model_type}_unfinished/config.yaml"])
    assert "Resuming from" in capsys.readouterr().err
    assert_stored_metrics(f"{model_type}_unfinished", model_type, ("test/", "val/"))
