"""Tests which config changes alter a run's identity, without loading a model."""

import pytest

from commands.runs.directory import RunDirectory
from xprops.errors import XPropsError

HASHES = {"data": "abc"}
SGD_CONFIG = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}


def build_config(class_path="lightning_modules.PropsModule", sections=(), **init_args):
    return {"model": {"class_path": class_path, "init_args": {"lr": 0.1} | init_args}, **dict(sections)}


@pytest.fixture
def unfinished_run(tmp_path):
    """An unfinished run with a checkpoint."""
    unfinished_run = RunDirectory(tmp_path)
    unfinished_run.write_metadata("experiment", "first-id", build_config(), HASHES)
    unfinished_run.checkpoint_directory.mkdir()
    unfinished_run.last_checkpoint_path.write_text("weights")
    return unfinished_run


@pytest.mark.parametrize(
    "config",
    [
        build_config("lightning_modules.props.PropsModule"),
        build_config(sections={"trainer": {"accumulate_grad_batches": 4}}),
        build_config(sections={"optimizer": None, "lr_scheduler": None}),
        build_config(added_in_later_version=True),
    ],
)
def test_equivalent_config_has_no_changes(unfinished_run, config):
    assert unfinished_run.diff_config(config, HASHES) == {}


@pytest.mark.parametrize(
    ("config", "expected_key"),
    [
        (build_config("my_package.PropsModule"), "model.class_path"),
        (build_config(lr=0.2), "model.lr"),
        (build_config(sections={"optimizer": SGD_CONFIG}), "optimizer.class_path"),
    ],
)
def test_different_config_is_rejected(unfinished_run, config, expected_key):
    with pytest.raises(XPropsError, match=f"differs in {expected_key}"):
        unfinished_run.validate_writable(config, HASHES)


def test_diverged_run_restarts_with_another_lr_and_archives_checkpoints(unfinished_run):
    with pytest.raises(FloatingPointError), unfinished_run.acquire_lock():
        raise FloatingPointError
    unfinished_run.validate_writable(build_config(), HASHES)
    assert unfinished_run.last_checkpoint_path.exists()

    run_id = unfinished_run.get_run_id()
    unfinished_run.validate_writable(build_config(lr=0.01), HASHES)
    unfinished_run.write_metadata("experiment", run_id, build_config(lr=0.01), HASHES)
    archived_run = RunDirectory(unfinished_run.path / "diverged-1")
    assert not unfinished_run.last_checkpoint_path.exists()
    assert archived_run.last_checkpoint_path.read_text() == "weights"
    assert archived_run.get_run_id() == "first-id" != unfinished_run.get_run_id()
    assert (
        archived_run.diff_config(build_config(), HASHES)
        == unfinished_run.diff_config(build_config(lr=0.01), HASHES)
        == {}
    )
