"""Shipped configs train for one step on tiny models, and config files merge, decode and report errors correctly."""

import json
import math
from pathlib import Path

import pytest
import yaml

from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from tests.helpers.tiny_models import save_tiny_model
from tests.runs.conftest import read_metrics
from xprops.errors import XPropsError
from xprops.props.method import Method

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
EXPERIMENTS = {
    "xprompt_demo": ("llama", []),
    "xprompt_tweets": ("opt", ["--data.path={data}/tweets/twint"]),
    "xprompt_sentiment140": ("opt", ["--data.path={data}/sentiment140"]),
    "xprompt_sheldon": ("opt", ["--data.path={data}/tbbt/raw_corpus/1_*.txt"]),
    "xprompt_transfer": (
        "opt",
        [
            "--data.path={data}/shakespeare_modern",
            "--data.source=modern",
            "--data.target=original",
            "--data.max_characters=20",
        ],
    ),
    "props_scan": ("t5", ["--data.path={data}/scan", "--data.split=mcd1"]),
    "props_europarl": (
        "mbart",
        [
            "--data.path={data}/europarl/v7-lowercased",
            "--data.directions=[en-de,de-fr]",
            "--data.held_out=[fr-de]",
            "--data.max_unwritable=1",
        ],
    ),
    "props_xsum": ("bart", ["--data.path={data}/xsum/xsum-1000.jsonl.gz"]),
    "props_xsum_oot": ("bart", ["--data.path={data}/xsum/xsum-extracts-from-downloads"]),
    "props_topic_cnndm": ("bart", ["--data.path={data}/cnn_dailymail/train_sample.csv"]),
    "props_support_tasks": (
        "bart",
        ["--data.path={data}/xsum/xsum-extracts-from-downloads", "--data.paraphrases={data}/mrpc"],
    ),
}
METHODS_BY_MODEL_TYPE = {
    "xprompt": [
        "no_prompt",
        "named_author",
        "k_shot",
        "retrieval",
        "author_lora",
        "prompt_tuning",
        "no_cal",
        "rewrite",
    ],
    "props": [
        *("fft", "adapter", "ca_mtl", "prefix", "prefix_pp", "trsf_p", "s_trsf_p"),
        *("adapter_pp", "lora", "mam", "props_adapter"),
    ],
}


@pytest.fixture(scope="module")
def three_layer_mbart_path(tmp_path_factory):
    return save_tiny_model("mbart", tmp_path_factory.mktemp("mbart"), layers=3)


@pytest.mark.parametrize("experiment_name", EXPERIMENTS)
def test_full_size_config_trains_one_step(
    tiny_model_path, three_layer_mbart_path, shared_data, tmp_path, experiment_name
):
    family, options = EXPERIMENTS[experiment_name]
    model_path = three_layer_mbart_path if family == "mbart" else tiny_model_path(family)
    main(
        [
            "fit",
            f"--config={CONFIG_DIRECTORY / experiment_name}.yaml",
            *(option.format(data=shared_data) for option in options),
            f"--model.backbone.name={model_path}",
            "--model.decoding.max_tokens=3",
            "--data.max_train=2",
            "--data.max_validation=1",
            "--data.max_test=1",
            "--trainer.max_steps=1",
            "--trainer.accelerator=cpu",
            f"--trainer.default_root_dir={tmp_path}",
        ]
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["best_step"] == 1
    assert all(map(math.isfinite, read_metrics(tmp_path).values()))


@pytest.mark.parametrize("experiment_name", EXPERIMENTS)
def test_method_overlays_merge_with_small_experiment(experiment_name):
    experiment_argument = f"--config=configs/{experiment_name}.yaml"
    small_arguments = [] if experiment_name == "xprompt_demo" else [f"--config=configs/small/{experiment_name}.yaml"]
    base_config = XPropsCLI("fit", [experiment_argument, *small_arguments]).resolved_config
    for method in METHODS_BY_MODEL_TYPE[experiment_name.partition("_")[0]]:
        method_argument = f"--config=configs/method/{method}.yaml"
        config = XPropsCLI("fit", [experiment_argument, method_argument, *small_arguments]).resolved_config
        assert config["data"] == base_config["data"]
        assert config["model"] != base_config["model"]
        if method in ("prefix", "s_trsf_p"):  # these baselines inherit the experiment's dimensions
            actual = config["model"]["init_args"]["method"]["init_args"]
            expected = base_config["model"]["init_args"]["method"]["init_args"]
            assert actual["width"] == expected["width"]
            assert actual["prompt_length"] == expected["prompt_length"]


@pytest.mark.parametrize("method", [*METHODS_BY_MODEL_TYPE["props"], "props"])
def test_method_overlay_replaces_default_method_of_props_custom(method):
    overlay_path = CONFIG_DIRECTORY / "method" / f"{method}.yaml"
    overlay = yaml.safe_load(overlay_path.read_text())["model"]["init_args"]["method"]
    (actual,) = XPropsCLI("fit", ["--config=configs/props_custom.yaml", f"--config={overlay_path}"]).model.methods
    expected = Method.from_config({"name": overlay["class_path"].rpartition(".")[2], **overlay.get("init_args", {})})
    assert actual.get_config() == expected.get_config()


def test_interpolation_resolves_overrides_across_files(tmp_path):
    overlay_path = tmp_path / "overlay.yaml"
    overlay_path.write_text("trainer:\n  val_check_interval: ${trainer.max_steps}\n")
    cli = XPropsCLI("fit", ["--config=configs/props_scan.yaml", f"--config={overlay_path}", "--trainer.max_steps=7"])
    assert cli.resolved_config["trainer"]["val_check_interval"] == 7


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_decodes_unicode_encodings_with_crlf(tmp_path, encoding):
    overlay_path = tmp_path / "overlay.yaml"
    overlay_path.write_bytes("data:\r\n  init_args:\r\n    path: café 1.csv\r\n".encode(encoding))
    cli = XPropsCLI("fit", ["--config=configs/props_custom.yaml", f"--config={overlay_path}"])
    assert cli.datamodule.path == "café 1.csv"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("trainer:\n\tmax_steps: 7\n", "overlay.yaml is not valid YAML: .* at line 2"),
        ("data:\n  init_args:\n    authors: [007]\n", "--data.authors: .* quote the string"),
        ("trainer:\n  max_steps: ${nope}\n", "nope"),
        ("[" * 5000, "exceeds the YAML parser's nesting limit"),
    ],
    ids=["tab", "number", "interpolation", "nesting"],
)
def test_invalid_config_error_names_cause(tmp_path, content, expected_message):
    overlay_path = tmp_path / "overlay.yaml"
    overlay_path.write_text(content)
    with pytest.raises(XPropsError, match=expected_message):
        XPropsCLI("fit", ["--config=configs/xprompt_demo.yaml", f"--config={overlay_path}"])


@pytest.mark.parametrize("experiment", ["xprompt_custom", "xprompt_demo"])
def test_distilled_prefix_configs_guide_toward_content(experiment):
    model_arguments = yaml.safe_load((CONFIG_DIRECTORY / f"{experiment}.yaml").read_text())["model"]["init_args"]
    assert model_arguments["decoding"]["guidance_target"] == "content"
