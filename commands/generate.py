"""`generate`: generate text from a run or an export, and write it as text or as JSONL."""

import secrets
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any, get_args

from commands.cli.model_arguments import load_model, parse_key_value_pairs
from commands.generation.arguments import create_parser, parse_arguments, read_input_rows
from commands.generation.outputs import write_results
from commands.generation.requests import (
    ALL_WORDS,
    BatchGenerator,
    GenerationRequest,
    build_props_variants,
    build_requests,
    build_xprompt_variants,
    generate_texts,
    run_requests,
)
from commands.generation.rows import is_jsonl
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.streaming import stream_generation
from xprops.errors import XPropsError
from xprops.terminal import escape_control_characters


def run_generate(arguments: Sequence[str]) -> None:
    options = _parse_arguments(arguments)
    rows = read_input_rows(options)
    overrides = _get_decoding_overrides(options)

    model = load_model([options.source, *options.also], options)
    _validate_model_options(model, options)
    _validate_decoding_options(model.decoding, overrides)
    decoding = model.decoding.apply_overrides(overrides)
    if options.num_samples > 1 and (decoding.top_p is None or decoding.beams > 1):
        raise XPropsError(
            f"--num_samples={options.num_samples} requires sampling, which is disabled. Pass --top_p=0.9 and --beams=1."
        )
    seed = secrets.randbits(60) if options.seed is None else options.seed
    build_variants = build_props_variants if model.model_type == "props" else build_xprompt_variants
    requests = build_requests(rows, partial(build_variants, model, options), options.num_samples)
    generate_batch = partial(generate_texts, model, decoding, seed)
    if options.output or (options.file and is_jsonl(options.file)) or len(requests) > 1:
        multiline = model.model_type == "xprompt" and model.prompt_tokenizer.multiline
        write_results(run_requests(requests, generate_batch), options, len(rows), multiline=multiline)
    else:
        _print_single_text(requests[0], generate_batch)


def _parse_arguments(arguments: Sequence[str]) -> Namespace:
    parser = create_parser(
        "generate",
        __doc__,
        "prompt",
        "prompts with <words>, where <*> is each word and no word; for PROPS, source texts",
    )
    parser.add_argument("--num_samples", type=int, default=1, help="the number of outputs for each prompt")
    parser.add_argument(
        "--word", help="X-Prompt: reply to each prompt, as plain text, with this word; * is each word and no word"
    )
    parser.add_argument("--instruction", help="PROPS: the instruction, if not the task's default")
    parser.add_argument(
        "--condition", action="append", default=[], metavar="NAME=TEXT", help="PROPS: an additional condition"
    )
    parser.add_argument("--task", help="PROPS: the name of the trained task, if there are several")
    parser.add_argument(
        "--languages", nargs=2, metavar=("FROM", "TO"), help="PROPS on mBART, M2M100 or NLLB: two-letter language codes"
    )
    parser.add_argument("--seed", type=int, help="makes sampling reproducible")
    parser.add_argument("--greedy", action="store_true", help="use greedy decoding")
    for field in fields(DecodingConfig):
        option_type, *_ = get_args(field.type) or (field.type,)  # `int | None` is parsed as int
        parser.add_argument(f"--{field.name}", type=option_type, help="by default the run's value")
    options = parse_arguments(parser, arguments)

    if options.num_samples < 1:
        raise XPropsError(f"--num_samples must be >= 1, got {options.num_samples}.")
    instruction_assignments = [] if options.instruction is None else [f"instruction={options.instruction}"]
    options.conditions = parse_key_value_pairs([*options.condition, *instruction_assignments], "--condition")
    return options


def _get_decoding_overrides(options: Namespace) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in fields(DecodingConfig)}
    overrides = {name: value for name, value in values.items() if value is not None}
    if not options.greedy:
        return overrides
    if "top_p" in overrides:
        raise XPropsError(f"--greedy disables sampling, and --top_p={options.top_p} enables it. Remove one.")
    return {"beams": 1, "top_p": None} | overrides


def _validate_model_options(model: Any, options: Namespace) -> None:
    if model.model_type == "props" and options.word:
        raise XPropsError(f"{options.source} is a PROPS model, which has no words. Remove --word.")
    if options.word and options.word not in ALL_WORDS:
        model.build_prompt("", word=options.word)  # raises for an unknown word, which would fail every row
    if model.model_type != "props" and (options.conditions or options.task or options.languages):
        raise XPropsError(
            f"{options.source} is an X-Prompt model, which has no conditions or tasks."
            " Remove --instruction, --condition, --task and --languages."
        )


def _print_single_text(request: GenerationRequest, generate_batch: BatchGenerator) -> None:
    """Print the generated text, streaming it if stdout is a terminal."""
    if request.error:
        raise XPropsError(request.error)
    generate_text = partial(generate_batch, [request])
    for text in stream_generation(generate_text) if sys.stdout.isatty() else generate_text():
        print(escape_control_characters(text), end="", flush=True)
    print()


def _validate_decoding_options(run_decoding: DecodingConfig, overrides: dict[str, Any]) -> None:
    """Reject each option in `overrides` that the resulting decoding strategy would ignore."""
    decoding = run_decoding.apply_overrides(overrides)
    for name in ("top_p", "temperature"):
        if overrides.get(name) is not None and decoding.beams > 1:
            raise XPropsError(
                f"--{name}={overrides[name]} applies to sampling, but beams={decoding.beams} selects beam search."
                f" Pass --beams=1, or remove --{name}."
            )
    if "temperature" in overrides and decoding.top_p is None:
        raise XPropsError(
            f"--temperature={decoding.temperature} applies to sampling, which is disabled."
            " Pass --top_p=1 without --greedy, or remove --temperature."
        )
    if "length_penalty" in overrides and decoding.beams == 1:
        raise XPropsError(
            f"--length_penalty={decoding.length_penalty} applies to beam search."
            " Pass --beams=4, or remove --length_penalty."
        )
