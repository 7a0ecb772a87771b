"""The grouping of runs into rows and tables."""

import math
import shutil

import pytest

from commands.report.cells import format_table
from tests.helpers.fake_runs import OVERLAY_DIRECTORY, make_props_run, make_run, make_xprompt_run

METHOD_NAMES = {
    "xprompt": {
        None: "X-Prompt",
        "no_prompt": "no prompt",
        "named_author": "named author",
        "k_shot": "8-shot",
        "prompt_tuning": "prompt tuning",
        "no_cal": "no CAL",
        "kv_prefix": "X-Prompt with KV prefix",
        "author_lora": "author LoRA",
        "retrieval": "retrieved 8-shot",
    },
    "transfer": {"rewrite": "X-Prompt, trained to rewrite"},
    "props": {
        "fft": "FFT",
        "adapter": "ADAPTER",
        "adapter_pp": "ADAPTER++",
        "lora": "LoRA",
        "mam": "MAM",
        "props": "PROPS",
        "props_adapter": "PROPS-ADAPTER",
        "ca_mtl": "CA-MTL",
        "prefix": "PREFIX",
        "prefix_pp": "PREFIX++",
        "trsf_p": "TRSF-P",
        "s_trsf_p": "S-TRSF-P",
    },
}


def get_column(csv_rows, column_name):
    return [csv_row[column_name] for csv_row in csv_rows]


def test_seeds_aggregate_to_mean_and_sample_std(runs_directory, run_report, capsys):
    for seed, bleu in enumerate([10, 12, 17]):
        make_props_run(runs_directory / "sweep" / str(seed), bleu, seed=seed, overrides={"trainer.devices": seed + 1})
    (csv_row,) = run_report()
    assert (csv_row["seeds"], float(csv_row["test/bleu_mean"]), float(csv_row["trained_parameters"])) == ("3", 13, 1200)
    assert float(csv_row["test/bleu_std"]) == pytest.approx(math.sqrt((9 + 1 + 16) / 2))
    stdout = capsys.readouterr().out
    assert all(value in stdout for value in ("13.00 ± 3.61", "1,200", "30 s", "1.50 GB"))


def test_single_seed_has_no_std(runs_directory, run_report):
    assert run_report(make_props_run(runs_directory, 10))[0]["test/bleu_std"] == ""


def test_method_name_is_inferred_for_every_shipped_overlay(runs_directory, run_report):
    assert {path.stem for path in OVERLAY_DIRECTORY.iterdir()} == {
        name for name_by_overlay in METHOD_NAMES.values() for name in name_by_overlay if name
    }
    for model_type, name_by_overlay in METHOD_NAMES.items():
        for overlay, name in name_by_overlay.items():
            make_run(
                runs_directory / f"{model_type}-{overlay}",
                {"test/loss": 1},
                model_type=model_type,
                overlay=overlay,
                experiment=name,
            )
    csv_rows = run_report()
    assert len(csv_rows) == 22
    assert get_column(csv_rows, "method") == get_column(csv_rows, "experiment")


def test_method_defining_keys_are_omitted_from_labels(runs_directory, run_report):
    for overlay in (None, "no_prompt", "named_author", "k_shot", "prompt_tuning", "no_cal"):
        make_xprompt_run(runs_directory / str(overlay), 30, overlay=overlay)
    assert get_column(run_report(), "settings") == [""] * 6


@pytest.mark.parametrize(
    ("first_options", "second_options", "expected_labels"),
    [
        ({}, {"overrides": {"model.lr": 0.01}}, ["model.lr=0.001", "model.lr=0.01"]),
        ({"train": "a"}, {"train": "b"}, ["data=a-valida", "data=b-valida"]),
        ({}, {"overrides": {"data.max_train": 5}, "train": "few"}, ["data.max_train=5", "data.max_train=null"]),
        ({}, {"overrides": {"model.new": 1}}, ["model.new=1", "model.new=(not recorded)"]),
    ],
)
def test_row_labels_show_differing_config_values(
    runs_directory, run_report, capsys, first_options, second_options, expected_labels
):
    make_props_run(runs_directory / "a", 10, **first_options)
    make_props_run(runs_directory / "b", 20, seed=1, **second_options)
    assert get_column(run_report(), "settings") == expected_labels
    assert " Settings " in capsys.readouterr().out


