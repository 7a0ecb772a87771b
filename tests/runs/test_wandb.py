"""Tests the W&B logger in offline mode."""

import json
from unittest.mock import Mock, call

import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger

from commands.runs.loggers import manage_logger_runs
from tests.runs.conftest import read_metrics, run_expecting_error
from tests.runs.test_fit import make_callback_argument
from xprops.metrics.groups import split_group_metrics

WANDB_CONFIG_ARGUMENT = "--config=configs/logger/wandb.yaml"


@pytest.fixture(autouse=True)
def isolate_wandb(tmp_path_factory, monkeypatch):
    for variable_name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(variable_name, str(tmp_path_factory.mktemp("wandb")))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


def get_wandb_run_ids(run_directory):
    return {path.stem.removeprefix("run-") for path in run_directory.glob("wandb/offline-run-*/*.wandb")}


@pytest.mark.parametrize(
    ("model_type", "media_patterns"), [("xprompt", ["table/samples*"]), ("props", ["table/rules*", "images/rules*"])]
)
def test_config_metrics_tables_images_and_export_are_logged(run_fit, tmp_path, monkeypatch, model_type, media_patterns):
    logged_values = {}
    original_finish = wandb.Run.finish
    original_log_artifact = wandb.Run.log_artifact

    def record_finish(run, *args, **kwargs):
        logged_values.update(config=dict(run.config), summary=dict(run.summary))
        return original_finish(run, *args, **kwargs)

    def record_artifact(run, *args, **kwargs):
        artifact = original_log_artifact(run, *args, **kwargs)
        logged_values[artifact.type] = set(artifact.manifest.entries)
        return artifact

    monkeypatch.setattr(wandb.Run, "finish", record_finish)
    monkeypatch.setattr(wandb.Run, "log_artifact", record_artifact)
    run_directory = run_fit(model_type, tmp_path, WANDB_CONFIG_ARGUMENT)
    assert logged_values["config"]["trainer"]["max_steps"] == 12
    overall_metrics, metrics_by_group = split_group_metrics(read_metrics(run_directory))
    assert {name: logged_values["summary"][name] for name in overall_metrics} == pytest.approx(overall_metrics)
    (table_path,) = run_directory.glob("wandb/offline-run-*/files/media/table/metrics_by_group*")
    table = json.loads(table_path.read_text())
    row_by_group = {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["data"]}
    assert metrics_by_group
    assert all(
        row_by_group[group].items() >= group_metrics.items() for group, group_metrics in metrics_by_group.items()
    )
    assert "train/loss" in logged_values["summary"]
    assert logged_values["model"] == {"xprops.json", "trained.safetensors", "README.md"}
    assert all(list(run_directory.glob(f"wandb/offline-run-*/files/media/{pattern}")) for pattern in media_patterns)


def test_resumed_run_reuses_wandb_id_and_repeated_run_has_new_id(run_fit, tmp_path):
    with pytest.raises(SystemExit):
        run_fit("props", tmp_path / "first", WANDB_CONFIG_ARGUMENT, make_callback_argument("SendSignalAtStep", step=2))
    assert wandb.run is None
    resumed_directory, repeated_directory = (
        run_fit("props", tmp_path / name, WANDB_CONFIG_ARGUMENT) for name in ("first", "second")
    )
    assert (
        get_wandb_run_ids(resumed_directory)
        == {json.loads((resumed_directory / "run.json").read_text())["id"]}
        != get_wandb_run_ids(repeated_directory)
    )


def test_missing_login_exits_with_single_line_error_and_default_logger_skips_wandb(
    make_fit_arguments, finished_runs, tmp_path, monkeypatch
):
    def raise_usage_error(**_):
        raise wandb.errors.UsageError("No API key configured")

    monkeypatch.setattr(wandb, "init", raise_usage_error)
    assert "wandb login" in run_expecting_error("fit", *make_fit_arguments("props", tmp_path, WANDB_CONFIG_ARGUMENT))
    assert not (finished_runs["props"] / "wandb").exists()


def test_group_metrics_are_split_for_any_group_name():
    overall_metrics = {"test/id/ppl": 1, "test/id/accuracy": 2, "test/id/no_prompt/ppl": 3}
    group_metrics = {"test/id/ppl/ppl": 4, "test/id/accuracy/ppl": 5, "test/id/no_prompt/ppl/AC/DC": 6}
    expected = {"ppl": {"test/id/ppl": 4, "test/id/accuracy": 5}, "AC/DC": {"test/id/no_prompt/ppl": 6}}
    assert split_group_metrics(overall_metrics | group_metrics) == (overall_metrics, expected)


@pytest.mark.parametrize(
    ("error", "expected_calls"),
    [
        (SystemExit(138), [call.mark_preempting(), call.finish(138)]),
        (KeyboardInterrupt(), [call.mark_preempting(), call.finish(130)]),
        (SystemExit("Error"), [call.finish(1)]),
        (ValueError(), [call.finish(1)]),
    ],
)
def test_only_signal_marks_run_as_preempting(error, expected_calls):
    logger = Mock(WandbLogger, experiment=Mock(wandb.Run))
    with pytest.raises(type(error)), manage_logger_runs(Mock(loggers=[logger], is_global_zero=True), {}):
        raise error
    assert logger.experiment.mock_calls == expected_calls
