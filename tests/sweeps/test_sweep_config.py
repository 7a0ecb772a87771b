"""Compares the parsing and expansion of sweep files with W&B's implementation."""

import json
from pathlib import Path

import numpy as np
import pytest
import sweeps
from sweeps.config import schema_violations_from_proposed_config
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args, load_sweep_config

from commands.cli.config_arguments import PACKAGE_ROOT
from commands.cli.lightning_cli import XPropsCLI
from commands.sweeps.plan import SweepPlan
from commands.sweeps.sweep_config import SweepConfig
from commands.sweeps.trial_parameters import normalize_parameters
from xprops.errors import XPropsError

SWEEP_CONFIG_DIRECTORY = PACKAGE_ROOT / "configs/sweeps"
SHIPPED_SWEEP_PATHS = sorted(str(path) for path in SWEEP_CONFIG_DIRECTORY.rglob("*.yaml"))
GRID_SWEEP_PATHS = [path for path in SHIPPED_SWEEP_PATHS if SweepConfig.from_file(path).is_grid]
SEARCH_SWEEP_PATHS = [path for path in SHIPPED_SWEEP_PATHS if path not in GRID_SWEEP_PATHS]


def get_sweep_name(path):
    return "_".join(Path(path).relative_to(SWEEP_CONFIG_DIRECTORY).with_suffix("").parts)


def sample_trials_with_wandb(path, trial_count=1000):
    """Return the parameters that a W&B agent passes to `trial`, for up to `trial_count` trials of the sweep `path`."""
    runs = sweeps.next_runs(load_sweep_config(path), [], n=trial_count)
    return [
        normalize_parameters(json.loads(create_sweep_command_args({"args": run.config})["args_json"][0]))
        for run in runs
        if run
    ]


def mark_trials_finished(path):
    sweep = SweepConfig.from_file(path)
    for parameters in sweep.expand_grid():
        run_directory = SweepPlan.from_arguments(sweep.name, []).get_run_directory(parameters)
        run_directory.mkdir(parents=True)
        (run_directory / "metrics.json").write_text("{}")


@pytest.mark.parametrize("path", SHIPPED_SWEEP_PATHS, ids=get_sweep_name)
def test_shipped_sweep_passes_wandb_schema(path):
    config = load_sweep_config(path)
    assert schema_violations_from_proposed_config(config) == []
    assert (PACKAGE_ROOT / config["program"]).is_file()
    assert config["name"] == SweepConfig.from_file(path).name == get_sweep_name(path)


@pytest.mark.parametrize("path", GRID_SWEEP_PATHS, ids=get_sweep_name)
def test_grid_run_directories_match_wandb(path):
    plan = SweepPlan.from_arguments("any", [])
    run_directories = [plan.get_run_directory(parameters) for parameters in SweepConfig.from_file(path).expand_grid()]
    assert sorted(run_directories) == sorted(
        plan.get_run_directory(parameters) for parameters in sample_trials_with_wandb(path)
    )
    assert len(set(run_directories)) == len(run_directories) > 1


@pytest.mark.parametrize("path", GRID_SWEEP_PATHS, ids=get_sweep_name)
def test_grid_trials_have_distinct_configs(path):
    mark_trials_finished("configs/sweeps/props_support_zero_shot.yaml")
    mark_trials_finished("configs/sweeps/small/support_zero_shot.yaml")
    trials = [parameters for parameters in sample_trials_with_wandb(path) if parameters.get("seed_everything", 0) == 0]
    configs = [
        XPropsCLI("fit", SweepPlan.from_arguments("any", []).build_fit_arguments(parameters)).config
        for parameters in trials
    ]
    assert len({repr((config.model, config.data)) for config in configs}) == len(trials) > 1


@pytest.mark.parametrize("path", SEARCH_SWEEP_PATHS, ids=get_sweep_name)
def test_search_samples_valid_trials_that_skip_testing(path):
    np.random.seed(0)
    for parameters in sample_trials_with_wandb(path, 3):
        cli = XPropsCLI("fit", SweepPlan.from_arguments("any", []).build_fit_arguments(parameters))
        assert cli.model.lr == parameters["model.lr"]
        assert cli.model.monitor == load_sweep_config(path)["metric"]["name"]
        assert cli.config.trainer.limit_test_batches == 0


