"""Cache keys for corpora and token counts.

Every attribute is part of a key unless it is excluded here, so an omission causes a cache miss, never a stale result.
"""

import json
from dataclasses import is_dataclass
from functools import cached_property, lru_cache
from typing import Any

from lightning import LightningDataModule

from xprops.base_model import PromptedModel
from xprops.seeding import hash_json

CORPUS_KEY_EXCLUDES = {
    *vars(LightningDataModule()),
    *("batch_tokens", "eval_batch_tokens", "temperature", "max_unwritable"),
    *("keywords", "keyword_file", "ood", "min_ood"),
    *("prompted_model", "_records_by_split", "_prepared_schedule"),
}
TOKEN_COUNT_KEY_EXCLUDES = {"words", "templates", "tasks", "decoding"}


def build_corpus_key(datamodule: LightningDataModule) -> str | None:
    """Return the DataModule's config as JSON, or None if its corpus cannot be cached."""
    try:
        return json.dumps(datamodule, default=_convert_to_json_value)  # Unsorted: key order can affect record order.
    except TypeError:
        return None


def build_token_count_key(model: PromptedModel) -> str | None:
    """Hash the config and tokenizer of `model`. Return None for a user-defined model, method or tokenizer class."""
    backbone, tokenizer = model.backbone, model.backbone.tokenizer.hf_tokenizer
    class_paths = [_get_class_path(component) for component in (model, *model.children(), tokenizer)]
    is_builtin = all(name.startswith(("xprops.", "transformers.")) for name in class_paths)
    if not is_builtin or not hasattr(tokenizer, "backend_tokenizer"):
        return None
    config = {name: value for name, value in model.get_config().items() if name not in TOKEN_COUNT_KEY_EXCLUDES}
    special_token_ids = [
        tokenizer.all_special_ids,
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        tokenizer.unk_token_id,
    ]
    return hash_json(
        class_paths,
        config,
        _hash_tokenizer(tokenizer.backend_tokenizer.to_str()),
        special_token_ids,
        backbone.max_position_embeddings,
    )


@lru_cache(maxsize=1)
def _hash_tokenizer(tokenizer_json: str) -> str:
    # Every tokenizer call overwrites these two fields of its serialized state.
    return hash_json(json.loads(tokenizer_json) | {"truncation": None, "padding": None})


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    if is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    # `cacheable` is not inherited, because a subclass's `read` may have untracked dependencies.
    if vars(type(value)).get("cacheable") and _get_class_path(value).startswith("datamodules."):
        return _get_class_path(value), {
            name: attribute
            for name, attribute in vars(value).items()
            if name not in CORPUS_KEY_EXCLUDES and not isinstance(getattr(type(value), name, None), cached_property)
        }
    raise TypeError(f"{_get_class_path(value)} cannot be serialized in a cache key")


def _get_class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
