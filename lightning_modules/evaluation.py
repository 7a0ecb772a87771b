"""The validation, test and predict loops of every module."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lightning import LightningModule

from xprops import distributed
from xprops.batch import MicroBatch
from xprops.memory import map_within_memory
from xprops.metrics.groups import split_group_metrics
from xprops.protocols import DataModuleProtocol, RecordResult, ShardingStrategy

MAX_LOGGED_GROUPS = 20  # above this number of authors or tasks, only the overall metrics are logged


class EvaluationModule(LightningModule):
    """Evaluates each record independently, and aggregates all ranks' results at the end of the loop.

    Attributes:
        eval_metrics: The metrics of the last validation or test, in double precision.
        predictions: The rows of the last evaluation, from all ranks, in the order of the split.
    """

    monitor = "val/loss"
    mode = "min"

    def __init__(self) -> None:
        super().__init__()
        self.eval_metrics: dict[str, float] = {}
        self.predictions: list[dict[str, Any]] = []
        self.restored_results: dict[int, RecordResult] = {}
        self.batch_results: dict[int, RecordResult] = {}
        self._local_results: dict[int, RecordResult] = {}

    def evaluate_records(self, records: Sequence[Any]) -> list[RecordResult]:
        """Return one result for each record. It must not depend on the other records, nor change any state."""
        raise NotImplementedError

    def compute_metrics(self, records: Sequence[Any], results: Sequence[RecordResult]) -> Mapping[str, float]:
        """Aggregate the results of all evaluated records. The names have no "val/" or "test/" prefix.

        It may add fields to the results' rows, which `predictions` then has.
        """
        raise NotImplementedError

    @property
    def datamodule(self) -> DataModuleProtocol:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def split(self) -> str:
        return "validation" if self.trainer.validating or self.trainer.sanity_checking else "test"

    @property
    def metric_prefix(self) -> str:
        return "val" if self.split == "validation" else "test"

    @property
    def is_fit_validation(self) -> bool:
        """Whether this is a validation during `fit`, which computes only the metrics for checkpoint selection."""
        return self.trainer.state.fn == "fit"

    def get_metrics(self) -> dict[str, float]:
        """Return the metrics of the last evaluation, together with those that callbacks logged under its prefix."""
        metric_prefixes = tuple({f"{name.partition('/')[0]}/" for name in self.eval_metrics})
        logged_metrics = self.trainer.callback_metrics
        callback_names = [
            name for name in logged_metrics if name.startswith(metric_prefixes) and name not in self.eval_metrics
        ]
        return self.eval_metrics | {name: float(logged_metrics[name]) for name in callback_names}

    def map_inference[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Apply a batched function that runs the model, on all ranks together. Every rank gets all results."""
        return distributed.map_across_ranks(partial(self._run_inference, function), items, self._synchronize_inference)

    def on_fit_start(self) -> None:
        self.datamodule.prepare_records(self.map_inference)

    def on_validation_start(self) -> None:
        self.datamodule.prepare_records(self.map_inference)
        self._local_results = {}

    def validation_step(self, batch: MicroBatch[Any], batch_idx: int) -> None:
        pending_records = {
            index: record
            for index, record in zip(batch.indices, batch.records, strict=True)
            if index not in self.restored_results
        }
        with self._synchronize_inference():
            results = (
                self._run_inference(self.evaluate_records, list(pending_records.values())) if pending_records else []
            )
        self.batch_results = dict(zip(pending_records, results, strict=True))
        for index in batch.indices:
            self._local_results[index] = self.batch_results.get(index) or self.restored_results[index]

    def on_validation_epoch_end(self) -> None:
        records, results = self._gather_results()
        metrics = self.compute_metrics(records, results)
        self.eval_metrics = {f"{self.metric_prefix}/{name}": float(value) for name, value in metrics.items()}
        self._log_metrics()

    def on_test_start(self) -> None:
        self.on_validation_start()

    def test_step(self, batch: MicroBatch[Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def on_predict_start(self) -> None:
        self.on_validation_start()

    def predict_step(self, batch: MicroBatch[Any], batch_idx: int) -> list[dict[str, Any] | None]:
        """Return a row for each record of the batch, with the generated text under "prediction"."""
        self.validation_step(batch, batch_idx)
        return [self._local_results[index]["row"] for index in batch.indices]

    def on_predict_epoch_end(self) -> None:
        self._gather_results()
        self.eval_metrics = {}

    def _gather_results(self) -> tuple[list[Any], list[RecordResult]]:
        results_by_index: dict[int, RecordResult] = {}
        for rank_results in distributed.all_gather_object(self._local_results):
            results_by_index |= rank_results
        indices = sorted(results_by_index)
        results = [results_by_index[index] for index in indices]
        self.predictions = [row for result in results if (row := result["row"]) is not None]
        records = self.datamodule.splits[self.split]
        return [records[index] for index in indices], results

    def _log_metrics(self) -> None:
        overall_metrics, metrics_by_group = split_group_metrics(self.eval_metrics)
        # Every rank has the same values. Without `sync_dist`, Lightning would warn that they may differ.
        log_value = partial(self.log, batch_size=1, sync_dist=True, reduce_fx="max")
        logged_metrics = overall_metrics if len(metrics_by_group) > MAX_LOGGED_GROUPS else self.eval_metrics
        for name, value in logged_metrics.items():
            log_value(name, value, prog_bar=name in ("val/loss", self.monitor))
        if self.is_fit_validation:
            log_value("step", float(self.global_step))  # by default, Lightning logs global_step - 1

    def _synchronize_inference(self) -> AbstractContextManager[None]:
        strategy = self.trainer.strategy
        return strategy.synchronize_inference() if isinstance(strategy, ShardingStrategy) else nullcontext()

    def _run_inference[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        strategy = self.trainer.strategy
        if isinstance(strategy, ShardingStrategy) and strategy.shards_weights:
            return function(items)  # no retry: after a failed pass, the other ranks are blocked in its collectives
        return map_within_memory(function, items)
