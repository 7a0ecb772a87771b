"""Finds and formats the config values that distinguish the rows of a table, or the tables of an experiment."""

import json
import re
from collections import Counter
from collections.abc import Sequence

from commands.report.methods import METHOD_DEFINING_KEYS
from commands.report.runs import BACKBONE_KEY, DATA_HASH_KEY, PARENT_PREFIX, Run
from xprops.grouping import group_by
from xprops.seeding import hash_json

MAX_VALUE_LENGTH = 48  # characters
SHORT_HASH_LENGTH = 8
NOT_RECORDED = "(not recorded)"
TRAINING_ONLY_KEYS = re.compile(r"data\.(batch_tokens|temperature|max_train|max_validation|shots|(min_)?ood|keyword.*)")

type ConfigDiff = dict[str, str]  # config key -> formatted value


def diff_row_configs(runs: Sequence[Run]) -> tuple[list[ConfigDiff], ConfigDiff]:
    """Select the config values to display in each row of a table.

    A key that varies within a method is displayed in every row. A key that varies only between methods, such as FFT's
    learning rate, is displayed only in the rows that differ from its most common value.

    Args:
        runs: One run for each row.

    Returns:
        The diff of each row, and the common values, which apply to every row whose diff omits their key.
    """
    diffs: dict[Run, ConfigDiff] = {run: {} for run in runs}
    common_values: ConfigDiff = {}
    for key in sorted({key for run in runs for key in run.config} - {BACKBONE_KEY}):
        values = _format_values_by_run(runs, key)
        if len(set(values.values())) < 2:
            continue
        varying_methods = _find_varying_groups(values, {run: run.method for run in values})
        if key == DATA_HASH_KEY or key.endswith(f".{DATA_HASH_KEY}"):
            # The data hash is redundant unless it differs between runs whose data config is equal.
            if not _find_varying_groups(values, {run: _hash_config_section(run, key) for run in values}):
                continue
            values = {run: value[:SHORT_HASH_LENGTH] for run, value in values.items()}
        elif METHOD_DEFINING_KEYS.fullmatch(key) or key.startswith(f"{PARENT_PREFIX}model."):
            values = {run: value for run, value in values.items() if run.method in varying_methods}
        elif not varying_methods:
            (common_value, highest_count), (_, second_count) = Counter(values.values()).most_common(2)
            if highest_count > second_count:
                common_values[key] = common_value
                values = {run: value for run, value in values.items() if value != common_value}
        for run, value in values.items():
            diffs[run][key] = value
    return list(diffs.values()), common_values


def diff_table_configs(runs_by_table: Sequence[Sequence[Run]]) -> list[ConfigDiff]:
    """Return for each table the `data.*` values that all of its runs share and that differ in another table."""
    data_configs = [
        {
            key: _format_value(value)
            for key, value in runs[0].config.items()
            if key.startswith("data.")
            and not TRAINING_ONLY_KEYS.fullmatch(key)
            and all(run.config.get(key) == value for run in runs)
        }
        for runs in runs_by_table
    ]
    return [
        {
            key: value
            for key, value in config.items()
            if any(other_config.get(key, value) != value for other_config in data_configs)
        }
        for config in data_configs
    ]


def format_config_diff(diff: ConfigDiff) -> str:
    return ", ".join(f"{key}={value}" for key, value in diff.items())


def _format_value(value: object) -> str:
    """Format a config value. A long value is truncated and gets a hash suffix, so that distinct values differ."""
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[:18]}…{text[-18:]} #{hash_json(text)[:6]}"


def _format_values_by_run(runs: Sequence[Run], key: str) -> dict[Run, str]:
    """Return the formatted value of `key` for each run whose method has that key."""
    values = {run: _format_value(run.config[key]) for run in runs if key in run.config}
    if key == "model.word_length":  # the method name already implies a length of 0
        values = {run: value for run, value in values.items() if run.config[key]}
    methods = {run.method for run in values}
    for run in runs:
        is_applicable = not key.startswith(PARENT_PREFIX) or PARENT_PREFIX + DATA_HASH_KEY in run.config
        if run.method in methods and is_applicable and key not in run.config:
            values[run] = NOT_RECORDED
    return values


def _hash_config_section(run: Run, section: str) -> str:
    return hash_json({key: value for key, value in run.config.items() if key.startswith(f"{section}.")})


def _find_varying_groups(value_by_run: dict[Run, str], group_by_run: dict[Run, str]) -> set[str]:
    """Return the groups whose runs have more than one distinct value."""
    runs_by_group = group_by(value_by_run, lambda run: group_by_run[run])
    return {group for group, runs in runs_by_group.items() if len({value_by_run[run] for run in runs}) > 1}
