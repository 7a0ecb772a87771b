"""Converts tables of sources and targets to the examples of a task."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import ftfy

from datamodules.corpus import Corpus
from datamodules.readers.conversations import MESSAGE_COLUMNS, flatten_conversations, format_message_cell
from datamodules.readers.sources import DataSource, InMemoryData, normalize_data_source
from datamodules.readers.split_tables import read_split_tables
from datamodules.readers.tables import (
    SAMPLE_ROW_COUNT,
    Table,
    format_option_hint,
    normalize_column_name,
    parse_references,
)
from datamodules.splitting import AssignedExample, Splitter, parse_split_name, read_split_column
from xprops.errors import XPropsError, format_list
from xprops.records import Example

DEFAULT_TASK_NAME = "default"
SOURCE_COLUMNS = ("source", "input", "src", "document", "article", "question", "text", "prompt", "context")
TARGET_COLUMNS = ("target", "output", "tgt", "summary", "highlights", "answer", "answers", "completion", "response")
# Columns with these names contain model inputs, so a detected layout must use each of them.
INPUT_COLUMNS = (*SOURCE_COLUMNS, "instruction", "system", "system_prompt", "passage", "choices", "options", "history")


@dataclass
class TaskSpec:
    """One task of a mixture. A field that is None takes the value of the data option of the same name.

    Args:
        name: Name of the task in metrics.
        path: File, directory, glob or hub data set; in Python, also in-memory data.
        source_column: Column of input texts.
        target_column: Column of target texts.
        instruction: Text that describes the task.
        condition_columns: Columns of additional conditions.
        languages: Two-letter codes of source and target.
        hub_config: Configuration name, for a hub data set that has several.
    """

    name: str
    path: DataSource | None = None
    source_column: str | None = None
    target_column: str | None = None
    instruction: str | None = None
    condition_columns: list[str] | None = None
    languages: tuple[str, str] | None = None
    hub_config: str | None = None


@dataclass(frozen=True)
class _Layout:
    """The column index of each role in a table."""

    source: int
    target: int
    conditions: dict[str, int]

    @property
    def indices(self) -> set[int]:
        return {self.source, self.target, *self.conditions.values()}


def read_task(task: TaskSpec, splitter: Splitter, encoding: str | None = None) -> Corpus[Example]:
    """Read and split a task's examples. Only line endings, outer whitespace and mojibake are changed in a cell."""
    path = normalize_data_source(task.path)
    if path is None:
        raise XPropsError(f"The task {task.name} has no data. Pass a table with --data.path, or set the task's path.")
    dropped_counts: Counter[str] = Counter()
    notes: list[str] = []
    candidate_examples = _collect_example_records(path, task) if isinstance(path, InMemoryData) else []
    if not candidate_examples:
        explicit_columns = [column for column in (task.source_column, task.target_column) if column]
        expected_columns = [*explicit_columns, *SOURCE_COLUMNS, *TARGET_COLUMNS, "instruction", *MESSAGE_COLUMNS]
        tables, notes = read_split_tables(
            path, hub_config=task.hub_config, expected_columns=expected_columns, encoding=encoding
        )
        for table_split, table in tables:
            dropped_counts += table.dropped
            candidate_examples += zip(read_split_column(table, table_split), _read_examples(table, task), strict=True)

    assigned_examples: list[AssignedExample] = []
    for split, example in candidate_examples:
        if example.source and example.target:
            assigned_examples.append((split, example))
        else:
            dropped_counts["no target" if example.source else "no source"] += 1
    if not assigned_examples:
        if not dropped_counts:
            raise XPropsError(f"{path} has a header and 0 data rows. Export it again with its rows.")
        reasons = format_list(f"{count:,} {reason}" for reason, count in dropped_counts.most_common())
        raise XPropsError(
            f"{path} has no row with both a source and a target (dropped: {reasons}). Fill the empty cells, or select "
            "other columns with source_column and target_column."
        )
    corpus = splitter.split(assigned_examples)
    return Corpus(corpus.splits, corpus.dropped + dropped_counts, notes + corpus.notes)


