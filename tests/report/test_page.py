"""The charts, perplexity reductions, rule heatmaps and samples of the HTML page."""

import lxml.html
import pytest

from commands.report.charts import build_few_shot_charts, build_learning_curves
from commands.report.html_page import build_rule_heatmaps, compute_perplexity_reductions, select_samples
from tests.helpers.fake_runs import make_props_run, make_run, make_xprompt_run, write_jsonl, write_metrics_csv


def get_means(line):
    return {x: aggregate.mean for x, aggregate in line.points.items()}


def test_learning_curve_averages_finished_runs_and_draws_unfinished_as_dashed(runs_directory, build_tables):
    for seed, (bleu, loss) in enumerate([(10, 2.0), (10, 4.0), (None, 9.0)]):
        write_metrics_csv(
            make_props_run(runs_directory / str(seed), bleu, seed=seed), "val/loss", {10: loss, 20: loss / 2}
        )
    (chart,) = build_learning_curves(build_tables()[0])
    assert [(get_means(line), line.is_dashed) for line in chart.lines] == [
        ({10: 3.0, 20: 1.5}, False),
        ({10: 9.0, 20: 4.5}, True),
    ]


def test_resumed_log_overrides_repeated_steps_and_skips_malformed_lines(runs_directory, build_tables):
    make_props_run(runs_directory, 10)
    write_metrics_csv(runs_directory, "train/loss", {1: 5.0, 2: 4.0, 3: 9.0, 5: 9.0}, version=2)
    write_metrics_csv(runs_directory, "train/loss", {3: 3.0, 4: 2.0, 6: "1.e"}, version=10)
    assert get_means(build_learning_curves(build_tables()[0])[0].lines[0]) == {1: 5.0, 2: 4.0, 3: 3.0, 4: 2.0}


def test_different_validation_sets_have_separate_charts(runs_directory, build_tables):
    for validation_hash in "ab":
        write_metrics_csv(
            make_props_run(runs_directory / validation_hash, 10, validation=validation_hash), "val/loss", {1: 1.0}
        )
    titles = [chart.title for chart in build_learning_curves(build_tables()[0])]
    assert titles == ["Validation loss, set a", "Validation loss, set b"]


@pytest.mark.parametrize("count_key", ["data.max_train", "data.shots"])
def test_few_shot_chart_has_line_per_method_with_error_bars(runs_directory, build_tables, count_key):
    for overlay, base_bleu in (("prefix", 0), (None, 10)):
        for example_count in (500, 50):
            for seed in (0, 1):
                options = {
                    "overlay": overlay,
                    "seed": seed,
                    "overrides": {count_key: example_count},
                    "train": str(example_count),
                }
                make_props_run(
                    runs_directory / f"{overlay}-{example_count}-{seed}",
                    base_bleu + example_count / 50 + 2 * seed,
                    **options,
                )
    (chart,) = build_few_shot_charts(build_tables()[0])
    assert chart.tick_labels == ["50", "500"]
    assert {line.name: get_means(line) for line in chart.lines} == {"PREFIX": {0: 2, 1: 11}, "PROPS": {0: 12, 1: 21}}
    assert chart.lines[0].points[0].std == pytest.approx(2**0.5)


def test_few_shot_line_is_split_by_other_config_keys(runs_directory, build_tables):
    for learning_rate in (0.1, 0.2):
        for example_count in (5, None):
            make_props_run(
                runs_directory / f"{learning_rate}-{example_count}",
                learning_rate,
                overrides={"data.max_train": example_count, "model.lr": learning_rate},
            )
    (chart,) = build_few_shot_charts(build_tables()[0])
    assert chart.tick_labels == ["5", "all"]
    assert [(line.description, get_means(line)) for line in chart.lines] == [
        ("model.lr=0.1", {0: 0.1, 1: 0.1}),
        ("model.lr=0.2", {0: 0.2, 1: 0.2}),
    ]


