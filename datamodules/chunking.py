"""Splitting of long texts into chunks, at the coarsest boundary that fits: paragraph, line, sentence or word."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from datamodules.text_hashes import hash_text
from xprops.backbone.causal import CausalBackbone
from xprops.records import Text
from xprops.sentences import split_sentences
from xprops.xprompt.excerpts import truncate_to_tokens

# Maximum fraction of the context length for a text and its prompt. The template and k-shot examples use the rest.
TEXT_CONTEXT_FRACTION = 1 / 2


def split_into_chunks(record: Text, max_characters: int) -> list[Text]:
    """Split `record` into chunks of at most `max_characters`. Only the first chunk retains `record.prompt`."""
    if len(record.text) <= max_characters:
        return [record]
    document_id = hash_text(record.text) if record.document_id is None else record.document_id
    chunks = split_text(record.text, max_characters)
    return [
        replace(
            record,
            text=chunk,
            prompt=None if index else record.prompt,
            is_continued=record.is_continued or index < len(chunks) - 1,
            document_id=document_id,
        )
        for index, chunk in enumerate(chunks)
    ]


def split_text(text: str, max_characters: int) -> list[str]:
    """Split `text` into chunks of at most `max_characters`. Whitespace between chunks is discarded."""
    segment_groups: list[list[str]] = [[]]
    group_length = 0
    for segment in _split_to_fit(text, max_characters):
        if group_length + len(segment.rstrip()) > max_characters:
            segment_groups.append([])
            group_length = 0
        segment_groups[-1].append(segment)
        group_length += len(segment)
    # Extend a short final chunk, such as a sign-off, which would train the imaginary word to emit EOS too early.
    while (
        len(segment_groups) > 1
        and len(segment_groups[-2]) > 1
        and len("".join(segment_groups[-1])) < max_characters / 3
    ):
        if len(segment_groups[-2][-1]) + len("".join(segment_groups[-1])) > max_characters:
            break
        segment_groups[-1].insert(0, segment_groups[-2].pop())
    return [chunk for group in segment_groups if (chunk := "".join(group).strip())]


def _split_to_fit(text: str, max_characters: int, level: int = 0) -> Iterator[str]:
    """Yield slices that concatenate to `text`. Without its trailing whitespace, each has at most `max_characters`."""
    if len(text.rstrip()) <= max_characters:
        yield text
        return
    for start, end in pairwise([0, *_find_boundaries(text, max_characters, level), len(text)]):
        yield from _split_to_fit(text[start:end], max_characters, level + 1)


def _find_boundaries(text: str, max_characters: int, level: int) -> Sequence[int]:
    """Return the offsets at which a paragraph (level 0), line, sentence, word or fixed-length slice (4) starts."""
    if level == 2:
        return _find_sentence_starts(text)
    if level == 4:
        return range(max_characters, len(text), max_characters)
    separator = {0: r"\n\n+", 1: r"\n", 3: r"\s+"}[level]
    return [match.end() for match in re.finditer(separator, text.rstrip())]


def _find_sentence_starts(line: str) -> list[int]:
    start_offsets = []
    end = 0
    for sentence in split_sentences(line.rstrip()):
        start = line.find(sentence, end)
        if start >= 0:  # split_sentences may have inserted a space
            start_offsets.append(start)
            end = start + len(sentence)
    return start_offsets


def fit_to_context(records: list[Text], backbone: CausalBackbone) -> list[Text]:
    """Split each text, and truncate each prompt, that has too many tokens for the context of `backbone`."""
    if not backbone.max_position_embeddings:
        return records
    max_tokens = int(TEXT_CONTEXT_FRACTION * backbone.max_position_embeddings)
    return [chunk for record in records for chunk in _fit_record(record, max_tokens, backbone)]


def _fit_record(record: Text, max_tokens: int, backbone: CausalBackbone) -> list[Text]:
    strings = [record.text, record.prompt] if record.prompt else [record.text]
    # A token has at least one byte, so most records require no tokenization.
    if sum(len(string.encode(errors="replace")) for string in strings) < max_tokens:
        return [record]
    token_counts = [len(token_ids) for token_ids in backbone.tokenizer.encode(strings)]
    if sum(token_counts) <= max_tokens or len(record.text) == 1:
        return [record]
    text_token_count = token_counts[0]
    prompt_token_count = sum(token_counts[1:])
    max_prompt_tokens = max(max_tokens - text_token_count, max_tokens // 3)
    if record.prompt and prompt_token_count > max_prompt_tokens:
        (prompt,) = truncate_to_tokens([record.prompt], max_prompt_tokens, backbone)
        return _fit_record(replace(record, prompt=prompt or None), max_tokens, backbone)
    max_characters = max(1, len(record.text) * (max_tokens - prompt_token_count) // text_token_count)
    chunks = split_into_chunks(record, max_characters)
    return [fitted_chunk for chunk in chunks for fitted_chunk in _fit_record(chunk, max_tokens, backbone)]