def _collect_example_records(data: InMemoryData, task: TaskSpec) -> list[AssignedExample]:
    """Return the `Example` records of `data`, if any. Converting them to a table would lose tasks and languages."""
    assigned_examples = [
        (parse_split_name(split_name or ""), _apply_task_defaults(record, task))
        for split_name, records in data.records_by_split.items()
        if isinstance(records, list | tuple)
        for record in records
        if isinstance(record, Example)
    ]
    if assigned_examples and len(assigned_examples) != sum(map(len, data.records_by_split.values())):
        raise XPropsError(f"{data} mixes Example records with other types. Convert all of them to Example or to dict.")
    return assigned_examples


def _apply_task_defaults(example: Example, task: TaskSpec) -> Example:
    conditions = {"instruction": task.instruction, **example.conditions} if task.instruction else example.conditions
    return replace(
        example,
        conditions=conditions,
        task=_get_mixture_name(task) or example.task,
        languages=example.languages or task.languages,
    )


def _read_examples(table: Table, task: TaskSpec) -> list[Example]:
    has_source_and_target = (
        table.find_column(*SOURCE_COLUMNS) is not None and table.find_column(*TARGET_COLUMNS) is not None
    )
    if not (task.source_column or task.target_column or has_source_and_target):
        table = flatten_conversations(table)
    layout = _resolve_layout(table, task)
    _validate_unused_columns(table, layout, task)
    examples = list(_build_examples(table, layout, task))
    _validate_empty_cells(table, layout, examples, task)
    return examples


def _resolve_layout(table: Table, task: TaskSpec) -> _Layout:
    condition_indices = _find_condition_columns(table, task)
    source_index, target_index = table.require_columns(
        {
            "source_column": [task.source_column] if task.source_column else [*SOURCE_COLUMNS, "instruction"],
            "target_column": [task.target_column] if task.target_column else TARGET_COLUMNS,
        },
        exclude=condition_indices.values(),
        task_name=_get_mixture_name(task),
    )
    instruction_index = table.find_column("instruction")
    if (
        task.condition_columns is None
        and instruction_index is not None
        and instruction_index not in (source_index, target_index)
    ):
        condition_indices["instruction"] = instruction_index
    if target_index == source_index or target_index in condition_indices.values():
        raise XPropsError(
            f"The column {table.columns[target_index]} of {table.name} is the target, and also the source or a "
            "condition, which leaks the target into the input. Set --data.source_column, --data.target_column and "
            "--data.condition_columns to distinct columns."
        )
    return _Layout(source_index, target_index, condition_indices)


def _find_condition_columns(table: Table, task: TaskSpec) -> dict[str, int]:
    index_by_condition = {}
    for name in task.condition_columns or ():
        column_index = table.find_column(name)
        if column_index is None:
            raise XPropsError(
                f"{table.name} has no {name} column; found {format_list(table.columns)}. "
                "Correct --data.condition_columns."
            )
        index_by_condition["instruction" if normalize_column_name(name) == "instruction" else name] = column_index
    return index_by_condition


def _validate_unused_columns(table: Table, layout: _Layout, task: TaskSpec) -> None:
    """Raise `XPropsError` if a detected source or target column is ambiguous with an unused column."""
    source_name, target_name = table.columns[layout.source], table.columns[layout.target]
    if (normalize_column_name(source_name), normalize_column_name(target_name)) == ("source", "target"):
        return
    suggested_options: dict[str, str | list[str]] = {}
    unused_input_indices = [] if task.source_column else _find_unused_columns(table, layout, INPUT_COLUMNS)
    unused_target_indices = [] if task.target_column else _find_unused_columns(table, layout, TARGET_COLUMNS)
    if unused_input_indices:
        # Conditions are truncated much earlier than the source, so the longest input is the suggested source.
        source_index, *other_input_indices = sorted(
            [layout.source, *unused_input_indices], key=table.count_letters, reverse=True
        )
        suggested_options["source_column"] = table.columns[source_index]
        condition_indices = dict.fromkeys([*layout.conditions.values(), *other_input_indices])
        suggested_options["condition_columns"] = [table.columns[index] for index in condition_indices]
    if unused_target_indices:
        suggested_options["target_column"] = target_name
    if suggested_options:
        unused_names = format_list(table.columns[index] for index in (*unused_input_indices, *unused_target_indices))
        raise XPropsError(
            f"Reading {source_name} as the source and {target_name} as the target of {table.name} would discard "
            f"{unused_names}. {format_option_hint(suggested_options, _get_mixture_name(task))}, or other columns."
        )


