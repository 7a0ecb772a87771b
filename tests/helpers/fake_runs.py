"""Creates run directories with specified metrics, using the production serialization code and the shipped overlays."""

import csv
from pathlib import Path

import yaml

from commands.runs.directory import RunDirectory, write_results
from commands.runs.identity import get_identity_settings
from xprops.storage import format_jsonl

OVERLAY_DIRECTORY = Path(__file__).parents[2] / "configs" / "method"
COMMON_CONFIG = {
    "model.init_args.backbone.name": "tiny",
    "model.init_args.lr": 0.001,
    "model.init_args.start_from": None,
    "data.init_args.max_train": None,
    "trainer.max_steps": 100,
    "trainer.limit_test_batches": None,
}
CONFIG_BY_MODEL_TYPE = {
    "props": {
        "model.class_path": "lightning_modules.PropsModule",
        "model.init_args.method.class_path": "xprops.props.generator.Props",
        "model.init_args.method.init_args.rules": 4,
    },
    "xprompt": {
        "model.class_path": "lightning_modules.XPromptModule",
        "model.init_args.templates.train": ["In the style of {word}:"],
        "model.init_args.templates.test": "On {keyword}, in the style of {word}:",
        "model.init_args.word_length": 1,
        "model.init_args.shots": 0,
        "model.init_args.template_augmentation": True,
        "model.init_args.content_augmentation": True,
    },
}
CONFIG_BY_MODEL_TYPE["transfer"] = CONFIG_BY_MODEL_TYPE["xprompt"] | {
    "model.class_path": "lightning_modules.TransferModule"
}
RESOURCE_USAGE = {"trained_parameters": 1200, "train_seconds": 30.0, "peak_memory_gb": 1.5}


def make_run(
    run_directory, metrics, *, model_type="props", overlay=None, seed=0, overrides=(), predictions=(), **metadata
):
    """Create a run directory, which is unfinished if `metrics` is None. `overrides` uses CLI key names."""
    flat_config = (
        COMMON_CONFIG
        | CONFIG_BY_MODEL_TYPE[model_type]
        | {"seed_everything": seed, "trainer.default_root_dir": str(run_directory)}
    )
    if overlay:
        flat_config |= get_identity_settings(yaml.safe_load((OVERLAY_DIRECTORY / f"{overlay}.yaml").read_text()))
        flat_config.pop("model.init_args.method.prior_init_args", None)
    for key, value in dict(overrides).items():
        flat_config[key.replace("model.", "model.init_args.").replace("data.", "data.init_args.")] = value
    nested_config = {}
    for key, value in flat_config.items():
        *parent_keys, leaf_key = key.split(".")
        section = nested_config
        for parent_key in parent_keys:
            section = section.setdefault(parent_key, {})
        section[leaf_key] = value
    hashes = {split: metadata.get(split, split) for split in ("train", "validation", "test")}
    run = RunDirectory(Path(run_directory))
    run.write_metadata(
        metadata.get("experiment", model_type),
        run.get_run_id(),
        nested_config,
        {"data": "-".join(hashes.values()), **hashes},
    )
    if metrics is not None:
        write_results(run.path, RESOURCE_USAGE | metrics, predictions)
    return run.path


def make_props_run(run_directory, bleu, **options):
    return make_run(run_directory, None if bleu is None else {"test/bleu": bleu}, **options)


def make_xprompt_run(run_directory, ppl, keywords=("rain", None), additional_metrics=(), **options):
    predictions = [
        {"author": "ann", "text": f"text {index}", "keyword": keyword} for index, keyword in enumerate(keywords)
    ]
    metrics = {"test/id/ppl": ppl, "test/ood/ppl": ppl + 1, **dict(additional_metrics)}
    return make_run(run_directory, metrics, model_type="xprompt", predictions=predictions, **options)


def write_metrics_csv(run_directory, key, value_by_step, version=0):
    path = Path(run_directory, "logs", f"version_{version}", "metrics.csv")
    path.parent.mkdir(parents=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("step", key), *value_by_step.items()])


def write_jsonl(run_directory, name, records):
    Path(run_directory, f"{name}.jsonl").write_text(format_jsonl(records))
