"""Converts text to token ids and tensors. `</s>` in a corpus is tokenized as four characters, never as EOS."""

import copy
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xprops.backbone.devices import copy_to_device
from xprops.backbone.token_cache import TokenCache
from xprops.errors import XPropsError

# Contexts that are prepended to a text, so that it gets no SentencePiece prefix space. Each later context is a fallback
# for texts whose first token merges with the previous context.
AFTER_WORD = ("John", "\n", ".")
AFTER_NEWLINE = ("\n", ".")


class TokenizedExample(NamedTuple):
    """A prompt or source, and its target. An encoder-decoder's decoder begins with `decoder_start_ids`."""

    prompt_ids: list[int]
    target_ids: list[int]
    decoder_start_ids: Sequence[int] = ()


class PlainTextTokenizer:
    """A Hugging Face tokenizer, Rust or pure Python, that adds no special token and by default parses none."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._copy_by_thread_id: dict[int, Any] = {}
        self._special_token_ids = set(hf_tokenizer.all_special_ids) - (
            {hf_tokenizer.unk_token_id} - {hf_tokenizer.eos_token_id, hf_tokenizer.bos_token_id}
        )
        self._cache: TokenCache | None = None

    @property
    def hf_tokenizer(self) -> Any:
        """The Hugging Face tokenizer of the calling thread."""
        return self._copy_by_thread_id.get(threading.get_ident(), self._hf_tokenizer)

    @property
    def backend(self) -> Any:
        """The Rust tokenizer; None for a pure-Python one."""
        return getattr(self.hf_tokenizer, "backend_tokenizer", None)

    def copy_hf_tokenizer(self) -> Any:
        """Return a Hugging Face tokenizer with the same outputs and separate options, for `use_copy_in_thread`."""
        hf_tokenizer_copy = copy.deepcopy(self.hf_tokenizer)
        if self.backend is not None:
            # Copying through JSON rounds a Unigram model's scores, which changes ties. The model is thread-safe.
            hf_tokenizer_copy.backend_tokenizer.model = self.backend.model
        return hf_tokenizer_copy

    @contextmanager
    def use_copy_in_thread(self, hf_tokenizer_copy: Any) -> Iterator[None]:
        """Within this context, the calling thread uses `hf_tokenizer_copy` as `hf_tokenizer`.

        Threads cannot share a Hugging Face tokenizer: each call stores its options, such as `split_special_tokens`, in
        the tokenizer before it encodes.
        """
        self._copy_by_thread_id[threading.get_ident()] = hf_tokenizer_copy
        try:
            yield
        finally:
            del self._copy_by_thread_id[threading.get_ident()]

    @contextmanager
    def use_cache(self, cache: TokenCache) -> Iterator[None]:
        """Within this context, `encode` reads from and adds to `cache`, in every thread."""
        self._cache = cache
        try:
            yield
        finally:
            self._cache = None

    def encode(self, texts: Sequence[str], *, parse_special: bool = False, is_target: bool = False) -> list[list[int]]:
        """Tokenize each text as a complete string.

        Args:
            texts: The strings.
            parse_special: Parse special tokens. Only for the output of a chat template.
            is_target: Use the target-side vocabulary, which some pure-Python tokenizers have, such as Marian's.

        Returns:
            The token ids of each text.
        """
        encode_texts = partial(self._encode_uncached, parse_special=parse_special, is_target=is_target)
        if self._cache is None:
            return encode_texts(texts)
        return self._cache.get_or_encode(texts, (parse_special, is_target), encode_texts)

    def _encode_uncached(self, texts: Sequence[str], *, parse_special: bool, is_target: bool) -> list[list[int]]:
        if not texts:
            return []
        text_keyword = "text_target" if is_target and self.backend is None else "text"
        sequences = self.hf_tokenizer(
            **{text_keyword: list(texts)},
            add_special_tokens=False,
            split_special_tokens=not parse_special,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        return sequences if parse_special else [self._split_special_tokens(token_ids) for token_ids in sequences]

    def encode_after(
        self, contexts: Sequence[str], texts: Sequence[str], *, parse_special: bool = False
    ) -> list[list[int]]:
        """Tokenize each text in the middle of a string, after the first of `contexts` that does not merge with it."""
        if not contexts or not texts:
            return self.encode(texts, parse_special=parse_special)
        context, *other_contexts = contexts
        context_ids, *sequences = self.encode(
            [context, *(context + text for text in texts)], parse_special=parse_special
        )
        if self.hf_tokenizer.unk_token_id in context_ids:  # the unknown token may include the start of the text
            return self.encode_after(other_contexts, texts, parse_special=parse_special)
        context_length = len(context_ids)
        merged_texts = [
            text for text, token_ids in zip(texts, sequences, strict=True) if token_ids[:context_length] != context_ids
        ]
        merged_sequences = iter(self.encode_after(other_contexts, merged_texts, parse_special=parse_special))
        return [
            token_ids[context_length:] if token_ids[:context_length] == context_ids else next(merged_sequences)
            for token_ids in sequences
        ]

    def split_pair(self, prompt_ids: list[int], joined_ids: list[int]) -> TokenizedExample:
        """Split the tokens of prompt + target. A token with characters of both belongs to the target.

        Args:
            prompt_ids: The tokens of the prompt alone, whose suffix may differ in the joined string.
            joined_ids: The tokens of the joined string.
        """
        boundary_index = len(prompt_ids)
        if joined_ids[:boundary_index] != prompt_ids:
            while joined_ids[:boundary_index] != prompt_ids[:boundary_index]:
                boundary_index -= 1
            remaining_text = "".join(self.hf_tokenizer.convert_ids_to_tokens(prompt_ids[boundary_index:]))
            for token in self.hf_tokenizer.convert_ids_to_tokens(joined_ids[boundary_index:-1]):
                if not remaining_text.startswith(token):
                    break
                remaining_text = remaining_text.removeprefix(token)
                boundary_index += 1
        return TokenizedExample(joined_ids[:boundary_index], joined_ids[boundary_index:])

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each sequence, without special tokens."""
        if self.backend is not None:
            return self.backend.decode_batch(sequences, skip_special_tokens=True)
        return [
            self.hf_tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for token_ids in sequences
        ]

    def find_lossy(self, texts: Sequence[str], sequences: Sequence[Sequence[int]]) -> list[bool]:
        """Return whether each text differs from its decoded tokens, after stripping and NFC normalization."""
        return [
            text != decoded_text and _normalize_text(text) != _normalize_text(decoded_text)
            for text, decoded_text in zip(texts, self.decode(sequences), strict=True)
        ]

    def compute_lost_fractions(self, texts: Sequence[str], sequences: Sequence[Sequence[int]]) -> list[float]:
        """Return the fraction of each text's characters that its decoded tokens lack, ignoring case."""
        lost_fractions = []
        for text, decoded_text in zip(texts, self.decode(sequences), strict=True):
            expected_counts, actual_counts = (
                Counter(_normalize_text(value).casefold()) for value in (text, decoded_text)
            )
            lost_fractions.append((expected_counts - actual_counts).total() / max(1, expected_counts.total()))
        return lost_fractions

    @cached_property
    def token_strings(self) -> list[str]:
        """The text of each token; "" for a special token."""
        token_ids = list(range(len(self.hf_tokenizer)))
        token_strings = self.decode([[token_id] for token_id in token_ids])
        if self.backend is None:  # ByT5's tokenizer decodes a part of a UTF-8 character to an empty string
            special_ids = set(self.hf_tokenizer.all_special_ids)
            for token_id, token in enumerate(self.hf_tokenizer.convert_ids_to_tokens(token_ids)):
                if not token_strings[token_id] and token_id not in special_ids and token != "▁":
                    token_strings[token_id] = "\N{REPLACEMENT CHARACTER}"
        return token_strings

    @cached_property
    def newline_ids(self) -> list[int]:
        """The tokens of a newline after a word; empty if the tokenizer discards newlines, as WordPiece does."""
        (token_ids,) = self.encode_after(AFTER_WORD, ["\n"])
        return token_ids if "\n" in self.decode([token_ids])[0] else []

    @cached_property
    def eos_token_id(self) -> int:
        """The token that ends a sequence: EOS, else the separator, the padding token or a newline."""
        for token_id in (
            self.hf_tokenizer.eos_token_id,
            self.hf_tokenizer.sep_token_id,
            self.hf_tokenizer.pad_token_id,
        ):
            if token_id is not None:
                return token_id
        if not self.newline_ids:
            raise XPropsError(
                f"The tokenizer of {self.hf_tokenizer.name_or_path} has no EOS, separator, padding or newline token to"
                " end a text with. Set eos_token in its tokenizer_config.json."
            )
        return self.newline_ids[-1]

    @cached_property
    def bos_token_id(self) -> int:
        """The token that starts a causal model's sequence: BOS, else EOS, else the classifier token."""
        for token_id in (
            self.hf_tokenizer.bos_token_id,
            self.hf_tokenizer.eos_token_id,
            self.hf_tokenizer.cls_token_id,
        ):
            if token_id is not None:
                return token_id
        return self.eos_token_id

    def _split_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Replace special tokens by their characters: a Unigram model matches them even with splitting enabled."""
        if self._special_token_ids.isdisjoint(token_ids):
            return token_ids
        output_ids = []
        for token_id in token_ids:
            if token_id in self._special_token_ids:
                characters = list(self.hf_tokenizer.convert_ids_to_tokens(token_id))
                output_ids += self.hf_tokenizer.convert_tokens_to_ids(characters)
            else:
                output_ids.append(token_id)
        return output_ids


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def pad(sequences: Sequence[Sequence[int]], device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Pad sequences of ids with zeros.

    Args:
        sequences: At least one sequence.
        device: The device of the results.
        left: Pad on the left instead of the right.

    Returns:
        The ids and the boolean attention mask, both (batch_size, max_length).
    """
    lengths = [len(token_ids) for token_ids in sequences]
    max_length = max(lengths)
    padded_sequences = []
    for token_ids in sequences:
        padding = [0] * (max_length - len(token_ids))
        padded_sequences.append([*padding, *token_ids] if left else [*token_ids, *padding])
    attention_mask = torch.arange(max_length) < torch.tensor(lengths)[:, None]
    if left:
        attention_mask = attention_mask.flip(1)
    return copy_to_device(np.array(padded_sequences, dtype=np.int64), device), copy_to_device(attention_mask, device)