@pytest.mark.parametrize(
    "path", [path for path in GRID_SWEEP_PATHS if path.endswith("_rates.yaml")], ids=get_sweep_name
)
def test_learning_rate_sweeps_skip_testing(path):
    assert {parameters["trainer.limit_test_batches"] for parameters in SweepConfig.from_file(path).expand_grid()} == {0}


def test_searched_rule_counts_divide_shipped_generator_dims():
    search_space = SweepConfig.from_file("configs/sweeps/search_props.yaml").parameters
    rule_counts = search_space["model.method.rules"]["values"]
    model_configs = [
        load_sweep_config(path)["model"]
        for path in (PACKAGE_ROOT / "configs").rglob("props_*.yaml")
        if SWEEP_CONFIG_DIRECTORY not in path.parents
    ]
    generator_dims = {
        model_config["init_args"]["method"].get("init_args", {}).get("width", 256) for model_config in model_configs
    }
    assert {generator_dim % rule_count for generator_dim in generator_dims for rule_count in rule_counts} == {0}
    assert search_space["model.method.k"]["max"] <= min(rule_counts)


def test_nested_parameters_ranges_and_nulls_match_wandb(write_sweep):
    nested_parameters = {"parameters": {"lr": {"values": [None, 1.0]}, "method.k": {"min": 1, "max": 3}}}
    path = write_sweep({"model": nested_parameters, "data.directions": {"value": ["en-fr"]}})
    trials = SweepConfig.from_file(path).expand_grid()
    assert sorted(map(repr, trials)) == sorted(map(repr, sample_trials_with_wandb(path)))
    assert trials[0] == {"data.directions": ["en-fr"], "model.lr": None, "model.method.k": 1}


def test_env_macros_expand_like_wandb_agent(write_sweep, monkeypatch):
    monkeypatch.setenv("CORPUS", "a b")
    path = write_sweep({}, "--data.path=${envvar:CORPUS}/c")
    assert SweepConfig.from_file(path).arguments == create_sweep_command(load_sweep_config(path)["command"])[-1:]


@pytest.mark.parametrize(
    ("sweep_fields", "expected_message"),
    [
        ({"method": "best"}, "not a sweep file"),
        ({"method": "bayes"}, "random or bayes sweep.*--sweep_id"),
        ({"command": None}, "does not call `trial`"),
        ({"command": ["trial", "example", "${args}"]}, "does not call `trial`"),
        ({"parameters": {"model.lr": [1, 2]}}, "model.lr .* has no grid values"),
        ({"parameters": {"model.lr": {"values": []}}}, "model.lr .* has no grid values"),
        ({"parameters": {"model.lr": {"min": 0.1, "max": 0.2}}}, "model.lr .* has no grid values"),
        ({"parameters": {"method": {"value": "fft"}, "row": {"value": {"method": "prefix"}}}}, "sets method twice"),
    ],
)
def test_invalid_sweep_file_raises_error(write_sweep, sweep_fields, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        SweepConfig.from_file(write_sweep(**{"parameters": {}} | sweep_fields)).expand_grid()


def test_few_shot_trial_starts_from_matching_zero_shot_run():
    parameters = SweepConfig.from_file("configs/sweeps/props_support_few_shot.yaml").expand_grid()[4]
    plan = SweepPlan.from_arguments("props_support_few_shot", [])
    with pytest.raises(XPropsError, match=r"has not finished. First run .*props_support_zero_shot.yaml"):
        plan.get_pending_trials([parameters])
    mark_trials_finished("configs/sweeps/props_support_zero_shot.yaml")
    (start_from,) = XPropsCLI("fit", plan.build_fit_arguments(parameters)).model.start_from
    assert (parameters["method"], parameters["seed_everything"]) == ("prefix_pp", 1)
    assert start_from.startswith("runs/props_support_zero_shot/prefix_pp__instructions-simple__seed-1__")
    with pytest.raises(XPropsError, match="but 0 match"):
        plan.build_fit_arguments(parameters | {"seed_everything": 9})
