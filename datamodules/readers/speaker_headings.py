"""Transcripts in which a heading names the speaker of each turn, as in `## Ann`."""

import re
from collections.abc import Iterator, Sequence

from datamodules.readers import blocks, transcripts
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from datamodules.readers.documents import Document
from xprops.records import Text

_MARKDOWN_HEADING = re.compile(r"#{1,6} (.+)")
_TRAILING_COLON_OR_TIME = re.compile(r"(?:[:：]|,?(?: [-–—|·])? \d{1,2}:\d\d.{0,20})$")


def has_speaker_headings(lines: Sequence[str]) -> bool:
    """Return whether plain text has Markdown headings with recurring names."""
    speakers = [_parse_speaker(match[1]) for match in map(_MARKDOWN_HEADING.match, lines) if match]
    return transcripts.has_dialogue(list(filter(None, speakers)))


def find_speakers(document: Document) -> dict[int, str]:
    """Return the speakers by paragraph index, for the first heading level at which names recur; else an empty dict."""
    for level in sorted({heading.level for heading in document.headings.values()}):
        speakers = {
            index: speaker
            for index, heading in document.headings.items()
            if heading.level == level and (speaker := _parse_speaker(heading.text))
        }
        if transcripts.has_dialogue(list(speakers.values())):
            return speakers
    return {}


def parse_turns(document: Document, speakers: dict[int, str]) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each turn, which extends to the next heading of the same or a higher level.

    Args:
        document: The transcript.
        speakers: The non-empty result of `find_speakers`.
    """
    speaker_level = document.headings[min(speakers)].level
    turns: list[tuple[str, list[str]]] = [("", [])]
    for index, paragraph in enumerate(document.paragraphs):
        heading = document.headings.get(index)
        if heading and heading.level <= speaker_level:
            turns.append((speakers.get(index, ""), []))
            yield DroppedRecord("heading")
        elif isinstance(paragraph, DroppedRecord):
            yield paragraph
        else:
            turns[-1][1].append(paragraph)
    for speaker, speech in turns:
        if speech:
            yield transcripts.parse_turn(speaker, normalize_line(" ".join(speech)))


def _parse_speaker(heading: str) -> str | None:
    name = _TRAILING_COLON_OR_TIME.sub("", transcripts.remove_stage_directions(normalize_line(heading))).strip()
    is_short = len(name.split()) <= transcripts.MAX_NAME_WORDS
    return name if is_short and any(map(str.isalpha, name)) and blocks.is_speaker_name(name) else None
