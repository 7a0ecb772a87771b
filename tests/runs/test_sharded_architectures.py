"""Architectures with shared KV layers, recurrent layers, experts or a vision encoder, sharded across two CPU ranks."""

import pytest

from commands.main import main
from tests.helpers.architectures import save_architecture
from tests.helpers.distributed import run_distributed
from tests.runs.conftest import read_jsonl, read_metrics

KV_PREFIX_OPTIONS = ["--model.kv_prefix_length=4", "--model.backbone.activation_checkpointing=true"]
CASES = {
    "gemma4": ("xprompt", KV_PREFIX_OPTIONS),
    "qwen3_5": ("xprompt", KV_PREFIX_OPTIONS),
    "qwen3_moe": ("props", []),
    "t5gemma": ("props", ["--model.decoding.beams=2"]),
    "gemma3": ("props", ["--config=configs/method/fft.yaml"]),
}


@pytest.fixture(scope="module")
def build_fit_command(make_fit_arguments, tmp_path_factory):
    model_paths = {
        architecture_name: save_architecture(architecture_name, tmp_path_factory.mktemp(architecture_name))
        for architecture_name in CASES
    }

    def build_command(architecture_name, directory, *overrides):
        model_type, options = CASES[architecture_name]
        options = [
            *options,
            f"--model.backbone.name={model_paths[architecture_name]}",
            "--trainer.max_steps=2",
            *overrides,
        ]
        return [
            "fit",
            *make_fit_arguments(model_type, directory / architecture_name, "--trainer.callbacks=[]", *options),
        ]

    return build_command


@pytest.fixture(scope="module")
def single_process_runs(build_fit_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_process")
    for architecture_name in CASES:
        main(build_fit_command(architecture_name, directory))
    return directory


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_sharded_runs_match_single_process(build_fit_command, single_process_runs, tmp_path, strategy):
    options = [f"--trainer.strategy={strategy}", "--trainer.devices=2"]
    run_distributed(
        [build_fit_command(architecture_name, tmp_path, *options) for architecture_name in CASES], tmp_path, 2, "cpu"
    )
    for architecture_name in CASES:
        assert read_metrics(tmp_path / architecture_name) == pytest.approx(
            read_metrics(single_process_runs / architecture_name), rel=1e-3
        )
        assert [row.get("prediction") for row in read_jsonl(tmp_path / architecture_name)] == [
            row.get("prediction") for row in read_jsonl(single_process_runs / architecture_name)
        ]
