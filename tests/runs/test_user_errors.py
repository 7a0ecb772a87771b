"""Invalid input raises a single-line error whose suggested fix is accepted, and untrusted text is escaped."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import xprops
from commands.cli.config_arguments import preprocess_arguments
from commands.cli.console import print_metrics, print_table
from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from tests.runs.conftest import read_jsonl, read_metrics, run_expecting_error
from tests.runs.test_fit import ROOT
from xprops.backbone.config import BackboneConfig
from xprops.props.method import Method
from xprops.props.tasks import TaskDefaults, resolve_task
from xprops.terminal import escape_control_characters
from xprops.xprompt.model import XPrompt

USER_MODULE_SOURCE = """
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning import Callback
from torchmetrics import Metric

from datamodules.tables import TableDataModule
from xprops.baselines import Prefix


@dataclass(eq=False, repr=False)
class LocalPrefix(Prefix):
    pass


class LocalData(TableDataModule):
    pass


class TargetCount(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("count", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, predictions, targets):
        self.count += len(targets)

    def compute(self):
        return self.count


class LocalCallback(Callback):
    def on_train_end(self, trainer, pl_module):
        Path("callback_ran").touch()
"""


def test_methods_listed_in_unknown_method_error_are_accepted(make_fit_arguments, tmp_path):
    message = run_expecting_error("fit", *make_fit_arguments("props", tmp_path, "--model.method=LoRA"))
    assert message.startswith("Error: --model.method: ")
    assert "LoRA" in message
    method_names = message.partition("one of ")[2].partition(", or ")[0].split(", ")
    assert {"Props", "Adapter"} <= set(method_names)
    for method_name in method_names:
        config = XPropsCLI(
            "fit", ["--config=configs/props_custom.yaml", f"--model.method={method_name}"]
        ).resolved_config
        assert config["model"]["init_args"]["method"]["class_path"].endswith(f".{method_name}")


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--data=Tables", "MODULE.CLASS"),
        ("--model=lightning_modules.Absent", "MODULE.CLASS"),
        ("--model.method=xprops.baselines.LoRA", "Pass one of"),
        ("--trainer.callbacks+=Absent", "MODULE.CLASS"),
        ("--trainer.callbacks+=absent_module.Absent", "directory that contains the module absent_module"),
        ("--model.method=absent_module.Absent", "directory that contains the module absent_module"),
    ],
)
def test_unknown_class_error_names_class_and_remedy(make_fit_arguments, tmp_path, option, expected_message):
    message = run_expecting_error("fit", *make_fit_arguments("props", tmp_path, option))
    assert any(segment in message for segment in option.partition("=")[2].split("."))
    assert expected_message in message


def test_user_classes_are_imported_from_working_directory_but_never_by_export(run_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != ""])
    monkeypatch.setattr(Method, "registry", dict(Method.registry))
    Path("local_classes.py").write_text(USER_MODULE_SOURCE)
    class_options = ["--model.method=local_classes.LocalPrefix", "--data=local_classes.LocalData"]
    run_fit(
        "props", "run", *class_options, "--trainer.callbacks=[local_classes.LocalCallback]", "--trainer.max_steps=5"
    )
    assert Path("callback_ran").exists()

    del sys.modules["local_classes"], Method.registry["LocalPrefix"]
    shutil.copytree("run/export", "shared")
    assert "LocalPrefix" in run_expecting_error("generate", "shared", "sea ship")
    assert "local_classes" not in sys.modules
    monkeypatch.chdir("shared")
    assert "contains the module local_classes" in run_expecting_error("generate", "../run", "sea ship")
    monkeypatch.chdir(tmp_path)
    main(["generate", "run", "sea ship"])
    assert sys.modules.pop("local_classes")


@pytest.mark.slow
def test_run_py_imports_user_metric_and_callback_from_working_directory(make_fit_arguments, tmp_path):
    (tmp_path / "local_classes.py").write_text(USER_MODULE_SOURCE)
    (tmp_path / "overlay.yaml").write_text(
        "model: {init_args: {metrics: [{class_path: local_classes.TargetCount}]}}\n"
        "trainer: {callbacks: [{class_path: local_classes.LocalCallback}]}\n"
    )
    arguments = make_fit_arguments("props", "run", "--config=overlay.yaml", "--trainer.max_steps=1")
    command = [sys.executable, ROOT / "run.py", "fit", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "callback_ran").exists()
    assert read_metrics(tmp_path / "run")["test/TargetCount"] == len(read_jsonl(tmp_path / "run")) > 0


@pytest.mark.parametrize(
    ("overlay", "arguments"),
    [
        ("", ["--model.backbone=lab/model"]),
        ("", ["--model.init_args.backbone", "lab/model"]),
        ("model:\n  init_args:\n    backbone: lab/model  # comment\n", []),
        ("model: {backbone: 'lab/model'}\n", []),
    ],
)
def test_backbone_name_shorthand_equals_name_key(tmp_path, overlay, arguments):
    (tmp_path / "overlay.yaml").write_text(overlay + "data: {init_args: {instruction: '1e-3', test_share: 2e-1}}")
    config_option, dtype_option = "--config=configs/props_custom.yaml", "--model.backbone.dtype=bfloat16"
    actual = XPropsCLI("fit", [config_option, f"--config={tmp_path}/overlay.yaml", *arguments, dtype_option])
    data_options = ["--data.instruction=1e-3", "--data.test_share=0.2"]
    expected = XPropsCLI("fit", [config_option, "--model.backbone.name=lab/model", dtype_option, *data_options])
    assert actual.model.backbone_config == BackboneConfig("lab/model", dtype="bfloat16")
    assert actual.resolved_config == expected.resolved_config


@pytest.mark.parametrize("option", ["--model.lr", "--model.init_args.weight_decay"])
def test_default_optimizer_option_is_rejected_with_optimizer_section(option):
    arguments = ["--config=configs/props_custom.yaml", "--optimizer=torch.optim.SGD"]
    option_name = option.rpartition(".")[2]
    assert f"Pass --optimizer.{option_name} instead" in run_expecting_error("fit", *arguments, f"{option}=0.5")
    assert (
        XPropsCLI("fit", [*arguments, f"--optimizer.{option_name}=0.5"]).config.optimizer.init_args[option_name] == 0.5
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (
            ["--config=configs/hardware/nf4.yaml", "--config=configs/hardware/fsdp.yaml"],
            "cannot be sharded by FSDP",
        ),
        (
            ["--config=configs/hardware/int8.yaml", "--config=configs/method/fft.yaml"],
            "cannot be trained",
        ),
        (["--model.optimizer=adamw_8bit", "--config=configs/hardware/fsdp.yaml"], "cannot be sharded"),
        (["--optimizer=bitsandbytes.optim.Adam8bit", "--trainer.strategy=fsdp"], "Adam8bit cannot be sharded"),
        (["--optimizer=bitsandbytes.optim.Adam8bit", "--trainer.strategy=deepspeed"], "Adam8bit cannot be sharded"),
    ],
)
def test_unsupported_combination_is_rejected_with_reason(make_fit_arguments, tmp_path, options, expected_message):
    assert expected_message in run_expecting_error("fit", *make_fit_arguments("props", tmp_path, *options))


def test_only_shipped_overlays_are_reordered(tmp_path):
    user_config_paths = [tmp_path / "method/first.yaml", tmp_path / "small/second.yaml"]
    for path in user_config_paths:
        path.parent.mkdir()
        path.write_text(f"name: {path.stem}")
    assert preprocess_arguments([f"--config={path}" for path in user_config_paths])[0] == [
        "--config=name: first",
        "--config=name: second",
    ]
    small_config_option = "--config=configs/small/props_scan.yaml"
    method_config_option = "--config=configs/method/adapter.yaml"
    assert preprocess_arguments([method_config_option, small_config_option])[0] == [
        *preprocess_arguments([small_config_option])[0],
        *preprocess_arguments([method_config_option])[0],
    ]


@pytest.mark.parametrize(
    ("argument", "expected_message", "corrected_argument"),
    [
        ("--model.metrics=bleu", "Write it as [a, b]", "--model.metrics=[bleu]"),
        ("--model.decoding=4", "--model.decoding.KEY=VALUE", "--model.decoding.beams=4"),
        ("configs/method/prefix.yaml", "--config=FILE", "--config=configs/method/prefix.yaml"),
        ("--trainer.logger=wandb", "--config=configs/logger/wandb.yaml", "--config=configs/logger/wandb.yaml"),
        ("--seed_everything=-1", "--seed_everything an integer", "--seed_everything=1"),
        ("--checkpoint_minutes=-1", "must be >= 0", "--checkpoint_minutes=1"),
    ],
)
def test_argument_error_recommends_accepted_form(argument, expected_message, corrected_argument):
    config_option = "--config=configs/props_custom.yaml"
    assert expected_message in run_expecting_error("fit", config_option, argument)
    assert (
        XPropsCLI("fit", [config_option, corrected_argument]).resolved_config
        != XPropsCLI("fit", [config_option]).resolved_config
    )


@pytest.mark.parametrize("content", ["trainer:\n  # max_steps: 5\n", "data:\nseed_everything: 0\nmodel:  # none\n"])
def test_empty_config_section_is_ignored(tmp_path, content):
    (tmp_path / "overlay.yaml").write_text(content)
    config_arguments = ["--config=configs/props_custom.yaml", f"--config={tmp_path / 'overlay.yaml'}"]
    assert XPropsCLI("fit", config_arguments).resolved_config == XPropsCLI("fit", config_arguments[:1]).resolved_config


def test_generate_rejects_prompt_that_is_not_utf8():
    assert "not valid UTF-8" in run_expecting_error("generate", "./absent", "caf\udce9")


def test_run_directory_as_config_error_recommends_its_config_file(finished_runs):
    message = run_expecting_error("preview", f"--config={finished_runs['props']}")
    main(["preview", message.rpartition("Pass ")[2].removesuffix(".")])


def test_data_file_as_config_error_recommends_data_path(corpus_directory):
    assert "--data.path" in run_expecting_error("fit", f"--config={corpus_directory / 'authors.csv'}")


def test_full_disk_error_names_path_and_retry_succeeds(finished_runs, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["words", str(finished_runs["xprompt"]), f"--save={tmp_path / 'saved'}"]
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", raise_disk_full)
        assert f"{tmp_path / 'saved/trained.safetensors'}: No space left" in run_expecting_error(*command)
    main(command)
    assert xprops.load(tmp_path / "saved").words.row_ranges


@pytest.mark.parametrize(
    ("options", "expected_message", "corrected_options"),
    [
        (["--greedy", "--top_p=0.5"], "Remove one", ["--greedy"]),
        (["--beams=2", "--top_p=0.5"], "Pass --beams=1", ["--beams=1", "--top_p=0.5"]),
        (["--temperature=0.5"], "Pass --top_p=1", ["--temperature=0.5", "--top_p=1"]),
        (["--length_penalty=2"], "Pass --beams=4", ["--length_penalty=2", "--beams=4"]),
        (["--condition=instrution=copy"], "Use 'instruction'", ["--condition=instruction=copy"]),
        (["--condition=instruction=copy", "--instruction=reverse"], "twice", ["--instruction=reverse"]),
    ],
)
def test_generate_rejects_inapplicable_option_and_accepts_correction(
    finished_runs, options, expected_message, corrected_options
):
    command = ["generate", str(finished_runs["props"]), "sea ship"]
    assert expected_message in run_expecting_error(*command, *options)
    main([*command, *corrected_options])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--rename=baker=cook"], "--save=DIRECTORY"),
        (["--attribute="], "--attribute is empty"),
        (["--attribute=bread", "--nearest=3"], "--nearest applies"),
        (["--nearest=-1"], "got -1"),
        (["--save=output", "--bake=output"], "different directory"),
    ],
)
def test_words_rejects_inapplicable_option_before_loading(options, expected_message):
    assert expected_message in run_expecting_error("words", "./absent", *options)


@pytest.mark.parametrize(
    ("conditions", "expected_name"),
    [({"tnoe": "warm"}, "tone"), ({"mood": "warm"}, "tone"), ({"tone": "warm", "Audiance": "all"}, "audience")],
)
def test_misspelled_condition_name_is_rejected(conditions, expected_name):
    tasks = {"reply": TaskDefaults("reply", {"audience": "customers"}, order=["audience", "tone"])}
    with pytest.raises(xprops.XPropsError, match=f"Use '{expected_name}'"):
        resolve_task(tasks, None, conditions)


def test_additional_condition_is_accepted_with_all_training_conditions():
    tasks = {"reply": TaskDefaults("reply", {"audience": "customers"}, order=["audience", "tone"])}
    assert resolve_task(tasks, None, {"tone": "warm", "length": "short"}) is tasks["reply"]


def test_overall_metrics_are_printed_when_author_names_equal_metric_names(capsys):
    authors = ["ppl", "accuracy", "id/ppl", "AC/DC", "DC"]
    overall_names = ["test/id/ppl", "test/id/accuracy", "test/attribution/accuracy"]
    author_names = [f"{name}/{author}" for name in overall_names[:2] for author in authors]
    print_metrics(dict.fromkeys([*overall_names, *author_names], 1.5))
    assert [word for word in capsys.readouterr().out.split() if "/" in word] == overall_names


def test_escaping_preserves_printable_text_and_json_values():
    text = "día\t👩\u200d🔬 \x1b[2J\x9b\x07\r\n"
    assert escape_control_characters(text) == "día\t👩\u200d🔬 \\u001b[2J\\u009b\\u0007\\u000d\n"
    assert json.loads(escape_control_characters(json.dumps(text, ensure_ascii=False))) == text


def test_generated_text_tables_and_errors_are_escaped(finished_runs, monkeypatch, capsys):
    monkeypatch.setattr(XPrompt, "generate_from_prompts", lambda *_, **__: ["a\x1b[2Jb"])
    main(["generate", str(finished_runs["xprompt"]), "As <baker>:"])
    print_table(["author"], [["c\x1b[2Jd"]])
    output = capsys.readouterr().out
    assert "a\\u001b[2Jb" in output
    assert "c\\u001b[2Jd" in output
    assert "\x1b" not in run_expecting_error("fit", "--config=\x1b[2J.yaml")
