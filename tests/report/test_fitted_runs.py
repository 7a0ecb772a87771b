"""Reports of runs produced by `fit`."""

from statistics import fmean

import lxml.html
import pytest

from commands.main import main
from tests.runs.conftest import corpus_directory, make_fit_arguments, read_jsonl, read_metrics, run_fit  # noqa: F401  (fixtures)

TWO_STEP_ARGUMENTS = ("--trainer.max_steps=2", "--trainer.val_check_interval=2")


def test_xprompt_seeds_are_aggregated_with_baseline(run_fit, runs_directory, run_report, output_directory):  # noqa: F811
    first_directory = run_fit("xprompt", runs_directory / "first", *TWO_STEP_ARGUMENTS)
    second_directory = runs_directory / "second"
    main(
        [
            "fit",
            f"--config={first_directory / 'config.yaml'}",
            "--seed_everything=1",
            f"--trainer.default_root_dir={second_directory}",
        ]
    )
    run_fit("xprompt", runs_directory / "no_prompt", *TWO_STEP_ARGUMENTS, "--config=configs/method/no_prompt.yaml")
    baseline_row, xprompt_row = run_report()
    assert [(csv_row["method"], csv_row["seeds"], csv_row["settings"]) for csv_row in (baseline_row, xprompt_row)] == [
        ("no prompt", "1", ""),
        ("X-Prompt", "2", ""),
    ]
    expected = fmean(
        read_metrics(run_directory)["test/ood/ppl"] for run_directory in (first_directory, second_directory)
    )
    assert float(xprompt_row["test/ood/ppl_mean"]) == pytest.approx(expected)
    for key in ("test/id/ppl", "test/id/accuracy", "test/ood/ppl", "test/ood/accuracy"):
        low, mean, high = (float(xprompt_row[f"{key}_{suffix}"]) for suffix in ("ci_low", "mean", "ci_high"))
        assert low <= mean < high
        assert baseline_row[f"{key}_p_value"] or xprompt_row[f"{key}_p_value"]
    headings = lxml.html.parse(output_directory / "report.html").xpath("//h3/text()")
    assert headings == ["Learning curves", "Perplexity reduction by author", "Sample outputs"]


def test_props_page_shows_rules_and_samples(run_fit, runs_directory, run_report, output_directory):  # noqa: F811
    assert run_report(run_fit("props", runs_directory, *TWO_STEP_ARGUMENTS))[0]["method"] == "PROPS-ADAPTER"
    assert "rougeL" in read_jsonl(runs_directory)[0]["statistics"]
    page = lxml.html.parse(output_directory / "report.html")
    selected_counts = [
        len(row.xpath("td[@class='selected']")) for row in page.xpath("//table[@class='rules']//tr")[1:-1]
    ]
    assert selected_counts == [len(record["rules"]) for record in read_jsonl(runs_directory, "rules")]
    assert read_jsonl(runs_directory)[0]["source"] in page.xpath("//dd/text()")


def test_custom_metric_has_column_and_learning_curve(run_fit, runs_directory, run_report, output_directory):  # noqa: F811
    metrics_argument = '--model.metrics=[{"class_path": "torchmetrics.text.WordErrorRate"}]'
    run_fit("props", runs_directory, *TWO_STEP_ARGUMENTS, metrics_argument, "--model.select_by=WordErrorRate")
    (csv_row,) = run_report()
    assert float(csv_row["test/WordErrorRate_mean"]) == read_metrics(runs_directory)["test/WordErrorRate"]
    assert "Validation WordErrorRate" in lxml.html.parse(output_directory / "report.html").xpath("//figcaption/text()")
