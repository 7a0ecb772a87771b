"""The definition of a run's identity, shared by `fit`, `sweep`, `slurm` and `report`. It does not import torch."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

type FlatConfig = dict[str, Any]  # by dotted key

DATA_PATH_KEY = "data.path"
# Keys, with all keys below them, that change where or how fast a run executes but not what it computes.
NON_IDENTITY_KEYS = (
    "ckpt_path",
    "checkpoint_minutes",
    DATA_PATH_KEY,  # the hash of the data identifies it
    "data.eval_batch_tokens",
    "model.backbone.activation_checkpointing",
    "model.compile",
    "trainer.accelerator",
    "trainer.accumulate_grad_batches",
    "trainer.callbacks",
    "trainer.default_root_dir",
    "trainer.devices",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.logger",
    "trainer.num_nodes",
    "trainer.profiler",
    "trainer.strategy",
)
# Top-level sections for which "absent from the stored run" means null.
OPTIONAL_SECTIONS = ("optimizer", "lr_scheduler")
# The value that a run used for each of these keys if its run.json lacks the key.
IMPLIED_VALUES: FlatConfig = {
    "data.keywords.method": "generated",
    "data.multiline": False,
    "data.prompt_column": None,
    "model.chat": False,
    "model.decoding.guidance_scale": 1,
    "model.decoding.guidance_target": "style",
    "model.decoding.repetition_penalty": 1,
    "model.kv_prefix_length": 0,
    "model.lora_rank": 0,
    "model.retrieval": False,
    "model.rewrite_share": 0,
    "model.system_prompt": None,
}
PROJECT_PACKAGES = ("xprops.", "lightning_modules.", "datamodules.")


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of a nested mapping."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def normalize_key(key: str) -> str:
    """Return the key as it is typed on the command line, without `init_args`."""
    return key.replace(".init_args", "")


def is_identity_key(key: str) -> bool:
    """Return whether the dotted key, with or without `init_args`, can change a run's results."""
    dotted_prefix = normalize_key(key) + "."
    return not any(dotted_prefix.startswith(f"{excluded_key}.") for excluded_key in NON_IDENTITY_KEYS)


def get_identity_settings(config: Mapping[str, Any]) -> FlatConfig:
    """Return the settings of a resolved config that determine its results, as run.json stores them."""
    return json.loads(json.dumps({key: value for key, value in flatten_config(config) if is_identity_key(key)}))


def normalize_settings(settings: Mapping[str, Any]) -> FlatConfig:
    """Return flat settings with canonical keys and values, so that equal runs compare equal."""
    return {
        normalize_key(key): _normalize_value(key, value)
        for key, value in settings.items()
        if is_identity_key(key) and not (key in OPTIONAL_SECTIONS and value is None)
    }


def find_changed_settings(stored: Mapping[str, Any], current: Mapping[str, Any]) -> FlatConfig:
    """Compare two results of `get_identity_settings`.

    A key that only `current` has was added by a later xprops version. It is a change only if it is in one of
    `OPTIONAL_SECTIONS`, or differs from its entry in `IMPLIED_VALUES`.

    Returns:
        The current value of each key that differs, keyed as in run.json; None for a removed key.
    """
    current_settings = normalize_settings(current)
    stored_settings = {
        key: value for key, value in IMPLIED_VALUES.items() if key in current_settings
    } | normalize_settings(stored)
    changed_keys = {
        key for key, value in stored_settings.items() if key not in current_settings or current_settings[key] != value
    }
    stored_sections = {key.partition(".")[0] for key in stored_settings}
    added_sections = set(OPTIONAL_SECTIONS) - stored_sections
    changed_keys |= {key for key in current_settings if key.partition(".")[0] in added_sections}
    return {key: current.get(key) for key in (*stored, *current) if normalize_key(key) in changed_keys}


def _normalize_value(key: str, value: Any) -> Any:
    if key.endswith("class_path"):  # class names are unique in this project, and a class has several import paths
        return value.rpartition(".")[2] if str(value).startswith(PROJECT_PACKAGES) else str(value)
    if not isinstance(value, float):
        return value
    if key.startswith("trainer.limit_") and value == 1:  # 1.0 is all batches, like None; the integer 1 is one batch
        return None
    return int(value) if value.is_integer() and key != "trainer.val_check_interval" else value
