"""Resumable validation, testing and prediction."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer

from xprops.protocols import ModuleProtocol, RecordResult
from xprops.seeding import hash_json

JOURNAL_DIRECTORY_NAME = "evaluation_journal"


class EvaluationJournal(Callback):
    """Appends each batch's results to a per-rank file. A resumed evaluation skips the records in any rank's file.

    Args:
        output_directory: The directory of the final results. It contains the journal until `remove` is called.
        run_key: Identifies the config and the data. Results stored under another key are never used.
    """

    def __init__(self, output_directory: Path, run_key: str) -> None:
        self.directory = output_directory / JOURNAL_DIRECTORY_NAME
        self.run_key = run_key

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        journal_key = hash_json(self.run_key, trainer.state.fn, trainer.state.stage, _identify_parameters(trainer))
        self._path = self.directory / f"{journal_key}-{trainer.global_rank}.jsonl"
        restored_results: dict[int, RecordResult] = {}
        for path in self.directory.glob(f"{journal_key}-*.jsonl"):
            restored_results |= _read_results(path)
        cast(ModuleProtocol, pl_module).restored_results = restored_results

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if results := cast(ModuleProtocol, pl_module).batch_results:
            self.directory.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="ascii") as file:
                file.write("\n" + json.dumps(list(results.items())))  # the line break ends a partial previous line

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cast(ModuleProtocol, pl_module).restored_results = {}
        if trainer.state.fn == "fit":
            self._path.unlink(missing_ok=True)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end


def _identify_parameters(trainer: Trainer) -> object:
    """Return a JSON value that changes whenever the evaluated parameters change."""
    if trainer.state.fn == "fit":
        return trainer.global_step
    if trainer.ckpt_path is None:
        return None
    checkpoint_stat = Path(trainer.ckpt_path).stat()
    return [checkpoint_stat.st_size, checkpoint_stat.st_mtime_ns]


def _read_results(path: Path) -> dict[int, RecordResult]:
    results: dict[int, RecordResult] = {}
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # the process was killed while it wrote this line
                results.update(json.loads(line))
    return results
