"""Speakers and speech in `Speaker: line` transcripts and XML plays, without stage directions."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from datamodules.readers import files
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from xprops.errors import XPropsError
from xprops.records import Text

SAMPLE_LINE_COUNT = 500
MAX_NAME_WORDS = 5
CREDIT_LABELS = ("story", "teleplay", "written by", "like this")
SECTION_LABELS = frozenset(
    [
        "note",
        "tip",
        "update",
        "edit",
        "warning",
        "example",
        "summary",
        "overview",
        "conclusion",
        "background",
        "source",
        "sources",
        "pros",
        "cons",
        "problem",
        "solution",
        "ingredients",
        "method",
        "directions",
        "instructions",
        "steps",
        "goal",
        "result",
        "results",
        "verse",
        "chorus",
    ]
)

# A bracketed timestamp may precede the label. The colons in "http://" and "10:30" do not end a label.
_LABEL = re.compile(
    r"(?:\[[\d:.]+\] )?"
    r"(?P<speaker>\w[^:：()\[\]!?\"“]{0,50}(?:[(\[][^()\[\]]{0,400}[)\]] ?){0,2})[:：](?!//|(?<=\d:)\d)(?P<speech>.*)"
)
_SCENE = re.compile(r"scene(?: \w+)?", re.IGNORECASE)
_TIME_OFFSET = re.compile(r"\[[\d:.]+\] ")
# Chinese narration introduces speech with a verb and a colon. Unlike a name, a clause also has particles or commas.
_CHINESE_CLAUSE = re.compile(r"[说說道问問答喊叫曰想骂罵嚷]$|[，。着著了]")
_HAN = re.compile(r"[\u4e00-\u9fff]")
_LEFT_QUOTES = tuple("\"'“‘«„「『—")


def is_transcript(lines: Sequence[str]) -> bool:
    """Return whether most lines start with a speaker label."""
    sample_lines = [normalize_line(line) for line in lines[:SAMPLE_LINE_COUNT] if line.strip()]
    label_count = sum(split_label(line) is not None for line in sample_lines)
    sentence_start_count = sum(not line[:1].islower() for line in sample_lines)
    return label_count > 1 and 2 * label_count >= sentence_start_count and 4 * label_count > len(sample_lines)


def has_time_offset(line: str) -> bool:
    return _TIME_OFFSET.match(line) is not None


def is_section_label(label: str) -> bool:
    """Return whether `label` is a section title. Uppercase labels, such as CHORUS, are treated as speakers."""
    return label.casefold() in SECTION_LABELS and not label.isupper()


def has_dialogue(speakers: Sequence[str]) -> bool:
    """Return whether at least two `speakers` recur, and recurring speakers have most of the turns."""
    turn_counts = [count for name, count in Counter(speakers).items() if count > 1 and not is_section_label(name)]
    return len(turn_counts) > 1 and 2 * sum(turn_counts) > len(speakers)


def is_narration(lines: Sequence[str]) -> bool:
    """Return whether most apparent labels are clauses that introduce speech, as in: She said: "Go"."""
    labels = [label for label in map(split_label, lines) if label]
    clause_count = 0
    for label, speech in labels:
        words = remove_stage_directions(label).split()
        is_clause = len(words) > 1 and words[-1].islower() and speech.startswith(_LEFT_QUOTES)
        clause_count += is_clause or _CHINESE_CLAUSE.search(label) is not None
    # A Chinese clause has no spaces and can match as a name, so also check for unlabeled lines between quotations.
    quoted_count = sum(_HAN.search(label) is not None and speech.startswith(_LEFT_QUOTES) for label, speech in labels)
    narration_count = sum(bool(remove_stage_directions(line)) for line in lines) - len(labels)
    if 2 * quoted_count > len(labels) and 10 * narration_count > len(labels):
        return True
    return 2 * clause_count > len(labels)


def parse_transcript(lines: Sequence[str]) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each turn."""
    return (parse_turn(speaker, " ".join(speech)) for speaker, speech in split_turns(lines))


def split_turns(lines: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Return each turn's label and lines. An unlabeled line continues a turn that ends mid-sentence."""
    turns: list[tuple[str, list[str]]] = []
    for line in filter(None, map(normalize_line, lines)):
        if label := split_label(line):
            turns.append((label[0], [label[1]]))
        elif turns and _is_continuation(turns[-1][1][-1], line):
            turns[-1][1].append(line)
        else:
            turns.append(("", [line]))
    return turns


def split_label(line: str) -> tuple[str, str] | None:
    """Return the speaker and the speech of a `Speaker: speech` line, or None if it has no label."""
    match = _LABEL.fullmatch(line)
    if match and len(remove_stage_directions(match["speaker"]).split()) <= MAX_NAME_WORDS:
        return match["speaker"], match["speech"].strip()
    return None


def _is_continuation(previous_line: str, line: str) -> bool:
    return not previous_line or previous_line.endswith((",", ";")) or line[0].islower()


def parse_turn(label: str, speech: str) -> Text | DroppedRecord:
    """Return the record for a turn, with stage directions removed from `label` and `speech`."""
    speaker, text = remove_stage_directions(label), remove_stage_directions(speech)
    if _SCENE.fullmatch(speaker):
        return DroppedRecord("scene heading")
    if speaker.casefold() in CREDIT_LABELS:
        return DroppedRecord("credits")
    if speech and not text:
        return DroppedRecord("stage direction")
    return Text(speaker, text) if speaker else DroppedRecord("no speaker")


def remove_stage_directions(line: str) -> str:
    """Remove text in parentheses or square brackets. An unmatched bracket, as in ":)", is preserved."""
    segments: list[str] = []
    bracket_indices: list[int] = []
    for segment in re.split(r"([()\[\]])", line):
        if segment in ("(", "["):
            bracket_indices.append(len(segments))
        if segment in (")", "]") and bracket_indices:
            del segments[bracket_indices.pop() :]
            segments.append("\0")
        else:
            segments.append(segment)
    # NUL marks a removed direction. Also remove the space before following punctuation, and an orphaned period.
    text = re.sub(r"(?:^|(?<=[.!?…])) ?\0\.(?!\.)| ?\0(?=[.,;:!?])", "", "".join(segments))
    return " ".join(text.replace("\0", " ").split())


def read_play_xml(path: Path, encoding: str | None) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each SPEECH of a play in Jon Bosak's markup."""
    try:
        speeches = list(ElementTree.fromstring("\n".join(files.read_lines(path, encoding))).iter("SPEECH"))
    except XPropsError:
        raise
    except (SyntaxError, ValueError) as error:
        raise XPropsError(f"{path} is not plain, well-formed XML: {error}. Correct it, or save it as text.") from error
    if not speeches:
        raise XPropsError(f"{path} has no SPEECH elements, so it is not a play. Save it as a table or as text.")
    for speech in speeches:
        speakers = [normalize_line(speaker.text or "") for speaker in speech.findall("SPEAKER")]
        if len(speakers) > 1:
            yield DroppedRecord("several speakers")
        else:
            yield Text("".join(speakers), normalize_line(" ".join(map(_extract_line_text, speech.findall("LINE")))))


def _extract_line_text(line: Element) -> str:
    for stage_direction in line.findall("STAGEDIR"):
        stage_direction.text = " "
    return "".join(line.itertext())
