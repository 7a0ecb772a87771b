"""The base class of X-Prompt and PROPS models."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from xprops.backbone.base import Backbone, SequenceScores
from xprops.backbone.decoding import FORMAT_1_FIELDS, DecodingConfig
from xprops.backbone.fingerprint import fingerprints_match
from xprops.backbone.streaming import hold_model_lock, stream_generation
from xprops.errors import XPropsError, format_list
from xprops.export import ModelExport, read_export
from xprops.hub import push_export
from xprops.storage import require_empty_directory

# Scores examples that are already tokenized.
type ForwardPass = Callable[[], SequenceScores]

# `stream_text` generates in a thread while its caller continues, and a backbone has per-call state, such as attention
# overrides. A lock therefore serializes calls to these subclass methods.
INFERENCE_METHODS = ("generate", "rewrite_text", "perplexity", "attribute", "embed_prompt", "rules")


class PromptedModel(nn.Module):
    """A backbone and the parameters trained for it, which can be saved as an export."""

    model_type: ClassVar[str]
    decoding: DecodingConfig
    generate: Any  # a method whose arguments depend on the subclass

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for method_name in vars(cls).keys() & INFERENCE_METHODS:
            setattr(cls, method_name, hold_model_lock(vars(cls)[method_name]))

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self._source: tuple[Path, dict[str, Any]] | None = None

    def stream_text(self, prompt: Any, *args: Any, **kwargs: Any) -> Generator[str]:
        """Yield the output of `generate` while it is generated. Closing the iterator stops the generation.

        Args:
            prompt: One prompt or source, or one list of chat messages.
            args: Positional arguments of `generate`.
            kwargs: Keyword arguments of `generate`.

        Returns:
            Text chunks whose concatenation equals the output of `generate`. Beam search yields only after it finishes.
        """
        if not isinstance(prompt, str) and not all(isinstance(message, Mapping) for message in prompt):
            raise XPropsError(f"stream_text takes one prompt, got a list of {len(prompt)}. Call it once per prompt.")
        return stream_generation(partial(self.generate, prompt, *args, **kwargs))

    def get_config(self) -> dict[str, Any]:
        """Return the JSON-serializable config from which this model is rebuilt, excluding its tensors."""
        raise NotImplementedError

    def record_metrics(self, export: ModelExport, metrics: Mapping[str, float]) -> None:
        """Store in `export` the subset of `metrics` that the model reports after it is loaded."""

    def get_export_format(self) -> int:
        """Return the minimum export format version that can represent this model. xprops 0.3.0 reads format 1."""
        return 1

    def count_tokens(self, records: Sequence[Any]) -> list[tuple[int, ...]]:
        """Count each record's tokens.

        Returns:
            One tuple per record: the token count for batching, the target token count, and any method-specific flags.
        """
        raise NotImplementedError

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def build_manifest(self) -> dict[str, Any]:
        return self._make_export({}).manifest

    def build_export(self) -> ModelExport:
        parameters = self.get_trainable_parameters()
        return self._make_export({name: tensor.detach().cpu().contiguous() for name, tensor in parameters.items()})

    def _make_export(self, tensors: dict[str, Tensor]) -> ModelExport:
        backbone_config = self.backbone.backbone_config
        backbone_name = backbone_config.name
        if Path(backbone_name).is_dir():
            backbone_name = str(Path(backbone_name).resolve())
        backbone_metadata = {
            "name": backbone_name,
            "revision": backbone_config.revision,
            "dtype": backbone_config.dtype,
            "quantization": backbone_config.quantization,
            "fingerprint": self.backbone.fingerprint,
        }
        config = self.get_config() | {"decoding": self.decoding.to_export_config()}
        decoding_format = 1 if config["decoding"].keys() <= set(FORMAT_1_FIELDS) else 2
        format_version = max(self.get_export_format(), decoding_format)
        return ModelExport(self.model_type, backbone_metadata, config, tensors, format_version=format_version)

    def save(self, output_directory: str | PathLike[str]) -> None:
        """Write an export for `xprops.load` to `output_directory`, which must be empty or absent."""
        directory = Path(output_directory).expanduser()
        require_empty_directory(directory)
        self.build_export().save(directory)

    def push_to_hub(self, repository: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload an export to the Hugging Face hub. An unchanged model reuses its source's model card.

        Args:
            repository: OWNER/REPOSITORY. It is created if it does not exist. Its visibility is never changed.
            private: Create a private repository, and reject an existing public repository.
            token: A hub token with write access. By default, that of `hf auth login` or $HF_TOKEN.

        Returns:
            The repository's URL.
        """
        with TemporaryDirectory() as directory:
            export = self._read_source_if_unchanged()
            if export is None:
                self.save(directory)
                export = read_export(directory)
            return push_export(export, repository, private=private, token=token)

    def record_source(self, export_directory: Path) -> None:
        """Record that this model's current state matches the export in `export_directory`."""
        self._source = (export_directory.resolve(), self.build_manifest())

    def _read_source_if_unchanged(self) -> ModelExport | None:
        if self._source is None:
            return None
        directory, manifest = self._source
        if manifest != self.build_manifest() or not directory.is_dir():
            return None
        source_export = read_export(directory)
        tensors = self.build_export().tensors
        is_unchanged = tensors.keys() == source_export.tensors.keys() and all(
            tensor.equal(source_export.tensors[name]) for name, tensor in tensors.items()
        )
        return source_export if is_unchanged else None

    def load_export(self, export: ModelExport) -> None:
        """Copy every trainable parameter from an export or checkpoint of the same architecture."""
        self.validate_export(export)
        self.copy_into_parameters(export.tensors, self.get_trainable_parameters(), export.source_name)

    def validate_export(self, export: ModelExport) -> None:
        """Raise `XPropsError` unless `export` has this model's type and backbone fingerprint."""
        if export.model_type != self.model_type:
            raise XPropsError(
                f"{export.source_name} contains a model of kind {export.model_type}, expected {self.model_type}."
            )
        if not fingerprints_match(export.backbone["fingerprint"], self.backbone.fingerprint):
            raise XPropsError(
                f"{export.source_name} was trained on {export.backbone['name']} ({export.backbone['fingerprint']}),"
                f" not on {self.backbone.backbone_config.name} ({self.backbone.fingerprint}). Use that backbone."
            )

    @staticmethod
    @torch.no_grad()
    def copy_into_parameters(tensors: Mapping[str, Tensor], parameters: Mapping[str, Tensor], source_name: str) -> None:
        """Copy `tensors` into `parameters` by name. A missing, unexpected or mis-shaped tensor raises an error."""
        names_by_mismatch = {
            "lacks": [name for name in parameters if name not in tensors],
            "has unexpected": [name for name in tensors if name not in parameters],
            "has mismatched shapes for": [
                name for name in parameters if name in tensors and tensors[name].shape != parameters[name].shape
            ],
        }
        for mismatch, tensor_names in names_by_mismatch.items():
            if tensor_names:
                raise XPropsError(
                    f"{source_name} {mismatch} tensors: {format_list(tensor_names, 3)}."
                    " It is corrupt, or its config differs."
                )
        for name, parameter in parameters.items():
            parameter.copy_(tensors[name])
