"""The input and output files of the `report` command."""

import json
import subprocess
import sys
from pathlib import Path

import lxml.html
import pytest
from markdown_it import MarkdownIt

from tests.helpers.fake_runs import make_props_run, make_xprompt_run, write_jsonl, write_metrics_csv
from tests.runs.conftest import run_expecting_error

SPECIAL_CHARACTERS = r"<b>x</b>|$\frac{$ [/red] *a* _b_ &%#"


def test_report_imports_neither_torch_nor_lightning(runs_directory, output_directory):
    write_metrics_csv(make_props_run(runs_directory, 10), "train/loss", {1: 2.0})
    code = (
        "import sys; from commands.main import main; main(sys.argv[1:]);"
        "print({'torch', 'lightning', 'transformers', 'scipy', 'nltk', 'matplotlib'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, "report", runs_directory, "--output", output_directory]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "{'matplotlib'}"


def test_nested_runs_are_discovered_and_evaluation_outputs_ignored(runs_directory, run_report, capsys):
    make_props_run(runs_directory, 10)
    make_props_run(runs_directory / "seed-1__hash", 20, seed=1)
    (runs_directory / "test").mkdir()
    (runs_directory / "test" / "metrics.json").write_text('{"test/bleu": 99}')
    assert run_report()[0]["test/bleu_mean"] == "15.0"
    assert "Skipped" not in capsys.readouterr().err


def test_path_without_runs_raises_error(tmp_path, output_directory):
    assert "does not exist" in run_expecting_error("report", tmp_path / "typo", "--output", output_directory)
    assert "no run directory" in run_expecting_error("report", tmp_path, "--output", output_directory)
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("run.json", '{"format": 1, "exp', "run.json is corrupt"),
        ("run.json", "[]", "no JSON object"),
        ("run.json", '{"format": 1}', "lacks experiment, hashes, settings"),
        ("run.json", '{"format": 1, "experiment": "", "hashes": {}, "settings": {}}', "data hashes are missing"),
        ("run.json", '{"format": 2}', "Upgrade xprops"),
        ("run.json", None, "run.json cannot be read"),
        ("metrics.json", "", "metrics.json is corrupt"),
        ("metrics.json", '{"test/id/ppl": "low"}', "is not a number"),
        ("predictions.jsonl", '{"author', "predictions.jsonl is corrupt"),
    ],
)
def test_corrupt_run_is_skipped_with_warning(
    runs_directory, run_report, output_directory, capsys, filename, content, expected_message
):
    make_xprompt_run(runs_directory / "valid", 30)
    path = make_xprompt_run(runs_directory / "corrupt", 50, seed=1) / filename
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    assert expected_message in run_expecting_error("report", path.parent, "--output", output_directory)
    assert run_report()[0]["test/id/ppl_mean"] == "30.0"
    assert expected_message in capsys.readouterr().err
    assert expected_message in (output_directory / "report.html").read_text()


def test_only_generated_files_are_overwritten(runs_directory, run_report, output_directory):
    run_report(make_props_run(runs_directory / "a", 10))
    (output_directory / "notes.txt").write_text("user notes")
    assert run_report(make_props_run(runs_directory / "b", 20))[0]["test/bleu_mean"] == "20.0"
    (output_directory / "report.tex").write_text("my paper")
    assert "report.tex was not written by" in run_expecting_error(
        "report", runs_directory / "a", "--output", output_directory
    )
    assert [(output_directory / name).read_text() for name in ("notes.txt", "report.tex")] == ["user notes", "my paper"]
    assert "20.00" in (output_directory / "report.md").read_text()