def _find_unused_columns(table: Table, layout: _Layout, names: tuple[str, ...]) -> list[int]:
    """Return the indices of the non-empty, non-redundant columns among `names` that have no role in `layout`."""
    unused_indices = []
    for index in map(table.find_column, names):
        if index is None or index in layout.indices or all(row[index].strip() in ("", "[]") for row in table.rows):
            continue
        # Alpaca's `text` column only joins the other columns in a prompt template.
        sample_rows = table.rows[:SAMPLE_ROW_COUNT]
        if not all(row[layout.source] in row[index] and row[layout.target] in row[index] for row in sample_rows):
            unused_indices.append(index)
    return unused_indices


def _validate_empty_cells(table: Table, layout: _Layout, examples: list[Example], task: TaskSpec) -> None:
    """Raise `XPropsError` if a detected column is empty in most rows and another column could have its role."""
    if len(table.columns) == len(layout.indices) or not any(example.target for example in examples):
        return  # An unlabeled test split is common in hub data sets.
    for role, index, explicit_column in (
        ("source", layout.source, task.source_column),
        ("target", layout.target, task.target_column),
    ):
        empty_count = sum(not getattr(example, role) for example in examples)
        if not explicit_column and empty_count == len(examples):
            raise XPropsError(
                f"The {role} column {table.columns[index]} of {table.name} is empty in all {empty_count:,} rows. "
                f"Fill it, or set {role}_column to another of {format_list(table.columns)}."
            )
        if not explicit_column and 2 * empty_count > len(examples):
            hint = format_option_hint({f"{role}_column": table.columns[index]}, _get_mixture_name(task))
            raise XPropsError(
                f"The {role} column {table.columns[index]} of {table.name} is empty in {empty_count:,} of "
                f"{len(examples):,} rows. {hint} to drop those rows, or another of {format_list(table.columns)}."
            )


def _build_examples(table: Table, layout: _Layout, task: TaskSpec) -> Iterator[Example]:
    has_mojibake = any(_is_mojibake(row[index]) for index in layout.indices for row in table.rows)

    def clean_cell(cell: str) -> str:
        text = _repair_text(cell) if has_mojibake else str(cell)
        return text.replace("\r\n", "\n").replace("\r", "\n").strip()

    for row in table.rows:
        cells = {name: clean_cell(row[index]) for name, index in layout.conditions.items()}
        cells = {name: text for name, text in cells.items() if text}
        conditions = {"instruction": task.instruction, **cells} if task.instruction else cells
        conditions = dict(sorted(conditions.items(), key=lambda item: item[0] != "instruction"))
        # In the Alpaca layout, a row whose instruction is complete has an empty input.
        source = clean_cell(format_message_cell(row[layout.source])) or cells.get("instruction", "")
        references = map(clean_cell, parse_references(format_message_cell(row[layout.target])))
        target, *extra_references = list(dict.fromkeys(filter(None, references))) or [""]
        yield Example(source, target, conditions, task.name, task.languages, tuple(extra_references))


def _is_mojibake(text: str) -> bool:
    return not text.isascii() and ftfy.fix_encoding(text) != text


def _repair_text(text: str) -> str:
    """Undo mojibake and HTML escaping. Entities in a text with a literal "<" are markup, and are preserved."""
    repaired_text = ftfy.fix_encoding(text)
    return repaired_text if "<" in repaired_text else ftfy.fixes.unescape_html(repaired_text)


def _get_mixture_name(task: TaskSpec) -> str | None:
    return None if task.name == DEFAULT_TASK_NAME else task.name
