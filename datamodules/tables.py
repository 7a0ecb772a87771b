"""User-defined tasks, read from tables of sources and targets."""

from collections import Counter
from dataclasses import replace
from typing import Any

from datamodules.corpus import SPLITS, Corpus
from datamodules.readers.sources import DataSource, normalize_data_source
from datamodules.readers.task_tables import DEFAULT_TASK_NAME, TaskSpec, read_task
from datamodules.splitting import Splitter, remove_leaks
from datamodules.task import TaskDataModule
from xprops.errors import XPropsError, format_list
from xprops.records import Example


class TableDataModule(TaskDataModule):
    cacheable = True

    def __init__(
        self,
        path: DataSource | None = None,
        source_column: str | None = None,
        target_column: str | None = None,
        instruction: str | None = None,
        condition_columns: list[str] | None = None,
        languages: tuple[str, str] | None = None,
        hub_config: str | None = None,
        tasks: list[TaskSpec] | None = None,
        validation_share: float = 0.05,
        test_share: float = 0.05,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        """One task, or a mixture of several.

        Args:
            path: A table (CSV, TSV, xlsx, JSON, JSONL, Parquet), a directory or glob of tables, or a hub data set.
                File names or a `split` column may assign the splits. In Python, also a `datasets.Dataset`, a list of
                dicts or `Example`s, or a dict of these by split. The column options do not apply to `Example`s.
            source_column: Column of input texts. By default it is detected by name, such as source or input.
            target_column: Column of target texts. By default it is detected by name, such as target or output.
            instruction: Text that describes the task; the first condition of every example.
            condition_columns: Columns of additional conditions. A column named instruction overrides `instruction`,
                and is used by default.
            languages: Two-letter codes of source and target, for backbones with language tokens.
            hub_config: Configuration name, for a hub data set that has several.
            tasks: Several tasks, each with a name and any of the options above, which then serve as defaults.
            validation_share: Fraction of a task's sources for validation, if it has no such split.
            test_share: Fraction of a task's sources for testing, if it has no such split.
            encoding: Text encoding of the files. By default it is detected.
        """
        super().__init__(**kwargs)
        self.path = normalize_data_source(path)
        default_spec = TaskSpec(
            DEFAULT_TASK_NAME,
            self.path,
            source_column,
            target_column,
            instruction,
            condition_columns,
            languages,
            hub_config,
        )
        self.task_specs = [
            replace(default_spec, **{name: value for name, value in vars(task).items() if value is not None})
            for task in tasks or [default_spec]
        ]
        for task in self.task_specs:
            task.path = normalize_data_source(task.path)
        self.encoding = encoding
        self.splitter = Splitter(validation_share, test_share, self.split_seed)
        name_counts = Counter(task.name for task in self.task_specs)
        duplicate_names = [name for name, count in name_counts.items() if count > 1]
        if duplicate_names:
            raise XPropsError(
                f"Several tasks are named {format_list(duplicate_names)}. Use unique names in --data.tasks."
            )

    def read(self) -> Corpus[Example]:
        mixture: Corpus[Example] = Corpus({split: [] for split in SPLITS})
        for task in self.task_specs:
            corpus = read_task(task, self.splitter, self.encoding)
            for split in SPLITS:
                mixture.splits[split] += corpus.splits[split]
            mixture.dropped += corpus.dropped
            mixture.notes += [f"{task.name}: {note}" if len(self.task_specs) > 1 else note for note in corpus.notes]
        return remove_leaks(mixture)
