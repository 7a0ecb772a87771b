"""The values that a DataModule accepts as `path`: file-system paths, hub names and in-memory data."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

lazy import datasets

from datamodules.readers.tables import Table, build_table_from_records
from xprops.errors import XPropsError
from xprops.records import Example, Text

DATASET_BATCH_SIZE = 1024

if TYPE_CHECKING:
    type Records = datasets.Dataset | Sequence[Mapping[str, object] | Example | Text]
    type PathArgument = str | os.PathLike[str]
    type DataSource = PathArgument | Records | Mapping[str, Records] | InMemoryData
else:
    # jsonargparse reads constructor annotations at run time. With the full unions, it would import `datasets` and
    # parse a glob such as "[ab].csv" as a list. Command lines and configs pass only strings.
    PathArgument = DataSource = str


class InMemoryData:
    """Records passed from Python. This class cannot be part of a cache key, so their corpus is never cached.

    Args:
        source: A `datasets.Dataset`, a list of dicts, `Example`s or `Text`s, or a mapping from split names to any of
            these, such as a `datasets.DatasetDict`.
        parameter: The name of the constructor parameter that received `source`, for error messages.
    """

    def __init__(self, source: Any, parameter: str = "path") -> None:
        self.parameter = parameter
        self.records_by_split: dict[str | None, Records] = (
            {str(name): records for name, records in source.items()} if isinstance(source, Mapping) else {None: source}
        )
        for records in self.records_by_split.values():
            if not isinstance(records, list | tuple) and not isinstance(records, datasets.Dataset):
                raise XPropsError(
                    f"{parameter} must be a path, a datasets.Dataset, a list of records, or a dict of Datasets or "
                    f"lists by split name, got {type(records).__name__}."
                )
        if not any(map(len, self.records_by_split.values())):
            raise XPropsError(f"{self} has 0 records. Pass at least one record.")

    def __str__(self) -> str:
        return f"{self.parameter}=<in-memory data>"


@overload
def normalize_data_source(source: None, parameter: str = "path") -> None: ...
@overload
def normalize_data_source(source: DataSource, parameter: str = "path") -> str | InMemoryData: ...
def normalize_data_source(source: object, parameter: str = "path") -> str | InMemoryData | None:
    """Convert a constructor's argument to what the readers accept. Both results can be formatted in a message."""
    if source is None or isinstance(source, InMemoryData):
        return source
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return InMemoryData(source, parameter)


@overload
def normalize_path(path: None, parameter: str = "path") -> None: ...
@overload
def normalize_path(path: PathArgument, parameter: str = "path") -> str: ...
def normalize_path(path: object, parameter: str = "path") -> str | None:
    """Convert an `os.PathLike` to a string, for a parameter that does not accept in-memory data."""
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise XPropsError(f"{parameter} must be a str or an os.PathLike, got {type(path).__name__}.")
    return os.fspath(path)


def read_in_memory_tables(data: InMemoryData) -> dict[str | None, Table]:
    """Convert in-memory data to tables.

    A `Text` has the columns author, text and any prompt. An `Example` has source, target, and one per condition.

    Returns:
        A table for each non-empty split, by the caller's name for the split, or under None if there are no splits.
    """
    return {
        split_name: build_table_from_records(
            str(data) if split_name is None else f"{data} ({split_name})", iter_rows(records)
        )
        for split_name, records in data.records_by_split.items()
        if len(records)
    }


def iter_rows(records: Records) -> Iterator[object]:
    """Yield each record as a mapping from column name to value."""
    if isinstance(records, Sequence):
        yield from map(_convert_record, records)
        return
    # `datasets` converts batches several times faster than single rows. A torch or NumPy format would yield arrays.
    batches: Iterable[dict[str, list[object]]] = records.with_format(None).iter(batch_size=DATASET_BATCH_SIZE)
    for batch in batches:
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _convert_record(record: object) -> object:
    match record:
        case Text():
            prompt_field = {} if record.prompt is None else {"prompt": record.prompt}
            return {"author": record.author, "text": record.text, **prompt_field}
        case Example():
            target = list(record.references) if record.extra_references else record.target
            return {**record.conditions, "source": record.source, "target": target}
        case Mapping():
            return {str(key): value for key, value in record.items()}
        case _:
            return record  # build_table_from_records reports the invalid type with the record number.