def test_truncated_values_have_distinct_labels(runs_directory, run_report):
    for character in "ab":
        make_xprompt_run(
            runs_directory / character,
            30,
            overrides={"model.templates.test": f"{'x' * 40} {character} {'x' * 40} {{word}}"},
        )
    assert len(set(get_column(run_report(), "settings"))) == 2


def test_common_value_is_reported_in_note(runs_directory, build_tables):
    for overlay in ("fft", "prefix", None):
        make_props_run(runs_directory / str(overlay), 10, overlay=overlay)
    (table,) = build_tables()
    assert [row.config_diff for row in table.rows] == [{"model.lr": "null"}, {}, {}]
    assert "Unless a row specifies otherwise, model.lr=0.001." in table.notes


def test_class_path_aliases_group_together(runs_directory, run_report):
    make_props_run(runs_directory / "a", 10, overrides={"model.method.class_path": "xprops.baselines.Prefix"})
    make_props_run(
        runs_directory / "b", 20, overrides={"model.method.class_path": "xprops.baselines.prefix.Prefix"}, seed=1
    )
    assert get_column(run_report(), "seeds") == ["2"]


def test_run_started_from_stored_config_joins_original_experiment(runs_directory, run_report):
    make_props_run(runs_directory / "a", 10)
    make_props_run(runs_directory / "b", 20, seed=1, experiment="config")
    assert [(csv_row["experiment"], csv_row["seeds"]) for csv_row in run_report()] == [("props", "2")]


def test_unfinished_run_is_marked_and_excluded_from_means(runs_directory, run_report, output_directory, capsys):
    make_props_run(runs_directory / "a", 10)
    make_props_run(runs_directory / "b", None, seed=1)
    make_props_run(runs_directory / "c", None, overlay="prefix")
    csv_rows = run_report()
    assert [(csv_row["seeds"], csv_row["unfinished"], csv_row["test/bleu_mean"]) for csv_row in csv_rows] == [
        ("0", "1", ""),
        ("1", "1", "10.0"),
    ]
    texts = [
        capsys.readouterr().out,
        *((output_directory / f"report.{suffix}").read_text() for suffix in ("md", "tex", "html")),
    ]
    assert all("+1 unfinished" in text for text in texts)


def test_duplicate_seed_is_counted_once(runs_directory, run_report, capsys):
    make_props_run(runs_directory / "a_stopped", None)
    first_directory = make_props_run(runs_directory / "first", 10)
    make_props_run(runs_directory / "second", 20, seed=1)
    shutil.copytree(first_directory, runs_directory / "z_copy")
    (runs_directory / "loop").symlink_to(runs_directory)
    (csv_row,) = run_report(runs_directory, first_directory, runs_directory / ".." / "runs")
    assert (csv_row["seeds"], csv_row["unfinished"], csv_row["test/bleu_mean"]) == ("2", "0", "15.0")
    assert "runs/z_copy has the same config and seed as runs/first" in capsys.readouterr().err


def make_parent_and_child_runs(runs_directory, run_name, seed, **parent_options):
    parent_directory = make_props_run(runs_directory / "zero" / run_name, 1, seed=seed, **parent_options)
    make_props_run(
        runs_directory / "few" / run_name,
        10 + seed,
        seed=seed,
        overrides={"model.start_from": str(parent_directory / "export")},
    )


def test_runs_with_equivalent_parents_are_aggregated_after_move(runs_directory, run_report, tmp_path):
    for seed in range(3):
        make_parent_and_child_runs(runs_directory, str(seed), seed)
    assert get_column(run_report(runs_directory / "few"), "test/bleu_mean") == ["11.0"]
    assert get_column(run_report(runs_directory.rename(tmp_path / "moved") / "few"), "test/bleu_mean") == ["11.0"]


def test_runs_with_different_or_missing_parents_are_separate(runs_directory, run_report):
    make_parent_and_child_runs(runs_directory, "a", 0)
    make_parent_and_child_runs(runs_directory, "b", 1, overrides={"model.lr": 0.01})
    assert get_column(run_report(runs_directory / "few"), "settings") == [
        "start_from.model.lr=0.001",
        "start_from.model.lr=0.01",
    ]
    shutil.rmtree(runs_directory / "zero")
    assert get_column(run_report(), "seeds") == ["1", "1"]


def test_different_test_sets_have_separate_tables(runs_directory, build_tables):
    for split in ("length", "add_jump"):
        make_props_run(runs_directory / split, 10, test=split, overrides={"data.split": split})
    assert [table.subtitle for table in build_tables()] == [
        "data.split=add_jump, test set add_jump",
        "data.split=length, test set length",
    ]


