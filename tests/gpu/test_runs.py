"""Complete runs on a GPU: strategies, memory-saving options, resuming and exports."""

import pytest
import torch

import xprops
from commands.main import main
from tests.gpu import GPU, SINGLE_GPU_ARGUMENTS, requires_gpu
from tests.helpers.distributed import run_distributed
from tests.runs.conftest import read_jsonl, read_metrics
from tests.runs.test_fit import load_last_state_dict, make_callback_argument
from tests.runs.test_strategies import CASES, RESUMED_CASES, STRATEGIES, read_train_losses

pytestmark = requires_gpu

AUTO_DTYPE_ARGUMENT = "--model.backbone.dtype=auto"  # a 16-bit dtype on a GPU


def read_predictions(run_directory):
    return [record.get("prediction") for record in read_jsonl(run_directory)]


@pytest.mark.parametrize("strategy", ["auto", *STRATEGIES])
def test_strategy_matches_cpu_after_resume(single_process_runs, build_fit_command, tmp_path, strategy):
    device_count = 1 if strategy == "auto" else min(2, torch.cuda.device_count())
    arguments = [f"--trainer.accelerator={GPU}", f"--trainer.strategy={strategy}", f"--trainer.devices={device_count}"]
    commands = []
    for case in CASES:
        if case in RESUMED_CASES:
            commands.append(
                build_fit_command(case, tmp_path, *arguments, make_callback_argument("SendSignalAtStep", step=3))
            )
        commands.append(build_fit_command(case, tmp_path, *arguments))
        commands.append(build_fit_command(case, tmp_path / "auto_dtype", *arguments, AUTO_DTYPE_ARGUMENT))
    commands.append(["test", f"--config={tmp_path}/props/config.yaml"])
    commands.append(["predict", f"--config={tmp_path}/xprompt/config.yaml"])
    keyword_file_argument = f"--data.keyword_file={tmp_path}/keywords.jsonl"
    commands.append(build_fit_command("xprompt", tmp_path / "keywords", *arguments, keyword_file_argument))
    run_distributed(commands, tmp_path, device_count, GPU)

    for case in CASES:
        cpu_directory = single_process_runs / case
        expected_losses = read_train_losses(cpu_directory)
        assert read_train_losses(tmp_path / case) == pytest.approx(expected_losses, rel=1e-3), case
        assert read_metrics(tmp_path / case) == pytest.approx(read_metrics(cpu_directory), rel=1e-3), case
        assert read_predictions(tmp_path / case) == read_predictions(cpu_directory), case
        assert read_train_losses(tmp_path / "auto_dtype" / case) == pytest.approx(expected_losses, rel=0.05), case
    assert read_metrics(tmp_path / "props/test") == pytest.approx(read_metrics(tmp_path / "props", "test/"))
    assert len(read_jsonl(tmp_path / "xprompt/predict")) == len(read_jsonl(tmp_path / "xprompt"))
    assert len(read_jsonl(tmp_path, "keywords")) > 100


@pytest.mark.parametrize("model_type", ["xprompt", "props"])
@pytest.mark.parametrize(
    "option",
    [
        "--config=configs/hardware/nf4.yaml",
        "--config=configs/hardware/int8.yaml",
        "--model.optimizer=adamw_8bit",
        "--model.backbone.activation_checkpointing=true",
    ],
)
def test_memory_saving_option_resumes_and_matches_default_losses(run_fit, tmp_path, model_type, option):
    arguments = [*SINGLE_GPU_ARGUMENTS, AUTO_DTYPE_ARGUMENT]
    default_directory = run_fit(model_type, tmp_path / "default", *arguments)
    with pytest.raises(SystemExit):
        run_fit(
            model_type, tmp_path / "resumed", *arguments, option, make_callback_argument("SendSignalAtStep", step=2)
        )
    resumed_directory = run_fit(model_type, tmp_path / "resumed", *arguments, option)
    uninterrupted_directory = run_fit(model_type, tmp_path / "uninterrupted", *arguments, option)

    torch.testing.assert_close(load_last_state_dict(resumed_directory), load_last_state_dict(uninterrupted_directory))
    assert read_train_losses(uninterrupted_directory) == pytest.approx(read_train_losses(default_directory), rel=0.15)
    model = xprops.load(uninterrupted_directory)
    if model_type == "props":
        record = read_jsonl(uninterrupted_directory)[0]
        assert model.generate(record["source"], record["conditions"]) == record["prediction"]
    else:
        assert model.generate("As <baker>:")


@pytest.mark.parametrize(("initial_accelerator", "resume_accelerator"), [("cpu", GPU), (GPU, "cpu")])
@pytest.mark.parametrize("case", ["xprompt", "props"])
def test_run_resumes_on_different_accelerator(
    single_process_runs, build_fit_command, tmp_path, case, initial_accelerator, resume_accelerator
):
    arguments = build_fit_command(case, tmp_path, "--trainer.devices=1")
    with pytest.raises(SystemExit):
        main(
            [
                *arguments,
                f"--trainer.accelerator={initial_accelerator}",
                make_callback_argument("SendSignalAtStep", step=3),
            ]
        )
    main([*arguments, f"--trainer.accelerator={resume_accelerator}"])
    assert read_metrics(tmp_path / case) == pytest.approx(read_metrics(single_process_runs / case), rel=1e-3)


def test_exports_load_on_gpu_and_match_cpu(single_process_runs):
    gpu_model = xprops.load(single_process_runs / "xprompt")
    cpu_model = xprops.load(single_process_runs / "xprompt", device="cpu")
    assert gpu_model.backbone.device.type == GPU
    prompts = ["As <sailor>:", "As <star_gazer+baker>:"]
    assert gpu_model.generate(prompts, seed=3) == cpu_model.generate(prompts, seed=3)
    assert gpu_model.attribute("warm bread") == pytest.approx(cpu_model.attribute("warm bread"), rel=1e-3)

    expected_rules = xprops.load(single_process_runs / "props", device="cpu").rules(["copy"])
    assert xprops.load(single_process_runs / "props").rules(["copy"]) == expected_rules


def test_words_command_saves_export_and_merged_model(single_process_runs, tmp_path):
    export_directory = tmp_path / "export"
    merged_directory = tmp_path / "merged"
    output_arguments = [f"--save={export_directory}", f"--bake={merged_directory}"]
    main(["words", str(single_process_runs / "xprompt"), "--rename", "baker=cook", *output_arguments])
    assert "cook" in xprops.load(export_directory).words.row_ranges
    assert (merged_directory / "model.safetensors").exists()
