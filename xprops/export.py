"""The export format: trained tensors as safetensors, and a JSON manifest. Loading it executes no code."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from xprops.downloads import run_download
from xprops.errors import XPropsError
from xprops.local_paths import LocalPaths, cache_backbone_directory, get_cached_backbone_directory
from xprops.model_card import MODEL_CARD_FILENAME, build_model_card
from xprops.storage import atomic_write, validate_format_version, write_json, write_text

log = logging.getLogger(__name__)

EXPORT_FORMAT_VERSION = 2  # the maximum readable version; `PromptedModel.get_export_format` sets the written version
MANIFEST_FILENAME = "xprops.json"
WEIGHTS_FILENAME = "trained.safetensors"
CHECKSUM_KEY = "tensors_sha256"  # optional in format 1
FIELD_TYPES = {"kind": str, "backbone": dict, "settings": dict}


@dataclass
class ModelExport:
    """The contents of an export.

    Args:
        model_type: "xprompt" or "props". The manifest's key is "kind".
        backbone: The backbone's name, revision, dtype, quantization and fingerprint.
        config: The result of `PromptedModel.get_config`.
        tensors: The trainable parameters by name.
        source_name: Identifies the export in error messages.
        directory: The directory that the export was read from, if any.
        format_version: The oldest format whose readers interpret this export correctly.
    """

    model_type: str
    backbone: dict[str, Any]
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    source_name: str = "the export"
    directory: Path | None = None
    format_version: int = 1

    @property
    def manifest(self) -> dict[str, Any]:
        return {
            "format": self.format_version,
            "kind": self.model_type,
            "backbone": self.backbone,
            "settings": self.config,
        }

    def save(self, directory: Path, metrics: Mapping[str, float] | None = None) -> None:
        """Write the tensors, the model card and the manifest. Writing the manifest last marks the export complete.

        A local backbone is named `./DIRECTORY_NAME`, which reveals no parent directory and is no valid hub name.
        """
        backbone_name = self.backbone["name"]
        is_local = Path(backbone_name).is_absolute() or Path(backbone_name).is_dir()
        if is_local:
            cache_backbone_directory(self.backbone["fingerprint"], Path(backbone_name))
            backbone_name = f"./{Path(backbone_name).resolve().name}"
        serialized_tensors = save(self.tensors)  # `save_file` would create the file with mode 0600
        with atomic_write(directory / WEIGHTS_FILENAME) as temporary_path:
            temporary_path.write_bytes(serialized_tensors)
        manifest = replace(self, backbone=self.backbone | {"name": backbone_name}).manifest
        parameter_count = sum(tensor.numel() for tensor in self.tensors.values())
        write_text(directory / MODEL_CARD_FILENAME, build_model_card(manifest, parameter_count, metrics or {}))
        write_json(
            directory / MANIFEST_FILENAME, manifest | {CHECKSUM_KEY: hashlib.sha256(serialized_tensors).hexdigest()}
        )
        self._log_training_text(directory)

    def _log_training_text(self, directory: Path) -> None:
        for description, text in list_training_texts(self.config):
            log.warning("%s contains training text, %s: %r", directory / MANIFEST_FILENAME, description, text)

    def find_backbone(self) -> str:
        """Return the backbone's hub name, or the directory of a local backbone on this machine."""
        backbone_name = self.backbone["name"]
        if not backbone_name.startswith(("./", "/")):
            return backbone_name
        candidate_paths = [get_cached_backbone_directory(self.backbone["fingerprint"]), backbone_name]
        if self.directory and self.directory.resolve().name == "export":
            candidate_paths.insert(0, LocalPaths.read(self.directory.resolve().parent).backbone)
        if Path(backbone_name).is_absolute():
            candidate_paths.insert(0, backbone_name)
        for candidate_path in candidate_paths:
            if candidate_path and Path(candidate_path).is_dir():
                return candidate_path
        raise XPropsError(
            f"{self.source_name} was trained on the local backbone {backbone_name}, which was not found."
            " Pass its directory as --backbone, or as backbone= in Python."
        )

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any], tensors: dict[str, Tensor], source: str) -> ModelExport:
        validate_format_version(manifest["format"], EXPORT_FORMAT_VERSION, source)
        for field_name, expected_type in FIELD_TYPES.items():
            if not isinstance(manifest[field_name], expected_type):
                raise TypeError(f"{field_name} is not a {expected_type.__name__}")
        return cls(
            manifest["kind"],
            manifest["backbone"],
            manifest["settings"],
            tensors,
            source,
            format_version=manifest["format"],
        )


def list_training_texts(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return (description, text) for each text in an export's config that training examples contained."""
    texts = [
        (f"the constant condition {name!r} of task {task['name']!r}", text)
        for task in config.get("tasks", [])
        for name, text in task["constant"].items()
    ]
    texts.append(("the system prompt", config.get("system_prompt")))
    return [(description, text) for description, text in texts if text]


def read_export(source: str | PathLike[str]) -> ModelExport:
    """Read a run directory's export, an export, or a hub repository."""
    directory = _resolve_export_directory(str(source))
    try:
        manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        export = ModelExport.from_manifest(manifest, {}, str(source))
        export.directory = directory
        with (directory / WEIGHTS_FILENAME).open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        export.tensors = load_file(directory / WEIGHTS_FILENAME)
    except (json.JSONDecodeError, UnicodeError, RecursionError, KeyError, TypeError, OSError, SafetensorError) as error:
        raise XPropsError(f"The export {source} is corrupt ({error}). Copy it again.") from error
    if manifest.get(CHECKSUM_KEY, checksum) != checksum:
        raise XPropsError(
            f"The export {source} is corrupt ({WEIGHTS_FILENAME} does not match {CHECKSUM_KEY}). Copy it again."
        )
    return export


def _resolve_export_directory(source: str) -> Path:
    directory = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on "~draft"
    if directory.is_file():
        raise XPropsError(f"{source} is a file. Pass the directory of a run or of an export.")
    if not directory.exists():
        try:
            download_snapshot = partial(snapshot_download, source, allow_patterns=[MANIFEST_FILENAME, WEIGHTS_FILENAME])
            directory = Path(run_download(f"the export {source}", download_snapshot))
        except (OSError, HFValidationError) as error:
            raise XPropsError(f"{source} is neither a directory nor a reachable hub repository.") from error
    for candidate_directory in (directory, directory / "export"):
        if (candidate_directory / MANIFEST_FILENAME).is_file():
            return candidate_directory
    raise XPropsError(f"{source} contains no export ({MANIFEST_FILENAME}). `fit` writes it when the run finishes.")
