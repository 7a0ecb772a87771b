"""The run directory's files, and the checks that prevent a finished or different run from being overwritten."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from commands.cli.string_escaping import dump_config_yaml
from commands.report.methods import infer_method_name
from commands.runs.identity import find_changed_settings, get_identity_settings, normalize_key, normalize_settings
from xprops.errors import XPropsError, format_list
from xprops.storage import format_jsonl, validate_format_version, write_json, write_text

RUN_FORMAT_VERSION = 1
CONFIG_FILENAME = "config.yaml"
METADATA_FILENAME = "run.json"
METRICS_FILENAME = "metrics.json"
PREDICTIONS_FILENAME = "predictions.jsonl"
METADATA_FIELD_TYPES = {"experiment": str, "hashes": dict, "settings": dict}  # of run.json
DIVERGED_MARKER_FILENAME = ".diverged"  # exists after a non-finite loss, until the next `fit`
TRAINING_OUTPUTS = ("checkpoints", "logs", "samples.jsonl", "rules.jsonl", "rules.png")


@dataclass(frozen=True)
class RunDirectory:
    """The directory of an existing or new run. This class imports neither torch nor Lightning."""

    path: Path

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best_checkpoint_path(self) -> Path:
        return self.checkpoint_directory / "best.ckpt"

    @property
    def last_checkpoint_path(self) -> Path:
        return self.checkpoint_directory / "last.ckpt"

    @property
    def export_directory(self) -> Path:
        return self.path / "export"

    @property
    def exists(self) -> bool:
        return (self.path / METADATA_FILENAME).is_file()

    @property
    def is_finished(self) -> bool:
        """metrics.json is the last file that a run writes."""
        return (self.path / METRICS_FILENAME).is_file()

    @property
    def has_diverged(self) -> bool:
        return (self.path / DIVERGED_MARKER_FILENAME).exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's lock. A `FloatingPointError` in the block marks the run as diverged."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise XPropsError(
                f"Another process is running in {self.path}. Pass another --trainer.default_root_dir."
            ) from None
        try:
            yield
        except FloatingPointError:
            (self.path / DIVERGED_MARKER_FILENAME).touch()
            raise
        finally:
            lock.release()

    def get_run_id(self) -> str:
        """Return the run's ID for loggers, which stays the same across resumes."""
        return self.read_metadata()["id"] if self.exists and not self.has_diverged else uuid4().hex[:12]

    def read_metadata(self) -> dict[str, Any]:
        """Read and validate run.json."""
        path = self.path / METADATA_FILENAME
        metadata = _read_json_object(path)
        if not isinstance(metadata.get("format"), int):
            raise make_corrupt_file_error(path, "it lacks an integer format")
        validate_format_version(metadata["format"], RUN_FORMAT_VERSION, self.path)
        missing_fields = [
            name for name, field_type in METADATA_FIELD_TYPES.items() if not isinstance(metadata.get(name), field_type)
        ]
        if missing_fields:
            raise make_corrupt_file_error(path, f"it lacks {format_list(missing_fields)}")
        return metadata

    def diff_config(self, config: Mapping[str, Any], hashes: Mapping[str, str]) -> dict[str, Any]:
        """Return the keys, and "the data", that differ from the stored run, with their current values."""
        metadata = self.read_metadata()
        changed_settings = find_changed_settings(metadata["settings"], get_identity_settings(config))
        if metadata["hashes"]["data"] != hashes["data"]:
            changed_settings["the data"] = hashes["data"]
        return changed_settings

    def validate_writable(self, config: Mapping[str, Any], hashes: Mapping[str, str]) -> None:
        """Raise XPropsError if the directory contains another run, or other files that this run would overwrite.

        A diverged run may be restarted with another config: its outputs are first moved to a subdirectory.
        """
        if self.has_diverged and self.exists and not self.is_finished and self.diff_config(config, hashes):
            self._archive_diverged_run()
        remedy = "Pass another --trainer.default_root_dir."
        if not self.exists:
            output_names = (CONFIG_FILENAME, METRICS_FILENAME, PREDICTIONS_FILENAME, "checkpoints", "export")
            existing_names = [name for name in output_names if (self.path / name).exists()]
            if existing_names:
                raise XPropsError(
                    f"{self.path} is not a run directory, but contains {format_list(existing_names)}. {remedy}"
                )
            return
        has_results = self.is_finished or self.best_checkpoint_path.exists() or self.last_checkpoint_path.exists()
        changed_settings = self.diff_config(config, hashes) if has_results else {}
        if changed_settings:
            changed_keys = format_list(map(normalize_key, changed_settings), 5)
            if not self.is_finished and "the data" not in changed_settings:
                remedy += f" To resume the stored run, use `fit --config {self.path / CONFIG_FILENAME}`."
            raise XPropsError(f"{self.path} contains a different run (it differs in {changed_keys}). {remedy}")

    def _archive_diverged_run(self) -> None:
        # Every rank calls this before it looks for a checkpoint. The first rank moves the files while the others wait.
        with FileLock(self.path / f"{DIVERGED_MARKER_FILENAME}.lock"):
            if not self.has_diverged:
                return
            candidates = (self.path / f"diverged-{index}" for index in count(1))
            archive_directory = next(path for path in candidates if not path.exists())
            archive_directory.mkdir()
            for name in (CONFIG_FILENAME, METADATA_FILENAME):  # copied, since another rank may still be reading them
                shutil.copy(self.path / name, archive_directory)
            for name in TRAINING_OUTPUTS:
                if (self.path / name).exists():
                    (self.path / name).rename(archive_directory / name)
            (self.path / DIVERGED_MARKER_FILENAME).unlink()

    def write_metadata(
        self, experiment: str, run_id: str, config: Mapping[str, Any], hashes: Mapping[str, str]
    ) -> None:
        """Write run.json and config.yaml. A run resumed from its config.yaml retains its `experiment` name."""
        if self.exists and experiment == Path(CONFIG_FILENAME).stem:
            experiment = self.read_metadata()["experiment"]
        (self.path / DIVERGED_MARKER_FILENAME).unlink(missing_ok=True)
        identity_settings = get_identity_settings(config)
        write_json(
            self.path / METADATA_FILENAME,
            {
                "format": RUN_FORMAT_VERSION,
                "id": run_id,
                "experiment": experiment,
                "method": infer_method_name(normalize_settings(identity_settings)),
                "hashes": hashes,
                "settings": identity_settings,
            },
        )
        write_text(self.path / CONFIG_FILENAME, dump_config_yaml(config))

    def read_metrics(self) -> dict[str, float]:
        metrics = _read_json_object(self.path / METRICS_FILENAME)
        for name, value in metrics.items():
            if not isinstance(value, int | float):
                raise make_corrupt_file_error(self.path / METRICS_FILENAME, f"{name!r} is not a number")
        return metrics


def make_corrupt_file_error(path: Path, reason: object) -> XPropsError:
    return XPropsError(f"{path} is corrupt ({reason}). Copy it again, or repeat the run in another directory.")


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise make_corrupt_file_error(path, error) from error
    if not isinstance(content, dict):
        raise make_corrupt_file_error(path, "it contains no JSON object")
    return content


def write_results(directory: Path, metrics: Mapping[str, float], predictions: Sequence[Mapping[str, Any]]) -> None:
    """Write predictions.jsonl and then, if there are metrics, metrics.json."""
    write_text(directory / PREDICTIONS_FILENAME, format_jsonl(predictions))
    if metrics:
        write_json(directory / METRICS_FILENAME, metrics)
