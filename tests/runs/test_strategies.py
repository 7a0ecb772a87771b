"""Two CPU ranks on loopback, compared with a single process."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from commands.main import main
from tests.helpers.distributed import run_distributed
from tests.runs.conftest import read_jsonl, read_metrics
from tests.runs.test_fit import ROOT, make_callback_argument
from xprops.export import WEIGHTS_FILENAME

STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"]
SHORT_RUN_OPTIONS = ["--trainer.max_steps=6", "--trainer.val_check_interval=4", "--trainer.callbacks=[]"]
# batch_tokens=20 leaves some micro-batches empty, and gradient_clip_val=3 is close to the gradient norm.
PROPS_OPTIONS = [
    *SHORT_RUN_OPTIONS,
    "--data.batch_tokens=20",
    "--data.eval_batch_tokens=25",
    "--trainer.gradient_clip_val=3",
    "--model.select_by=rouge1",
]
BASELINES = ["fft", "adapter", "ca_mtl", "prefix_pp", "trsf_p", "lora", "mam"]
CASES = {
    "xprompt": ("xprompt", None, [*SHORT_RUN_OPTIONS[:2], "--data.eval_batch_tokens=20"]),
    "kv_prefix": (
        "xprompt",
        None,
        [
            *SHORT_RUN_OPTIONS[:2],
            "--model.kv_prefix_length=4",
            "--model.rewrite_share=1",
            "--model.backbone.activation_checkpointing=true",
        ],
    ),
    "props": (
        "props",
        "bart",
        [
            *PROPS_OPTIONS,
            "--trainer.accumulate_grad_batches=2",
            "--model.decoding.beams=2",
            "--model.method.hidden_states=true",
            "--model.method.prefix=true",
        ],
    ),
    "decoder_only": ("props", "opt", [*PROPS_OPTIONS, "--model.backbone.activation_checkpointing=true"]),
    **{name: ("props", "t5", [*PROPS_OPTIONS, f"--config=configs/method/{name}.yaml"]) for name in BASELINES},
}
RESUMED_CASES = ("xprompt", "kv_prefix", "props", "fft", "lora")


@pytest.fixture(scope="module")
def build_fit_command(make_fit_arguments):
    def build_command(case, directory, *overrides):
        model_type, family, case_options = CASES[case]
        return ["fit", *make_fit_arguments(model_type, directory / case, *case_options, *overrides, family=family)]

    return build_command


@pytest.fixture(scope="module")
def single_process_runs(build_fit_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_process")
    for case in CASES:
        main(build_fit_command(case, directory))
    return directory


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group("ranks")) for name in STRATEGIES]
)
def two_rank_runs(request, build_fit_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    commands = []
    strategy_options = [f"--trainer.strategy={request.param}", "--trainer.devices=2"]
    for case in CASES:
        if case in RESUMED_CASES:
            commands.append(
                build_fit_command(
                    case, directory, *strategy_options, make_callback_argument("SendSignalAtStep", step=3)
                )
            )
        commands.append(
            build_fit_command(case, directory, *strategy_options, make_callback_argument("RecordShardFraction"))
        )
    commands.append(["test", f"--config={directory}/props/config.yaml"])
    commands.append(["predict", f"--config={directory}/xprompt/config.yaml"])
    commands.append(
        [
            *build_fit_command("xprompt", directory / "keywords", *strategy_options),
            f"--data.keyword_file={directory}/keywords.jsonl",
        ]
    )
    commands.append(
        build_fit_command("props", directory / "bfloat16", *strategy_options, "--model.backbone.dtype=bfloat16")
    )
    epoch_options = [
        "--trainer.max_steps=-1",
        "--trainer.max_epochs=1",
        f"--data.keyword_file={directory}/by_epochs.jsonl",
    ]
    commands.append([*build_fit_command("xprompt", directory / "by_epochs", *strategy_options), *epoch_options])
    if not request.param.startswith("deepspeed"):
        commands.append(
            build_fit_command("props", directory / "float16", *strategy_options, "--model.backbone.dtype=float16")
        )
    run_distributed(commands, directory, 2, "cpu")
    return request.param, directory


def test_fsdp_overlay_launches_worker_ranks(single_process_runs, build_fit_command, tmp_path):
    arguments = build_fit_command("xprompt", tmp_path, "--config=configs/hardware/fsdp.yaml", "--trainer.devices=2")
    result = subprocess.run(
        [sys.executable, "run.py", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert read_metrics(tmp_path / "xprompt") == pytest.approx(read_metrics(single_process_runs / "xprompt"), rel=1e-4)
    assert result.stderr.count("trained parameters") == 2  # only rank 0 logs it, once for fit and once for test
    assert "leaked" not in result.stderr


def read_train_losses(run_directory):
    paths = sorted(run_directory.glob("logs/*/metrics.csv"))
    return [
        float(row["train/loss"])
        for path in paths
        for row in csv.DictReader(path.read_text().splitlines())
        if row.get("train/loss")
    ]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_single_process_across_resume(single_process_runs, two_rank_runs, case):
    expected_directory = single_process_runs / case
    actual_directory = two_rank_runs[1] / case
    assert len(read_train_losses(expected_directory)) == 6
    assert read_train_losses(actual_directory) == pytest.approx(read_train_losses(expected_directory), rel=1e-4)
    assert read_metrics(actual_directory) == pytest.approx(read_metrics(expected_directory), rel=1e-4)
    assert [row.get("prediction") for row in read_jsonl(actual_directory)] == [
        row.get("prediction") for row in read_jsonl(expected_directory)
    ]
    torch.testing.assert_close(
        *(
            load_file(run_directory / "export" / WEIGHTS_FILENAME)
            for run_directory in (expected_directory, actual_directory)
        ),
        atol=2e-3,
        rtol=0,
    )
    actual_checkpoint_bytes = (actual_directory / "checkpoints/last.ckpt").stat().st_size
    expected_checkpoint_bytes = (expected_directory / "checkpoints/last.ckpt").stat().st_size
    assert actual_checkpoint_bytes < 1.2 * expected_checkpoint_bytes


def test_sharded_strategies_store_half_of_block_weights_per_rank(two_rank_runs):
    strategy, directory = two_rank_runs
    expected_fraction = 0.5 if strategy in ("fsdp", "deepspeed_stage_3") else 1.0
    fractions = [
        float(Path(directory, case, f"shard_fraction{rank}").read_text())
        for case in ("xprompt", "props")
        for rank in range(2)
    ]
    assert fractions == pytest.approx([expected_fraction] * 4, abs=0.05)


def test_evaluation_commands_keyword_stage_and_bfloat16_run_on_two_ranks(two_rank_runs):
    _, directory = two_rank_runs
    assert read_metrics(directory / "props/test") == pytest.approx(read_metrics(directory / "props", "test/"))
    assert len(read_jsonl(directory / "xprompt/predict")) == len(read_jsonl(directory / "xprompt"))
    texts = [row["text"] for row in read_jsonl(directory, "keywords")]
    assert len(texts) == len(set(texts)) > 50
    assert read_train_losses(directory / "bfloat16/props") == pytest.approx(
        read_train_losses(directory / "props"), rel=0.05
    )


def test_max_epochs_trains_with_uncached_keywords(two_rank_runs):
    _, directory = two_rank_runs
    assert read_metrics(directory / "by_epochs/xprompt")["test/id/ppl"] > 1
    assert len(read_jsonl(directory, "by_epochs")) > 100


def test_float16_on_two_ranks_is_close_to_float32(two_rank_runs):
    strategy, directory = two_rank_runs
    if strategy.startswith("deepspeed"):
        pytest.skip("float16 is not supported under DeepSpeed")
    assert read_train_losses(directory / "float16/props") == pytest.approx(
        read_train_losses(directory / "props"), rel=0.02
    )
