"""Intervals, p-values and winners in the output of the `report` command."""

import json
import math
from pathlib import Path

import lxml.html
import pytest

from commands.report import predictions
from tests.helpers.fake_runs import make_run
from xprops.metrics.meteor import has_wordnet
from xprops.metrics.text import compute_text_metrics
from xprops.records import Example

EXAMPLE_COUNT = 100
METRIC_KEY = "test/exact_match"


def make_scored_run(
    run_directory, match_indices, metric_names=("exact_match",), *, tasks=("default",), has_statistics=True, **options
):
    examples = [
        Example(f"source {index}", f"the train {index} leaves at noon", task=tasks[index % len(tasks)])
        for index in range(EXAMPLE_COUNT)
    ]
    outputs = [
        example.target if index in match_indices else "the trains left" for index, example in enumerate(examples)
    ]
    metrics, statistics = compute_text_metrics(metric_names, examples, outputs)
    rows = [
        example.output_fields | {"prediction": output} | ({"statistics": values} if has_statistics else {})
        for example, output, values in zip(examples, outputs, statistics, strict=True)
    ]
    return make_run(
        run_directory, {f"test/{name}": value for name, value in metrics.items()}, predictions=rows, **options
    )


def make_likelihood_run(run_directory, perplexity, **options):
    rows = []
    for index in range(20):
        values = [10 * math.log(perplexity) + (-1) ** index, 4, 10]
        rows.append({"author": "ann", "text": str(index), "statistics": {"id": values}})
    return make_run(run_directory, {"test/id/ppl": perplexity}, model_type="xprompt", predictions=rows, **options)


def edit_predictions(run_directory, edit_lines):
    path = run_directory / "predictions.jsonl"
    path.write_text("".join(edit_lines(path.read_text().splitlines(keepends=True))))


def get_column(csv_rows, suffix, key=METRIC_KEY):
    return {row["method"]: row.get(f"{key}_{suffix}", "") for row in csv_rows}


@pytest.mark.parametrize(("baseline_matches", "is_significant"), [(range(40), True), (range(50, 100), False)])
def test_winner_is_marked_in_every_format_only_if_significant(
    runs_directory, run_report, output_directory, capsys, baseline_matches, is_significant
):
    make_scored_run(runs_directory / "props", range(60))
    make_scored_run(runs_directory / "adapter", baseline_matches, overlay="adapter")
    csv_rows = run_report()
    assert get_column(csv_rows, "winner") == {"PROPS": str(is_significant), "ADAPTER": "False"}
    p_values = get_column(csv_rows, "p_value")
    assert p_values["PROPS"] == ""
    assert (float(p_values["ADAPTER"]) < 0.05) == is_significant

    page = lxml.html.parse(output_directory / "report.html")
    assert page.xpath("//td/strong/text()") == (["60.00"] if is_significant else [])
    markdown, latex = ((output_directory / name).read_text() for name in ("report.md", "report.tex"))
    stdout = capsys.readouterr().out
    assert ["60.00*" in stdout, "**60.00**" in markdown, r"\textbf{60.00}" in latex] == [is_significant] * 3
    low, high = (float(get_column(csv_rows, suffix)["PROPS"]) for suffix in ("ci_low", "ci_high"))
    for content in (stdout, markdown, latex, page.getroot().text_content()):
        assert f"{low:.2f}, {high:.2f}" in content
        assert ("0.001" if is_significant else f"p={float(p_values['ADAPTER']):.3f}") in content


def test_winner_requires_significance_against_every_row_and_correction_covers_all_pairs(runs_directory, run_report):
    make_scored_run(runs_directory / "props", range(60))
    make_scored_run(runs_directory / "adapter", range(59), overlay="adapter")
    make_scored_run(runs_directory / "prefix", range(30), overlay="prefix")
    csv_rows = run_report()
    assert set(get_column(csv_rows, "winner").values()) == {"False"}
    adjusted_p_value, unadjusted_p_value = (
        float(get_column(csv_rows, name)["PREFIX"]) for name in ("p_value", "p_unadjusted")
    )
    assert adjusted_p_value / unadjusted_p_value == pytest.approx(3)


@pytest.mark.parametrize(("match_counts", "expected"), [((69, 70, 71), "True"), ((45, 70, 95), "False")])
def test_seed_variance_determines_significance(runs_directory, run_report, match_counts, expected):
    for seed, match_count in enumerate(match_counts):
        make_scored_run(runs_directory / f"props{seed}", range(match_count), seed=seed)
        make_scored_run(runs_directory / f"adapter{seed}", range(40 + seed), seed=seed, overlay="adapter")
    assert get_column(run_report(), "winner")["PROPS"] == expected


def test_results_are_deterministic_and_independent_of_line_order(runs_directory, run_report):
    make_scored_run(runs_directory / "props", range(60))
    adapter_directory = make_scored_run(runs_directory / "adapter", range(50), overlay="adapter")
    expected = run_report()
    edit_predictions(adapter_directory, reversed)
    assert run_report() == expected


def test_runs_with_different_examples_are_not_paired(runs_directory, run_report):
    make_scored_run(runs_directory / "props", range(90))
    adapter_directory = make_scored_run(runs_directory / "adapter", range(10), overlay="adapter")
    edit_predictions(adapter_directory, lambda lines: [lines[0].replace("source 0", "another source"), *lines[1:]])
    csv_rows = run_report()
    assert all(get_column(csv_rows, "ci_low").values())
    assert not any(get_column(csv_rows, "p_value").values())
    assert set(get_column(csv_rows, "winner").values()) == {"False"}


