"""Exports contain no local path, log the training text that they include, and are validated on load."""

import json
import shutil
from pathlib import Path

import pytest

import xprops
from commands.main import main
from tests.helpers.tiny_models import make_task_rows, write_table
from tests.runs.conftest import read_metrics, run_expecting_error


@pytest.fixture(scope="module")
def project_directory(run_fit, tiny_model_path, corpus_directory, tmp_path_factory):
    """A directory with one run for each model type, whose backbones and data are configured by relative paths."""
    directory = tmp_path_factory.mktemp("project")
    shutil.copytree(corpus_directory, directory, dirs_exist_ok=True)
    shutil.copytree(tiny_model_path("bart"), directory / "models/bart")
    shutil.copytree(tiny_model_path("gpt2"), directory / "models/gpt2")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_fit("props", "props", "--model.backbone.name=models/bart", "--data.path=task*.csv", "--trainer.max_steps=5")
        run_fit(
            "xprompt",
            directory / "xprompt",
            "--model.backbone.name=models/gpt2",
            "--data.path=authors.csv",
            "--data.keyword_file=keywords.jsonl",
            "--trainer.max_steps=5",
        )
    return directory


@pytest.fixture
def simulate_other_machine(project_directory, tmp_path, monkeypatch):
    """Change to a new working directory and an empty cache, as on another machine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XPROPS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("model_type", "expected_backbone_name", "expected_format"), [("props", "./bart", 2), ("xprompt", "./gpt2", 1)]
)
def test_export_names_local_backbone_without_parent_directories(
    project_directory, tmp_path, model_type, expected_backbone_name, expected_format
):
    xprops.load(project_directory / model_type).save(tmp_path / "saved")
    for directory in (project_directory / model_type / "export", tmp_path / "saved"):
        assert sorted(path.name for path in directory.iterdir()) == ["README.md", "trained.safetensors", "xprops.json"]
        assert all(project_directory.name.encode() not in path.read_bytes() for path in directory.iterdir())
        manifest = json.loads((directory / "xprops.json").read_text())
        assert (manifest["format"], manifest["backbone"]["name"]) == (expected_format, expected_backbone_name)
        assert "base_model" not in (directory / "README.md").read_text()


def test_model_card_names_hub_backbone_as_base_model(project_directory, tmp_path):
    export = xprops.load(project_directory / "xprompt").build_export()
    export.backbone["name"] = "lab/model"
    export.save(tmp_path)
    assert 'base_model: "lab/model"\n---' in (tmp_path / "README.md").read_text()


@pytest.mark.usefixtures("simulate_other_machine")
@pytest.mark.parametrize("source", ["xprompt", "xprompt/export"])
def test_run_loads_from_another_directory_without_cache(project_directory, source):
    assert list(xprops.load(project_directory / source).words.row_ranges) == ["baker", "sailor", "star_gazer"]


@pytest.mark.usefixtures("simulate_other_machine")
def test_saved_export_loads_on_same_machine_without_option(project_directory):
    model = xprops.load(project_directory / "xprompt")
    model.save("saved")
    assert xprops.load(Path("saved")).perplexity("<baker>", ["bread"]) == model.perplexity("<baker>", ["bread"])


@pytest.mark.usefixtures("simulate_other_machine")
def test_missing_backbone_error_recommends_backbone_option(project_directory):
    shutil.copytree(project_directory / "xprompt/export", "shared")
    assert "--backbone" in run_expecting_error("generate", "shared", "As <baker>:")
    main(["generate", "shared", "As <baker>:", f"--backbone={project_directory / 'models/gpt2'}"])
    assert xprops.load(Path("shared"), backbone=project_directory / "models/gpt2").words.row_ranges


@pytest.mark.usefixtures("simulate_other_machine")
@pytest.mark.parametrize("model_type", ["props", "xprompt"])
def test_relative_config_paths_resolve_from_another_directory(project_directory, model_type):
    write_table(Path("authors.csv"), ["author", "text"], [("Other", "an unrelated file of the same name")])
    main(["test", f"--config={project_directory / model_type / 'config.yaml'}"])
    expected = read_metrics(project_directory / model_type, "test/")
    assert read_metrics(project_directory / model_type / "test", "test/") == pytest.approx(expected)


@pytest.mark.usefixtures("simulate_other_machine")
def test_command_line_path_is_relative_to_working_directory(project_directory, capsys):
    write_table(Path("tasks.csv"), ["source", "target", "instruction"], make_task_rows(30))
    main(["preview", f"--config={project_directory / 'props/config.yaml'}", "--data.path=task*.csv"])
    assert json.loads(capsys.readouterr().out)["examples"] == 30


def test_constant_condition_is_logged_on_export(run_fit, tmp_path, capsys):
    rows = [(source, target, "account 12-345") for source, target, _ in make_task_rows()]
    corpus_path = write_table(tmp_path / "tasks.csv", ["source", "target", "client"], rows)
    run_fit(
        "props",
        tmp_path / "run",
        f"--data.path={corpus_path}",
        "--data.condition_columns=[client]",
        "--trainer.max_steps=5",
    )
    assert "constant condition 'client' of task 'default': 'account 12-345'" in capsys.readouterr().err


def test_changed_tensor_bytes_are_detected(project_directory, tmp_path):
    path = shutil.copytree(project_directory / "props/export", tmp_path / "copy") / "trained.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(xprops.XPropsError, match="does not match tensors_sha256"):
        xprops.load(path.parent)


@pytest.mark.parametrize(
    "manifest_overrides",
    [{"settings": []}, {"settings": {}}, {"backbone": None}, {"backbone": {"name": 5}}, {"format": "1"}],
)
def test_invalid_manifest_is_rejected(project_directory, tmp_path, manifest_overrides):
    path = shutil.copytree(project_directory / "props/export", tmp_path / "copy") / "xprops.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | manifest_overrides))
    with pytest.raises(xprops.XPropsError, match=r"corrupt"):
        xprops.load(path.parent)
