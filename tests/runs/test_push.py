"""Tests `push` and `push_to_hub` against a mock hub on loopback."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

import xprops
from commands.main import main
from tests.helpers.hub_server import WRITE_TOKEN, run_hub_server
from tests.runs.conftest import read_metrics, run_expecting_error
from xprops.export import read_export

REPOSITORY = "acme/style"
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats/1"


@pytest.fixture
def server(monkeypatch, tmp_path):
    with run_hub_server(monkeypatch, tmp_path) as server:
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.fixture
def export_with_training_text(finished_runs, tmp_path):
    manifest_path = shutil.copytree(finished_runs["props"] / "export", tmp_path / "copy") / "xprops.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["settings"]["tasks"][0]["constant"] = {"instruction": "account 12-345"}
    manifest_path.write_text(json.dumps(manifest))
    return str(manifest_path.parent)


def get_uploaded_files(server):
    return server.repositories["models", REPOSITORY]


def get_uploaded_card(server):
    return get_uploaded_files(server)["README.md"].decode()


def run_card_example(model_card):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", model_card, re.DOTALL)[1], namespace)
    return namespace["model"]


def simulate_terminal_input(monkeypatch, text):
    stdin = io.StringIO(text)
    stdin.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", stdin)


@pytest.mark.parametrize(("model_type", "metric_name"), [("xprompt", "test/id/ppl"), ("props", "test/ppl")])
def test_run_card_has_overall_scores_and_working_example(finished_runs, monkeypatch, capsys, model_type, metric_name):
    monkeypatch.chdir(finished_runs[model_type] / "export")
    model_card = Path("README.md").read_text()
    assert f"| `{metric_name}` | {read_metrics(finished_runs[model_type])[metric_name]:,.2f} |" in model_card
    assert f"`{metric_name}/" not in model_card
    assert run_card_example(model_card).model_type == model_type
    assert capsys.readouterr().out


@pytest.mark.parametrize("model_type", ["xprompt", "props"])
def test_pushed_export_is_private_and_loads_with_card_example(server, finished_runs, tmp_path, capsys, model_type):
    run_directory = shutil.copytree(finished_runs[model_type], tmp_path / "run")
    (run_directory / "export/notes.txt").write_text("not part of the export")
    main(["push", str(run_directory), REPOSITORY])
    assert capsys.readouterr().out == f"{server.url}/{REPOSITORY}\n"
    assert server.private_names == {REPOSITORY}
    files = get_uploaded_files(server)
    assert sorted(files) == ["README.md", "trained.safetensors", "xprops.json"]
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    assert "## Scores" in get_uploaded_card(server)

    xprops.load(run_directory).save(tmp_path / "saved")  # records the local backbone's directory in the empty cache
    tensors = run_card_example(get_uploaded_card(server)).build_export().tensors
    assert server.download_counts[f"{REPOSITORY}/trained.safetensors"] == 1
    assert all(tensor.equal(tensors[name]) for name, tensor in read_export(run_directory).tensors.items())


def test_existing_public_repository_requires_public_option(server, finished_runs):
    server.repositories["models", REPOSITORY] = {}
    assert "--public" in run_expecting_error("push", finished_runs["xprompt"], REPOSITORY)
    assert get_uploaded_files(server) == {}
    main(["push", str(finished_runs["xprompt"]), REPOSITORY, "--public"])
    assert "xprops.json" in get_uploaded_files(server)


def test_second_push_updates_export_and_preserves_visibility(server, finished_runs, capsys):
    main(["push", str(finished_runs["xprompt"]), REPOSITORY])
    main(["push", str(finished_runs["props"]), REPOSITORY, "--public"])
    assert "stays private" in capsys.readouterr().err
    assert server.private_names == {REPOSITORY}
    assert json.loads(get_uploaded_files(server)["xprops.json"])["kind"] == "props"


def test_repository_of_another_model_is_unchanged(server, finished_runs):
    files = {"README.md": b"another card", "model.safetensors": b"weights"}
    server.repositories["models", REPOSITORY] = dict(files)
    assert "model.safetensors" in run_expecting_error("push", finished_runs["xprompt"], REPOSITORY, "--public")
    assert get_uploaded_files(server) == files


def test_edited_card_is_uploaded(server, finished_runs, tmp_path):
    card_path = shutil.copytree(finished_runs["xprompt"] / "export", tmp_path / "copy") / "README.md"
    card_path.write_text(card_path.read_text() + "\nLicence: café terms\n", encoding="utf-8")
    main(["push", "copy", REPOSITORY])
    assert get_uploaded_card(server).endswith("Licence: café terms\n")


def test_format_1_upload_includes_scores_and_omits_absolute_path(server, tmp_path):
    export_directory = shutil.copytree(FORMAT_1_DIRECTORY / "xprompt", tmp_path / "run") / "export"
    for filename in ("xprops.json", "README.md"):
        path = export_directory / filename
        path.write_text(path.read_text().replace('"llama"', '"/home/someone/llama"'))
    main(["push", "run", REPOSITORY])
    assert not any(b"someone" in content for content in get_uploaded_files(server).values())
    assert "| `test/id/ppl` | 578.29 |" in get_uploaded_card(server)
    shutil.copytree(FORMAT_1_DIRECTORY / "llama", "llama")
    assert "baker" in run_card_example(get_uploaded_card(server)).words.row_ranges


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_declined_training_text_sends_no_request(server, export_with_training_text, monkeypatch, capsys, answer):
    simulate_terminal_input(monkeypatch, answer)
    assert "cancelled" in run_expecting_error("push", export_with_training_text, REPOSITORY)
    assert "'account 12-345'" in capsys.readouterr().err
    assert server.request_count == 0


@pytest.mark.parametrize(("answer", "options"), [("y\n", []), ("", ["--yes"])])
def test_confirmed_training_text_is_uploaded(server, export_with_training_text, monkeypatch, answer, options):
    simulate_terminal_input(monkeypatch, answer)
    main(["push", export_with_training_text, REPOSITORY, *options])
    assert b"account 12-345" in get_uploaded_files(server)["xprops.json"]


def test_public_training_text_requires_yes_option_without_terminal(server, export_with_training_text):
    assert "--yes" in run_expecting_error("push", export_with_training_text, REPOSITORY, "--public")
    assert server.request_count == 0


@pytest.mark.parametrize("repository", ["style", "a/b/c", "acme/my style", ""])
def test_invalid_repository_name_sends_no_request(server, finished_runs, repository):
    assert "OWNER/REPOSITORY" in run_expecting_error("push", finished_runs["xprompt"], repository)
    assert server.request_count == 0


def test_missing_source_sends_no_request(server):
    assert "does not exist" in run_expecting_error("push", "runs/missing", REPOSITORY)
    assert server.request_count == 0


def test_missing_token_error_explains_login(server, finished_runs, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in run_expecting_error("push", finished_runs["xprompt"], REPOSITORY)


def test_failed_commit_exits_with_single_line_error(server, finished_runs):
    server.failures["/commit/"] = [500]
    assert "500" in run_expecting_error("push", finished_runs["xprompt"], REPOSITORY)


def test_offline_mode_error_names_variable(server, finished_runs, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in run_expecting_error("push", finished_runs["xprompt"], REPOSITORY)


@pytest.mark.parametrize("model_type", ["xprompt", "props"])
def test_push_to_hub_of_unchanged_model_has_scores(server, finished_runs, monkeypatch, model_type):
    monkeypatch.delenv("HF_TOKEN")
    url = xprops.load(finished_runs[model_type]).push_to_hub(REPOSITORY, token=WRITE_TOKEN)
    assert (url, server.private_names) == (f"{server.url}/{REPOSITORY}", {REPOSITORY})
    assert "## Scores" in get_uploaded_card(server)


@pytest.mark.parametrize(
    "modify_model", [lambda model: model.words.table.data.mul_(2), lambda model: model.rename_word("baker", "cook")]
)
def test_push_to_hub_of_changed_model_has_no_stale_scores(server, finished_runs, modify_model):
    model = xprops.load(finished_runs["xprompt"])
    modify_model(model)
    model.push_to_hub(REPOSITORY, private=False)
    assert not server.private_names
    assert "## Scores" not in get_uploaded_card(server)
    uploaded_model = xprops.load(REPOSITORY)
    assert uploaded_model.words.table.equal(model.words.table)
    assert uploaded_model.authors == model.authors


@pytest.mark.parametrize(
    "overrides",
    [
        ["--config=configs/method/named_author.yaml"],
        ["--config=configs/method/k_shot.yaml", "--model.shots=1"],
        ["--config=configs/method/author_lora.yaml"],
        ["--model.templates.test=<p>On {keyword}, as {word}:"],
    ],
)
def test_card_example_runs_for_baselines_and_custom_templates(run_fit, tmp_path, monkeypatch, overrides):
    run_directory = run_fit("xprompt", tmp_path / "run", *overrides, "--trainer.max_steps=5")
    monkeypatch.chdir(run_directory / "export")
    model_card = Path("README.md").read_text()
    model = run_card_example(model_card)
    assert ("<baker>" in model_card) == bool(model.words.row_ranges)


def test_push_imports_torch_only_after_parsing_and_never_transformers():
    code = (
        "import sys, commands.push; print('torch' in sys.modules);"
        "import xprops.hub; print('transformers' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert output.split() == ["False", "False"]
