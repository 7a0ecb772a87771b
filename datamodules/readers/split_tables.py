"""Reads the tables of a data source, and infers each table's split from its name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from datamodules.readers import hub
from datamodules.readers.files import find_files
from datamodules.readers.sources import InMemoryData, read_in_memory_tables
from datamodules.readers.tables import SUFFIXES, Table, is_table, read_table
from datamodules.splitting import infer_split_from_path, parse_split_name
from xprops.errors import XPropsError, format_list


def read_split_tables(
    path: str | InMemoryData,
    *,
    expected_columns: Sequence[str],
    encoding: str | None,
    hub_config: str | None = None,
    option: str = "--data.path",
    is_table_file: Callable[[Path], bool] = is_table,
) -> tuple[list[tuple[str | None, Table]], list[str]]:
    """Read every table at `path`.

    Args:
        path: A file, directory, glob, hub data set or in-memory data.
        expected_columns: Column names that distinguish the header from title rows above it.
        encoding: Text encoding of the files, or None to detect it.
        hub_config: Configuration of a hub data set that has several.
        option: The option that supplied `path`, for error messages.
        is_table_file: Filters the files if `path` matches several. A single file is always read.

    Returns:
        (split, table) tuples, with None if a name specifies no split, and a note that lists any skipped files.
    """
    if isinstance(path, InMemoryData):
        return [(parse_split_name(name or ""), table) for name, table in read_in_memory_tables(path).items()], []
    if hub.is_hub_name(path):
        tables_by_name = hub.read_hub_dataset(path, hub_config, option)
        return [(parse_split_name(name), table) for name, table in tables_by_name.items()], []
    files = find_files(path, option)
    table_files = files if len(files) == 1 else list(filter(is_table_file, files))
    if not table_files:
        raise XPropsError(
            f"{path} contains no tables. Pass one file with {option}, or end the file names in {format_list(SUFFIXES)}."
        )
    tables = [
        (infer_split_from_path(file), read_table(file, expected_columns=expected_columns, encoding=encoding))
        for file in table_files
    ]
    skipped_names = [file.name for file in sorted(set(files) - set(table_files))]
    notes = [f"Skipped files that are not tables: {format_list(skipped_names, 5)}."] if skipped_names else []
    return tables, notes
