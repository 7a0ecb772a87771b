"""The table of imaginary words: float32 embeddings on the input side only, and optional KV prefixes."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xprops.backbone.devices import copy_to_device
from xprops.backbone.kv_prefixes import PrefixedEmbeddings, WordInputs
from xprops.errors import XPropsError, format_list
from xprops.xprompt.prompts import Prompt, WordReference


def make_unique_word_name(author: str, existing_names: Collection[str]) -> str:
    """Derive a word name such as `katy_perry` from `author`, with a numeric suffix if it is in `existing_names`."""
    base_name = re.sub(r"[^\w.-]+", "_", author.lower()).strip("_.-") or "author"
    name = base_name
    suffix = 1
    while name in existing_names:
        suffix += 1
        name = f"{base_name}_{suffix}"
    return name


@dataclass(frozen=True)
class EmbeddingReference(WordReference):
    """A word without its KV prefix."""


def remove_kv_prefixes(prompt: Prompt) -> Prompt:
    """Return `prompt` with each word reduced to its embedding."""
    return tuple(
        EmbeddingReference(element.weights) if isinstance(element, WordReference) else element for element in prompt
    )


class WordEmbeddings(nn.Module):
    """An embedding table and a KV prefix table, in which each named word is a contiguous range of rows.

    Args:
        embeddings: Each word's initial value by name, with shape (word_length, embedding_dim).
        embedding_dim: The backbone's embedding dimension.
        frozen_names: The words that receive no gradient.
        prefixes: The initial KV prefix of each word that has one, with shape
            (kv_prefix_length, num_layers, 2, num_key_value_heads, head_dim).
    """

    frozen_rows: Tensor

    def __init__(
        self,
        embeddings: Mapping[str, Tensor],
        embedding_dim: int,
        frozen_names: Collection[str] = (),
        prefixes: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.frozen_names = set(frozen_names)
        self.row_ranges = _assign_row_ranges(embeddings)
        table = _concatenate_rows(embeddings) if embeddings else torch.zeros(0, embedding_dim)
        self.table = nn.Parameter(table, requires_grad=bool(embeddings))
        is_frozen = [name in frozen_names for name, row_range in self.row_ranges.items() for _ in row_range]
        self.register_buffer("frozen_rows", torch.tensor(is_frozen, dtype=torch.bool)[:, None], persistent=False)

        ordered_prefixes = {name: prefixes[name] for name in embeddings if name in prefixes} if prefixes else {}
        self.prefix_ranges = _assign_row_ranges(ordered_prefixes)
        self.prefix_table = nn.Parameter(_concatenate_rows(ordered_prefixes)) if ordered_prefixes else None

    def __getitem__(self, name: str) -> Tensor:
        row_range = self.get_row_range(name)
        return self.table[row_range.start : row_range.stop]

    def get_embeddings(self) -> dict[str, Tensor]:
        return {name: self[name] for name in self.row_ranges}

    def get_prefixes(self) -> dict[str, Tensor]:
        """Return the KV prefix of each word that has one."""
        if self.prefix_table is None:
            return {}
        return {name: self.prefix_table[rows.start : rows.stop] for name, rows in self.prefix_ranges.items()}

    def get_row_range(self, name: str) -> range:
        """Return the table rows of the word `name`, or raise an `XPropsError` that lists the valid names."""
        if name not in self.row_ranges:
            valid_words = format_list(f"<{valid_name}>" for valid_name in self.row_ranges)
            raise XPropsError(
                rf"<{name}> is not a known word; the words are {valid_words}. For literal text, write \<{name}>."
            )
        return self.row_ranges[name]

    def uses_kv_prefix(self, prompt: Prompt) -> bool:
        return any(self._has_prefix(element) for element in prompt if isinstance(element, WordReference))

    def assign_token_ids(self, words: Iterable[WordReference]) -> dict[WordReference, list[int]]:
        """Return each word's negative token ids in the table of `forward(words)`. This runs no tensor operation."""
        ids_by_word = {}
        row_count = len(self.frozen_rows)
        for word in dict.fromkeys(words):
            row_range = self.get_row_range(word.weights[0][0])
            if self._requires_new_rows(word):
                row_range = range(row_count, row_count + len(row_range))
                row_count = row_range.stop
            ids_by_word[word] = [~row for row in row_range]
        return ids_by_word

    def forward(self, words: Iterable[WordReference]) -> tuple[dict[WordReference, list[int]], WordInputs]:
        """Look up the embeddings of `words`.

        Returns:
            The result of `assign_token_ids`, and a table of shape (row_count, embedding_dim) in which token id `~row`
            selects `row`. Weighted sums are appended to the table, and so are words with a KV prefix, whose
            embeddings get no gradient. The table is None if `words` is empty, and is part of a `PrefixedEmbeddings`
            if this module has KV prefixes.
        """
        ids_by_word = self.assign_token_ids(words)
        if not ids_by_word:
            return {}, None
        table = torch.where(self.frozen_rows, self.table.detach(), self.table)
        weighted_sums = []
        for word in filter(self._requires_new_rows, ids_by_word):
            weighted_sum = self._compute_weighted_sum(word)
            weighted_sums.append(weighted_sum.detach() if self._has_prefix(word) else weighted_sum)
        embeddings = torch.cat([table, *weighted_sums])
        if self.prefix_table is None:
            return ids_by_word, embeddings
        word_by_token_id = {ids[0]: word for word, ids in ids_by_word.items() if self._has_prefix(word)}
        return ids_by_word, self._attach_prefixes(embeddings, word_by_token_id)

    def _requires_new_rows(self, word: WordReference) -> bool:
        return len(word.weights) > 1 or word.weights[0][1] != 1 or self._has_prefix(word)

    def _has_prefix(self, word: WordReference) -> bool:
        """Return whether `word` has a KV prefix. A blend requires a prefix of equal length for each of its words."""
        prefix_lengths = {len(self.prefix_ranges.get(name, ())) for name, _ in word.weights}
        return not isinstance(word, EmbeddingReference) and len(prefix_lengths) == 1 and prefix_lengths != {0}

    def _attach_prefixes(self, embeddings: Tensor, word_by_token_id: Mapping[int, WordReference]) -> PrefixedEmbeddings:
        assert self.prefix_table is not None
        # One gather for all words, since each gather allocates a gradient of the whole table.
        word_names = dict.fromkeys(name for word in word_by_token_id.values() for name, _ in word.weights)
        row_indices = torch.tensor([row for name in word_names for row in self.prefix_ranges[name]], dtype=torch.long)
        selected_rows = self.prefix_table.index_select(0, copy_to_device(row_indices, embeddings.device))
        prefix_lengths = [len(self.prefix_ranges[name]) for name in word_names]
        prefix_by_name = {
            name: prefix.detach() if name in self.frozen_names else prefix
            for name, prefix in zip(word_names, selected_rows.split(prefix_lengths), strict=True)
        }
        prefixes = {
            token_id: torch.stack([weight * prefix_by_name[name] for name, weight in word.weights]).sum(0)
            for token_id, word in word_by_token_id.items()
        }
        # Summing an empty slice yields a zero gradient for `prefix_table` on ranks that use no trainable prefix.
        empty_slice = selected_rows[:0]
        return PrefixedEmbeddings(
            embeddings + empty_slice.sum(), torch.cat([empty_slice, *prefixes.values()]), _assign_row_ranges(prefixes)
        )

    def _compute_weighted_sum(self, word: WordReference) -> Tensor:
        length_by_name = {name: len(self.get_row_range(name)) for name, _ in word.weights}
        if len(set(length_by_name.values())) > 1:
            description = format_list(f"<{name}> has length {length}" for name, length in length_by_name.items())
            raise XPropsError(f"Words of different lengths cannot be blended: {description}.")
        return torch.stack([weight * self[name] for name, weight in word.weights]).sum(0)


def _assign_row_ranges[Key](tensors: Mapping[Key, Tensor]) -> dict[Key, range]:
    """Return each tensor's row range in the concatenation of `tensors`."""
    row_ranges = {}
    row_count = 0
    for key, tensor in tensors.items():
        row_ranges[key] = range(row_count, row_count + len(tensor))
        row_count += len(tensor)
    return row_ranges


def _concatenate_rows(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().cpu() for tensor in tensors.values()])
