"""SCAN's published files: `IN: <command> OUT: <actions>` lines, and MCD's lists of line numbers."""

import re
from pathlib import Path

from datamodules.readers.files import find_files, get_format_stem, get_format_suffix, read_json, read_lines
from datamodules.readers.scan_grammar import ACTIONS, Command, generate_commands, split_by_rule
from datamodules.readers.sidecar_files import find_sidecar_file
from datamodules.splitting import SPLIT_NAMES, infer_split_from_path
from xprops.errors import XPropsError, format_list

LINE_PATTERN = re.compile(r"IN: ?(.+?) OUT: ?(.+)", re.IGNORECASE)
ACTION_BY_TOKEN = {"I_" + action.upper().replace(" ", "_"): action for action in ACTIONS}
MCD_KEYS = {"train": "trainIdxs", "validation": "devIdxs", "test": "testIdxs"}

type SplitAssignments = list[tuple[str | None, Command]]


def read_scan(path: str | None, split: str, encoding: str | None = None) -> SplitAssignments:
    """Return (split, command) tuples for the SCAN split named `split`. If `path` is None, generate the commands."""
    if path is None:
        return _assign_splits(generate_commands(), split)
    files = find_files(path)
    matching_files = [file for file in files if _parse_scan_split_name(file) in (split, "")]
    for file in matching_files:
        if get_format_suffix(file) == ".json" and get_format_stem(file) == split:
            return _read_mcd(file, files, encoding)

    split_files = [file for file in matching_files if infer_split_from_path(file)]
    if {"train", "test"} <= {infer_split_from_path(file) for file in split_files}:
        return [
            (infer_split_from_path(file), command) for file in split_files for command in read_commands(file, encoding)
        ]
    unsplit_files = [
        file
        for file in (files if len(files) == 1 else matching_files)
        if not infer_split_from_path(file) and get_format_suffix(file) != ".json"
    ]
    if unsplit_files and not split_files:
        return _assign_splits(read_commands(unsplit_files[0], encoding), split)
    raise XPropsError(
        f"{path} lacks a train or a test file for the {split} split; found {format_list(file.name for file in files)}. "
        "Pass the directory that contains both, and name their split with --data.split."
    )


def read_commands(file: Path, encoding: str | None = None) -> list[Command]:
    lines = enumerate(read_lines(file, encoding), start=1)
    commands = [parse_command(line, f"{file}, line {line_number}") for line_number, line in lines if line.strip()]
    if not commands:
        raise XPropsError(f"{file} is empty. Download it again.")
    return commands


def parse_command(line: str, location: str) -> Command:
    match = LINE_PATTERN.fullmatch(" ".join(line.split()))
    if not match:
        raise XPropsError(f"{location} is not a SCAN command: {line[:80]!r}. Write it as 'IN: jump OUT: I_JUMP'.")
    actions = match[2].upper().split()
    unknown_actions = [action for action in actions if action not in ACTION_BY_TOKEN]
    if unknown_actions:
        raise XPropsError(
            f"{location} has the unknown action {unknown_actions[0][:80]!r}. Use {format_list(ACTION_BY_TOKEN)}."
        )
    return Command(match[1].strip(), tuple(ACTION_BY_TOKEN[action] for action in actions))


def _parse_scan_split_name(file: Path) -> str:
    """Return a file's SCAN split: "add_jump" for tasks_train_addprim_jump.txt, and "" (any) for train.txt."""
    words = get_format_stem(file).lower().replace("addprim", "add").split("_")
    return "_".join(word for word in words if word not in {"tasks", "template", *SPLIT_NAMES})


def _assign_splits(commands: list[Command], split: str) -> SplitAssignments:
    if split.startswith("mcd"):
        raise XPropsError(
            f"The {split} split cannot be generated from SCAN's grammar. Pass --data.path=DIRECTORY, "
            f"containing {split}.json and tasks.txt, or tasks_train_{split}.txt and tasks_test_{split}.txt."
        )
    return [(None, command) for command in commands] if split == "simple" else split_by_rule(commands, split)


def _read_mcd(index_file: Path, files: list[Path], encoding: str | None) -> SplitAssignments:
    tasks_file = find_sidecar_file(files, "tasks.txt")
    if tasks_file is None:
        raise XPropsError(
            f"{index_file} lists line numbers of SCAN's tasks.txt, which is missing. Put it in the same directory."
        )
    commands, indices_by_key = read_commands(tasks_file, encoding), read_json(index_file)
    try:
        split_by_index = {index: split for split, key in MCD_KEYS.items() for index in indices_by_key[key]}
    except (KeyError, TypeError) as error:
        raise XPropsError(
            f"{index_file} is not an MCD index. It requires the lists {format_list(MCD_KEYS.values())}."
        ) from error
    if not split_by_index.keys() <= set(range(len(commands))):
        raise XPropsError(
            f"{index_file} lists lines that {tasks_file} lacks. Use the published tasks.txt, of 20,910 lines."
        )
    return [(split_by_index.get(index), command) for index, command in enumerate(commands)]
