"""The modules follow the LightningModule API, with a plain Trainer and through run.py."""

import csv
import json
import shutil

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torchmetrics.text import CharErrorRate

from commands.main import main
from datamodules.style import StyleDataModule
from datamodules.tables import TableDataModule
from lightning_modules import PropsModule, XPromptModule
from tests.helpers.tiny_models import make_author_rows, write_table
from tests.runs.conftest import read_jsonl, read_metrics, run_expecting_error
from tests.runs.test_fit import make_callback_argument, parametrize_model_type
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.props.generator import Props

TEST_METRICS = {"xprompt": "test/id/ppl", "props": "test/rougeL"}


@pytest.fixture
def make_experiment(tiny_model_path, corpus_directory):
    def make_module_and_datamodule(model_type, **kwargs):
        if model_type == "xprompt":
            module = XPromptModule(backbone=tiny_model_path("opt"), decoding=DecodingConfig(3), **kwargs)
            return module, StyleDataModule(str(corpus_directory / "authors.csv"), keywords=None, batch_tokens=90)
        module = PropsModule(Props(width=16), backbone=tiny_model_path("bart"), decoding=DecodingConfig(3), **kwargs)
        return module, TableDataModule(
            str(corpus_directory / "tasks.csv"), condition_columns=["instruction"], batch_tokens=50
        )

    return make_module_and_datamodule


@pytest.fixture
def make_trainer(tmp_path):
    defaults = {"max_steps": 4, "val_check_interval": 2, "logger": False, "enable_progress_bar": False}
    return lambda **kwargs: Trainer(
        accelerator="cpu", default_root_dir=tmp_path, enable_model_summary=False, **defaults | kwargs
    )


def make_callback_option(class_name, **init_args):
    return "--trainer.callbacks+=" + json.dumps({"class_path": class_name, "init_args": init_args})


@parametrize_model_type
def test_validate_test_and_predict_return_results(make_experiment, make_trainer, model_type):
    module, datamodule = make_experiment(model_type)
    trainer = make_trainer()
    (untrained_metrics,) = trainer.validate(module, datamodule, verbose=False)
    trainer.fit(module, datamodule)
    (trained_metrics,) = trainer.validate(module, datamodule, verbose=False)
    assert trained_metrics["val/loss"] < untrained_metrics["val/loss"]
    (results,) = trainer.test(module, datamodule, verbose=False)
    assert TEST_METRICS[model_type] in results
    assert results == pytest.approx(module.eval_metrics)
    rows = [row for batch in trainer.predict(module, datamodule) for row in batch]
    assert len(rows) == len(datamodule.splits["test"])
    assert all(isinstance(row["prediction"], str) for row in rows)


@parametrize_model_type
def test_early_stopping_model_checkpoint_and_loggers_receive_metrics(
    make_experiment, make_trainer, tmp_path, model_type
):
    checkpoint_callback = ModelCheckpoint(monitor="val/loss")
    logger = CSVLogger(tmp_path)
    early_stopping = EarlyStopping("val/loss", min_delta=100, patience=1, check_on_train_epoch_end=False)
    trainer = make_trainer(max_steps=50, callbacks=[early_stopping, checkpoint_callback], logger=logger)
    trainer.fit(*make_experiment(model_type))
    assert trainer.global_step == 4
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        losses = {int(row["step"]): float(row["val/loss"]) for row in csv.DictReader(file) if row["val/loss"]}
    assert list(losses) == [2, 4]
    module, datamodule = make_experiment(model_type)
    (results,) = make_trainer().validate(
        module, datamodule, ckpt_path=checkpoint_callback.best_model_path, verbose=False
    )
    assert results["val/loss"] == pytest.approx(min(losses.values()))


@parametrize_model_type
def test_state_dict_round_trips(make_experiment, make_trainer, model_type):
    module, datamodule = make_experiment(model_type)
    make_trainer().fit(module, datamodule)
    (expected,) = make_trainer().test(module, datamodule, verbose=False)
    state_dict = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert list(module.state_dict(prefix="outer.")) == [f"outer.{name}" for name in state_dict]

    module.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in state_dict.items()})
    assert not any(tensor.any() for tensor in module.state_dict().values())
    with pytest.raises(XPropsError, match="lacks tensors"):
        module.load_state_dict({})
    assert tuple(module.load_state_dict({"other": torch.zeros(1)}, strict=False)) == (list(state_dict), ["other"])

    new_module, _ = make_experiment(model_type)
    new_module.load_state_dict(state_dict)
    assert make_trainer().test(new_module, datamodule, verbose=False) == [expected]