def test_limited_tests_are_grouped_by_evaluated_examples(runs_directory, build_tables):
    cases = [(None, "ab"), (1.0, "ab"), (1, "a"), (1, "a"), (1, "b")]
    for seed, (limit, sources) in enumerate(cases):
        records = [{"source": source, "prediction": str(seed)} for source in sources]
        make_props_run(
            runs_directory / str(seed),
            10,
            seed=seed,
            overrides={"trainer.limit_test_batches": limit},
            predictions=records,
        )
    seeds = [[run.seed_label for run in row.finished_runs] for table in build_tables() for row in table.rows]
    assert sorted(seeds) == [["0", "1"], ["2", "3"], ["4"]]


def test_untested_runs_have_validation_table(runs_directory, build_tables):
    make_run(runs_directory / "tested", {"test/loss": 1.0, "val/loss": 2.0})
    make_run(runs_directory / "untested", {"val/loss": 3.0}, overrides={"trainer.limit_test_batches": 0})
    test_table, validation_table = build_tables()
    assert (format_table(test_table).rows[0][2], format_table(validation_table).rows[0][2]) == ("1.000", "3.000")
    assert "validation set" in validation_table.title


@pytest.mark.parametrize("keywords", [("snow", None), ("rain", "wind")])
def test_different_ood_sets_have_separate_subtables(runs_directory, build_tables, keywords):
    make_xprompt_run(runs_directory / "a", 30)
    make_xprompt_run(runs_directory / "b", 40, overlay="no_cal")
    (combined_table,) = build_tables()
    assert [metric.key for metric in combined_table.metrics] == ["test/id/ppl", "test/ood/ppl"]

    make_xprompt_run(runs_directory / "c", 50, keywords, seed=1)
    main_table, first_subtable, second_subtable = build_tables()
    assert [metric.key for metric in main_table.metrics] == ["test/id/ppl"]
    assert [row.aggregate_metric("test/id/ppl").mean for row in main_table.rows] == [40, 40]
    assert format_table(first_subtable).rows == [["no CAL", "1", "41.00"], ["X-Prompt", "1", "31.00"]]
    assert format_table(second_subtable).rows == [["X-Prompt", "1", "51.00"]]


def test_multiple_backbones_add_column_and_tokenizer_note(runs_directory, build_tables):
    for backbone_name in ("gpt2", "opt"):
        make_xprompt_run(runs_directory / backbone_name, 30, overrides={"model.backbone.name": backbone_name})
    (table,) = build_tables()
    assert [row[:2] for row in format_table(table).rows] == [["X-Prompt", "gpt2"], ["X-Prompt", "opt"]]
    assert "tokenizers differ: ID perplexity" in table.notes[0]


def test_non_finite_and_missing_metrics_are_marked(runs_directory, build_tables):
    make_run(runs_directory / "a", {"test/loss": math.nan, "test/meteor": 20})
    make_run(runs_directory / "b", {"test/loss": 1.0}, seed=1)
    assert format_table(build_tables()[0]).rows[0][1:4] == ["2", "20.00 (1 of 2)", "nan"]


def test_truncated_outputs_column_appears_only_for_nonzero_count(runs_directory, build_tables):
    make_run(runs_directory / "a", {"test/bleu": 10, "test/truncated_outputs": 0, "val/truncated_outputs": 5})
    assert "Truncated outputs" not in format_table(build_tables()[0]).header
    make_run(runs_directory / "b", {"test/bleu": 10, "test/truncated_outputs": 3}, seed=1)
    formatted_table = format_table(build_tables()[0])
    assert (formatted_table.header[3], formatted_table.rows[0][3]) == ("Truncated outputs", "1.5 ± 2.1")


def test_mapping_valued_custom_metric_has_column_per_key(runs_directory, build_tables, run_report):
    metrics = {"test/bleu": 10, "test/bleu/task": 9, "test/Overlap/a,b": 0.125, "test/Overlap/c": 0.5, "test/loss": 1}
    make_run(runs_directory, metrics, overrides={"model.metrics": ["bleu", {"class_path": "package.Overlap"}]})
    formatted_table = format_table(build_tables()[0])
    assert formatted_table.header[2:6] == ["BLEU", "Overlap/a,b", "Overlap/c", "Loss"]
    assert formatted_table.rows[0][2:6] == ["10.00", "0.1250", "0.5000", "1.000"]
    assert run_report()[0]["test/Overlap/a,b_mean"] == "0.125"
