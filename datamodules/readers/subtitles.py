"""Subtitles and meeting captions: WebVTT and SRT."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

lazy import webvtt
lazy import webvtt.errors

from datamodules.readers import files, transcripts
from datamodules.readers.cleaning import DroppedRecord, normalize_line, normalize_spacing
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.sentences import ends_sentence

SUFFIXES = (".vtt", ".srt")
# Automatic captions have no punctuation, so a length limit ends each text.
MAX_JOINED_LENGTH = 300

_TIMING = re.compile(r"\s*[\d:]+:\d\d[.,]\d+\s*-->\s*\d")
_SPEAKER_CHANGE = re.compile(r"^(?:[-–] ?|>> ?)(?=\D)")
_POSITION_TAG = re.compile(r"\{\\[^{}]*\}")


def is_subtitle_file(lines: Sequence[str]) -> bool:
    first_lines = [line for line in lines[:20] if line.strip()][:2]
    return any(line.startswith("WEBVTT") or _TIMING.match(line) for line in first_lines)


def parse_subtitles(
    lines: Sequence[str], path: Path, get_author: Callable[[], str], *, has_one_author: bool
) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each cue, joined to the same speaker's following cues until a sentence ends.

    Args:
        lines: The lines of the file.
        path: The file's path, for error messages.
        get_author: Returns the author to use if the file has no speaker names.
        has_one_author: Accept cues that mark a speaker change without a speaker name.
    """
    cue_lines = list(_iter_cue_lines(lines, path))
    labels = [transcripts.split_label(_SPEAKER_CHANGE.sub("", line)) for _, line in cue_lines]
    speakers = [label[0] for label in labels if label]
    uses_speaker_tags = any(tagged_speaker for tagged_speaker, _ in cue_lines)
    uses_labels = not uses_speaker_tags and (2 * len(speakers) >= len(labels) or transcripts.has_dialogue(speakers))
    has_speaker_names = uses_speaker_tags or uses_labels
    speaker_change_count = sum(_SPEAKER_CHANGE.match(line) is not None for _, line in cue_lines)
    if not has_speaker_names and not has_one_author and speaker_change_count > max(1, len(cue_lines) // 50):
        raise XPropsError(
            f"{path} has subtitles of several speakers, marked by '-' or '>>', but no speaker names. Pass"
            " --data.file_author=name to read them all as one author."
        )

    speaker = "" if has_speaker_names else get_author()
    turns: list[tuple[str, str]] = []
    for (tagged_speaker, line), label in zip(cue_lines, labels, strict=True):
        speech = _SPEAKER_CHANGE.sub("", line)
        if tagged_speaker:
            speaker = tagged_speaker
        elif uses_labels and label:
            speaker, speech = label
        elif has_speaker_names and speech != line:
            speaker = ""
        if turns and turns[-1][0] == speaker and _is_unfinished(turns[-1][1], speech):
            turns[-1] = (speaker, f"{turns[-1][1]} {speech}")
        else:
            turns.append((speaker, speech))
    return (transcripts.parse_turn(speaker, speech) for speaker, speech in turns)


def _is_unfinished(text: str, next_text: str) -> bool:
    return not ends_sentence(text) and not text.endswith("]") and len(text) + len(next_text) < MAX_JOINED_LENGTH


def _iter_cue_lines(lines: Sequence[str], path: Path) -> Iterator[tuple[str | None, str]]:
    """Yield the speaker in the WebVTT `<v>` tag, if any, and the text of each line of each cue."""
    source_lines = normalize_spacing("\n".join(lines)).strip().split("\n")
    is_vtt = source_lines[0].startswith("WEBVTT")
    try:
        captions = webvtt.from_buffer(source_lines, format="vtt" if is_vtt else "srt")
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise XPropsError(
            f"{path} is not valid WebVTT or SRT ({files.summarize_error(error)}). Export it again."
        ) from error
    if len(captions) < sum(_TIMING.match(line) is not None for line in source_lines):
        raise XPropsError(f"{path} has malformed WebVTT or SRT cues. Export it again.")
    previous_line = None
    for caption in captions.captions:
        for span in re.split(r"(?=<v[ .])", caption.raw_text):
            span_caption = webvtt.Caption()
            span_caption.raw_text = span.strip()
            for line in filter(None, map(normalize_line, _POSITION_TAG.sub("", span_caption.text).split("\n"))):
                # Scrolling captions repeat the last line of the previous cue.
                if (span_caption.voice, line) != previous_line:
                    yield span_caption.voice, line
                previous_line = (span_caption.voice, line)
