"""Texts with their rewrites in another style, from line-aligned files or from tables of pairs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from datamodules.readers import files, hub, spreadsheets, tables
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from datamodules.readers.sources import InMemoryData
from datamodules.readers.split_tables import read_split_tables
from datamodules.splitting import find_split_names, infer_split_from_path, read_split_column
from xprops.errors import XPropsError, format_list
from xprops.records import RewritePair

# Suffix of a style's name in a numbered reference: formal.ref0 in GYAFC, simp.0 in ASSET, neutral1 in ParaDetox.
REFERENCE_SUFFIX = r"[._-]?(?:ref[._-]?)?\d+"

type AssignedRewrite = tuple[str | None, RewritePair | DroppedRecord]


def read_rewrites(
    path: str | InMemoryData, *, source: str, target: str, encoding: str | None = None
) -> tuple[dict[str, list[RewritePair]], Counter[str]]:
    """Read pairs in the `source` and `target` styles. `TransferDataModule` documents the options.

    Returns:
        The pairs by split, and the number of records dropped for each reason.
    """
    if source.casefold() == target.casefold():
        raise XPropsError(f"--data.source and --data.target are both {source}. Name two different styles.")
    splits = defaultdict(list)
    dropped_counts = Counter[str]()
    for split, record in _read_records(path, source, target, encoding):
        if isinstance(record, DroppedRecord):
            dropped_counts[record.reason] += 1
        else:
            splits[split or "train"].append(record)
    return dict(splits), dropped_counts


def _read_records(
    path: str | InMemoryData, source: str, target: str, encoding: str | None
) -> Iterator[AssignedRewrite]:
    paths = [] if isinstance(path, InMemoryData) or hub.is_hub_name(path) else files.find_files(path)
    source_files = [
        file for file in paths if source.casefold() in _split_file_name(file) and not _is_auxiliary_file(file)
    ]
    if source_files:
        for file in source_files:
            split = _require_single_split(file)
            for row in files.read_aligned([file, *_find_reference_files(file, paths, source, target)], encoding):
                yield split, _build_pair(row[0], row[1:])
        return
    if len(paths) > 1 and not any(map(tables.is_table, paths)):
        file_names = format_list(sorted({file.name for file in paths}))
        raise XPropsError(
            f"{path} has no table and no file named for {source}; found {file_names}. "
            "Pass --data.source and --data.target, each a dot-separated segment of the file names."
        )
    split_tables, _ = read_split_tables(path, expected_columns=(source, target), encoding=encoding)
    for split, table in split_tables:
        # A single table is divided into splits, regardless of its name.
        yield from _parse_rewrite_table(table, None if len(split_tables) == 1 else split, source, target)


def _split_file_name(path: Path) -> list[str]:
    return [segment for segment in path.name.casefold().split(".") if segment != "gz"]


def _is_auxiliary_file(path: Path) -> bool:
    """Return whether `path` is not a source file, such as GYAFC's outputs `formal.ref0` and `formal.rule_based`."""
    segments = _split_file_name(path)
    has_base_file = len(segments) > 1 and any(
        files.is_file(path.with_name(segments[0] + suffix)) for suffix in ("", ".gz")
    )
    is_numbered_variant = segments[-1].isdigit() and files.is_file(path.with_name(path.name.rpartition(".")[0]))
    is_reference = any(re.fullmatch(r"ref\d+", segment) for segment in segments)
    return tables.is_table(path) or has_base_file or is_numbered_variant or is_reference


def _find_reference_files(file: Path, paths: Sequence[Path], source: str, target: str) -> list[Path]:
    """Return the siblings of `file` named with `target` instead of `source`, optionally with a reference number."""
    expected_segments = [
        target.casefold() if segment == source.casefold() else segment for segment in _split_file_name(file)
    ]
    expected_name = ".".join(expected_segments)
    pattern = r"\.".join(
        re.escape(segment) + (f"(?:{REFERENCE_SUFFIX})?" if segment == target.casefold() else "")
        for segment in expected_segments
    )
    pattern += r"(?:\.(?:ref)?\d+)?"
    sibling_names = {
        path: ".".join(_split_file_name(path)) for path in paths if path.parent == file.parent and path != file
    }
    matching_files = [path for path, name in sibling_names.items() if re.fullmatch(pattern, name)]
    # Prefer numbered references: in GYAFC, the unnumbered sibling `formal` has the reverse direction's sources.
    reference_files = [path for path in matching_files if sibling_names[path] != expected_name] or matching_files
    if not reference_files:
        file_names = format_list(path.name for path in sibling_names)
        raise XPropsError(
            f"{file} has no sibling file {expected_name}; found {file_names}. Pass --data.target, or the directory."
        )
    return reference_files


def _require_single_split(file: Path) -> str | None:
    split = infer_split_from_path(file)
    if split is None and (mentioned_splits := find_split_names(file.name)):
        raise XPropsError(
            f"The name of {file} mentions several splits ({format_list(sorted(mentioned_splits))}). "
            "Rename it and its references to mention one split."
        )
    return split


def _parse_rewrite_table(table: tables.Table, split: str | None, source: str, target: str) -> Iterator[AssignedRewrite]:
    pattern = re.escape(spreadsheets.normalize_column_name(target)) + rf"(?:{REFERENCE_SUFFIX}|\.?ref)?"
    source_index = table.find_column(source)
    reference_indices = [
        index
        for index, name in enumerate(table.columns)
        if index != source_index and re.fullmatch(pattern, spreadsheets.normalize_column_name(name))
    ]
    # The first reference is the training text, so it must not depend on the column order.
    reference_indices.sort(key=lambda index: _parse_reference_number(table.columns[index]))
    names_by_option = {"source": [source]} if reference_indices else {"source": [source], "target": [target]}
    source_index, *_ = table.require_columns(names_by_option, exclude=reference_indices)
    for reason in table.dropped.elements():
        yield split, DroppedRecord(reason)
    for row, row_split in zip(table.rows, read_split_column(table, split), strict=True):
        references = [text for index in reference_indices for text in tables.parse_references(row[index])]
        yield row_split, _build_pair(row[source_index], references)


def _parse_reference_number(column_name: str) -> int:
    match = re.search(r"\d+$", column_name)
    return int(match[0]) if match else -1


def _build_pair(source: str, references: Sequence[str]) -> RewritePair | DroppedRecord:
    pair = RewritePair(normalize_line(source), tuple(filter(None, map(normalize_line, references))))
    if not pair.source:
        return DroppedRecord("empty source")
    return pair if pair.references else DroppedRecord("no reference")
