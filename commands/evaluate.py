"""`validate`, `test` and `predict`: evaluate a run's best checkpoint with the given config."""

import logging
from collections.abc import Sequence
from pathlib import Path

from callbacks.evaluation_journal import EvaluationJournal
from commands.cli.console import print_metrics
from commands.cli.lightning_cli import XPropsCLI
from commands.download import check_offline_cache
from commands.runs.directory import CONFIG_FILENAME, RunDirectory, write_results
from commands.runs.identity import get_identity_settings
from commands.runs.leakage import exclude_training_records
from commands.runs.trainer_factory import explain_out_of_memory, make_trainer
from xprops.errors import XPropsError
from xprops.seeding import hash_json

log = logging.getLogger(__name__)


def run_validate(arguments: Sequence[str]) -> None:
    _evaluate("validate", arguments)


def run_test(arguments: Sequence[str]) -> None:
    _evaluate("test", arguments)


def run_predict(arguments: Sequence[str]) -> None:
    _evaluate("predict", arguments)


def _evaluate(command: str, arguments: Sequence[str]) -> None:
    experiment = XPropsCLI(command, arguments)
    module = experiment.model
    datamodule = experiment.datamodule
    run = RunDirectory(experiment.stored_run_directory or experiment.output_directory)
    checkpoint_path = experiment.config.ckpt_path or (run.best_checkpoint_path if experiment.should_train else None)
    if checkpoint_path and not Path(checkpoint_path).exists():
        raise XPropsError(
            f"There is no checkpoint {checkpoint_path} to {command}."
            f" Run `fit` first, or pass --config RUN/{CONFIG_FILENAME}."
        )
    if module.start_from and run.is_finished:  # the run's export contains every tensor of `start_from`
        module.start_from = [str(run.export_directory)]
    check_offline_cache(experiment)
    datamodule.validate_corpus()
    data_hashes = datamodule.hashes
    training_run = RunDirectory(Path(checkpoint_path).parent.parent) if checkpoint_path else run
    if training_run.exists and command == "test":
        exclude_training_records(training_run, datamodule)

    # Write to a subdirectory per config, so that the results of `fit` are never overwritten.
    changed_settings = run.diff_config(experiment.resolved_config, data_hashes) if run.exists else {}
    overrides = [changed_settings, experiment.config.ckpt_path]
    directory_name = f"{command}-{hash_json(overrides)[:8]}" if any(overrides) else command
    output_directory = experiment.output_directory / directory_name
    journal = EvaluationJournal(
        output_directory, hash_json(get_identity_settings(experiment.resolved_config), data_hashes)
    )
    is_fast_dev_run = experiment.config.trainer.fast_dev_run
    trainer = make_trainer(experiment, output_directory, [] if is_fast_dev_run else [journal])
    loop_kwargs = {"return_predictions": False} if command == "predict" else {"verbose": False}
    with explain_out_of_memory():
        getattr(trainer, command)(module, datamodule=datamodule, ckpt_path=checkpoint_path, **loop_kwargs)
    if not trainer.is_global_zero or is_fast_dev_run:
        return
    metrics = module.get_metrics()
    write_results(output_directory, metrics, module.predictions)
    journal.remove()
    if metrics:
        print_metrics(metrics)
    log.info("The results are in %s.", output_directory)
