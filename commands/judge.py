"""`judge`: generate from X-Prompt runs with unseen instructions; a model judges content, and a classifier style."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from commands.cli.console import print_table
from commands.cli.lightning_cli import XPropsCLI
from commands.cli.model_arguments import add_model_loading_arguments, load_xprompt_model
from commands.report.discovery import find_run_directories
from commands.runs.directory import CONFIG_FILENAME, RunDirectory, make_corrupt_file_error
from commands.runs.identity import normalize_settings
from datamodules.readers.files import read_lines
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.device_selection import resolve_device
from xprops.backbone.loading import load_causal_backbone
from xprops.errors import XPropsError
from xprops.metrics.style import NgramStyleClassifier, compute_accuracy
from xprops.open_ended.evaluation import (
    DEFAULT_INSTRUCTIONS_PATH,
    OpenEndedSample,
    aggregate_scores,
    build_reference_samples,
    compute_quality_scores,
    generate_plain_texts,
    generate_samples,
    label_copies,
    label_samples,
)
from xprops.open_ended.human_ratings import SHEET_FILENAME, write_sheet
from xprops.open_ended.judges import EndpointJudge, Judge, LocalJudge
from xprops.open_ended.quality import FluencyScorer
from xprops.records import Text
from xprops.seeding import hash_json
from xprops.storage import format_jsonl, require_empty_directory, write_json, write_text
from xprops.xprompt.documents import append_example_separators
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompt_builder import sample_few_shot_examples
from xprops.xprompt.retrieval import ExampleRetriever

log = logging.getLogger(__name__)

DEFAULT_JUDGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GENERATIONS_DIRECTORY = "generations"
SCORES_FILENAME = "scores.json"
PLAIN_TEXT_COUNT = 500  # for each backbone; 20% are held out
REFERENCE_LABEL = "held-out texts"


def run_judge(arguments: Sequence[str]) -> None:
    options = _build_parser().parse_args(arguments)
    is_interrupted = (options.out / GENERATIONS_DIRECTORY).is_dir() and not (options.out / SCORES_FILENAME).exists()
    if not is_interrupted:
        require_empty_directory(options.out)
    instructions = [line.strip() for line in read_lines(options.instructions) if line.strip()]
    if len(set(instructions)) < 2:
        raise XPropsError(f"--instructions={options.instructions} must have at least two distinct lines.")
    if options.voices < 1:
        raise XPropsError(f"--voices must be >= 1, got {options.voices}.")
    if options.guidance_scale is not None:
        DecodingConfig(guidance_scale=options.guidance_scale)  # validates it before any model is loaded
    runs = _find_runs(options.runs)
    splits = _read_splits(runs, options.data_path)
    content_judge = _load_judge(options)
    fluency_model, fluency_scorer = _load_fluency_scorer(options, content_judge)

    samples: list[OpenEndedSample] = []
    plain_texts: list[str] = []
    for run in runs:
        run_samples, run_plain_texts = _generate_for_run(run, instructions, splits["train"], options)
        samples += run_samples
        plain_texts += run_plain_texts
    classifier, classifier_accuracy = _fit_classifier(splits, list(dict.fromkeys(plain_texts)))
    label_samples(samples, content_judge, classifier)
    reference_samples = build_reference_samples(splits["test"], len(samples) // len(runs))
    label_copies([*samples, *reference_samples], splits["train"])

    metrics_by_run = aggregate_scores(samples, fluency_scorer)
    reference_metrics = compute_quality_scores(reference_samples, fluency_scorer)
    write_text(options.out / "samples.jsonl", format_jsonl(map(asdict, samples)))
    write_sheet(options.out, samples)
    write_json(  # last, since it marks the directory as complete
        options.out / SCORES_FILENAME,
        {
            "labels": "model-labelled",
            "judge": options.judge,
            "classifier_accuracy": classifier_accuracy,
            "fluency_model": fluency_model,
            "guidance_scale": options.guidance_scale,
            "runs": metrics_by_run,
            "held_out_texts": reference_metrics,
        },
    )
    _print_metrics([*metrics_by_run.items(), (REFERENCE_LABEL, reference_metrics)])
    log.info(
        "These scores are model-labelled. The style classifier has %.1f%% accuracy on held-out texts.",
        classifier_accuracy,
    )
    log.info("For human evaluation, distribute %s, then run `ratings`.", options.out / SHEET_FILENAME)


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("xprops judge", description=__doc__)
    add_argument = parser.add_argument
    add_argument("runs", nargs="+", type=Path, help="finished X-Prompt runs on one corpus, or a sweep's directory")
    add_argument(
        "--out", type=Path, default=Path("runs/open_ended"), help="a new directory, or that of an interrupted `judge`"
    )
    add_argument(
        "--instructions",
        type=Path,
        default=DEFAULT_INSTRUCTIONS_PATH,
        help='a file with one per line, such as "praising the bicycle"',
    )
    add_argument("--voices", type=int, default=3, help="the number of authors to generate for, per instruction")
    add_argument(
        "--judge", default=DEFAULT_JUDGE_MODEL, help="an instruction-tuned model, or the model's name at --judge_url"
    )
    add_argument("--judge_url", help="an OpenAI-compatible server, such as http://localhost:8000/v1")
    add_argument("--fluency_model", help="a causal model that scores perplexity (default: the judge, if it is local)")
    add_argument("--guidance_scale", type=float, help="replaces each run's model.decoding.guidance_scale")
    add_argument("--data.path", dest="data_path", help="the path of the runs' corpus, if it has moved")
    add_model_loading_arguments(parser)
    return parser


def _find_runs(paths: Sequence[Path]) -> list[RunDirectory]:
    runs: list[RunDirectory] = []
    for path in paths:
        directories = [path] if RunDirectory(path).exists else list(find_run_directories(path))
        runs += map(RunDirectory, directories or [path])
    for run in runs:
        if not run.is_finished:
            raise XPropsError(f"{run.path} is not a finished run.")
        if "model.word_length" not in normalize_settings(run.read_metadata()["settings"]):
            raise XPropsError(f"{run.path} is a PROPS model, and this command is for X-Prompt.")
    return list(dict.fromkeys(runs))


def _read_splits(runs: Sequence[RunDirectory], data_path: str | None) -> Mapping[str, list[Text]]:
    overrides = [f"--data.path={data_path}"] if data_path else []
    datamodule = XPropsCLI("judge", ["--config", str(runs[0].path / CONFIG_FILENAME), *overrides]).datamodule
    for run in runs:
        if run.read_metadata()["hashes"]["data"] != datamodule.hashes["data"]:
            raise XPropsError(
                f"{run.path} has a different data hash than the corpus of {runs[0].path}. Pass runs of one corpus."
            )
    return datamodule.splits


def _load_judge(options: Namespace) -> Judge:
    if options.judge_url:
        endpoint_judge = EndpointJudge(options.judge, options.judge_url)
        endpoint_judge.check_connection()
        return endpoint_judge
    device = resolve_device(options.device)
    try:
        return LocalJudge(options.judge, device)
    except XPropsError as error:
        raise XPropsError(
            f"Cannot use --judge={options.judge}. {error}"
            " Pass an instruction-tuned causal model to --judge, or a server to --judge_url."
        ) from error


def _load_fluency_scorer(options: Namespace, content_judge: Judge) -> tuple[str | None, FluencyScorer | None]:
    """Return the name of the model that scores fluency and its scorer, or None for both if there is no local model."""
    if options.fluency_model:
        device = resolve_device(options.device)
        try:
            backbone = load_causal_backbone(BackboneConfig(options.fluency_model), device)
        except XPropsError as error:
            raise XPropsError(f"Cannot use --fluency_model={options.fluency_model}. {error}") from error
        return options.fluency_model, FluencyScorer(backbone, device)
    if isinstance(content_judge, LocalJudge):
        return options.judge, FluencyScorer(content_judge.backbone, content_judge.device)
    log.info("--judge_url returns no likelihoods. To score perplexity, pass --fluency_model.")
    return None, None


def _print_metrics(rows: Sequence[tuple[str, Mapping[str, float | None]]]) -> None:
    """Print a table with the metrics of the first row as its columns."""
    metric_names = [name for name, value in rows[0][1].items() if value is not None]
    print_table(
        ["run", *(name.replace("_", " ") for name in metric_names)],
        (
            [label, *("" if metrics.get(name) is None else metrics[name] for name in metric_names)]
            for label, metrics in rows
        ),
    )


def _generate_for_run(
    run: RunDirectory, instructions: Sequence[str], train_texts: Sequence[Text], options: Namespace
) -> tuple[list[OpenEndedSample], list[str]]:
    """Return the run's samples and, if the corpus has one author, samples of its backbone without a prompt."""
    metadata = run.read_metadata()
    config = normalize_settings(metadata["settings"])
    authors = sorted({text.author for text in train_texts})

    @cache
    def load_model() -> XPrompt:
        log.info("Generating with %s.", run.path)
        model = load_xprompt_model([str(run.path)], options)
        if options.guidance_scale is not None:
            model.decoding = model.decoding.apply_overrides({"guidance_scale": options.guidance_scale})
        return model

    def generate_sample_dicts() -> list[dict[str, Any]]:
        shot_count = config.get("model.shots", 0)
        seed = config["seed_everything"]
        example_texts = append_example_separators(train_texts) if config.get("data.multiline") else train_texts
        examples = sample_few_shot_examples(example_texts, shot_count, seed)
        retriever = ExampleRetriever(example_texts, shot_count, seed) if config.get("model.retrieval") else None
        samples = generate_samples(
            str(run.path), load_model(), instructions, authors, options.voices, examples, retriever
        )
        return [asdict(sample) for sample in samples]

    cache_key = hash_json(str(run.path), metadata, instructions, options.voices, options.dtype, options.guidance_scale)
    samples = [
        OpenEndedSample(**sample_dict)
        for sample_dict in _load_or_generate(options.out, cache_key, generate_sample_dicts)
    ]
    if len(authors) > 1:
        return samples, []
    cache_key = hash_json("plain", config["model.backbone.name"], config["model.backbone.revision"], options.dtype)
    return samples, _load_or_generate(
        options.out, cache_key, lambda: generate_plain_texts(load_model(), PLAIN_TEXT_COUNT)
    )


def _load_or_generate[Item](output_directory: Path, cache_key: str, generate: Callable[[], list[Item]]) -> list[Item]:
    path = output_directory / GENERATIONS_DIRECTORY / f"{cache_key}.json"
    if not path.exists():
        write_json(path, generate())
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise make_corrupt_file_error(path, error) from error


def _fit_classifier(splits: Mapping[str, list[Text]], plain_texts: Sequence[str]) -> tuple[NgramStyleClassifier, float]:
    """Return a classifier of the authors, with `plain_texts` as a further class, and its held-out accuracy."""
    plain_label = f"not {splits['train'][0].author}"
    plain_records = [Text(plain_label, text) for text in plain_texts]
    plain_train_records = [text for index, text in enumerate(plain_records) if index % 5 != 4]
    classifier = NgramStyleClassifier([*splits["train"], *plain_train_records])
    return classifier, compute_accuracy(classifier, [*splits["test"], *plain_records[4::5]])
