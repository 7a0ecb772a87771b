"""Writes the results of `generate` and `rewrite` as JSONL or as text."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from commands.generation.requests import SAMPLE_FIELD, GenerationRequest
from commands.generation.rows import is_jsonl
from xprops.errors import XPropsError
from xprops.terminal import escape_control_characters

log = logging.getLogger(__name__)


def write_results(results: Iterable[GenerationRequest], options: Namespace, row_count: int, *, multiline: bool) -> None:
    """Write every result in the format that `options` selects, and then raise `XPropsError` if a row has failed."""
    failed_row_indices: set[int] = set()

    def iter_logging_errors() -> Iterator[GenerationRequest]:
        for result in results:
            if result.error and result.row_index not in failed_row_indices:
                failed_row_indices.add(result.row_index)
                log.warning("%s", escape_control_characters(f"{result.row.location}: {result.error}"))
            yield result

    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with options.output.open("x", encoding="utf-8") as file:
            write_jsonl(iter_logging_errors(), file)
    elif options.file and is_jsonl(options.file):
        write_jsonl(iter_logging_errors(), sys.stdout)
    else:
        print_texts(list(iter_logging_errors()), multiline=multiline)
    if failed_row_indices:
        raise XPropsError(
            f"{len(failed_row_indices)} of {row_count} {options.input_name}s failed. The other outputs were written."
        )


def write_jsonl(results: Iterable[GenerationRequest], file: TextIO) -> None:
    """Write and flush one line per result, so that completed results survive an interruption."""
    for result in results:
        line = json.dumps(result.output_fields, ensure_ascii=False)
        print(escape_control_characters(line), file=file, flush=True)


def print_texts(results: Sequence[GenerationRequest], *, multiline: bool) -> None:
    """Print one line per result, which is blank after an error. Several multiline results each get a header.

    Args:
        results: The finished requests.
        multiline: Whether the model generates multiline text. If so, single-line results also get headers.
    """
    texts = [escape_control_characters(result.text or "") for result in results]
    if len(results) > 1 and (multiline or any("\n" in text for text in texts)):
        for result, text in zip(results, texts, strict=True):
            print(f"==> {_format_header(result)} <==\n{text}\n")
        return
    word_labels = [_format_word(result) for result in results]
    label_width = max(map(len, word_labels))
    for label, text in zip(word_labels, texts, strict=True):
        print(f"{label:<{label_width}}  {text}" if label else text)


def _format_word(result: GenerationRequest) -> str:
    if "word" not in result.labels:
        return ""
    return f"<{result.labels['word']}>" if result.labels["word"] else "no word"


def _format_header(result: GenerationRequest) -> str:
    sample_label = f"sample {result.labels[SAMPLE_FIELD] + 1}" if SAMPLE_FIELD in result.labels else ""
    return escape_control_characters(", ".join(filter(None, [result.row.location, _format_word(result), sample_label])))
