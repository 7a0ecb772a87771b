"""Downloading and loading of pretrained transformers models, in every checkpoint format that the hub serves."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, GenerationConfig

from xprops.downloads import run_download
from xprops.legacy_checkpoint import is_legacy_checkpoint, read_legacy_checkpoint

# In transformers' order of preference.
WEIGHT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CONFIG_AND_TOKENIZER_PATTERNS = (
    "config.json",
    "generation_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "tekken.json",
    "*tokenizer*",
    "*vocab*",
    "merges.txt",
    "bpe.codes",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.*",
)


def download_model(
    name: str, *, revision: str | None = None, trust_remote_code: bool = False, include_weights: bool = True
) -> Path:
    """Download a model's config, tokenizer and one format of its weights to the Hugging Face cache, unless cached.

    Args:
        name: A hub repository, or a local directory, which is returned as it is.
        revision: A branch, tag or commit of the repository.
        trust_remote_code: Also download the repository's Python files.
        include_weights: Whether to download the weights.

    Returns:
        The directory that contains the files.
    """
    if Path(name).is_dir():
        return Path(name)
    try:
        validate_repo_id(name)
    except ValueError:
        raise FileNotFoundError("there is no such directory, and it is not a valid hub repository name") from None
    allow_patterns = list(CONFIG_AND_TOKENIZER_PATTERNS)
    if trust_remote_code:
        allow_patterns.append("*.py")

    def download_files() -> Path:
        directory = Path(
            snapshot_download(name, revision=revision, allow_patterns=allow_patterns, ignore_patterns="*/*")
        )
        if include_weights:
            _download_weights(name, directory)
        return directory

    return run_download(f"the model {name}" + (f"@{revision}" if revision else ""), download_files)


def load_pretrained_model(
    auto_class: Any,
    name: str,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    dtype: torch.dtype | None = None,
    **kwargs: Any,
) -> Any:
    """Like `auto_class.from_pretrained`, but it also reads pre-1.6 checkpoints, and never downloads hub kernels.

    Args:
        auto_class: A transformers auto class, such as `AutoModelForCausalLM`.
        name: A hub repository or a local directory.
        revision: A branch, tag or commit of the repository.
        trust_remote_code: Allow execution of the repository's Python files. Checkpoints never execute code.
        dtype: The dtype of the weights. None selects the checkpoint's dtype.
        kwargs: Further arguments of `from_pretrained`.

    Returns:
        The model, in evaluation mode.
    """
    directory = download_model(name, revision=revision, trust_remote_code=trust_remote_code)
    # transformers' default downloads inference-only kernels for a model that is loaded onto a GPU.
    kwargs |= {"dtype": dtype, "trust_remote_code": trust_remote_code, "use_kernels": False}
    weight_files = _list_weight_files(directory)
    if any(map(is_legacy_checkpoint, weight_files)):
        state_dict: dict[str, torch.Tensor] = {}
        for path in weight_files:
            state_dict |= read_legacy_checkpoint(path, dtype)
        if (directory / "generation_config.json").is_file():
            kwargs["generation_config"] = GenerationConfig.from_pretrained(directory)
        config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
        with torch.device("meta"):  # An auto class does not accept None as the name, which `state_dict` requires.
            model_class = type(auto_class.from_config(deepcopy(config), trust_remote_code=trust_remote_code))
        model = model_class.from_pretrained(None, config=config, state_dict=state_dict, **kwargs)
    else:
        # Given a repository name, transformers would start a thread that downloads a converted copy of a .bin file.
        model = auto_class.from_pretrained(directory, **kwargs)
    model.name_or_path = model.config.name_or_path = name
    return model


def _list_weight_files(directory: Path) -> list[Path]:
    """Return the preferred checkpoint file in `directory`, or the shards that its index lists, or an empty list."""
    for filename in WEIGHT_FILENAMES:
        path = directory / filename
        if not path.is_file():
            continue
        if path.suffix != ".json":
            return [path]
        shard_names = json.loads(path.read_bytes()).get("weight_map", {}).values()
        return [directory / shard_name for shard_name in sorted(set(shard_names))]
    return []


def _download_weights(repo_id: str, snapshot_directory: Path) -> None:
    commit_hash = snapshot_directory.name
    for filename in WEIGHT_FILENAMES:
        if _list_weight_files(snapshot_directory):
            break
        try:
            hf_hub_download(repo_id, filename, revision=commit_hash)
        except RemoteEntryNotFoundError:
            continue
    weight_files = _list_weight_files(snapshot_directory)
    if not weight_files:
        raise FileNotFoundError(f"the repository has none of {', '.join(WEIGHT_FILENAMES)}")
    for path in weight_files:
        if not path.is_file():
            hf_hub_download(repo_id, path.relative_to(snapshot_directory).as_posix(), revision=commit_hash)
