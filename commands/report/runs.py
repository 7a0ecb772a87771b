"""Reads one run directory: its config, seeds and metrics, and the hashes of the examples that it was evaluated on."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from commands.report.methods import infer_method_name
from commands.runs.directory import (
    CONFIG_FILENAME,
    METADATA_FILENAME,
    PREDICTIONS_FILENAME,
    RunDirectory,
    make_corrupt_file_error,
)
from commands.runs.identity import FlatConfig, normalize_settings
from xprops.errors import XPropsError
from xprops.seeding import hash_json

BACKBONE_KEY = "model.backbone.name"
START_FROM_KEY = "model.start_from"
DATA_HASH_KEY = "data"
PARENT_PREFIX = "start_from."  # prefixes the config keys of the run that `model.start_from` refers to
EXAMPLE_FIELDS = ("author", "text", "task", "conditions", "source", "target", "references")


@dataclass(frozen=True)
class EvaluationSet:
    """Identifies a run's evaluation examples. The hashes in run.json ignore batch limits and keywords.

    Attributes:
        split: "test", or "val" for a run that skips testing.
        batch_limit: The run's `trainer.limit_{split}_batches`.
        expected_examples_hash: Derived from the config, so it is also defined for an unfinished run.
        actual_examples_hash: Derived from the predictions. None unless a batch limit applied to testing.
        ood_hash: The hash of the texts and keywords of the OOD metrics. None without OOD metrics.
        validation_hash: The hash of the validation examples, on which the learning curves are computed.
    """

    split: str
    batch_limit: float | None
    expected_examples_hash: str
    actual_examples_hash: str | None
    ood_hash: str | None
    validation_hash: str


@dataclass(frozen=True, eq=False)
class Run:
    """The contents of a run directory.

    Attributes:
        display_path: `path` without its absolute prefix.
        config: Flat, with command-line keys. It is equal for runs that differ only by seed.
        seeds: The run's seed, followed by the seeds of its parent runs (`model.start_from`).
        metrics: Empty for an unfinished run.
    """

    path: Path
    display_path: str
    experiment: str
    method: str
    config: FlatConfig
    seeds: tuple[str, ...]
    is_finished: bool
    metrics: dict[str, float]
    evaluation_set: EvaluationSet

    @cached_property
    def config_hash(self) -> str:
        return hash_json(self.config)

    @property
    def backbone(self) -> str:
        return str(self.config.get(BACKBONE_KEY, "unknown"))

    @property
    def custom_metric_names(self) -> list[str]:
        """The class names of the `torchmetrics.Metric` entries of `model.metrics`."""
        entries = self.config.get("model.metrics") or []
        return [str(entry.get("class_path")).rpartition(".")[2] for entry in entries if isinstance(entry, dict)]

    @property
    def seed_label(self) -> str:
        return self.seeds[0] if len(set(self.seeds)) == 1 else " from ".join(self.seeds)


def read_run(path: Path) -> Run:
    """Read the run directory at `path`. Raises `XPropsError` if one of its files is corrupt."""
    directory = RunDirectory(path)
    metadata = directory.read_metadata()
    is_finished = directory.is_finished
    config, seeds = _read_config_and_seeds(directory)
    metrics = directory.read_metrics() if is_finished else {}
    return Run(
        path=path,
        display_path=str(path),
        experiment=metadata["experiment"],
        method=str(metadata.get("method") or infer_method_name(config)),
        config=config,
        seeds=seeds,
        is_finished=is_finished,
        metrics=metrics,
        evaluation_set=_identify_evaluation_set(directory, metadata["hashes"], config, metrics),
    )


def _read_config_and_seeds(
    directory: RunDirectory, visited_paths: tuple[Path, ...] = ()
) -> tuple[FlatConfig, tuple[str, ...]]:
    """Return `Run.config` and `Run.seeds`. A parent run is identified by its config, or if missing by its path."""
    metadata = directory.read_metadata()
    hashes = metadata["hashes"]
    if not all(isinstance(hashes.get(name), str) for name in (DATA_HASH_KEY, "train", "validation", "test")):
        raise make_corrupt_file_error(directory.path / METADATA_FILENAME, "the data hashes are missing")
    config = normalize_settings(metadata["settings"])
    config[DATA_HASH_KEY] = hashes[DATA_HASH_KEY]
    seeds = [str(config.pop("seed_everything", None))]

    start_from = config.get(START_FROM_KEY) or []
    sources = start_from if isinstance(start_from, list) else [start_from]
    visited_paths = (*visited_paths, directory.path.resolve())
    parent_labels = []
    for index, source in enumerate(map(str, sources)):
        try:
            parent = _find_parent_run(directory, source, visited_paths)
            parent_config, parent_seeds = _read_config_and_seeds(parent, visited_paths)
        except XPropsError, OSError:
            parent_labels.append(source)
            continue
        prefix = f"{PARENT_PREFIX}{index + 1}." if index else PARENT_PREFIX
        config |= {prefix + key: value for key, value in parent_config.items()}
        parent_labels.append(f"a run of {parent_config.get('data.class_path', 'unknown').removesuffix('DataModule')}")
        seeds += parent_seeds
    if START_FROM_KEY in config:
        config[START_FROM_KEY] = parent_labels if len(parent_labels) > 1 else next(iter(parent_labels), None)
    return config, tuple(seeds)


def _find_parent_run(directory: RunDirectory, source: str, visited_paths: tuple[Path, ...]) -> RunDirectory:
    """Resolve `source` relative to the run first, so that both runs can be moved together, and then literally."""
    source_path = Path(source).expanduser()
    candidates = [source_path]
    if original_directory := _read_original_directory(directory):
        candidates.insert(0, directory.path.resolve() / os.path.relpath(source_path, original_directory))
    for candidate in map(Path.resolve, candidates):
        parent = RunDirectory(candidate.parent if candidate.name == "export" else candidate)
        if parent.exists and parent.path not in visited_paths:
            return parent
    raise FileNotFoundError(source)


def _read_original_directory(directory: RunDirectory) -> Path | None:
    try:
        config = yaml.safe_load((directory.path / CONFIG_FILENAME).read_bytes())
        return Path(config["trainer"]["default_root_dir"]).expanduser()
    except OSError, yaml.YAMLError, KeyError, TypeError:
        return None


def _identify_evaluation_set(
    directory: RunDirectory, hashes: dict[str, str], config: FlatConfig, metrics: dict[str, float]
) -> EvaluationSet:
    test_limit = config.get("trainer.limit_test_batches")
    validation_limit = config.get("trainer.limit_val_batches")
    is_tested = any(key.startswith("test/") for key in metrics) if metrics else test_limit != 0
    split = "test" if is_tested else "val"

    validation_hash = hashes["validation"]
    if validation_limit is not None:  # the tokenizer determines which examples are in the first batches
        validation_hash = hash_json(validation_hash, validation_limit, config.get(BACKBONE_KEY))

    if not is_tested:
        expected_examples_hash = hash_json(hash_json(hashes["test"], test_limit), validation_hash)
    elif test_limit is not None:
        expected_examples_hash = hash_json(hashes["test"], test_limit)
    else:
        expected_examples_hash = hashes["test"]

    is_partial_test = bool(metrics) and is_tested and test_limit is not None
    has_ood_metrics = f"{split}/ood/ppl" in metrics
    predictions = read_predictions(directory) if is_tested and (is_partial_test or has_ood_metrics) else []

    actual_examples_hash = None
    if is_partial_test:
        examples = [[prediction.get(field) for field in EXAMPLE_FIELDS] for prediction in predictions]
        actual_examples_hash = hash_json(examples or config)

    ood_hash = None
    if has_ood_metrics:
        ood_hash = _hash_ood_set(predictions, config, hashes["train"], metrics.get(f"{split}/ood/texts"))

    batch_limit = test_limit if is_tested else validation_limit
    return EvaluationSet(split, batch_limit, expected_examples_hash, actual_examples_hash, ood_hash, validation_hash)


def _hash_ood_set(
    predictions: list[dict[str, Any]], config: FlatConfig, train_hash: str, text_count: float | None
) -> str:
    """Hash the OOD texts and keywords or, if `predictions` has no keyword, the inputs that determine them."""
    ood_examples = [
        [prediction.get("author"), prediction.get("text"), prediction["keyword"]]
        for prediction in predictions
        if prediction.get("keyword")
    ]
    if ood_examples:
        return hash_json(ood_examples)
    keyword_config = {key: config[key] for key in config if key.startswith(("data.keyword", "model.backbone."))}
    return hash_json(keyword_config, train_hash, text_count)


def read_predictions(directory: RunDirectory) -> list[dict[str, Any]]:
    """Return the lines of predictions.jsonl, if it exists. Raises `XPropsError` if it is corrupt."""
    path = directory.path / PREDICTIONS_FILENAME
    if not path.exists():
        return []
    try:
        predictions = [json.loads(line) for line in path.read_bytes().splitlines()]
    except (ValueError, RecursionError) as error:
        raise make_corrupt_file_error(path, "a line is not valid JSON") from error
    if not all(isinstance(prediction, dict) for prediction in predictions):
        raise make_corrupt_file_error(path, "a line is not a JSON object")
    return predictions