@parametrize_model_type
def test_load_from_checkpoint_restores_model_and_init_arguments(make_experiment, make_trainer, tmp_path, model_type):
    module, datamodule = make_experiment(model_type, warmup=0.5)
    trainer = make_trainer()
    trainer.fit(module, datamodule)
    path = tmp_path / "module.ckpt"
    trainer.save_checkpoint(path)
    loaded_module = type(module).load_from_checkpoint(path, map_location="cpu")
    assert loaded_module.warmup == 0.5
    torch.testing.assert_close(loaded_module.state_dict(), module.state_dict(), atol=0, rtol=0)
    results = [make_trainer().test(candidate, datamodule, verbose=False) for candidate in (loaded_module, module)]
    assert results[0] == results[1]
    other_class = PropsModule if model_type == "xprompt" else XPromptModule
    with pytest.raises(XPropsError, match=f"contains a model of kind {model_type}"):
        other_class.load_from_checkpoint(path)


def test_torchmetrics_metric_is_computed_and_selects_checkpoints(make_experiment, make_trainer):
    module, datamodule = make_experiment("props", metrics=[CharErrorRate()])
    (results,) = make_trainer().test(module, datamodule, verbose=False)
    outputs, targets = ([row[key] for row in module.predictions] for key in ("prediction", "target"))
    assert results["test/CharErrorRate"] == pytest.approx(float(CharErrorRate()(outputs, targets)))
    assert (module.monitor, module.mode) == ("val/CharErrorRate", "min")


@pytest.mark.parametrize(
    ("metrics", "expected_monitor"),
    [(["exact_match", "bleu", "rouge"], "val/rougeL"), (["bleu", "language"], "val/bleu"), ([], "val/loss")],
)
def test_default_monitor_follows_configured_metrics(make_experiment, metrics, expected_monitor):
    assert make_experiment("props", metrics=metrics)[0].monitor == expected_monitor


def test_default_max_tokens_covers_targets_and_truncation_is_counted(tiny_model_path, make_trainer, tmp_path):
    rows = [(f"sea {index}", "storm " * 150) for index in range(6)]
    datamodule = TableDataModule(str(write_table(tmp_path / "long.csv", ["source", "target"], rows)))
    module = PropsModule(Props(width=16), backbone=tiny_model_path("bart"))
    (results,) = make_trainer().test(module, datamodule, verbose=False)
    assert module.prompted_model.decoding.max_tokens > 150
    assert results["test/truncated_outputs"] == len(datamodule.splits["test"])  # a random model generates no EOS


def test_run_resumes_with_stored_select_by(run_fit, tmp_path):
    with pytest.raises(SystemExit):
        run_fit("props", tmp_path, "--model.select_by=loss", make_callback_argument("SendSignalAtStep", step=7))
    assert "val/rougeL" not in read_metrics(run_fit("props", tmp_path))


def test_early_stopping_and_model_checkpoint_work_from_command_line(run_fit, tmp_path):
    options = [
        make_callback_option("EarlyStopping", monitor="val/loss", min_delta=100, patience=1),
        make_callback_option("ModelCheckpoint", monitor="val/loss", dirpath=str(tmp_path / "user_checkpoints")),
        "--trainer.max_steps=100",
    ]
    with pytest.raises(SystemExit):
        run_fit(
            "xprompt",
            tmp_path / "run",
            *options,
            make_callback_argument("SendSignalAtEvaluationBatch", stage="test", batch_idx=0),
        )
    run_directory = run_fit("xprompt", tmp_path / "run", *options)
    assert torch.load(run_directory / "checkpoints/last.ckpt")["global_step"] == 10
    assert len(list((tmp_path / "user_checkpoints").glob("*.ckpt"))) == 1


def test_optimizer_and_lr_scheduler_sections_are_used(run_fit, tmp_path):
    options = [
        "--optimizer=torch.optim.SGD",
        "--optimizer.lr=0.5",
        "--optimizer.momentum=0.9",
        "--data.batch_tokens=130",
    ]
    run_directory = run_fit("props", tmp_path, *options, "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5")
    checkpoint = torch.load(run_directory / "checkpoints/last.ckpt")
    (param_group,) = checkpoint["optimizer_states"][0]["param_groups"]
    scheduler_steps = checkpoint["lr_schedulers"][0]["last_epoch"]
    assert 0 < scheduler_steps < 12
    assert (param_group["momentum"], param_group["lr"]) == (0.9, 0.5 * 0.5**scheduler_steps)
    main(["test", f"--config={run_directory}/config.yaml"])
    assert read_metrics(run_directory / "test") == read_metrics(run_directory, "test/")


