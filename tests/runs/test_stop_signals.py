"""A stop signal terminates any stage with exit status 128 + signal number, and rerunning the command resumes it."""

import os
import shutil
import signal
from contextlib import suppress

import pytest

from callbacks.signals import exit_on_stop_signals
from commands.main import main
from datamodules import base, keyword_stage
from datamodules.caching import corpus_cache
from lightning_modules import PropsModule, XPromptModule
from tests.runs.conftest import read_jsonl, read_metrics
from tests.runs.test_fit import make_callback_argument
from xprops.props.model import AdaptedModel

MODULE_CLASSES = {"xprompt": XPromptModule, "props": PropsModule}
SMALL_BATCH_OPTION = "--data.eval_batch_tokens=20"


def record_calls(monkeypatch, target, function_name, signal_at_call=None, signal_number=signal.SIGTERM):
    """Patch `target.function_name`, and return a list that records the second positional argument of each call.

    The call with index `signal_at_call` first sends `signal_number` to this process.
    """
    original_function = getattr(target, function_name)
    calls = []

    def record_call(*args, **kwargs):
        nonlocal signal_at_call
        if len(calls) == signal_at_call:
            signal_at_call = None
            os.kill(os.getpid(), signal_number)
        calls.append(args[1])
        return original_function(*args, **kwargs)

    monkeypatch.setattr(target, function_name, record_call)
    return calls


def get_exit_status(arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


@pytest.mark.parametrize("model_type", ["xprompt", "props"])
@pytest.mark.parametrize(
    ("command", "signal_name"), [("test", "SIGTERM"), ("validate", "SIGINT"), ("predict", "SIGUSR1")]
)
def test_evaluation_command_resumes_at_interrupted_batch(
    finished_runs, tmp_path, monkeypatch, model_type, command, signal_name
):
    expected_directory, actual_directory = (
        shutil.copytree(finished_runs[model_type], tmp_path / label) for label in ("expected", "actual")
    )
    batch_tokens_option = "--data.eval_batch_tokens=6"
    batches = record_calls(monkeypatch, MODULE_CLASSES[model_type], "evaluate_records")
    main([command, f"--config={expected_directory}/config.yaml", batch_tokens_option])
    expected_batches = batches.copy()
    batches.clear()

    arguments = [command, f"--config={actual_directory}/config.yaml", batch_tokens_option]
    signal_option = make_callback_argument("SendSignalAtEvaluationBatch", stage=command, batch_idx=1, name=signal_name)
    assert get_exit_status([*arguments, signal_option]) == 128 + signal.Signals[signal_name]
    assert batches == expected_batches[:1]
    main(arguments)
    assert batches == expected_batches
    file_contents = [
        {path.name: path.read_bytes() for path in (run_directory / command).iterdir()}
        for run_directory in (expected_directory, actual_directory)
    ]
    assert file_contents[0] == file_contents[1]


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_fit_resumes_within_validation_and_test(run_fit, make_fit_arguments, tmp_path, monkeypatch, stage):
    batches = record_calls(monkeypatch, XPromptModule, "evaluate_records")
    expected_directory = run_fit("xprompt", tmp_path / "expected", SMALL_BATCH_OPTION)
    expected_batches = batches.copy()
    batches.clear()

    signal_option = make_callback_argument("SendSignalAtEvaluationBatch", stage=stage, batch_idx=1)
    assert (
        get_exit_status(["fit", *make_fit_arguments("xprompt", tmp_path / "actual", SMALL_BATCH_OPTION, signal_option)])
        == 143
    )
    actual_directory = run_fit("xprompt", tmp_path / "actual", SMALL_BATCH_OPTION)
    assert batches == expected_batches
    assert read_metrics(actual_directory) == read_metrics(expected_directory)
    assert read_jsonl(actual_directory, "samples") == read_jsonl(expected_directory, "samples")
    assert not (actual_directory / "evaluation_journal").exists()


def test_journal_of_different_checkpoint_is_ignored(finished_runs, tmp_path, monkeypatch):
    run_directory = shutil.copytree(finished_runs["props"], tmp_path / "run")
    arguments = ["test", f"--config={run_directory}/config.yaml", SMALL_BATCH_OPTION]
    get_exit_status([*arguments, make_callback_argument("SendSignalAtEvaluationBatch", stage="test", batch_idx=1)])
    shutil.copy(run_directory / "checkpoints/last.ckpt", run_directory / "checkpoints/best.ckpt")
    batches = record_calls(monkeypatch, PropsModule, "evaluate_records")
    main(arguments)
    assert sum(map(len, batches)) == len(read_jsonl(run_directory))


@pytest.mark.parametrize("command", ["fit", "keywords"])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_keyword_stage_stops_and_resumes(make_fit_arguments, tmp_path, monkeypatch, command, signal_number):
    monkeypatch.setattr(keyword_stage, "EXTRACTION_CHUNK_SIZE", 50)
    monkeypatch.setattr(keyword_stage, "select_keywords", lambda _, texts, *args, **kwargs: [None] * len(texts))
    chunks = record_calls(monkeypatch, keyword_stage, "select_keywords", 1, signal_number)
    options = [f"--data.keyword_file={tmp_path}/keywords.jsonl", "--trainer.max_steps=1", "--data.batch_tokens=5000"]
    arguments = [command, *make_fit_arguments("xprompt", tmp_path / "run", *options)]
    assert get_exit_status(arguments) == 128 + signal_number
    assert len(read_jsonl(tmp_path, "keywords")) == 50
    main(arguments)
    assert sum(map(len, chunks)) == len(read_jsonl(tmp_path, "keywords")) > 100


def test_token_counting_stops_and_resumes(make_fit_arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("XPROPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus_cache, "MIN_CACHED_BYTES", 1)
    monkeypatch.setattr(corpus_cache, "get_code_hash", lambda: "fixed")
    monkeypatch.setattr(base, "TOKEN_COUNT_CACHE_CHUNK_SIZE", 10)
    chunks = record_calls(monkeypatch, AdaptedModel, "count_tokens", signal_at_call=2)
    arguments = ["fit", *make_fit_arguments("props", tmp_path / "run", "--trainer.max_steps=1")]
    assert get_exit_status(arguments) == 143
    assert len(chunks) == 2
    main(arguments)
    sources = [example.source for chunk in chunks for example in chunk]
    assert len(sources) == len(set(sources)) == 61


def test_exit_status_is_preserved_when_exception_is_caught():
    with pytest.raises(SystemExit) as exit_info, exit_on_stop_signals(), suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)
    assert exit_info.value.code == 143