def test_zero_shot_methods_are_horizontal_baselines(runs_directory, build_tables):
    for shots in (8, 16):
        make_xprompt_run(runs_directory / str(shots), 50 - shots, overlay="k_shot", overrides={"model.shots": shots})
    make_xprompt_run(runs_directory / "learned", 30)
    chart, _ = build_few_shot_charts(build_tables()[0])
    assert [(line.name, get_means(line), line.is_horizontal) for line in chart.lines] == [
        ("k-shot", {0: 42, 1: 34}, False),
        ("X-Prompt", {0: 30}, True),
    ]


def test_perplexity_reduction_is_relative_to_no_prompt(runs_directory, build_tables):
    for seed, ppl in enumerate((30, 20)):
        metrics = {"ppl/AC/DC": ppl, "no_prompt/ppl/AC/DC": 50, "ppl/ann": 11, "no_prompt/ppl/ann": 10}
        make_xprompt_run(
            runs_directory / str(seed),
            30,
            additional_metrics={f"test/id/{key}": value for key, value in metrics.items()},
            seed=seed,
        )
    (reductions,) = compute_perplexity_reductions(build_tables()[0])
    ((row, reduction_by_author),) = reductions.by_row.items()
    assert {author: reduction.mean for author, reduction in reduction_by_author.items()} == pytest.approx(
        {"AC/DC": 50, "ann": -10}
    )
    assert reductions.format_improved_count(row) == "1 of 2"


def test_long_author_list_is_truncated_to_highest_and_lowest_reductions(runs_directory, build_tables):
    metrics = {f"test/id/ppl/{index}": 1 + index for index in range(100)}
    make_xprompt_run(
        runs_directory, 30, additional_metrics=metrics | {f"test/id/no_prompt/ppl/{index}": 80 for index in range(100)}
    )
    (reductions,) = compute_perplexity_reductions(build_tables()[0])
    assert (
        reductions.displayed_authors[0],
        reductions.displayed_authors[-1],
        reductions.omitted_author_count,
        len(reductions.displayed_authors),
    ) == ("0", "99", 76, 25)


def test_rule_heatmap_uses_best_step(runs_directory, build_tables):
    make_run(runs_directory, {"test/bleu": 1, "best_step": 10})
    records = [(10, "to French", [0, 1]), (10, "to German", [1, 3]), (20, "to French", [2, 3])]
    write_jsonl(
        runs_directory, "rules", [{"step": step, "condition": text, "rules": rules} for step, text, rules in records]
    )
    (heatmap,) = build_rule_heatmaps(build_tables()[0])
    assert (heatmap.rules_by_condition, heatmap.usage_fractions) == (
        {"to French": [0, 1], "to German": [1, 3]},
        [0.5, 1, 0, 0.5],
    )


def test_samples_align_outputs_by_input(runs_directory, build_tables):
    for overlay in ("prefix", "fft"):
        records = [
            {"source": f"in {index}", "target": "gold", "prediction": f"{overlay} {index}"} for index in range(8)
        ]
        make_props_run(runs_directory / overlay, 10, overlay=overlay, predictions=records)
    outputs_by_source = {
        dict(sample.inputs)["source"]: list(sample.outputs.values()) for sample in select_samples(build_tables()[0])
    }
    assert outputs_by_source == {f"in {index}": [f"fft {index}", f"prefix {index}"] for index in (0, 2, 4, 6)}


def test_page_has_no_external_links(runs_directory, run_report, output_directory):
    for example_count in (5, 50):
        run_directory = make_props_run(
            runs_directory / str(example_count), example_count, overrides={"data.max_train": example_count}
        )
        write_metrics_csv(run_directory, "train/loss", {1: 2.0, 2: "nan", 3: "inf"})
    make_props_run(runs_directory / "other", 1, test="other")
    run_report()
    links = [link for _, _, link, _ in lxml.html.parse(output_directory / "report.html").getroot().iterlinks()]
    assert sorted(link.partition(";")[0] for link in links) == ["#table-1", "#table-2", *["data:image/svg+xml"] * 2]


def test_default_select_by_plots_logged_text_metric(runs_directory, build_tables):
    write_metrics_csv(make_props_run(runs_directory, 10, overrides={"model.select_by": None}), "val/bleu", {10: 7.0})
    (chart,) = build_learning_curves(build_tables()[0])
    assert get_means(chart.lines[0]) == {10: 7.0}
