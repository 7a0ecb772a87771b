"""Conversion between an `XPrompt` and its export, which has a manifest entry for each word and rows in two tables."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError, format_list
from xprops.export import ModelExport
from xprops.xprompt import kv_prefix
from xprops.xprompt.templates import Templates
from xprops.xprompt.words import make_unique_word_name

if TYPE_CHECKING:
    from xprops.xprompt.model import XPrompt

log = logging.getLogger(__name__)

WORD_TABLE_KEY = "words.table"
PREFIX_TABLE_KEY = "words.prefix_table"
REWRITE_TEMPLATE_KEY = "rewrite_template"  # in a word's entry


def build_config(model: XPrompt) -> dict[str, Any]:
    return {
        "words": [_build_word_entry(model, author, name) for author, name in model.authors.items()],
        "templates": asdict(model.templates),
        "chat": model.prompt_tokenizer.chat,
        "multiline": model.prompt_tokenizer.multiline,
        "system_prompt": model.prompt_tokenizer.system_prompt,
    }


def get_minimum_format(model: XPrompt) -> int:
    if model.words.prefix_ranges:
        return 2
    return 2 if model.prompt_tokenizer.multiline or model.prompt_tokenizer.system_prompt else 1


def parse_model_arguments(export: ModelExport) -> dict[str, Any]:
    """Return the constructor arguments of `XPrompt`, except the backbone."""
    config = export.config
    return {
        "templates": Templates(**config["templates"]),
        "decoding": DecodingConfig(**config["decoding"]),
        "chat": config["chat"],
        "multiline": config.get("multiline", False),
        "system_prompt": config.get("system_prompt"),
    }


def validate_compatibility(model: XPrompt, export: ModelExport) -> None:
    """Raise `XPropsError` unless the words of `export` can be used together with those of `model`."""
    is_multiline = export.config.get("multiline", False)
    if is_multiline != model.prompt_tokenizer.multiline:  # embeddings are trained for one terminator token
        raise XPropsError(
            f"{export.source_name} was trained with data.multiline={str(is_multiline).lower()}, and single-line and"
            f" multiline words cannot share a model. Train with --data.multiline={str(is_multiline).lower()}."
        )
    if ("lora_rank" in export.config) != model.has_adapters:
        raise XPropsError(
            f"{export.source_name} has model.lora_rank={export.config.get('lora_rank', 0)}."
            " LoRA adapters and words cannot be combined; load it alone."
        )


def merge_words(model: XPrompt, export: ModelExport) -> None:
    """Add the words of `export` to `model`, except those that it already has with equal names and tensors."""
    embeddings = model.words.get_embeddings()
    prefixes = model.words.get_prefixes()
    for entry, embedding, prefix in read_exported_words(export):
        author, word_name = entry["author"], entry["name"]
        has_equal_prefix = torch.equal(prefixes[word_name].cpu(), prefix) if word_name in prefixes else not len(prefix)
        if word_name in embeddings and torch.equal(embeddings[word_name].cpu(), embedding) and has_equal_prefix:
            continue
        if word_name in embeddings:
            word_name = make_unique_word_name(word_name, embeddings)
            log.warning(
                "<%s> of %s was renamed to <%s>, since that name already exists.",
                entry["name"],
                export.source_name,
                word_name,
            )
        author = word_name if author in model.authors else author
        model.authors[author] = word_name
        if len(embedding):
            embeddings[word_name] = embedding
        if len(prefix):
            prefixes[word_name] = prefix
        if kv_prefix.PERPLEXITY_KEY in entry:
            model.test_perplexities[author] = entry[kv_prefix.PERPLEXITY_KEY]
        if REWRITE_TEMPLATE_KEY in entry:
            model.rewrite_templates[author] = entry[REWRITE_TEMPLATE_KEY]
    model.set_word_embeddings(embeddings, prefixes)


def copy_words_by_author(model: XPrompt, export: ModelExport) -> None:
    """Copy the tensors of each author of `model` from `export` into the existing parameters."""
    stored_words = read_exported_words(export)
    embedding_by_author = {entry["author"]: embedding for entry, embedding, _ in stored_words}
    prefix_by_author = {entry["author"]: prefix for entry, _, prefix in stored_words if len(prefix)}
    missing_authors = [author for author in model.authors if author not in embedding_by_author]
    if missing_authors:
        raise XPropsError(
            f"{export.source_name} has no word for {format_list(missing_authors)};"
            f" its authors are {format_list(embedding_by_author)}."
        )
    model.rewrite_templates = {
        entry["author"]: entry[REWRITE_TEMPLATE_KEY] for entry, _, _ in stored_words if REWRITE_TEMPLATE_KEY in entry
    }
    if model.words.row_ranges:
        tensors = {WORD_TABLE_KEY: torch.cat([embedding_by_author[author] for author in model.authors])}
        if prefixes := [prefix_by_author[author] for author in model.authors if author in prefix_by_author]:
            tensors[PREFIX_TABLE_KEY] = torch.cat(prefixes)
        model.copy_into_parameters(tensors, model.get_trainable_parameters(), export.source_name)


def read_exported_words(export: ModelExport) -> list[tuple[dict[str, Any], Tensor, Tensor]]:
    """Return each word's manifest entry, embedding and KV prefix. Either tensor may have no rows."""
    entries = export.config["words"]
    embeddings = _split_table(export, WORD_TABLE_KEY, [entry["length"] for entry in entries])
    prefixes = _split_table(export, PREFIX_TABLE_KEY, [entry.get(kv_prefix.LENGTH_KEY, 0) for entry in entries])
    return list(zip(entries, embeddings, prefixes, strict=True))


def _build_word_entry(model: XPrompt, author: str, word_name: str) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": word_name,
        "author": author,
        "length": len(model.words.row_ranges.get(word_name, ())),
    }
    if word_name in model.words.prefix_ranges:
        entry[kv_prefix.LENGTH_KEY] = len(model.words.prefix_ranges[word_name])
    if author in model.test_perplexities:
        entry[kv_prefix.PERPLEXITY_KEY] = model.test_perplexities[author]
    if author in model.rewrite_templates:
        entry[REWRITE_TEMPLATE_KEY] = model.rewrite_templates[author]
    return entry


def _split_table(export: ModelExport, tensor_name: str, row_counts: list[int]) -> tuple[Tensor, ...]:
    table = export.tensors.get(tensor_name, torch.zeros(0))
    if len(table) != sum(row_counts):
        raise XPropsError(
            f"{export.source_name} is corrupt: {tensor_name} has {len(table)} rows,"
            f" but the manifest lists {sum(row_counts)}."
        )
    return table.split(row_counts)
