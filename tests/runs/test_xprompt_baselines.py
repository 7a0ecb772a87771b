"""The overlays of the X-Prompt baselines."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import xprops
from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from commands.report.methods import infer_method_name
from commands.runs.directory import RunDirectory
from commands.runs.identity import normalize_settings
from lightning_modules import XPromptModule
from tests.runs.conftest import read_jsonl, read_metrics, run_expecting_error
from tests.runs.test_fit import ROOT, make_callback_argument

LORA_CONFIG_ARGUMENT = "--config=configs/method/author_lora.yaml"
RETRIEVAL_CONFIG_ARGUMENT = "--config=configs/method/retrieval.yaml"


def read_method_name(run_directory):
    return infer_method_name(normalize_settings(RunDirectory(run_directory).read_metadata()["settings"]))


@pytest.mark.slow
def test_author_lora_learns_resumes_and_loads(run_fit, tmp_path):
    options = (LORA_CONFIG_ARGUMENT, "--model.lr=0.01")
    uninterrupted_directory = run_fit("xprompt", tmp_path / "uninterrupted", *options)
    metrics = read_metrics(uninterrupted_directory)
    assert metrics["test/id/ppl"] < min(metrics["test/id/no_prompt/ppl"], metrics["test/id/other_word/ppl"])
    assert read_method_name(uninterrupted_directory) == "author LoRA"

    with pytest.raises(SystemExit):
        run_fit("xprompt", tmp_path / "resumed", *options, make_callback_argument("SendSignalAtStep", step=7))
    assert read_metrics(run_fit("xprompt", tmp_path / "resumed", *options)) == metrics

    expected = load_file(uninterrupted_directory / "export/trained.safetensors")
    module = XPromptModule.load_from_checkpoint(uninterrupted_directory / "checkpoints/best.ckpt", map_location="cpu")
    for model in (module.prompted_model, xprops.load(uninterrupted_directory, device="cpu")):
        torch.testing.assert_close(model.build_export().tensors, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_author_lora_under_ddp_matches_single_process(run_fit, make_fit_arguments, tmp_path):
    options = [
        LORA_CONFIG_ARGUMENT,
        "--trainer.max_steps=3",
        "--trainer.val_check_interval=3",
        "--trainer.callbacks=[]",
    ]
    arguments = make_fit_arguments(
        "xprompt", tmp_path / "ddp", *options, "--trainer.strategy=ddp", "--trainer.devices=2"
    )
    subprocess.run([sys.executable, "run.py", "fit", *arguments], cwd=ROOT, check=True)
    expected = read_metrics(run_fit("xprompt", tmp_path / "single", *options))
    assert read_metrics(tmp_path / "ddp") == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_retrieval_differs_from_k_shot_only_with_keyword(run_fit, tmp_path):
    retrieval_directory = run_fit("xprompt", tmp_path / "retrieval", RETRIEVAL_CONFIG_ARGUMENT, "--model.shots=2")
    k_shot_directory = run_fit("xprompt", tmp_path / "k_shot", "--config=configs/method/k_shot.yaml", "--model.shots=2")
    assert read_metrics(retrieval_directory)["test/id/ppl"] == read_metrics(k_shot_directory)["test/id/ppl"]
    assert read_metrics(retrieval_directory)["test/ood/ppl"] != read_metrics(k_shot_directory)["test/ood/ppl"]
    assert read_method_name(retrieval_directory) == "retrieved 2-shot"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ([LORA_CONFIG_ARGUMENT, "--model.word_length=1"], "requires model.word_length=0"),
        ([LORA_CONFIG_ARGUMENT, "--model.start_from=runs/other"], "does not support model.start_from"),
        ([LORA_CONFIG_ARGUMENT, "--config=configs/hardware/fsdp.yaml"], "--trainer.strategy=ddp"),
        ([RETRIEVAL_CONFIG_ARGUMENT, "--model.shots=0"], "requires model.shots >= 1"),
    ],
)
def test_unsupported_baseline_options_are_rejected(make_fit_arguments, tmp_path, options, expected_message):
    assert expected_message in run_expecting_error("fit", *make_fit_arguments("xprompt", tmp_path, *options))


@pytest.mark.slow
@pytest.mark.parametrize("config_argument", [LORA_CONFIG_ARGUMENT, RETRIEVAL_CONFIG_ARGUMENT])
def test_baseline_overlay_merges_with_custom_config(make_fit_arguments, tmp_path, config_argument):
    _, *options = make_fit_arguments("xprompt", tmp_path, "--trainer.max_steps=2", "--trainer.val_check_interval=2")
    main(["fit", "--config=configs/xprompt_custom.yaml", config_argument, *options])
    assert read_metrics(tmp_path)["test/ood/ppl"] > 1
    assert all(sample["text"] for sample in read_jsonl(tmp_path, "samples"))


@pytest.mark.parametrize("experiment", ["xprompt_custom", "xprompt_tweets"])
@pytest.mark.parametrize("method", ["prompt_tuning", "no_cal"])
def test_paper_baseline_samples_without_guidance(experiment, method):
    arguments = [f"--config=configs/{experiment}.yaml", f"--config=configs/method/{method}.yaml", "--data.path=a.csv"]
    decoding = XPropsCLI("fit", arguments).model.decoding
    assert (decoding.guidance_scale, decoding.top_p) == (1, 0.9)
