"""`rewrite`: rewrite drafts in the style of an imaginary word, and write them as text or as JSONL."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from commands.cli.model_arguments import load_model
from commands.generation.arguments import create_parser, parse_arguments, read_input_rows
from commands.generation.outputs import write_results
from commands.generation.requests import GenerationRequest, Variant, build_requests, run_requests
from commands.generation.rows import InputRow
from xprops.errors import XPropsError
from xprops.grouping import group_by
from xprops.xprompt.rewriting.guidance import RewriteGuidance
from xprops.xprompt.rewriting.inference import resolve_word


def run_rewrite(arguments: Sequence[str]) -> None:
    options = _parse_arguments(arguments)
    guidance = RewriteGuidance(options.guidance_scale, options.style_weight, options.min_overlap)
    rows = read_input_rows(options)

    model = load_model([options.source, *options.also], options)
    if model.model_type != "xprompt":
        raise XPropsError(f"{options.source} is a PROPS model, which has no words to rewrite with. Use generate.")
    if options.word or not any("word" in row.fields for row in rows):
        resolve_word(model, options.word)  # raises for a missing or unknown word, which would fail every row
    requests = build_requests(rows, partial(_build_variants, model, options.word))
    results = run_requests(requests, partial(_rewrite_drafts, model, guidance))
    multiline = any("\n" in request.model_input[0] for request in requests if request.error is None)
    write_results(results, options, len(rows), multiline=multiline)


def _parse_arguments(arguments: Sequence[str]) -> Namespace:
    parser = create_parser("rewrite", __doc__, "draft", "the texts to rewrite, as plain text")
    parser.add_argument("--word", help="the word whose style to use; optional if the run has only one")
    parser.add_argument("--guidance_scale", type=float, help="higher values penalize copying the draft; 1 is off")
    parser.add_argument("--style_weight", type=float, help="higher values favor the author's words; 0 is off")
    parser.add_argument("--min_overlap", type=float, help="the fraction of a sentence's words that a rewrite must keep")
    parser.set_defaults(**asdict(RewriteGuidance()))
    return parse_arguments(parser, arguments)


def _build_variants(model: Any, default_word: str | None, row: InputRow) -> list[Variant]:
    draft = row.get_text("draft")
    if draft is None:
        raise XPropsError('The row has no "draft". Add it.')
    word = row.get_text("word") or default_word
    resolve_word(model, word)
    return [({}, (draft, word))]


def _rewrite_drafts(model: Any, guidance: RewriteGuidance, requests: Sequence[GenerationRequest]) -> list[str]:
    drafts, words = zip(*(request.model_input for request in requests), strict=True)
    text_by_index: dict[int, str] = {}
    for word, indices in group_by(range(len(requests)), words.__getitem__).items():
        texts = model.rewrite_text([drafts[index] for index in indices], word=word, **asdict(guidance))
        text_by_index.update(zip(indices, texts, strict=True))
    return [text_by_index[index] for index in range(len(requests))]
