"""Chat logs in text files, where each message starts with a timestamp: WhatsApp, Discord, IRC, Zoom and others.

Timestamps are matched by pattern and never parsed, so the order of day and month does not matter.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from datamodules.readers.cleaning import DroppedRecord, normalize_line, normalize_spacing
from xprops.errors import XPropsError
from xprops.records import Text

SAMPLE_LINE_COUNT = 2000
MAX_PREAMBLE_LINES = 10
MAX_NAME_WORDS = 8

# The speaker and the remaining text of a message's first line. The speaker is empty in a system message.
type Header = tuple[str, str]
type HeaderParser = Callable[[str], Header | None]

_DIRECTION_MARKS = re.compile("[\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069]")
_DATE = (
    r"(?:[^\W\d]{2,9}\.?, |(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\w* )?"
    r"(?:\d{1,4} ?[./年년-] ?\d{1,2} ?[./月월-] ?\d{1,4}[.日일]?|\d{1,2}/\d{1,2}"
    r"|\d{1,2}\.?[ -][^\W\d]{3,9}\.?[ -]\d{2,4}|[^\W\d]{3,9}\.? \d{1,2},? \d{4}"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) [ \d]?\d)"
)
_TIME = r"\d{1,2}(?:[:.：]| ?h ?)\d\d(?:[:.]\d\d)?(?:[.,]\d{1,6})?"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d)?(?:[.,]\d{1,6})?(?:\s?[AaPp]\.?[Mm]\b\.?)?(?:Z| ?[+-]\d\d:?\d\d| UTC| GMT)?"
_BRACKETED_TIME = rf"[\[(][^\[\]()]{{0,30}}?{_TIME}[^\[\]()]{{0,25}}[\])]"
# Android: words such as "klo", "오전" or "da manhã" can precede or follow the time.
_ANDROID_LINE = re.compile(rf"{_DATE}[^\d:]{{1,14}}{_TIME}[^\d:]{{0,16}}?\s[-–]\s")
_WHATSAPP_LINE = re.compile(rf"{_ANDROID_LINE.pattern}|\[{_DATE}[^\d:]{{1,14}}{_TIME}")
_LEADING_TIMESTAMP = re.compile(
    rf"{_BRACKETED_TIME}[ \t:-]*"
    rf"|{_ANDROID_LINE.pattern}"
    rf"|{_CLOCK}, {_DATE} [-–] "
    rf"|(?:{_DATE}(?:T|,?\s+(?:[오上下午][전후午前後] ?)?))?{_CLOCK}(?:[,:]|\s+[|–-])?\s+"
    rf"|\[{_DATE}\]\s+|{_DATE} [-–] |\d{{10}}(?:\d{{3}}|\.\d+)?\s+"
)
_INNER_TIMESTAMP = re.compile(
    rf"\[(?P<bracketed>[^\[\]]{{1,50}})\] {_BRACKETED_TIME}:? "
    rf"|(?P<speaker>[^\W\d][^:：\d]{{0,50}}?)(?:,| [-–—])? (?:{_DATE},? )?{_CLOCK}(?::| [-–—]) "
)
_WEEKDAY = re.compile(r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?")
_TRAILING_TIMESTAMP = re.compile(
    rf"(?P<speaker>\w[^:：\[\]()]{{0,50}}?)"
    rf"(?:,? +{_BRACKETED_TIME}|(?: [—–-] |[ \t]+)(?:{_DATE},? |\w+ at )?{_CLOCK})"
)
_SPEAKER_LABELS = (
    re.compile(r"<[ @+%~&]?(?P<speaker>[^<>]{1,40})>(?:\s|$)"),  # IRC
    re.compile(r"From\s+(?P<speaker>[^:]{1,60}?)(?:\s+[Tt]o\s+[^:]{1,60})?\s?:"),  # Zoom
    re.compile(r"(?P<speaker>[^\s:：*][^:：\t]{0,59}?)(?::(?:\s|$)|：|\t| \| )"),
)
_QUOTE = re.compile('["“”„«»]')

_ATTACHMENT = re.compile(
    r"<[^<>]*[^\W\d][^<>]*>|(?:image|video|audio|sticker|GIF|Contact card|.*\bdocument) omitted"
    r"|(?:(?:IMG|VID|AUD|PTT|STK|DOC)-\d{8}-WA\d+\S*|[^()]+\.(?:pdf|vcf|docx?|xlsx?|jpe?g|png|mp4|zip)) \([^()]+\)"
    r"|\w+: https://maps\.google\.com/\S+|null"
)
_SYSTEM_NOTICE = re.compile(
    r"(?:This message was deleted|You deleted this message|Missed (?:group )?(?:voice|video) call"
    r"|Messages and calls are end-to-end encrypted.*|Waiting for this message.*|live location shared|POLL:"
    r"|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|Se eliminó este mensaje"
    r"|Eliminaste este mensaje|Este mensaje fue eliminado|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Mensagem apagada|Est[ae] mensagem foi (?:apagada|eliminada)|Você apagou esta mensagem"
    r"|Questo messaggio è stato eliminato|Hai eliminato questo messaggio|Dit bericht is verwijderd"
    r"|Данное сообщение удалено|Вы удалили данное сообщение|Bu mesaj silindi|Pesan ini (?:telah )?dihapus"
    r"|Pinned a message|Joined the server|Started a call.*|Changed the channel (?:name|icon).*)\.?"
)
_EDIT_MARK = re.compile(
    r"\u200e<[^<>\n]+>$|<[^<>\n]*(?:edit[eóa]|bearbeitet|modifi|bewerkt|изменено|düzenlendi|diedit)[^<>\n]*>$"
)
# DiscordChatExporter writes these after a message's text, and a line of "=" around its header and footer.
_TRAILER = re.compile(r"\{(?:Attachments|Embed|Reactions|Stickers)\}|={20,}")


def detect_layout(lines: Sequence[str]) -> HeaderParser | None:
    """Return the parser for the message headers in `lines`, or None if they are not a chat log."""
    sample_lines = [normalize_spacing(line) for line in lines[:SAMPLE_LINE_COUNT] if line.strip()]
    for parse_header in (_parse_inline_header, _parse_speaker_first_header, _parse_standalone_header):
        headers = [parse_header(line) for line in sample_lines]
        parsed_headers = [header for header in headers if header]
        speakers = [speaker for speaker, _ in parsed_headers if speaker]
        is_sparse = 50 * len(parsed_headers) < len(sample_lines) or 10 * len(speakers) < len(parsed_headers)
        if is_sparse or not any(headers[:MAX_PREAMBLE_LINES]):
            continue
        # Require recurring speakers, to distinguish a chat log from diary entries with unique titles.
        has_recurring_speakers = 4 * len(set(speakers)) <= 3 * len(speakers)
        if parse_header is _parse_inline_header:
            is_short = len(speakers) < 10 and 2 * len(parsed_headers) > len(sample_lines)
            # A large WhatsApp group may have mostly system lines, and members who write once.
            is_whatsapp = len(set(speakers)) > 1 and _WHATSAPP_LINE.match(_DIRECTION_MARKS.sub("", sample_lines[0]))
            if is_whatsapp:
                return _parse_whatsapp_header
            if 2 * len(speakers) >= len(parsed_headers) and (has_recurring_speakers or is_short):
                return parse_header
        elif parse_header is _parse_speaker_first_header:
            if has_recurring_speakers and len(set(speakers)) > 1 and 3 * len(parsed_headers) >= len(sample_lines):
                return parse_header
        else:
            has_message_bodies = 2 * len(parsed_headers) <= len(sample_lines) + 1
            if (has_recurring_speakers or _TRAILER.match(sample_lines[0])) and has_message_bodies:
                return parse_header
    return None


def parse_messages(lines: Sequence[str], path: Path) -> Iterator[Text | DroppedRecord]:
    """Yield a text for each message. A line without a header continues the previous message."""
    parse_header = detect_layout(lines) or _parse_inline_header
    messages: list[tuple[str, list[str]]] = []
    for line in map(normalize_spacing, lines):
        if header := parse_header(line):
            messages.append((header[0], [header[1]]))
        elif messages:
            messages[-1][1].append(line)
        elif line.strip():
            messages.append(("", []))
    if not any(speaker for speaker, _ in messages):
        raise XPropsError(f"{path} has no line with a timestamp and a speaker. Pass --data.format=auto.")
    return (_build_record(speaker, body) for speaker, body in messages)


def _strip_timestamp(line: str) -> str | None:
    """Return `line` without its leading timestamp and direction marks, or None if it has no timestamp."""
    unmarked_line = _DIRECTION_MARKS.sub("", line).lstrip()
    timestamp = _LEADING_TIMESTAMP.match(unmarked_line)
    return unmarked_line[timestamp.end() :] if timestamp else None


def _parse_inline_header(line: str) -> Header | None:
    """Parse `TIMESTAMP Speaker: text`."""
    remainder = _strip_timestamp(line)
    if remainder is None:
        return None
    label = next(filter(None, (pattern.match(remainder) for pattern in _SPEAKER_LABELS)), None)
    if not label or not _is_name(label["speaker"]):
        # Treat a time without a speaker ("9:30 at the gate") as a continuation line, not as a system message.
        return None if re.match(rf"{_CLOCK}\s+(?![*=<>-]{{1,3}}[!\s])|{_DATE} [-–] ", line) else ("", remainder)
    speaker = normalize_line(label["speaker"]).removeprefix("~").strip()
    body = remainder[label.end() :].strip()
    # In every language, iOS puts U+200E before app-generated text.
    if "\u200e" in line and line.lstrip("\u200e").startswith("["):
        marked_body = line.partition(": ")[2]
        if line.startswith("\u200e") and "\u200e" in _EDIT_MARK.sub("", marked_body):
            caption = marked_body.partition("\u200e")[0].strip()
            is_file_name = re.search(r"\.\w{3,4}(?: •)?$", caption)
            return speaker, caption if caption and not is_file_name else "<attachment>"
        if marked_body.startswith("\u200e"):
            return "", body
        body = _DIRECTION_MARKS.sub("", _EDIT_MARK.sub("", marked_body.strip())) if marked_body else body
    return speaker, body


def _parse_whatsapp_header(line: str) -> Header | None:
    """Parse a header that has a date, so that a line such as "12:30 Lunch: pizza" stays in its message."""
    return _parse_inline_header(line) if _WHATSAPP_LINE.match(_DIRECTION_MARKS.sub("", line).lstrip()) else None


def _parse_speaker_first_header(line: str) -> Header | None:
    """Parse `Speaker TIMESTAMP: text`."""
    match = _INNER_TIMESTAMP.match(line)
    if not match:
        return None
    speaker = match["bracketed"] or match["speaker"]
    return (normalize_line(speaker), line[match.end() :]) if _is_proper_name(speaker) else None


def _is_proper_name(label: str) -> bool:
    """Return whether `label` is a name, and not the start of a sentence, such as "We met at" or "Monday"."""
    words = label.split()
    return _is_name(label) and not _WEEKDAY.fullmatch(label) and (len(words) == 1 or not words[-1].islower())


def _parse_standalone_header(line: str) -> Header | None:
    """Parse a line that has only a speaker and a timestamp, in either order."""
    line = line.strip()
    speaker = _strip_timestamp(line)
    if speaker is None and (match := _TRAILING_TIMESTAMP.fullmatch(line)):
        speaker = match["speaker"]
    # Discord's display names are free text, but follow a date in square brackets.
    is_valid_name = _is_name if line.startswith("[") else _is_proper_name
    if not speaker or not is_valid_name(speaker):
        return None
    return normalize_line(speaker).removesuffix(" (pinned)"), ""


def _is_name(label: str) -> bool:
    # An odd quote count means that the colon is quoted, as in: Ann changed the subject to "Trip: day 1".
    return 0 < len(label.split()) <= MAX_NAME_WORDS and len(_QUOTE.findall(label)) % 2 == 0


def _build_record(speaker: str, body: list[str]) -> Text | DroppedRecord:
    lines = [line.strip() for line in body if line.strip()]
    if not speaker or (lines and _SYSTEM_NOTICE.fullmatch(lines[0])):
        return DroppedRecord("system message")
    end_index = next((index for index, line in enumerate(lines) if _TRAILER.fullmatch(line)), len(lines))
    # The lines below a placeholder are the attachment's caption.
    start_index = 1 if lines and _ATTACHMENT.fullmatch(lines[0]) else 0
    text = normalize_line(_DIRECTION_MARKS.sub("", _EDIT_MARK.sub("", " ".join(lines[start_index:end_index]))))
    return DroppedRecord("attachment") if lines and not text else Text(speaker, text)
