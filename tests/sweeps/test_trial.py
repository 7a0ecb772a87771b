import json
import os
import re
import sys
from pathlib import Path

import pytest
import wandb
import yaml

from commands.cli.lightning_cli import XPropsCLI
from commands.sweeps.plan import SweepPlan
from commands.sweeps.trial import run_trial
from commands.sweeps.trial_parameters import normalize_parameters
from xprops.errors import XPropsError

PARAMETERS = {"experiment": "props_scan", "method": "fft", "seed_everything": 1}


def get_run_directory(parameter_values=PARAMETERS, arguments=()):
    return SweepPlan.from_arguments("example", arguments).get_run_directory(normalize_parameters(parameter_values))


def test_run_directory_name_is_stable():
    assert get_run_directory() == Path("runs/example/fft__seed-1__17736d5d")


def test_run_directory_ignores_argument_syntax_and_hardware():
    assert get_run_directory({"model": {"lr": 1.0}, "method": None}) == get_run_directory(
        {"method": None, "model.lr": 1}
    )
    assert get_run_directory(arguments=["--data.path", "a"]) == get_run_directory(arguments=["--data.path=a"])
    assert (
        get_run_directory(arguments=["-c", "configs/hardware/fsdp.yaml", "--trainer.devices=8"]) == get_run_directory()
    )
    assert get_run_directory(arguments=["--trainer.default_root_dir=/big"]) == "/big" / get_run_directory().relative_to(
        "runs"
    )


def test_identity_arguments_change_run_directory():
    identity_arguments = [
        "--data.path=a",
        "--config=configs/small/props_scan.yaml",
        "--config=configs/hardware/nf4.yaml",
    ]
    run_directories = [get_run_directory(arguments=[argument]) for argument in identity_arguments]
    assert len({get_run_directory(), *run_directories}) == 4


def test_arbitrary_values_map_to_safe_unique_directory_names():
    texts = ["../..", "a/b", "a b", "a-b", "A-B", "é\n*", "", "x" * 300, "x" * 301, None, ["a", "b"]]
    run_directories = [get_run_directory({"data.instruction": text}) for text in texts]
    assert all(
        path.parent == Path("runs/example") and re.fullmatch(r"\w[\w.-]{1,120}", path.name) for path in run_directories
    )
    assert len({path.name.lower() for path in run_directories}) == len(texts)


def test_swept_parameters_preserve_types_and_override_arguments():
    plan = SweepPlan.from_arguments(
        "example", ["--config=configs/small/props_europarl.yaml", "--data.max_train=7", "--model.warmup=0.5"]
    )
    values = {"method": "fft", "data.max_train": None, "data.held_out": ["fr-de"], "model.weight_decay": 1e-5}
    cli = XPropsCLI("fit", plan.build_fit_arguments(normalize_parameters(values | {"experiment": "props_europarl"})))
    model = cli.model
    datamodule = cli.datamodule
    assert (cli.name, model.backbone_config.name, model.warmup) == ("props_europarl", "google-t5/t5-small", 0.5)
    assert (model.lr, model.weight_decay, datamodule.max_examples_by_split["train"], datamodule.held_out) == (
        None,
        1e-5,
        None,
        {"fr-de"},
    )


def test_trial_logs_to_wandb_agent_run(tiny_fit_arguments, monkeypatch, request):
    request.addfinalizer(wandb.teardown)  # W&B caches the environment for the whole process
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep123")
    monkeypatch.setenv("WANDB_RUN_ID", "agent123")
    Path("values.json").write_text(json.dumps({"experiment": "props_custom", "method": None, "model.lr": 1e-5}))
    run_trial(["example", "values.json", *tiny_fit_arguments])
    (run_directory,) = Path("runs/example").iterdir()
    assert "test/exact_match" in json.loads((run_directory / "metrics.json").read_text())
    assert yaml.safe_load((run_directory / "config.yaml").read_text())["model"]["init_args"]["lr"] == 1e-5
    assert [path.name for path in run_directory.glob("**/offline-run-*/*.wandb")] == ["run-agent123.wandb"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["../up", "{}"], "not a valid directory name"),
        (["example", "absent.json"], "Cannot read trial parameters from absent.json"),
        (["example", '{"method": "prefx"}'], "no config file configs/method/prefx.yaml"),
        (["example", '{"trainer.default_root_dir": "a"}'], "default_root_dir cannot be swept"),
        (["example", "{}", "--partion=gpu"], "--partion is not an option"),
        (["example", "{}", "--data.path"], "--data.path has no value"),
    ],
)
def test_invalid_trial_argument_raises_error(arguments, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        run_trial(arguments)


@pytest.mark.parametrize(
    "argument",
    [
        "--trainer.accumulate_grad_batches=4",
        "--data.init_args.eval_batch_tokens=64",
        "--model.backbone.activation_checkpointing=true",
        "--trainer.logger.init_args.project=other",
    ],
)
def test_non_identity_argument_does_not_change_run_directory(argument):
    assert get_run_directory(arguments=[argument]) == get_run_directory()


@pytest.mark.parametrize("accumulation_values", [["2"], ["8"], []])
def test_legacy_run_directory_name_is_reused(accumulation_values):
    # The directory name that xprops 0.3.0 generates for --trainer.accumulate_grad_batches=2 --data.path=a.
    legacy_directory = Path("runs/example/fft__seed-1__dd77c1da")
    legacy_directory.mkdir(parents=True)
    (legacy_directory / "config.yaml").write_text("trainer: {accumulate_grad_batches: 2}")
    options = [f"--trainer.accumulate_grad_batches={value}" for value in accumulation_values]
    assert get_run_directory(arguments=[*options, "--data.path=a"]) == legacy_directory
    assert get_run_directory(arguments=[*options, "--data.path=b"]) != legacy_directory


def test_rank_reports_usr1_through_requeue_file(monkeypatch):
    monkeypatch.setenv("XPROPS_REQUEUE_FILE", "requeue")
    monkeypatch.setattr("commands.sweeps.trial.run_fit", lambda _: sys.exit(143))
    with pytest.raises(SystemExit, match="143"):
        run_trial(["example", "{}"])
    assert not Path("requeue").exists()
    monkeypatch.setattr("commands.sweeps.trial.run_fit", lambda _: sys.exit(138))
    run_trial(["example", "{}"])
    assert Path("requeue").exists()


@pytest.mark.slow
def test_finished_run_is_verified_after_data_file_changes(tiny_fit_arguments):
    parameters = {"experiment": "props_custom"}
    plan = SweepPlan.from_arguments("example", tiny_fit_arguments)
    arguments = ["example", json.dumps(parameters), *tiny_fit_arguments]
    data_path = Path(tiny_fit_arguments[0].removeprefix("--data.path="))
    run_trial(arguments)
    assert plan.get_pending_trials([parameters]) == []

    data_path.touch()
    assert plan.get_pending_trials([parameters]) == [parameters]
    run_trial(arguments)
    assert plan.get_pending_trials([parameters]) == []

    replacement_path = Path("older.csv")
    replacement_path.write_text("\n".join(data_path.read_text().splitlines()[:-5]))
    os.utime(replacement_path, (0, 0))
    replacement_path.replace(data_path)
    with pytest.raises(XPropsError, match="differs in the data"):
        run_trial(arguments)
    assert plan.get_pending_trials([parameters]) == [parameters]