@pytest.mark.parametrize(
    "edit_lines",
    [lambda lines: lines[1:], lambda _: [], lambda _: ['{"task'], lambda _: ['{"statistics": 1}\n'] * 2, None],
    ids=["line_removed", "empty", "invalid_json", "invalid_field", "file_removed"],
)
def test_run_whose_predictions_do_not_reproduce_score_has_no_interval(runs_directory, run_report, capsys, edit_lines):
    make_scored_run(runs_directory / "props", range(90))
    make_scored_run(runs_directory / "prefix", range(20), overlay="prefix")
    adapter_directory = make_scored_run(runs_directory / "adapter", range(10), overlay="adapter")
    if edit_lines:
        edit_predictions(adapter_directory, edit_lines)
    else:
        (adapter_directory / "predictions.jsonl").unlink()
    csv_rows = run_report()
    assert get_column(csv_rows, "mean")["ADAPTER"] == "10.0"
    assert get_column(csv_rows, "winner") == {"PROPS": "False", "PREFIX": "False", "ADAPTER": ""}
    assert "cannot reproduce the score: Exact match, in runs/adapter" in capsys.readouterr().out


@pytest.mark.slow
def test_recomputed_statistics_equal_stored_statistics(runs_directory, run_report, monkeypatch):
    metric_names = ["exact_match", "bleu", "chrf", "rouge", *(["meteor"] if has_wordnet() else [])]
    for name, has_statistics in (("stored", True), ("recomputed", False)):
        make_scored_run(runs_directory / name, range(60), metric_names, tasks=("a", "b"), has_statistics=has_statistics)
    (actual,) = run_report(runs_directory / "recomputed")
    monkeypatch.setattr(predictions, "RECOMPUTABLE_METRICS", {})
    assert run_report(runs_directory / "stored") == [actual]
    assert {key.removesuffix("_mean") for key in actual if key.endswith("_mean")} == {
        key.removesuffix("_ci_low") for key in actual if key.endswith("_ci_low")
    }


def test_significance_is_tested_per_task(runs_directory, run_report, output_directory, capsys):
    tasks = ("en/fr", "<b>;=1")
    make_scored_run(runs_directory / "props", range(0, 100, 2), tasks=tasks)
    make_scored_run(runs_directory / "adapter", range(1, 100, 2), tasks=tasks, overlay="adapter")
    csv_rows = run_report()
    assert get_column(csv_rows, "winner") == {"PROPS": "False", "ADAPTER": "False"}
    assert get_column(csv_rows, "winner", f"{METRIC_KEY}/en/fr") == {"PROPS": "True", "ADAPTER": "False"}
    assert get_column(csv_rows, "winner", f"{METRIC_KEY}/<b>;'=1") == {"PROPS": "False", "ADAPTER": "True"}
    page = lxml.html.parse(output_directory / "report.html")
    assert page.xpath("(//table[@class='results'])[2]/thead//th/text()") == ["Method", "Seeds", *tasks]
    contents = [capsys.readouterr().out, *((output_directory / f"report.{name}").read_text() for name in ("md", "tex"))]
    assert all("Exact match by task" in content for content in contents)


@pytest.mark.parametrize(("backbone_name", "expected"), [("tiny", "True"), ("other", "False")])
def test_lowest_perplexity_is_winner_only_on_same_backbone(runs_directory, run_report, backbone_name, expected):
    make_likelihood_run(runs_directory / "xprompt", 20)
    overrides = {"model.backbone.name": backbone_name}
    make_likelihood_run(runs_directory / "no_cal", 30, overlay="no_cal", overrides=overrides)
    assert get_column(run_report(), "winner", "test/id/ppl") == {"X-Prompt": expected, "no CAL": "False"}


def test_transfer_means_are_computed_from_style_and_bleu_statistics(runs_directory, run_report):
    perfect_bleu_counts = [4, 4, *[4, 3, 2, 1] * 2]
    rows = [
        {"source": str(index), "statistics": {"bleu": perfect_bleu_counts, "style_accuracy": [int(index < 25)]}}
        for index in range(100)
    ]
    metrics = {"test/bleu": 100, "test/style_accuracy": 25, "test/h_mean": 40, "test/g_mean": 50}
    (csv_row,) = run_report(make_run(runs_directory, metrics, model_type="xprompt", predictions=rows))
    assert float(csv_row["test/bleu_ci_low"]) == pytest.approx(100 * 0.025 ** (1 / 100))
    accuracy = float(csv_row["test/style_accuracy_ci_low"])
    assert float(csv_row["test/h_mean_ci_low"]) == pytest.approx(200 * accuracy / (100 + accuracy), abs=0.1)
    assert float(csv_row["test/g_mean_ci_low"]) == pytest.approx(math.sqrt(100 * accuracy), abs=0.1)


@pytest.mark.parametrize(
    ("run_name", "key", "has_interval"),
    [("props", "test/bleu", True), ("transfer", "test/bleu", True), ("xprompt", "test/id/ppl", False)],
)
def test_format_1_runs_are_reported(run_report, run_name, key, has_interval):
    run_directory = Path(__file__).parents[1] / "formats" / "1_methods" / run_name
    (csv_row,) = run_report(run_directory)
    assert float(csv_row[f"{key}_mean"]) == json.loads((run_directory / "metrics.json").read_text())[key]
    assert (f"{key}_ci_high" in csv_row) == has_interval
