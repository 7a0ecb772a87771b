"""Transcripts in which a turn spans several lines, up to the next speaker label."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from datamodules.readers import transcripts
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from xprops.records import Text

SAMPLE_LINE_COUNT = 2000
MAX_SHORT_SCENE_TURNS = 8

# Plays and screenplays write a name in uppercase, with no colon: "HAMLET." or "ANN (V.O.)".
_UPPERCASE_LABEL = re.compile(r"(?P<speaker>[^\W\d][\w .'’-]{1,40}?)\.?(?: ?\([^()]*\))?")
_BARE_NAME = re.compile(r"(?:[\w.'’-]+ ){0,2}[\w'’-]+")
_SCENE_HEADING = re.compile(
    r"(?:(?:INT|EXT)[./]|(?:ACT|SCENE|CHAPTER|BOOK|PART) |FADE |CUT TO).*|[IVXLC]+\.?|THE END\.?"
)


def is_block_transcript(lines: Sequence[str]) -> bool:
    """Return whether recurring speaker labels are on separate lines, or start multi-line blocks."""
    sample_lines = [normalize_line(line) for line in lines[:SAMPLE_LINE_COUNT]]
    line_count = sum(map(bool, sample_lines))
    block_starts = _find_block_starts(sample_lines)
    labels = _find_labels(sample_lines)
    speakers = [speaker for speaker, _ in labels.values()]
    labeled_block_count = sum(index in labels for index in block_starts)
    has_recurring_speakers = 4 * len(set(speakers)) <= 3 * len(speakers)
    is_short_scene = labeled_block_count == len(block_starts) < MAX_SHORT_SCENE_TURNS and all(
        sample_lines[index].isupper() and sample_lines[index].endswith(":") for index in labels
    )
    if (
        len(set(speakers)) < 2
        or not (has_recurring_speakers or is_short_scene)
        or transcripts.is_narration(sample_lines)
    ):
        return False
    if _has_standalone_labels(labels):
        is_dense = 3 * labeled_block_count >= len(block_starts) and 30 * len(labels) >= line_count
        return is_dense or 8 * len(labels) >= line_count
    # If at least 80% of blocks start with a label and 80% of labels start a block, each block is one turn.
    return line_count > len(labels) and labeled_block_count >= 0.8 * max(len(block_starts), len(labels))


def parse_blocks(lines: Sequence[str]) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each turn."""
    lines = [normalize_line(line) for line in lines]
    labels = _find_labels(lines)
    turns: list[tuple[str, list[str]]] = []
    # In a script, a paragraph after a speech describes the action. In an interview, it continues the answer.
    is_script = 2 * sum(not transcripts.split_label(lines[index]) for index in labels) > len(labels)
    for index, line in enumerate(lines):
        if index in labels:
            turns.append((labels[index][0], [labels[index][1]]))
        elif _SCENE_HEADING.fullmatch(line):
            turns.append(("Scene", [line]))
        elif line and (not turns or (is_script and not lines[index - 1] and any(turns[-1][1]))):
            turns.append(("", [line]))
        elif line:
            turns[-1][1].append(line)
    return (transcripts.parse_turn(speaker, " ".join(speech).strip()) for speaker, speech in turns)


def _find_block_starts(lines: Sequence[str]) -> list[int]:
    """Return the indices of the non-blank lines that are first or follow a blank line."""
    return [index for index, (previous_line, line) in enumerate(pairwise(["", *lines])) if line and not previous_line]


def _has_standalone_labels(labels: dict[int, tuple[str, str]]) -> bool:
    return 2 * sum(not speech for _, speech in labels.values()) > len(labels)


def _find_labels(lines: Sequence[str]) -> dict[int, tuple[str, str]]:
    """Return the speaker and the text after the label, by line index, for each line that starts a turn."""
    if labels := _find_bare_names(lines):
        return labels
    candidate_labels = {}
    for index, line in enumerate(lines):
        if not line or _SCENE_HEADING.fullmatch(line):
            continue
        has_next_line = index + 1 < len(lines) and bool(lines[index + 1])
        if label := transcripts.split_label(line):
            candidate_labels[index] = label
        elif has_next_line and (match := _UPPERCASE_LABEL.fullmatch(line)) and match["speaker"].isupper():
            candidate_labels[index] = (match["speaker"], "")
    # A line of a speech may contain a colon too ("Then mark my words:"). Where blank lines separate the turns, only a
    # block's first line is a label.
    block_labels = {index: label for index, label in candidate_labels.items() if index == 0 or not lines[index - 1]}
    if len(block_labels) > 1 and 4 * len(block_labels) > len(candidate_labels):
        speakers = {speaker for speaker, _ in block_labels.values()}
        candidate_labels = {index: label for index, label in candidate_labels.items() if label[0] in speakers}
    return {index: label for index, label in candidate_labels.items() if is_speaker_name(label[0])}


def _find_bare_names(lines: Sequence[str]) -> dict[int, tuple[str, str]]:
    """Return the labels of a transcript in which nearly every block starts with a recurring name and no colon."""
    block_starts = _find_block_starts(lines)
    name_by_index = {
        index: lines[index]
        for index in block_starts
        if _BARE_NAME.fullmatch(lines[index]) and lines[index].istitle() and any(lines[index + 1 : index + 2])
    }
    if len(name_by_index) < 0.8 * len(block_starts) or not transcripts.has_dialogue(list(name_by_index.values())):
        return {}
    return {index: (name, "") for index, name in name_by_index.items()}


def is_speaker_name(label: str) -> bool:
    """Return whether `label` is a name and not a clause: two words at most, or a last word that is not lowercase."""
    words = transcripts.remove_stage_directions(label).split()
    return bool(words) and not transcripts.is_section_label(label) and (len(words) <= 2 or not words[-1].islower())
