import json

import pytest

import xprops
from commands.main import main
from tests.helpers.tiny_models import make_author_rows, write_table
from tests.runs.conftest import read_jsonl


@pytest.fixture
def fit_replies(tiny_model_path, tmp_path):
    rows = [(author, f"{text}\n\nthe end", f"{text[:9]}<br><baker>") for author, text in make_author_rows(12)]
    path = write_table(tmp_path / "replies.csv", ["author", "text", "message"], rows)

    def fit_model(*overrides):
        arguments = [
            "--config=configs/xprompt_custom.yaml",
            *overrides,
            f"--model.backbone.name={tiny_model_path('llama')}",
            "--model.backbone.dtype=float32",
            f"--data.path={path}",
            "--data.multiline=true",
            "--data.prompt_column=message",
            "--data.keywords=null",
            "--trainer.max_steps=2",
            "--trainer.accelerator=cpu",
            f"--trainer.default_root_dir={tmp_path / 'run'}",
        ]
        main(["fit", *arguments])
        return tmp_path / "run"

    return fit_model


@pytest.mark.slow
def test_reply_perplexity_is_conditioned_on_message(fit_replies):
    run_directory = fit_replies("--model.template_augmentation=false")
    model = xprops.load(run_directory)
    row = read_jsonl(run_directory)[0]
    message = row["replies_to"].replace("<", "\\<")
    prompt = f"{message}\n\nThe style of <{model.authors[row['author']]}> is clear in the following text:"
    assert row["id/ppl"] == pytest.approx(model.perplexity(prompt, [row["text"]]), rel=1e-4)
    assert row["id/no_prompt/ppl"] == pytest.approx(model.perplexity(f"{message}\n\n", [row["text"]]), rel=1e-4)
    manifest = json.loads((run_directory / "export/xprops.json").read_text())
    assert manifest["format"] == 2
    assert manifest["settings"]["decoding"]["max_tokens"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("method", ["no_prompt", "named_author", "k_shot", "prompt_tuning", "retrieval", "author_lora"])
def test_method_overlay_runs_on_replies(fit_replies, method):
    shots_arguments = ["--model.shots=1"] if method in ("k_shot", "retrieval") else []
    run_directory = fit_replies(
        f"--config=configs/method/{method}.yaml", *shots_arguments, "--model.decoding.max_tokens=4"
    )
    assert all("<br>" in sample["topic"] for sample in read_jsonl(run_directory, "samples"))
    assert read_jsonl(run_directory)[0]["id/ppl"] > 1
