import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers.tiny_models import make_task_rows, write_table

RUN_PY = Path(__file__).parents[2] / "run.py"


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(RUN_PY)])


@pytest.fixture
def write_sweep(tmp_path):
    def write_sweep_file(parameters, *arguments, name="example", **fields):
        command = ["${env}", "${interpreter}", "${program}", "trial", name, "${args_json_file}", *arguments]
        sweep_config = {"program": "run.py", "method": "grid", "command": command, "parameters": parameters} | fields
        path = tmp_path / f"{name}.yaml"
        path.write_text(yaml.safe_dump(sweep_config, sort_keys=False))
        return str(path)

    return write_sweep_file


@pytest.fixture
def tiny_fit_arguments(tiny_model_path, tmp_path):
    """`fit` arguments that reduce props_custom to two steps on a tiny model."""
    data_path = write_table(tmp_path / "it's $a table.csv", ["source", "target", "instruction"], make_task_rows())
    return [
        f"--data.path={data_path}",
        f"--model.backbone.name={tiny_model_path('t5')}",
        "--model.backbone.dtype=float32",
        "--model.method.width=16",
        "--model.metrics=[exact_match]",
        "--model.decoding.max_tokens=4",
        "--data.batch_tokens=64",
        "--trainer.accelerator=cpu",
        "--trainer.max_steps=2",
        "--trainer.val_check_interval=2",
        "--trainer.callbacks=[]",
    ]
