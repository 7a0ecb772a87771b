"""The stored defaults of each task, so that a request passes only the conditions that vary."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from xprops.errors import XPropsError, format_list
from xprops.records import Example

log = logging.getLogger(__name__)


@dataclass
class TaskDefaults:
    """The values that a task's training examples had in common.

    Args:
        name: The task name.
        constant: The conditions that were equal in every example.
        of_source: The names of the conditions that always equaled the source.
        order: All condition names, in order of first appearance.
        languages: The source and target language codes.
    """

    name: str
    constant: dict[str, str] = field(default_factory=dict)
    of_source: list[str] = field(default_factory=list)
    order: list[str] = field(default_factory=list)
    languages: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        if self.languages:  # JSON has only lists
            self.languages = (self.languages[0], self.languages[1])

    def build_example(self, source: str, conditions: Mapping[str, str], languages: tuple[str, str] | None) -> Example:
        """Return an example without a target. The defaults supply the omitted conditions and languages."""
        merged_conditions = self.constant | dict.fromkeys(self.of_source, source) | dict(conditions)
        ordered_conditions = {
            name: merged_conditions[name] for name in (*self.order, *merged_conditions) if name in merged_conditions
        }
        return Example(source, "", ordered_conditions, self.name, languages or self.languages)

    @classmethod
    def from_config(cls, entries: Iterable[dict[str, Any]]) -> dict[str, TaskDefaults]:
        """Parse an export's task entries, and return them by task name."""
        return {entry["name"]: cls(**entry) for entry in entries}


def infer_task_defaults(examples: Iterable[Example]) -> dict[str, TaskDefaults]:
    """Return the defaults of each task in `examples`, by task name."""
    tasks: dict[str, TaskDefaults] = {}
    for example in examples:
        conditions = example.conditions
        if example.task not in tasks:
            tasks[example.task] = TaskDefaults(example.task, dict(conditions), list(conditions), [], example.languages)
        task = tasks[example.task]
        task.constant = {name: text for name, text in task.constant.items() if conditions.get(name) == text}
        task.of_source = [name for name in task.of_source if conditions.get(name) == example.source]
        task.order += [name for name in conditions if name not in task.order]
    return tasks


def resolve_task(tasks: Mapping[str, TaskDefaults], name: str | None, conditions: Mapping[str, str]) -> TaskDefaults:
    """Select the task for a request, and validate the request's condition names.

    Args:
        tasks: The trained tasks by name.
        name: The requested task, or None to select the only task, or the task with the request's instruction.
        conditions: The request's condition texts by name.

    Returns:
        A trained task, or an empty task if the instruction is new.
    """
    if not isinstance(conditions, Mapping) or not all(isinstance(text, str) for text in conditions.values()):
        raise XPropsError(f'conditions must map names to strings, such as {{"tone": "warm"}}, got {conditions!r}.')
    task = _select_task(tasks, name, conditions)
    trained_names = task.order or list(
        dict.fromkeys(name for other_task in tasks.values() for name in other_task.order)
    )
    _validate_condition_names(task, trained_names, conditions)
    return task


def _validate_condition_names(task: TaskDefaults, trained_names: list[str], conditions: Mapping[str, str]) -> None:
    """Warn about an untrained condition name, or raise `XPropsError` if it probably stands for an omitted name."""
    omitted_names = [name for name in trained_names if name not in conditions]
    names_with_default = {*task.constant, *task.of_source}
    missing_names = [name for name in task.order if name in omitted_names and name not in names_with_default]
    for name in conditions:
        if name in trained_names or name == "instruction":
            continue
        if intended_names := get_close_matches(name.lower(), omitted_names) or missing_names:
            raise XPropsError(
                f"The model was not trained with a condition named {name!r}. Use {intended_names[0]!r}, or pass"
                f" that condition too if {name!r} is an additional condition."
            )
        log.warning(
            "Adding the condition %r, which is not one of the trained conditions: %s.", name, format_list(trained_names)
        )


def _select_task(
    tasks: Mapping[str, TaskDefaults], task_name: str | None, conditions: Mapping[str, str]
) -> TaskDefaults:
    if task_name is not None:
        if task_name not in tasks:
            raise XPropsError(f"There is no task {task_name!r}; the tasks are {format_list(tasks)}.")
        return tasks[task_name]
    if len(tasks) == 1:
        return next(iter(tasks.values()))
    if "instruction" not in conditions:
        raise XPropsError(
            f"This model has several tasks ({format_list(tasks)}). Pass task, or an instruction condition."
        )
    matching_tasks = (task for task in tasks.values() if task.constant.get("instruction") == conditions["instruction"])
    return next(matching_tasks, TaskDefaults(""))
