"""Training improves the test metrics of pretrained models, with default hyperparameters."""

import json

from commands.main import main


def run_fit(run_directory, *arguments):
    main(["fit", *arguments, f"--trainer.default_root_dir={run_directory}", "--trainer.callbacks=[]"])
    return json.loads((run_directory / "metrics.json").read_text())


def test_imaginary_word_lowers_author_perplexity(tmp_path):
    metrics = run_fit(
        tmp_path, "--config=configs/xprompt_demo.yaml", "--data.path=sotu:Washington,Obama", "--data.keywords=null",
        "--data.max_characters=120", "--data.max_validation=2", "--data.max_test=6", "--data.batch_tokens=96",
        "--trainer.max_steps=20", "--model.attribution_candidates=1",
    )  # fmt: skip
    assert metrics["test/id/ppl"] < 0.9 * metrics["test/id/no_prompt/ppl"]
    assert metrics["test/id/ppl"] < metrics["test/id/other_word/ppl"]


def test_props_lowers_scan_loss_of_frozen_t5(tmp_path):
    options = ["--config=configs/props_scan.yaml", "--config=configs/small/props_scan.yaml", "--data.batch_tokens=128"]
    options += ["--data.max_train=200", "--data.max_validation=4", "--data.max_test=8", "--model.decoding.max_tokens=2"]
    untrained_metrics, trained_metrics = (
        run_fit(tmp_path / str(max_steps), *options, f"--trainer.max_steps={max_steps}") for max_steps in (0, 15)
    )
    assert trained_metrics["test/loss"] < 0.6 * untrained_metrics["test/loss"]