@parametrize_model_type
def test_fast_dev_run_trains_one_step_and_creates_no_run_directory(run_fit, tmp_path, monkeypatch, model_type):
    module_class = {"xprompt": XPromptModule, "props": PropsModule}[model_type]
    steps = []
    monkeypatch.setattr(module_class, "on_train_batch_end", lambda module, *_: steps.append(module.global_step))
    run_fit(model_type, tmp_path / "run", "--trainer.fast_dev_run=true")
    assert steps == [1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_stored_hashes", [True, False])
def test_different_split_excludes_training_texts(finished_runs, corpus_directory, tmp_path, has_stored_hashes):
    run_directory = shutil.copytree(finished_runs["xprompt"], tmp_path / "run")
    if not has_stored_hashes:
        (run_directory / "training_hashes.npy").unlink()
    main(["test", f"--config={run_directory}/config.yaml", "--data.test_share=0.5"])
    (output_directory,) = run_directory.glob("test-*")
    training_run_splits, test_run_splits = (
        StyleDataModule(str(corpus_directory / "authors.csv"), test_share=fraction).splits for fraction in (0.12, 0.5)
    )
    expected_texts = {text.text for text in set(test_run_splits["test"]) - set(training_run_splits["train"])}
    assert {row["text"] for row in read_jsonl(output_directory)} == expected_texts
    assert 0 < len(expected_texts) < len(test_run_splits["test"])


def test_unknown_training_data_restricts_test_to_stored_test_texts(run_fit, corpus_directory, tmp_path):
    corpus_path = shutil.copy(corpus_directory / "authors.csv", tmp_path)
    run_directory = run_fit(
        "xprompt", tmp_path / "run", f"--data.path={corpus_path}", "--trainer.max_steps=1", "--data.keywords=null"
    )
    (run_directory / "training_hashes.npy").unlink()
    write_table(tmp_path / "authors.csv", ["author", "text"], make_author_rows()[3:])
    main(["test", f"--config={run_directory}/config.yaml", "--data.test_share=0.5"])
    (output_directory,) = run_directory.glob("test-*")
    tested_texts = {row["text"] for row in read_jsonl(output_directory)}
    assert tested_texts
    assert tested_texts <= {row["text"] for row in read_jsonl(run_directory)}


def test_key_missing_from_stored_run_uses_backward_compatible_value(run_fit, make_fit_arguments, tmp_path, capsys):
    run_directory = run_fit("props", tmp_path, "--trainer.max_steps=1")
    metadata = json.loads((run_directory / "run.json").read_text())
    for key in ("chat", "decoding.repetition_penalty"):
        del metadata["settings"][f"model.init_args.{key}"]
    (run_directory / "run.json").write_text(json.dumps(metadata))
    run_fit("props", tmp_path, "--trainer.max_steps=1")
    assert "already finished" in capsys.readouterr().err
    arguments = make_fit_arguments("props", tmp_path, "--trainer.max_steps=1", "--model.decoding.repetition_penalty=2")
    assert "repetition_penalty" in run_expecting_error("fit", *arguments)


def test_moved_run_resumes_in_new_directory(run_fit, finished_runs, tmp_path):
    with pytest.raises(SystemExit):
        run_fit("xprompt", tmp_path / "old", make_callback_argument("SendSignalAtStep", step=7))
    run_directory = (tmp_path / "old").rename(tmp_path / "new")
    main(["fit", f"--config={run_directory}/config.yaml", "--trainer.callbacks=[]"])
    assert read_metrics(run_directory) == read_metrics(finished_runs["xprompt"])
    assert not (tmp_path / "old").exists()


def test_checkpoint_with_zeroed_tensor_bytes_is_rejected(finished_runs, tmp_path):
    run_directory = shutil.copytree(finished_runs["props"], tmp_path / "run")
    path = run_directory / "checkpoints/best.ckpt"
    content = bytearray(path.read_bytes())
    tensor_offset = content.index(torch.load(path)["state_dict"]["method.rule_embeddings"].numpy().tobytes())
    content[tensor_offset : tensor_offset + 64] = bytes(64)
    path.write_bytes(content)
    assert "is corrupt" in run_expecting_error("test", f"--config={run_directory}/config.yaml")


def test_lower_lr_restarts_diverged_run_in_same_directory(run_fit, finished_runs, make_fit_arguments, tmp_path):
    assert "lower --model.lr" in run_expecting_error(
        "fit", *make_fit_arguments("props", tmp_path, "--model.lr=9", make_callback_argument("InjectNanAtStep", step=7))
    )
    assert read_metrics(run_fit("props", tmp_path)) == read_metrics(finished_runs["props"])
