"""Expands input rows into generation requests, and runs them in batches with per-row error handling."""

import json
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

from commands.generation.rows import InputRow
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.grouping import group_by
from xprops.seeding import derive_seed
from xprops.xprompt.negative_prompts import NEUTRAL_AUTHOR

ALL_WORDS = ("*", "<*>")
OUTPUT_FIELD = "generated_text"
ERROR_FIELD = "generation_error"
SAMPLE_FIELD = "sample_index"
REQUESTS_PER_CHUNK = 512  # a chunk is written before the next chunk starts

_ALL_WORDS_PATTERN = re.compile(r"(\\?)<\*>")
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")

type Variant = tuple[dict[str, Any], Any]  # (GenerationRequest.labels, GenerationRequest.model_input)
type BatchGenerator = Callable[[Sequence[GenerationRequest]], list[str]]


@dataclass(frozen=True)
class GenerationRequest:
    """One output to generate.

    Args:
        row: The input row.
        row_index: The index of `row` in the input, from which the sampling seed is derived.
        model_input: A `Prompt` for X-Prompt, an `Example` for PROPS, or (draft, word) for `rewrite`.
        labels: The "word" and the sample index, if the row has several outputs.
        text: The output, once it is generated.
        error: The error message, if validation or generation failed.
    """

    row: InputRow
    row_index: int
    model_input: Any = None
    labels: dict[str, Any] = field(default_factory=dict)
    text: str | None = None
    error: str | None = None

    @property
    def output_fields(self) -> dict[str, Any]:
        result_fields = {OUTPUT_FIELD: self.text} if self.error is None else {ERROR_FIELD: self.error}
        # A retried row still has the ERROR_FIELD of the previous attempt.
        input_fields = {name: value for name, value in self.row.fields.items() if name != ERROR_FIELD}
        return input_fields | self.labels | result_fields


def build_requests(
    rows: Sequence[InputRow], build_variants: Callable[[InputRow], list[Variant]], num_samples: int = 1
) -> list[GenerationRequest]:
    """Return a request for each row, word and sample. An invalid row yields one request, with `error` set."""
    requests = []
    for row_index, row in enumerate(rows):
        try:
            _validate_row(row)
            variants = build_variants(row)
        except XPropsError as error:
            requests.append(GenerationRequest(row, row_index, error=str(error)))
            continue
        for labels, model_input in variants:
            for sample_index in range(num_samples):
                sample_labels = {SAMPLE_FIELD: sample_index} if num_samples > 1 else {}
                requests.append(GenerationRequest(row, row_index, model_input, labels | sample_labels))
    return requests


def run_requests(requests: Sequence[GenerationRequest], generate_batch: BatchGenerator) -> Iterator[GenerationRequest]:
    """Yield each request, in order, with its text or its error."""
    for chunk in batched(requests, REQUESTS_PER_CHUNK, strict=False):
        valid_requests = [request for request in chunk if request.error is None]
        results = iter(_generate_isolating_errors(valid_requests, generate_batch))
        for request in chunk:
            yield next(results) if request.error is None else request


def generate_texts(model: Any, decoding: DecodingConfig, seed: int, requests: Sequence[GenerationRequest]) -> list[str]:
    """Generate a batch. All words of a row share their seeds, and the first sample equals `model.generate`'s."""
    sample_indices = [request.labels.get(SAMPLE_FIELD, 0) for request in requests]
    sample_seeds = [derive_seed(seed, "sample", index) if index else seed for index in sample_indices]
    if model.model_type == "xprompt":
        seeds = [derive_seed(sample_seeds[index], request.row_index) for index, request in enumerate(requests)]
        return model.generate_from_prompts([request.model_input for request in requests], seeds, decoding)
    text_by_index: dict[int, str] = {}
    for sample_seed, indices in group_by(range(len(requests)), sample_seeds.__getitem__).items():
        texts = model.generate_with_warnings([requests[index].model_input for index in indices], decoding, sample_seed)
        text_by_index.update(zip(indices, texts, strict=True))
    return [text_by_index[index] for index in range(len(requests))]


