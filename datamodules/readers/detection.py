"""Layout detection for plain text. If two layouts match and yield different authors, `data.format` is required."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from datamodules.readers import blocks, chats, spreadsheets, transcripts
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from xprops.errors import XPropsError, format_list

SAMPLE_LINE_COUNT = 500
MIN_LABEL_COUNT = 10

# A bullet or a timestamp may precede the speaker name: "<Ann> Hi", "[Ann] Hi", "- Ann: Hi", "Ann - Hi".
_UNKNOWN_LABEL = re.compile(
    r"(?:[-*•>]+ |.{0,40}\d:\d\d(?: ?[AaPp][Mm])?\W{1,4}?)?"
    r"(?:[<\[【*]+(?P<enclosed>[^\W\d][\w .'-]{1,30})[>\]】*:]"
    r"|(?P<plain>[^\W\d][\w.'-]*(?: [\w.'-]+){0,2})(?: ?[:>]| [-–—|]) )"
)


def has_table_header(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Return whether `lines` have a header with some of `columns`, as in a TSV or CSV file saved as .txt."""
    first_lines = lines[: spreadsheets.MAX_HEADER_SEARCH_ROWS]
    if any(
        spreadsheets.count_expected_columns(line.split("\t"), columns) for line in first_lines if "\t" in line.strip()
    ):
        return True
    fields = re.split(r"[,;|]", next((line for line in first_lines if line.strip()), "").replace('"', ""))
    is_header = len(fields) > 1 and all(re.fullmatch(r" ?\w*", field) for field in fields)
    return is_header and spreadsheets.count_expected_columns(fields, columns) > 0


def has_speakers(lines: Sequence[str]) -> bool:
    """Return whether `lines` have recurring speakers. Section labels such as "Note:" do not count."""
    labels = [transcripts.split_label(normalize_line(line)) for line in lines[:SAMPLE_LINE_COUNT]]
    speakers = [transcripts.remove_stage_directions(label[0]) for label in labels if label]
    return transcripts.has_dialogue(speakers) or blocks.is_block_transcript(lines) or bool(chats.detect_layout(lines))


def detect_dialogue(lines: Sequence[str], path: Path) -> Literal["chat", "blocks", "transcript"] | None:
    """Return the layout of a text that names its speakers, or None if it is by one author."""
    sample_lines = [normalize_line(line) for line in lines[:SAMPLE_LINE_COUNT] if line.strip()]
    is_transcript = transcripts.is_transcript(lines)
    has_offsets = is_transcript and 2 * sum(map(transcripts.has_time_offset, sample_lines)) >= len(sample_lines)
    if not has_offsets and chats.detect_layout(lines):
        return "chat"
    if transcripts.is_narration(sample_lines):
        return None
    if blocks.is_block_transcript(lines):
        return "blocks"
    speakers = [label[0] for label in map(transcripts.split_label, sample_lines) if label]
    if 2 * sum(map(transcripts.is_section_label, speakers)) > len(speakers):
        return None
    if is_transcript:
        _validate_transcript(lines, speakers, path)
        return "transcript"
    speaker_names = [speaker for speaker in speakers if speaker[-1:].isalnum() and not speaker.split()[-1].islower()]
    if 8 * len(speaker_names) >= len(sample_lines) and transcripts.has_dialogue(speaker_names):
        raise XPropsError(
            f"{path} has speaker labels ({format_list(dict.fromkeys(speaker_names), 3)}) on a minority of its"
            " lines. Pass --data.format=blocks if each turn extends to the next label, or --data.format=prose or"
            " --data.format=lines if it has one author."
        )
    _validate_no_unknown_labels(sample_lines, path)
    return None


def _validate_no_unknown_labels(sample_lines: Sequence[str], path: Path) -> None:
    """Raise `XPropsError` if most lines start with a few recurring names in an unsupported layout."""
    matches = [_UNKNOWN_LABEL.match(line) for line in sample_lines]
    speaker_names = [match["enclosed"] or match["plain"] for match in matches if match]
    if (
        2 * len(speaker_names) > len(sample_lines)
        and 2 * len(set(speaker_names)) <= len(speaker_names)
        and transcripts.has_dialogue(speaker_names)
    ):
        raise XPropsError(
            f"The lines of {path} seem to name speakers ({format_list(dict.fromkeys(speaker_names), 3)}) in an"
            " unsupported layout. Write each as 'Speaker: text', or pass --data.format=lines if it has one author."
        )


def _validate_transcript(lines: Sequence[str], speakers: Sequence[str], path: Path) -> None:
    if len(speakers) >= MIN_LABEL_COUNT and len(set(speakers)) > 0.9 * len(speakers):
        raise XPropsError(
            f"{path} has a label on most lines ({format_list(speakers, 3)}), but few labels recur. Pass"
            " --data.format=lines if it has one author, or --data.format=transcript if they are speakers."
        )
    turns = transcripts.split_turns(lines)
    turn_lengths = [(sum(map(len, speech)), speaker) for speaker, speech in turns]
    unlabeled_length = sum(length for length, speaker in turn_lengths if not speaker)
    if 2 * unlabeled_length > sum(length for length, _ in turn_lengths):
        raise XPropsError(
            f"Most of the text in {path} is on lines with no speaker label. Pass --data.format=blocks if each turn"
            " extends to the next label, --data.format=transcript to drop those lines, or --data.format=prose if it has"
            " one author."
        )


def validate_heading_count(paragraphs: Sequence[str | DroppedRecord], path: Path) -> None:
    """Raise `XPropsError` if most `paragraphs` are headings, which suggests short posts misdetected as prose."""
    heading_count = paragraphs.count(DroppedRecord("heading"))
    body_length = sum(len(paragraph) for paragraph in paragraphs if isinstance(paragraph, str))
    # Also compare lengths, at 100 characters per heading, to accept a title page before a few long paragraphs.
    if 2 * heading_count > len(paragraphs) and 100 * heading_count > body_length and heading_count >= MIN_LABEL_COUNT:
        raise XPropsError(
            f"{heading_count:,} of the {len(paragraphs):,} paragraphs in {path} look like headings. Pass"
            " --data.format=lines to keep each line as a text, or --data.format=prose to drop them."
        )
