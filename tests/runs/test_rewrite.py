"""Runs with `model.rewrite_share`, and the `rewrite` command."""

import json

import pytest

import xprops
from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from datamodules import voices
from tests.helpers.tiny_models import make_author_rows, write_table
from tests.runs.conftest import read_jsonl, run_expecting_error
from xprops.terminal import escape_control_characters
from xprops.xprompt.rewriting.training import REWRITE_TEMPLATE

FIT_ARGUMENTS = ["--model.kv_prefix_length=4", "--model.kv_prefix_distillation_tokens=0", "--trainer.callbacks=[]"]


@pytest.fixture(scope="module")
def rewrite_run(run_fit, tmp_path_factory):
    return run_fit("xprompt", tmp_path_factory.mktemp("rewrite") / "run", *FIT_ARGUMENTS, "--model.rewrite_share=4")


def test_training_lowers_loss_of_held_out_rewrites(rewrite_run, run_fit, tmp_path):
    rows = read_jsonl(rewrite_run)

    def compute_rewrite_loss(run_directory):
        model = xprops.load(run_directory)
        prompts = [model.render_prompt(REWRITE_TEMPLATE, row["author"], text=f"cat {row['text']}") for row in rows]
        return model.score_texts(prompts, [row["text"] for row in rows]).nll.sum()

    assert compute_rewrite_loss(rewrite_run) < compute_rewrite_loss(run_fit("xprompt", tmp_path, *FIT_ARGUMENTS))


def test_command_matches_api_and_warns_only_for_untrained_run(rewrite_run, finished_runs, tmp_path, capsys):
    main(["words", str(rewrite_run), "--rename=baker=cook", f"--save={tmp_path / 'saved'}"])
    capsys.readouterr()
    main(["rewrite", str(tmp_path / "saved"), "--word=cook", "--min_overlap=0", "the sea"])
    captured = capsys.readouterr()
    expected = xprops.load(rewrite_run).rewrite_text("the sea", word="baker", min_overlap=0)
    assert captured.out == escape_control_characters(expected) + "\n"
    assert "not trained" not in captured.err

    main(["rewrite", str(finished_runs["xprompt"]), "--word=baker", "the sea"])
    assert "<baker> was not trained for rewriting" in capsys.readouterr().err


def test_jsonl_rows_preserve_fields_and_fail_independently(rewrite_run, tmp_path):
    rows = [{"id": 1, "draft": "the sea"}, {"text": "the sea"}, {"draft": "the sea", "word": "sailor"}]
    rows += [{"draft": "the sea", "word": "cook"}, {"draft": "sea" * 5000}]
    (tmp_path / "drafts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [f"--file={tmp_path / 'drafts.jsonl'}", f"--output={tmp_path / 'out.jsonl'}", "--word=baker"]
    assert "3 of 5 drafts failed" in run_expecting_error("rewrite", rewrite_run, *arguments, "--min_overlap=0")

    model = xprops.load(rewrite_run)
    results = read_jsonl(tmp_path, "out")
    for index, word in ((0, "baker"), (2, "sailor")):
        assert results[index] == rows[index] | {
            "generated_text": model.rewrite_text("the sea", word=word, min_overlap=0)
        }
    assert 'no "draft"' in results[1]["generation_error"]
    assert "not a known word" in results[3]["generation_error"]
    assert "max_position_embeddings" in results[4]["generation_error"]
    assert "exists" in run_expecting_error("rewrite", rewrite_run, *arguments, "--min_overlap=0")


def test_invalid_command_error_names_argument(rewrite_run, finished_runs):
    assert "--word" in run_expecting_error("rewrite", rewrite_run, "the sea")
    assert "style_weight" in run_expecting_error(
        "rewrite", rewrite_run, "the sea", "--word=baker", "--style_weight=nan"
    )
    assert "No draft" in run_expecting_error("rewrite", rewrite_run, "--word=baker")
    assert "PROPS" in run_expecting_error("rewrite", finished_runs["props"], "the sea")


def test_transfer_overlay_trains_on_target_side_of_training_split(tiny_model_path, tmp_path, monkeypatch):
    targets = [text for author, text in make_author_rows() if author == "Baker"]
    rows = [(f"source {index} text", target) for index, target in enumerate(targets)]
    neutralized_sentences = []
    find_substitutes = voices.get_or_find_substitutes

    def record_sentences(sentences, *arguments):
        neutralized_sentences.extend(sentences)
        return find_substitutes(sentences, *arguments)

    monkeypatch.setattr(voices, "get_or_find_substitutes", record_sentences)
    arguments = [
        "--config=configs/xprompt_transfer.yaml",
        "--config=configs/method/rewrite.yaml",
        f"--model.backbone.name={tiny_model_path('llama')}",
        f"--data.path={write_table(tmp_path / 'pairs.csv', ['informal', 'formal'], rows)}",
        "--data.keywords=null",
        "--data.batch_tokens=30",
        "--trainer.max_steps=2",
        f"--trainer.default_root_dir={tmp_path / 'run'}",
        *FIT_ARGUMENTS,
    ]
    main(["fit", *arguments])

    train_texts = XPropsCLI("fit", arguments).datamodule.splits["train"]
    assert sorted(neutralized_sentences) == sorted(text.text for text in train_texts)
    predictions = read_jsonl(tmp_path / "run")
    expected = xprops.load(tmp_path / "run").rewrite_text([row["source"] for row in predictions], min_overlap=0)
    assert [row["prediction"] for row in predictions] == expected


@pytest.mark.parametrize(
    ("experiment", "method", "is_trained"),
    [
        ("custom", None, True),
        ("custom", "prompt_tuning", False),
        ("custom", "no_cal", False),
        ("demo", None, False),
        ("transfer", None, False),
    ],
)
def test_only_custom_config_trains_rewriting_by_default(experiment, method, is_trained):
    arguments = [f"--config=configs/xprompt_{experiment}.yaml", "--data.path=a.csv"]
    if method:
        arguments.append(f"--config=configs/method/{method}.yaml")
    assert (XPropsCLI("fit", arguments).model.rewrite_share > 0) == is_trained


@pytest.mark.parametrize("option", ["rewrite_share=-1", "rewrite_sentences=0"])
def test_invalid_option_error_names_key(make_fit_arguments, tmp_path, option):
    message = run_expecting_error("fit", *make_fit_arguments("xprompt", tmp_path, f"--model.{option}"))
    assert f"model.{option.partition('=')[0]}" in message
