import json
from pathlib import Path

import pytest

from commands.main import main
from tests.helpers.tiny_models import make_author_rows, make_task_rows, write_table


def read_metrics(directory, key_prefix=("test/", "val/")):
    metrics = json.loads(Path(directory, "metrics.json").read_text())
    return {name: value for name, value in metrics.items() if name.startswith(key_prefix)}


def read_jsonl(directory, name="predictions"):
    return [json.loads(line) for line in Path(directory, f"{name}.jsonl").read_text().splitlines()]


def run_expecting_error(*arguments):
    """Call `main(arguments)`, assert that it exits with a single-line error, and return the message."""
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert exit_info.value.code.startswith("Error: ")
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


@pytest.fixture(scope="session")
def corpus_directory(tmp_path_factory):
    """A directory with a tiny corpus for each model type."""
    directory = tmp_path_factory.mktemp("corpora")
    author_rows = make_author_rows()
    write_table(directory / "authors.csv", ["author", "text"], author_rows)
    write_table(directory / "tasks.csv", ["source", "target", "instruction"], make_task_rows())
    # A randomly initialized model extracts no keywords, so a keyword file provides them.
    keywords = ({"text": text, "keyword": " ".join(text.split()[:3])} for _, text in author_rows)
    (directory / "keywords.jsonl").write_text("".join(json.dumps(row) + "\n" for row in keywords))
    return directory


@pytest.fixture(scope="session")
def make_fit_arguments(tiny_model_path, corpus_directory):
    """Return a function that builds the arguments of `fit` for a tiny run."""

    def build_arguments(model_type, run_directory, *overrides, family=None):
        arguments_by_model_type = {
            "xprompt": [
                "--config=configs/xprompt_demo.yaml",
                "--model.kv_prefix_length=0",
                "--model.decoding.guidance_scale=1",
                "--model.decoding.guidance_target=style",
                f"--data.path={corpus_directory / 'authors.csv'}",
                f"--data.keyword_file={corpus_directory / 'keywords.jsonl'}",
                "--data.min_ood=1",
                "--data.test_share=0.12",
                "--data.batch_tokens=90",
                "--model.decoding.max_tokens=5",
            ],
            "props": [
                "--config=configs/props_custom.yaml",
                f"--data.path={corpus_directory / 'tasks.csv'}",
                "--data.condition_columns=[instruction]",
                "--data.test_share=0.12",
                "--data.batch_tokens=50",
                "--model.method.width=16",
                "--model.decoding.max_tokens=5",
            ],
        }
        return [
            *arguments_by_model_type[model_type],
            f"--model.backbone.name={tiny_model_path(family or {'xprompt': 'llama', 'props': 'bart'}[model_type])}",
            "--model.backbone.dtype=float32",
            f"--trainer.default_root_dir={run_directory}",
            "--trainer.max_steps=12",
            "--trainer.val_check_interval=5",
            "--trainer.log_every_n_steps=1",
            "--trainer.enable_progress_bar=false",
            "--trainer.accelerator=cpu",
            *map(str, overrides),
        ]

    return build_arguments


@pytest.fixture(scope="session")
def run_fit(make_fit_arguments):
    def fit_model(model_type, run_directory, *overrides, **options):
        main(["fit", *make_fit_arguments(model_type, run_directory, *overrides, **options)])
        return run_directory

    return fit_model


@pytest.fixture(scope="session")
def finished_runs(run_fit, tmp_path_factory):
    """One finished run for each model type. Tests must not modify them."""
    return {
        model_type: run_fit(model_type, tmp_path_factory.mktemp("runs") / model_type)
        for model_type in ("xprompt", "props")
    }