def _generate_isolating_errors(
    requests: Sequence[GenerationRequest], generate_batch: BatchGenerator
) -> list[GenerationRequest]:
    """Bisect a batch that the model rejects. This is cheap, since the model validates a batch before it runs."""
    if not requests:
        return []
    try:
        texts = generate_batch(requests)
    except XPropsError as error:
        if len(requests) == 1:
            return [replace(requests[0], error=str(error))]
        middle_index = len(requests) // 2
        sub_batches = (requests[:middle_index], requests[middle_index:])
        return [result for batch in sub_batches for result in _generate_isolating_errors(batch, generate_batch)]
    return [replace(request, text=text) for request, text in zip(requests, texts, strict=True)]


def _validate_row(row: InputRow) -> None:
    if row.error:
        raise XPropsError(row.error)
    if OUTPUT_FIELD in row.fields:
        raise XPropsError(f'The row has the field "{OUTPUT_FIELD}", which the output would replace. Rename it.')
    if _SURROGATE_PATTERN.search(json.dumps(row.fields, ensure_ascii=False)):
        raise XPropsError("The row has an unpaired surrogate escape, which is not valid Unicode. Remove it.")


def build_xprompt_variants(model: Any, options: Namespace, row: InputRow) -> list[Variant]:
    """Build a row's prompts. Word references are parsed only in "prompt", and only if "word" is not set."""
    prompt = row.get_text("prompt")
    word = row.get_text("word") or options.word
    conversations = [value for value in (row.get_text("message"), row.fields.get("messages")) if value is not None]
    if word and prompt is not None:
        conversations.append(prompt)
        prompt = None
    if len(conversations) > 1:
        raise XPropsError('The row has several texts to reply to. Keep one of "message", "messages" and "prompt".')
    if not conversations and prompt is None:
        raise XPropsError('The row has no "prompt", "message" or "messages". Add one.')

    if prompt is None:
        if word not in ALL_WORDS:
            return [({}, model.build_prompt(conversations[0], word=word, literal=True))]
        word_names = [*model.authors.values(), None]
        return [
            ({"word": word_name}, model.build_prompt(conversations[0], word=word_name, literal=True))
            for word_name in word_names
        ]

    variants = [(labels, model.build_prompt(text)) for labels, text in _expand_all_words(model, prompt)]
    if not conversations:
        return variants
    conversation = model.build_prompt(conversations[0], literal=True)
    append_instruction = model.prompt_tokenizer.append_instruction
    return [(labels, append_instruction(conversation, instruction)) for labels, instruction in variants]


def _expand_all_words(model: Any, prompt: str) -> list[tuple[dict[str, Any], str]]:
    r"""Replace `<*>` with each word, and then with NEUTRAL_AUTHOR. `\<*>` is the text `<*>`."""

    def substitute_word(word_name: str | None) -> str:
        replacement = f"<{word_name}>" if word_name else NEUTRAL_AUTHOR
        return _ALL_WORDS_PATTERN.sub(lambda match: "<*>" if match[1] else replacement, prompt)

    if all(match[1] for match in _ALL_WORDS_PATTERN.finditer(prompt)):
        return [({}, substitute_word(None))]
    return [({"word": word_name}, substitute_word(word_name)) for word_name in (*model.authors.values(), None)]


def build_props_variants(model: Any, options: Namespace, row: InputRow) -> list[Variant]:
    sources = [text for text in (row.get_text("source"), row.get_text("prompt")) if text is not None]
    if len(sources) != 1:
        raise XPropsError('The row must have either "source" or "prompt".')
    row_conditions = row.fields.get("conditions") or {}
    if not isinstance(row_conditions, dict):
        raise XPropsError('"conditions" must be an object, such as {"instruction": "summarise"}.')
    conditions = options.conditions | row_conditions
    if (instruction := row.get_text("instruction")) is not None:
        conditions["instruction"] = instruction
    task = row.get_text("task") or options.task
    languages = options.languages and tuple(options.languages)
    return [({}, example) for example in model.build_examples(sources, conditions, task=task, languages=languages)]