def test_special_characters_are_escaped_in_all_formats(runs_directory, run_report, output_directory, capsys):
    for backbone_name in (SPECIAL_CHARACTERS, "plain"):
        author_metrics = {f"test/id/ppl/{SPECIAL_CHARACTERS}": 10, f"test/id/no_prompt/ppl/{SPECIAL_CHARACTERS}": 20}
        run_directory = make_xprompt_run(
            runs_directory / str(len(backbone_name)),
            30,
            additional_metrics=author_metrics,
            experiment=SPECIAL_CHARACTERS,
            overrides={"model.backbone.name": backbone_name},
        )
        write_metrics_csv(run_directory, "train/loss", {1: 2.0})
        write_jsonl(
            run_directory,
            "samples",
            [{"step": 1, "word": SPECIAL_CHARACTERS, "topic": SPECIAL_CHARACTERS, "text": SPECIAL_CHARACTERS}],
        )
    run_report()
    assert capsys.readouterr().out.count(SPECIAL_CHARACTERS) == 2

    page = lxml.html.parse(output_directory / "report.html")
    assert not page.xpath("//b[text()='x']")
    for selector in ("h2", "table[@class='reductions']", "ul[@class='legend']", "dd", "div[@class='outputs']//p"):
        assert SPECIAL_CHARACTERS in page.xpath(f"//{selector}")[0].text_content()

    rendered_markdown = lxml.html.fromstring(
        MarkdownIt().enable("table").render((output_directory / "report.md").read_text())
    )
    assert SPECIAL_CHARACTERS in [cell.text for cell in rendered_markdown.xpath("//td")]

    expected_latex = r"\textbar{}\$\textbackslash{}frac\{\$ {[}/red{]} {*}a{*} \_b\_ \&\%\# & 1 &"
    assert expected_latex in (output_directory / "report.tex").read_text()


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1"])
def test_csv_formulas_are_escaped(runs_directory, run_report, text):
    (csv_row,) = run_report(
        make_props_run(runs_directory, 10, experiment=text, overrides={"model.backbone.name": text})
    )
    assert {csv_row[column_name][0] for column_name in ("experiment", "table", "backbone")} == {"'"}


def test_control_characters_are_stripped_from_terminal_output(runs_directory, run_report, capsys):
    run_report(make_props_run(runs_directory, 10, experiment="a\x1b[2Jb"))
    assert "a [2Jb" in capsys.readouterr().out


def test_narrow_terminal_splits_table_without_wrapping_values(runs_directory, run_report, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")
    for seed in (0, 1):
        make_xprompt_run(runs_directory / str(seed), 30 + seed, seed=seed)
    run_report()
    stdout = capsys.readouterr().out
    assert stdout.count("X-Prompt") > 1
    assert all(value in stdout for value in ("30.50 ± 0.71", "31.50 ± 0.71", "1,200", "1.50 GB"))


def test_report_contains_no_absolute_path(runs_directory, run_report, output_directory, tmp_path):
    for run_name in ("first", "second"):
        overrides = {
            "model.backbone.name": str(tmp_path / run_name / "bart"),
            "model.start_from": [str(tmp_path / run_name / "missing"), str(tmp_path / "absent")],
            "data.keyword_file": str(tmp_path / f"{run_name}.jsonl"),
        }
        make_props_run(runs_directory / run_name, 10, overrides=overrides)
    make_props_run(runs_directory / "duplicate", 10, overrides=overrides)
    make_props_run(runs_directory / "unfinished", None, seed=1, overrides=overrides)
    (make_props_run(runs_directory / "corrupt", 10) / "run.json").write_text("[]")
    assert [csv_row["backbone"] for csv_row in run_report()] == ["first/bart", "second/bart"]
    for path in output_directory.iterdir():
        assert tmp_path.name[-12:] not in path.read_text()
        assert str(tmp_path)[:12] not in path.read_text()
    assert "runs/corrupt/run.json is corrupt" in (output_directory / "report.md").read_text()


def test_author_names_do_not_remove_overall_metrics(runs_directory, run_report):
    author_metrics = {
        f"test/id/{name}/{author}": 99 for name in ("ppl", "accuracy") for author in ("ppl", "id/accuracy")
    }
    make_xprompt_run(runs_directory, 30, additional_metrics={"test/id/accuracy": 40, **author_metrics})
    (csv_row,) = run_report()
    assert (csv_row["test/id/ppl_mean"], csv_row["test/id/accuracy_mean"]) == ("30.0", "40.0")


@pytest.mark.parametrize(("stored_fields", "expected"), [({"method": "Renamed"}, "Renamed"), ({}, "PROPS")])
def test_recorded_method_name_takes_precedence_over_inference(runs_directory, run_report, stored_fields, expected):
    path = make_props_run(runs_directory, 10) / "run.json"
    metadata = json.loads(path.read_text())
    assert metadata.pop("method") == "PROPS"
    path.write_text(json.dumps(metadata | stored_fields))
    assert run_report()[0]["method"] == expected


def test_formula_after_semicolon_is_escaped(runs_directory, run_report):
    assert run_report(make_props_run(runs_directory, 10, experiment="a;=1+1"))[0]["experiment"] == "a;'=1+1"
