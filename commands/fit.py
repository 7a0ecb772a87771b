"""`fit`: train or resume, test the best checkpoint, and export it."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning import Trainer

from callbacks.checkpoint import BestAndLastCheckpoint
from callbacks.evaluation_journal import EvaluationJournal
from callbacks.finite_loss import FiniteLossCheck
from callbacks.timer import TrainingTimer
from callbacks.validation_summary import ValidationSummary
from commands.cli.console import print_metrics
from commands.cli.lightning_cli import XPropsCLI
from commands.download import check_offline_cache
from commands.runs.directory import RunDirectory, write_results
from commands.runs.identity import (
    IMPLIED_VALUES,
    find_changed_settings,
    get_identity_settings,
    normalize_key,
    normalize_settings,
)
from commands.runs.leakage import save_training_hashes
from commands.runs.loggers import log_results, make_loggers, manage_logger_runs
from commands.runs.trainer_factory import explain_out_of_memory, make_trainer
from lightning_modules.base import PromptModule
from lightning_modules.checkpoint_io import SafeCheckpointIO, extract_export
from xprops.protocols import ShardingStrategy
from xprops.seeding import hash_json

log = logging.getLogger(__name__)

# The value that enables automatic selection, by config key. A stored run overrides it with its recorded value.
AUTOMATIC_VALUES = {"model.chat": "auto", "model.decoding.max_tokens": None, "model.select_by": None}


def run_fit(arguments: Sequence[str]) -> None:
    experiment = XPropsCLI("fit", arguments)
    if inherited_arguments := _find_inherited_arguments(experiment):
        experiment = XPropsCLI("fit", [*arguments, *inherited_arguments])
    check_offline_cache(experiment)
    with explain_out_of_memory():
        if experiment.config.trainer.fast_dev_run:
            _run_fast_dev_run(experiment)
        else:
            _run_in_directory(experiment, RunDirectory(experiment.output_directory))


def _run_in_directory(experiment: XPropsCLI, run: RunDirectory) -> None:
    datamodule = experiment.datamodule
    config = experiment.resolved_config
    datamodule.validate_corpus()
    run_id = run.get_run_id()
    checkpoint_callback = BestAndLastCheckpoint(
        run.best_checkpoint_path, run.last_checkpoint_path, experiment.config.checkpoint_minutes
    )
    timer = TrainingTimer()
    journal = EvaluationJournal(run.path, hash_json(get_identity_settings(config), datamodule.hashes))
    callbacks = [ValidationSummary(), timer, FiniteLossCheck(), journal, checkpoint_callback]
    trainer = make_trainer(experiment, run.path, callbacks, make_loggers(experiment, run.path, run_id))

    with run.acquire_lock() if trainer.is_global_zero else nullcontext():
        run.validate_writable(config, datamodule.hashes)
        if run.is_finished:
            log.info("%s has already finished. To run it again, pass another --trainer.default_root_dir.", run.path)
            if trainer.is_global_zero:
                print_metrics(run.read_metrics())
            return
        if trainer.is_global_zero:
            run.write_metadata(experiment.name, run_id, config, datamodule.hashes)
            experiment.local_paths.write(run.path)
            save_training_hashes(run, datamodule)
        with manage_logger_runs(trainer, config):
            module = _train_and_test(experiment, trainer, run)
            if not trainer.is_global_zero:
                return
            test_metrics = module.get_metrics()
            statistics = module.get_model_statistics() | timer.get_metrics(trainer.strategy.root_device)
            metrics = test_metrics | checkpoint_callback.best_metrics | statistics
            _save_export(module, run, metrics, is_trained=experiment.should_train)
            write_results(run.path, metrics, module.predictions)
            journal.remove()
            log_results(trainer, metrics, run.export_directory)
            print_metrics((test_metrics or checkpoint_callback.best_metrics) | statistics)
            log.info("The run is in %s.", run.path)


def _find_inherited_arguments(experiment: XPropsCLI) -> list[str]:
    """Return overrides that replace `AUTOMATIC_VALUES` with the stored run's, if the run is otherwise the same."""
    run = RunDirectory(experiment.output_directory)
    if not run.exists:
        return []
    stored_config = run.read_metadata()["settings"]
    changed_settings = find_changed_settings(stored_config, get_identity_settings(experiment.resolved_config))
    changed_values = {normalize_key(key): value for key, value in changed_settings.items()}
    if not all(item in AUTOMATIC_VALUES.items() for item in changed_values.items()):
        return []
    stored_values = IMPLIED_VALUES | normalize_settings(stored_config)
    return [f"--{key}={json.dumps(stored_values[key]).strip('"')}" for key in changed_values]


def _train_and_test(experiment: XPropsCLI, trainer: Trainer, run: RunDirectory) -> PromptModule:
    module = experiment.model
    datamodule = experiment.datamodule
    if experiment.should_train:
        resume_checkpoint = experiment.config.ckpt_path
        if run.last_checkpoint_path.exists():
            resume_checkpoint = run.last_checkpoint_path
        if resume_checkpoint:
            log.info("Resuming from %s.", resume_checkpoint)
            module.is_resuming = True
        trainer.fit(module, datamodule=datamodule, ckpt_path=resume_checkpoint)
        if isinstance(trainer.strategy, ShardingStrategy):  # a checkpoint is restored before the model is sharded
            module = experiment.instantiate_module()
    module.eval_metrics = {}
    module.predictions = []
    trainer.test(
        module,
        datamodule=datamodule,
        ckpt_path=run.best_checkpoint_path if experiment.should_train else None,
        verbose=False,
    )
    return module


def _save_export(module: PromptModule, run: RunDirectory, metrics: Mapping[str, float], *, is_trained: bool) -> None:
    """Export from the checkpoint, which is unsharded under every strategy."""
    if is_trained:
        checkpoint = SafeCheckpointIO().load_checkpoint(run.best_checkpoint_path)
        export = extract_export(checkpoint, run.best_checkpoint_path)
    else:
        export = module.initial_export
    module.prompted_model.record_metrics(export, metrics)
    export.save(run.export_directory, metrics)


def _run_fast_dev_run(experiment: XPropsCLI) -> None:
    """Run a few batches of each loop, as Lightning does, without creating a run directory."""
    module = experiment.model
    datamodule = experiment.datamodule
    datamodule.validate_corpus()
    with TemporaryDirectory() as directory:
        trainer = make_trainer(experiment, Path(directory), [])
        if experiment.should_train:
            trainer.fit(module, datamodule=datamodule)
            if isinstance(trainer.strategy, ShardingStrategy):
                module = experiment.instantiate_module()
        trainer.test(module, datamodule=datamodule, verbose=False)
    log.info("fast_dev_run has finished. Nothing was saved.")
