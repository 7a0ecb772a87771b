"""Emails (.eml and mbox): each sender's text, without quotations and signatures, and the message that it answers."""

import codecs
import email.policy
import re
from collections.abc import Iterator
from email.message import EmailMessage
from itertools import groupby
from pathlib import Path

lazy import lxml.etree
lazy import lxml.html

from datamodules.readers import files, formats
from datamodules.readers.authors import AuthorRegistry
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from datamodules.readers.documents import Document, join_document
from xprops.errors import XPropsError
from xprops.records import Text

SUFFIXES = (".eml", ".mbox", ".mbx")

# The `mailbox` module opens its file for writing, and cannot read a compressed file.
_MBOX_SEPARATOR = re.compile(rb"^From \S+ +\w{3},? .*\d:\d\d.*\n", re.MULTILINE)
# Inside a file that is known to be an mbox, a separator may lack its date.
_MBOX_BOUNDARY = re.compile(_MBOX_SEPARATOR.pattern + rb"|(?:\A|(?<=\n\n))From .*\n(?=[\w-]+:)", re.MULTILINE)
_ESCAPED_FROM = re.compile(rb"^>(>*From )", re.MULTILINE)
_HEADER_BLOCK = re.compile(rb"(?:[\w-]+:.*\n(?:[ \t]+\S.*\n)*)+")
_SENDER_HEADER = re.compile(rb"^From:", re.MULTILINE | re.IGNORECASE)
_OTHER_HEADER = re.compile(rb"^(?:Subject|Date|To|Message-ID):", re.MULTILINE | re.IGNORECASE)

# Matches the header of a quoted message that the mail client did not prefix with ">".
_QUOTED_MESSAGE_HEADER = re.compile(
    r"^[ \t]*(?:-{2,} ?[^\n-]*(?:message|nachricht|mensaje|mensagem|messaggio|bericht|forwarded|сообщение|邮件)"
    r"[^\n]*-{2,}[ \t]*$|Begin forwarded message:"
    r"|On [^\n]*\d[^\n]*\n?[^\n]*wrote:[ \t]*$(?!\s*>)"
    r"|(?:_{10,}\s+)?\*?(?:From|Von|De|Da|Van|Från|Fra|Od|От|发件人|差出人) ?[:：].*\n"
    r"(?:[^\n:：]{1,20}[:：].*(?:\n|$)){2})",
    re.MULTILINE | re.IGNORECASE,
)
_LEADING_HEADERS = re.compile(r"\A\s*(?:[^\n:：]{1,20}[:：].*\n)*")
_REPLY_SUBJECT = re.compile(r"\s*(?:re|aw|sv|antw|odp|回复) ?[:：]", re.IGNORECASE)
_FORWARD_SUBJECT = re.compile(r"\s*(?:fwd?|wg|tr|rv|转发) ?[:：]", re.IGNORECASE)
_SIGNATURE = re.compile(r"^(?:-- ?|Sent from my [\w ]{1,30}|Get Outlook for .{1,60})$", re.MULTILINE)
# "On 3 May 2024, Ann <ann@example.org> wrote:" in any language has an address or a time, and ends with a colon.
_ATTRIBUTION = re.compile(r"(?:\S@\S|\d:\d\d|\b20\d\d\b.*\b(?:wrote|schrieb|écrit|escribió)).*[:：]$|\bwrote:$")
_HTML_QUOTES = (
    "//blockquote | //*[contains(@class, 'gmail_quote') or contains(@class, 'yahoo_quoted')"
    " or contains(@class, 'moz-cite-prefix')]"
)
_HTML_EXCLUDED_ELEMENTS = (
    "//head | //style | //script | //*[contains(@class, '_signature') or contains(@class, 'moz-signature')]"
)
_HTML_PARAGRAPHS = ("p", "li", "tr", "h1", "h2", "h3", "h4", "h5", "h6")


def is_email(content: bytes) -> bool:
    """Return whether `content` starts with an mbox separator, or with headers that include a sender."""
    headers = _HEADER_BLOCK.match(content[:100_000])
    if headers and _SENDER_HEADER.search(headers[0]) and _OTHER_HEADER.search(headers[0]):
        return True
    return _MBOX_SEPARATOR.match(content) is not None


def read_emails(path: Path, encoding: str | None, registry: AuthorRegistry) -> Iterator[Document]:
    """Yield a document for each message in an .eml or mbox file.

    Args:
        path: The file to read.
        encoding: Overrides the charset that each message declares.
        registry: Maps each sender's address to an author name.
    """
    content = files.read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip()
    content = b"\n".join(content.splitlines()) + b"\n"
    raw_messages = [content]
    if _MBOX_BOUNDARY.match(content):
        raw_messages = [_ESCAPED_FROM.sub(rb"\1", raw_message) for raw_message in _MBOX_BOUNDARY.split(content)[1:]]
    decode_errors = []
    for raw_message in raw_messages:
        message = email.message_from_bytes(raw_message, policy=email.policy.default)
        if not message.keys() and len(raw_messages) == 1:
            raise XPropsError(
                f"{path} has no email headers. Export it again, or rename it to .txt if it is plain text."
            )
        try:
            body = _decode_body(message, encoding)
        except (UnicodeError, LookupError) as error:
            decode_errors.append(error)
            body = DroppedRecord("undecodable email")
        if isinstance(body, DroppedRecord):
            yield Document(_get_sender(message, registry), [body])
            continue
        paragraphs = _parse_paragraphs(body) or [DroppedRecord("empty")]
        formats.validate_record_lengths(path, paragraphs)
        prompt = _parse_quoted_message(body) if _is_reply(message) else None
        yield Document(_get_sender(message, registry), paragraphs, prompt=prompt)
    if 2 * len(decode_errors) > len(raw_messages):
        raise XPropsError(
            f"Cannot decode the email in {path}: {decode_errors[0]}. Pass its encoding with --data.encoding."
        )


