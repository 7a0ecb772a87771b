"""Runs with `model.kv_prefix_length`."""

import json

import pytest
import torch

import xprops
from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from tests.helpers.tiny_models import make_author_rows, write_table
from tests.runs.conftest import read_metrics, run_expecting_error
from xprops.xprompt import prefix_distillation

VALIDATE_AT_LAST_STEP_OPTION = "--trainer.val_check_interval=12"
# Distillation does not improve a random backbone's KV prefixes, so kv_prefix_lr is above its default.
PREFIX_OPTIONS = ("--model.kv_prefix_length=4", "--model.kv_prefix_lr=0.1", VALIDATE_AT_LAST_STEP_OPTION)


@pytest.fixture(scope="module")
def prefix_run_directory(run_fit, tmp_path_factory):
    return run_fit("xprompt", tmp_path_factory.mktemp("prefix") / "run", *PREFIX_OPTIONS)


def test_embedding_only_metrics_match_run_without_prefix(prefix_run_directory, run_fit, tmp_path):
    expected = read_metrics(run_fit("xprompt", tmp_path, "--model.kv_prefix_length=0", VALIDATE_AT_LAST_STEP_OPTION))
    actual = read_metrics(prefix_run_directory)
    for distribution in ("id", "ood"):
        perplexity = actual[f"test/{distribution}/embedding_only/ppl"]
        assert perplexity == pytest.approx(expected[f"test/{distribution}/ppl"], rel=1e-3)
        assert actual[f"test/{distribution}/ppl"] < perplexity
    assert not any("embedding_only" in name for name in expected)


def test_distillation_tokens_change_prefixes_but_not_embeddings(prefix_run_directory, run_fit, tmp_path):
    options = [*PREFIX_OPTIONS, "--model.kv_prefix_distillation_tokens=0"]
    undistilled_words = xprops.load(run_fit("xprompt", tmp_path, *options)).words
    distilled_words = xprops.load(prefix_run_directory).words
    torch.testing.assert_close(distilled_words.table, undistilled_words.table, atol=1e-4, rtol=1e-3)
    assert not torch.allclose(distilled_words.prefix_table, undistilled_words.prefix_table, atol=1e-2)


def test_resumed_fit_and_test_skip_distillation(prefix_run_directory, run_fit, tmp_path, monkeypatch):
    callback = {"class_path": "tests.helpers.callbacks.SendSignalAtStep", "init_args": {"step": 3}}
    with pytest.raises(SystemExit):
        run_fit("xprompt", tmp_path, *PREFIX_OPTIONS, f"--trainer.callbacks=[{json.dumps(callback)}]")
    monkeypatch.setattr(prefix_distillation, "PrefixDistiller", lambda *_: pytest.fail("a prefix was distilled again"))
    run_fit("xprompt", tmp_path, *PREFIX_OPTIONS)
    main(["test", f"--config={tmp_path / 'config.yaml'}"])
    assert torch.equal(xprops.load(tmp_path).words.prefix_table, xprops.load(prefix_run_directory).words.prefix_table)


def test_bake_reports_perplexity_of_renamed_words_without_prefixes(prefix_run_directory, tmp_path, capsys):
    main(["words", str(prefix_run_directory), "--rename=baker=cook", f"--save={tmp_path / 'saved'}"])
    main(["words", str(tmp_path / "saved"), f"--bake={tmp_path / 'baked'}"])
    perplexities = torch.tensor(list(read_metrics(prefix_run_directory, "test/id/embedding_only/ppl/").values()))
    assert f"{perplexities.log().mean().exp():.1f} for the baked words" in capsys.readouterr().err


def test_start_from_freezes_existing_prefixes_and_trains_new_prefix_with_kv_prefix_lr(
    prefix_run_directory, run_fit, tmp_path
):
    rows = [*make_author_rows(), *(("Poet", f"moon bread {index}") for index in range(30))]
    options = [
        f"--data.path={write_table(tmp_path / 'extended.csv', ['author', 'text'], rows)}",
        "--data.keywords=null",
        f"--model.start_from={prefix_run_directory}",
        "--model.kv_prefix_length=6",
        VALIDATE_AT_LAST_STEP_OPTION,
    ]
    low_lr_words, high_lr_words = (
        xprops.load(run_fit("xprompt", tmp_path / lr, *options, f"--model.kv_prefix_lr={lr}")).words
        for lr in ("0.001", "0.1")
    )
    for word_name, prefix in xprops.load(prefix_run_directory).words.get_prefixes().items():
        assert torch.equal(high_lr_words.get_prefixes()[word_name], prefix)
    torch.testing.assert_close(low_lr_words["poet"], high_lr_words["poet"], atol=1e-4, rtol=1e-3)
    assert (low_lr_words.get_prefixes()["poet"] - high_lr_words.get_prefixes()["poet"]).abs().max() > 0.1


@pytest.mark.parametrize("experiment", ["xprompt_demo", "xprompt_custom"])
def test_paper_method_overlays_disable_default_prefix(experiment):
    def get_prefix_length(*arguments):
        return XPropsCLI(
            "fit", [f"--config=configs/{experiment}.yaml", "--data.path=a.csv", *arguments]
        ).model.kv_prefix_length

    assert get_prefix_length() == 52
    for method in ("prompt_tuning", "no_cal"):
        assert get_prefix_length(f"--config=configs/method/{method}.yaml") == 0


def test_baseline_without_words_ignores_prefix_length(run_fit, tmp_path):
    run_fit("xprompt", tmp_path, "--model.kv_prefix_length=4", "--config=configs/method/k_shot.yaml")
    assert xprops.load(tmp_path).build_export().tensors == {}


@pytest.mark.parametrize(
    "option", ["kv_prefix_length=-1", "kv_prefix_lr=0", "kv_prefix_length=5000", "kv_prefix_distillation_tokens=-1"]
)
def test_invalid_option_error_names_key(make_fit_arguments, tmp_path, option):
    message = run_expecting_error("fit", *make_fit_arguments("xprompt", tmp_path, f"--model.{option}"))
    assert f"model.{option.partition('=')[0]}" in message
