import errno
import json
import math
import pickle
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

import xprops
from callbacks import timer
from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from commands.runs.directory import RunDirectory
from lightning_modules.base import PromptModule
from tests.helpers.tiny_models import make_author_rows, write_table
from tests.runs.conftest import read_jsonl, read_metrics, run_expecting_error
from xprops.export import WEIGHTS_FILENAME

ROOT = Path(__file__).parents[2]
parametrize_model_type = pytest.mark.parametrize("model_type", ["xprompt", "props"])


def make_callback_argument(class_name, **init_args):
    config = {"class_path": f"tests.helpers.callbacks.{class_name}", "init_args": init_args}
    return f"--trainer.callbacks+={json.dumps(config)}"


def load_last_state_dict(run_directory):
    return torch.load(run_directory / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


@parametrize_model_type
def test_run_directory_contains_config_results_export_and_only_trained_tensors(finished_runs, model_type):
    run_directory = finished_runs[model_type]
    assert {"config.yaml", "checkpoints", "export", "predictions.jsonl", "metrics.json", "logs"} <= {
        path.name for path in run_directory.iterdir()
    }
    metrics = json.loads((run_directory / "metrics.json").read_text())
    expected_keys = {
        "xprompt": [
            "id/ppl",
            "id/accuracy",
            "ood/ppl",
            "ood/accuracy/Sailor",
            "ood/no_prompt/ppl",
            "ood/other_word/ppl",
            "attribution/accuracy",
        ],
        "props": ["exact_match", "bleu", "rouge1", "rouge2", "rougeL", "bleu/default", "rules/evenness"],
    }
    assert {f"test/{key}" for key in expected_keys[model_type]} <= metrics.keys()
    best_checkpoint = torch.load(run_directory / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    assert sum(tensor.numel() for tensor in best_checkpoint.values()) == metrics["trained_parameters"]
    assert not any(name.startswith("backbone") for name in best_checkpoint)
    torch.testing.assert_close(load_file(run_directory / "export" / WEIGHTS_FILENAME), best_checkpoint, atol=0, rtol=0)
    log_name = {"xprompt": "samples", "props": "rules"}[model_type]
    assert {row["step"] for row in read_jsonl(run_directory, log_name)} == {5, 10, 12}


def test_loaded_export_reproduces_run_predictions(finished_runs):
    model = xprops.load(finished_runs["xprompt"])
    rows = read_jsonl(finished_runs["xprompt"])
    for row in filter(lambda row: row["keyword"], rows):
        prompt = f"The following text about {row['keyword']} is in the style of <{model.authors[row['author']]}>:"
        assert model.perplexity(prompt, [row["text"]]) == pytest.approx(row["ood/ppl"], rel=1e-4)
    model = xprops.load(finished_runs["props"])
    for row in read_jsonl(finished_runs["props"]):
        assert model.generate(row["source"], row["conditions"]) == row["prediction"]


@parametrize_model_type
def test_evaluation_commands_use_best_checkpoint_of_moved_run(finished_runs, tmp_path, model_type):
    run_directory = shutil.copytree(finished_runs[model_type], tmp_path / "moved")
    for command in ("test", "validate", "predict"):
        main([command, "--config", str(run_directory / "config.yaml")])
    assert read_metrics(run_directory / "test") == read_metrics(run_directory, "test/")
    assert read_metrics(run_directory / "validate")["val/loss"] == read_metrics(run_directory)["val/loss"]
    predictions = read_jsonl(run_directory / "predict")
    assert len(predictions) == len(read_jsonl(run_directory))
    assert all("prediction" in row for row in predictions)


def test_decoding_override_writes_to_separate_directory(finished_runs, tmp_path):
    run_directory = shutil.copytree(finished_runs["props"], tmp_path / "run")
    main(
        [
            "test",
            f"--config={run_directory}/config.yaml",
            f"--ckpt_path={run_directory}/checkpoints/best.ckpt",
            "--model.decoding.max_tokens=1",
        ]
    )
    (output_directory,) = run_directory.glob("test-*")
    model = xprops.load(run_directory)
    expected = [model.generate(row["source"], row["conditions"], max_tokens=1) for row in read_jsonl(run_directory)]
    assert [row["prediction"] for row in read_jsonl(output_directory)] == expected
    assert [row["prediction"] for row in read_jsonl(run_directory)] != expected
    assert read_metrics(run_directory) == read_metrics(finished_runs["props"])


@parametrize_model_type
def test_saved_config_reproduces_metrics(finished_runs, tmp_path, model_type):
    main(["fit", "--config", str(finished_runs[model_type] / "config.yaml"), f"--trainer.default_root_dir={tmp_path}"])
    assert read_metrics(tmp_path) == read_metrics(finished_runs[model_type])


def test_train_seconds_includes_steps_after_best_checkpoint(run_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=count().__next__))  # each step takes one second
    monkeypatch.setattr(PromptModule, "mode", "max")  # selects the first checkpoint, which has the highest loss
    assert read_metrics(run_fit("xprompt", tmp_path), ("best_step", "train_seconds")) == {
        "best_step": 5,
        "train_seconds": 12,
    }


def test_evaluation_without_checkpoint_is_rejected(make_fit_arguments, tmp_path):
    assert "There is no checkpoint" in run_expecting_error("test", *make_fit_arguments("props", tmp_path))


def test_fit_never_overwrites_finished_different_locked_or_unrelated_directory(
    finished_runs, run_fit, make_fit_arguments, tmp_path, capsys
):
    run_directory = finished_runs["xprompt"]
    original_files = {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}
    run_fit("xprompt", run_directory)
    assert "already finished" in capsys.readouterr().err
    assert "differs in model.lr" in run_expecting_error(
        "fit", *make_fit_arguments("xprompt", run_directory, "--model.lr=0.5")
    )
    assert "differs in data.keywords" in run_expecting_error(
        "fit", *make_fit_arguments("xprompt", run_directory, "--data.keywords=null")
    )
    other_corpus_path = write_table(tmp_path / "other.csv", ["author", "text"], make_author_rows(30))
    assert "differs in the data" in run_expecting_error(
        "fit", *make_fit_arguments("xprompt", run_directory, f"--data.path={other_corpus_path}")
    )
    assert original_files == {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}

    with RunDirectory(tmp_path).acquire_lock():
        assert "Another process" in run_expecting_error("fit", *make_fit_arguments("xprompt", tmp_path))
    (tmp_path / "config.yaml").write_text("user content")
    assert "is not a run directory" in run_expecting_error("fit", *make_fit_arguments("xprompt", tmp_path))


@pytest.mark.parametrize(
    ("model_type", "overrides", "interruptions"),
    [
        ("xprompt", [], [(3, "SIGTERM"), (5, "SIGINT"), (9, "SIGUSR1"), (12, "SIGTERM")]),
        ("props", ["--trainer.accumulate_grad_batches=2"], [(2, "SIGTERM"), (7, "SIGTERM"), (10, "SIGTERM")]),
        ("props", ["--config=configs/method/fft.yaml"], [(7, "SIGTERM")]),
        (
            "props",
            [
                "--trainer.max_steps=-1",
                "--trainer.max_epochs=2",
                "--trainer.val_check_interval=null",
                "--data.batch_tokens=130",
            ],
            [(step, "SIGTERM") for step in (2, 3, 4, 5)],
        ),
    ],
)
def test_resumed_run_matches_uninterrupted_run(run_fit, tmp_path, model_type, overrides, interruptions):
    uninterrupted_directory = run_fit(model_type, tmp_path / "uninterrupted", *overrides)
    for step, signal_name in interruptions:
        with pytest.raises(SystemExit) as exit_info:
            run_fit(
                model_type,
                tmp_path / "resumed",
                *overrides,
                make_callback_argument("SendSignalAtStep", step=step, name=signal_name),
            )
        assert exit_info.value.code > 128
        # If validation follows the interrupted step, both are repeated on resume, so global_step is step - 1.
        assert torch.load(tmp_path / "resumed/checkpoints/last.ckpt")["global_step"] in (step - 1, step)
    resumed_directory = run_fit(model_type, tmp_path / "resumed", *overrides)
    torch.testing.assert_close(
        load_last_state_dict(resumed_directory), load_last_state_dict(uninterrupted_directory), atol=0, rtol=0
    )
    assert read_metrics(resumed_directory) == read_metrics(uninterrupted_directory)
    log_name = {"xprompt": "samples", "props": "rules"}[model_type]
    if (uninterrupted_directory / f"{log_name}.jsonl").exists():
        assert read_jsonl(resumed_directory, log_name) == read_jsonl(uninterrupted_directory, log_name)


def test_killed_run_resumes_from_last_checkpoint(finished_runs, run_fit, make_fit_arguments, tmp_path):
    command = [
        sys.executable,
        "run.py",
        "fit",
        *make_fit_arguments("xprompt", tmp_path, make_callback_argument("SendSignalAtStep", step=8, name="SIGKILL")),
    ]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -9
    torch.testing.assert_close(
        load_last_state_dict(run_fit("xprompt", tmp_path)),
        load_last_state_dict(finished_runs["xprompt"]),
        atol=0,
        rtol=0,
    )


def test_full_disk_preserves_previous_checkpoint(finished_runs, run_fit, make_fit_arguments, tmp_path, monkeypatch):
    original_write_bytes = Path.write_bytes

    def write_until_disk_full(path, content):
        if (tmp_path / "checkpoints/best.ckpt").exists():
            original_write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        assert "No space left" in run_expecting_error("fit", *make_fit_arguments("props", tmp_path))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert read_metrics(run_fit("props", tmp_path)) == read_metrics(finished_runs["props"])


@parametrize_model_type
@pytest.mark.parametrize("validation_interval", [4, 5])
def test_non_finite_loss_stops_run_and_preserves_best_checkpoint(
    make_fit_arguments, tmp_path, model_type, validation_interval
):
    options = [f"--trainer.val_check_interval={validation_interval}", make_callback_argument("InjectNanAtStep", step=7)]
    assert f"not finite at step {2 * validation_interval - 1}" in run_expecting_error(
        "fit", *make_fit_arguments(model_type, tmp_path, *options)
    )
    best_checkpoint = torch.load(tmp_path / "checkpoints/best.ckpt")
    assert best_checkpoint["global_step"] == validation_interval
    assert all(tensor.isfinite().all() for tensor in best_checkpoint["state_dict"].values())


class MaliciousPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_incomplete_corrupt_or_executable_checkpoint_is_rejected(finished_runs, tmp_path):
    run_directory = shutil.copytree(finished_runs["props"], tmp_path / "run")
    path = run_directory / "checkpoints/best.ckpt"
    command = ["test", "--config", run_directory / "config.yaml"]
    checkpoint = torch.load(path)
    del checkpoint["state_dict"]["method.rule_embeddings"]
    torch.save(checkpoint, path)
    assert "lacks tensors: method.rule_embeddings" in run_expecting_error(*command)
    for content in (path.read_bytes()[:-200], b"", pickle.dumps(MaliciousPickle(tmp_path / "executed"), 2)):
        path.write_bytes(content)
        assert "is corrupt" in run_expecting_error(*command)
    assert not (tmp_path / "executed").exists()


def test_gradient_accumulation_matches_full_batch(finished_runs, run_fit, tmp_path):
    run_directory = run_fit("props", tmp_path, "--trainer.accumulate_grad_batches=3")
    assert read_metrics(run_directory) == pytest.approx(read_metrics(finished_runs["props"]), rel=1e-4)


@pytest.mark.parametrize("method", ["no_prompt", "named_author", "k_shot", "prompt_tuning", "no_cal"])
def test_xprompt_baselines_evaluate_identical_targets(finished_runs, run_fit, tmp_path, method):
    run_directory = run_fit("xprompt", tmp_path, f"--config=configs/method/{method}.yaml")
    reference_metrics = read_metrics(finished_runs["xprompt"])
    metrics = read_metrics(run_directory)
    for distribution in ("id", "ood"):
        assert metrics[f"test/{distribution}/no_prompt/ppl"] == pytest.approx(
            reference_metrics[f"test/{distribution}/no_prompt/ppl"]
        )
        matches_no_prompt = math.isclose(
            metrics[f"test/{distribution}/ppl"], metrics[f"test/{distribution}/no_prompt/ppl"]
        )
        assert matches_no_prompt == (method == "no_prompt")
    assert (run_directory / "checkpoints").exists() == (method in ("prompt_tuning", "no_cal"))
    assert xprops.load(run_directory).generate("the sea:")


def test_adding_author_preserves_existing_word_embeddings(finished_runs, run_fit, make_fit_arguments, tmp_path):
    rows = [*make_author_rows(), *(("Poet", f"moon bread {index}") for index in range(30))]
    corpus_path = write_table(tmp_path / "extended.csv", ["author", "text"], rows)
    start_from_option = f"--model.start_from={finished_runs['xprompt']}"
    original_model = xprops.load(finished_runs["xprompt"])
    extended_model = xprops.load(
        run_fit("xprompt", tmp_path / "run", f"--data.path={corpus_path}", "--data.keywords=null", start_from_option)
    )
    assert all(
        torch.equal(extended_model.words[name], vector)
        for name, vector in original_model.words.get_embeddings().items()
    )
    assert extended_model.nearest("poet", 1)[0][1] < 0.99
    assert "already has a word" in run_expecting_error(
        "fit", *make_fit_arguments("xprompt", tmp_path / "again", start_from_option)
    )


def test_props_start_from_supports_zero_shot_and_continued_training(finished_runs, run_fit, tmp_path):
    start_from_option = f"--model.start_from={finished_runs['props']}"
    zero_shot_directory = run_fit("props", tmp_path / "zero_shot", start_from_option, "--trainer.max_steps=0")
    assert read_metrics(zero_shot_directory) == read_metrics(finished_runs["props"], "test/")
    continued_directory = run_fit("props", tmp_path / "continued", start_from_option)
    assert read_metrics(continued_directory)["val/loss"] < read_metrics(finished_runs["props"])["val/loss"]


@pytest.mark.parametrize(
    "text", ["Note: be brief", "${oc.env:HOME} costs $5", "007", "[bold]x[/bold] {a}", "yes", "#1", "{word}", r"a\${b}"]
)
def test_string_values_round_trip_through_command_line_and_saved_config(make_fit_arguments, tmp_path, capsys, text):
    cli = XPropsCLI(
        "fit", make_fit_arguments("props", tmp_path, "--data.condition_columns=[]", f"--data.instruction={text}")
    )
    assert cli.datamodule.task_specs[0].instruction == text
    RunDirectory(tmp_path).write_metadata("name", "id", cli.resolved_config, {})
    assert XPropsCLI("test", [f"--config={tmp_path}/config.yaml"]).datamodule.task_specs[0].instruction == text
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["trainer"]["max_steps"] == 12


def test_author_names_are_not_parsed_as_yaml_values(make_fit_arguments, tmp_path):
    datamodule = XPropsCLI(
        "fit", make_fit_arguments("xprompt", tmp_path, "--data.authors=[007, NA, null, no]")
    ).datamodule
    assert datamodule.authors == ["007", "NA", "null", "no"]


@pytest.mark.parametrize(
    ("model_type", "invalid_argument", "expected_message"),
    [
        ("xprompt", "--config=configs/nothing.yaml", "There is no config file"),
        ("xprompt", "--data.path=nothing.csv", "nothing.csv"),
        ("xprompt", "--data.text_column=body", "has no"),
        ("xprompt", "--model.word_lenght=2", "word_lenght"),
        ("xprompt", "--trainer.max_steps=many", "max_steps"),
        ("xprompt", "--model.templates.test=About {keyword}:", "has no {word} slot"),
        ("xprompt", "--model.decoding.top_p=2", "top_p must be above 0 and at most 1, got 2"),
        ("xprompt", "--trainer.precision=64-true", "is not supported"),
        ("xprompt", "--trainer.strategy=ddp_spawn", "is not supported"),
        ("props", "--model.method.k=9", "rules=8, got 9"),
        ("props", "--model.method.layers=[7]", "has layers 0 to 1"),
        ("props", "--model.max_source_tokens=5000", "is 1024"),
        ("props", "--model.backbone.name=./no/such/model", "Cannot load the backbone"),
    ],
)
def test_invalid_argument_exits_with_single_line_error(
    make_fit_arguments, tmp_path, model_type, invalid_argument, expected_message
):
    error_line = run_expecting_error("fit", *make_fit_arguments(model_type, tmp_path, invalid_argument))
    assert expected_message in error_line
    assert len(error_line) < 400


def test_task_with_unknown_tokens_in_targets_is_rejected(make_fit_arguments, tmp_path):
    corpus_path = write_table(
        tmp_path / "code.csv",
        ["source", "target", "instruction"],
        [(f"sea {index}", "{ship}", "copy") for index in range(40)],
    )
    assert "100% of the targets in task" in run_expecting_error(
        "fit", *make_fit_arguments("props", tmp_path, f"--data.path={corpus_path}", family="t5")
    )


@pytest.mark.parametrize(
    ("initial_accumulation", "resumed_accumulation", "signal_step"), [(1, 3, 7), (3, 2, 7), (2, 40, 5)]
)
def test_run_resumes_with_different_accumulate_grad_batches(
    run_fit, finished_runs, tmp_path, initial_accumulation, resumed_accumulation, signal_step
):
    with pytest.raises(SystemExit):
        run_fit(
            "props",
            tmp_path,
            f"--trainer.accumulate_grad_batches={initial_accumulation}",
            make_callback_argument("SendSignalAtStep", step=signal_step, name="SIGTERM"),
        )
    run_fit("props", tmp_path, f"--trainer.accumulate_grad_batches={resumed_accumulation}")
    assert read_metrics(tmp_path) == pytest.approx(read_metrics(finished_runs["props"]), rel=1e-3)
    assert {row["step"] for row in read_jsonl(tmp_path, "rules")} == {5, 10, 12}