def _get_sender(message: EmailMessage, registry: AuthorRegistry) -> str:
    addresses = getattr(message["From"], "addresses", ())
    if not addresses:
        return ""
    # An unquoted comma, as in `Moss, Ida <ida@example.org>`, makes the surname an address with no domain.
    sender = next((address for address in addresses if address.domain), addresses[0])
    # The parser leaves raw UTF-8 in a header as surrogate escapes.
    display_name = (sender.display_name or sender.username).encode(errors="surrogateescape").decode(errors="replace")
    return registry.get_name(sender.addr_spec.casefold(), normalize_line(display_name))


def _decode_body(message: EmailMessage, encoding: str | None) -> str | DroppedRecord:
    body = message.get_body(("plain", "html"))
    if body is None:
        return DroppedRecord("attachment")
    payload = body.get_payload(decode=True)
    assert isinstance(payload, bytes)
    text = payload.decode(encoding or body.get_content_charset("utf-8"))
    text = "\n".join(files.split_lines(text))
    return _render_html(text) if body.get_content_subtype() == "html" else text


def _is_reply(message: EmailMessage) -> bool:
    subject = str(message["Subject"] or "")
    return not _FORWARD_SUBJECT.match(subject) and bool("In-Reply-To" in message or _REPLY_SUBJECT.match(subject))


def _parse_quoted_message(body: str) -> str | None:
    """Return the message that `body` quotes, without nested quotations and signature."""
    header = _QUOTED_MESSAGE_HEADER.search(body)
    lines_before_header = [line.strip() for line in body[: header.start() if header else None].split("\n")]
    quoted_text = "\n".join(line[1:].strip() if line.startswith(">") else "" for line in lines_before_header)
    if header and not quoted_text.strip():
        quoted_text = _LEADING_HEADERS.sub("", body[header.end() :])
    records = join_document(Document(None, _parse_paragraphs(quoted_text)), "")
    return next((record.text for record in records if isinstance(record, Text)), None)


def _parse_paragraphs(text: str) -> list[str | DroppedRecord]:
    trailers: list[DroppedRecord] = []
    for pattern, reason in ((_QUOTED_MESSAGE_HEADER, "quotation"), (_SIGNATURE, "signature")):
        if match := pattern.search(text):
            text = text[: match.start()]
            trailers.insert(0, DroppedRecord(reason))
    paragraphs: list[str | DroppedRecord] = []
    lines = [line.strip() for line in text.split("\n")]
    for (has_text, is_quoted), group in groupby(lines, key=lambda line: (bool(line), line.startswith(">"))):
        if is_quoted:
            if paragraphs and isinstance(paragraphs[-1], str):
                paragraphs[-1] = _remove_attribution(paragraphs[-1])
            paragraphs.append(DroppedRecord("quotation"))
        elif has_text:
            paragraphs.append("\n".join(group))
    return [*filter(None, paragraphs), *trailers]


def _remove_attribution(paragraph: str) -> str:
    """Remove the line that introduces a quotation from the end of `paragraph`. It may span two lines."""
    lines = paragraph.split("\n")
    is_wrapped = len(lines) > 1 and re.search(r"\d:\d\d|\b20\d\d\b", lines[-2]) and not re.search(r"\d:\d\d", lines[-1])
    line_count = 2 if is_wrapped else 1
    last_lines = " ".join(lines[-line_count:])
    return "\n".join(lines[:-line_count]) if _ATTRIBUTION.search(last_lines[-400:]) else paragraph


def _render_html(html_source: str) -> str:
    """Convert an HTML body to the equivalent plain body, in which a quotation is a line that starts with ">"."""
    try:
        root = lxml.html.document_fromstring(html_source.encode(), lxml.html.HTMLParser(encoding="utf-8"))
    except lxml.etree.ParserError:  # no element and no text
        return ""
    for element in root.iter():
        element.text = re.sub(r"\s+", " ", element.text or "")
        element.tail = re.sub(r"\s+", " ", element.tail or "")
    for element in root.xpath(_HTML_EXCLUDED_ELEMENTS):
        element.clear(keep_tail=True)
    for element in root.iter("br", "div", "td", *_HTML_PARAGRAPHS):
        separator = {"br": "\n", "div": "\n\n", "td": " "}.get(element.tag, "\n\n")
        element.tail = separator + (element.tail or "")
        if element.tag != "br":
            element.text = separator + (element.text or "")
    for element in reversed(root.xpath(_HTML_QUOTES)):  # innermost first
        lines = [line.strip() for line in element.text_content().split("\n")]
        if element.tag == "blockquote":
            lines = [f"> {line}" for line in lines]
        element.clear(keep_tail=True)
        element.text = "\n".join(["", ">", *(line for line in lines if line.startswith(">")), ""])
    return re.sub(r"(?m)^ +", "", root.text_content())
