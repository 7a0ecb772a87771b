"""Detection of unsupported file formats, so that the error names the format and the file is not read as text."""

import re
from collections.abc import Iterable
from pathlib import Path

from datamodules.readers import files
from xprops.errors import XPropsError

_SAVE_AS_TEXT = "Save it as .txt, .md or .docx."
_SAVE_AS_TABLE = "Save it as .csv or .xlsx."
_EXTRACT = "Extract it, and pass the directory with --data.path."
_EXCLUDE = "Exclude it from --data.path."

# Each entry: the format's name, the remedy, its suffixes, and a pattern for its first bytes.
_FORMATS = (
    ("a PDF document", _SAVE_AS_TEXT, ".pdf", rb"%PDF-"),
    ("an RTF document", _SAVE_AS_TEXT, ".rtf", rb"\{\\rtf"),
    ("an HTML page", _SAVE_AS_TEXT, ".html .htm .xhtml .mht .mhtml", rb"(?i)\s*<(?:!doctype html|html)"),
    ("a legacy Microsoft Office file", "Save it as .docx or .xlsx.", ".doc .xls .ppt", rb"\xd0\xcf\x11\xe0"),
    ("an OpenDocument text", _SAVE_AS_TEXT, ".odt", None),
    ("an Apple Pages document", _SAVE_AS_TEXT, ".pages", None),
    ("an EPUB or Kindle book", _SAVE_AS_TEXT, ".epub .mobi .azw3", None),
    ("a presentation", _SAVE_AS_TEXT, ".pptx .odp", None),
    ("a LaTeX document", _SAVE_AS_TEXT, ".tex", None),
    ("a Jupyter notebook", _SAVE_AS_TEXT, ".ipynb", None),
    ("an Outlook file", "Export it as .eml or .mbox.", ".msg .pst .ost .olm", None),
    ("a SubStation Alpha subtitle file", "Convert it to .srt or .vtt.", ".ass .ssa", rb"\[Script Info\]"),
    ("an OpenDocument, Numbers or binary Excel spreadsheet", _SAVE_AS_TABLE, ".ods .numbers .xlsb .xlsm", None),
    ("an SQLite database", _SAVE_AS_TABLE, ".sqlite .sqlite3 .db", rb"SQLite format 3\0"),
    ("an Arrow or pickle file", _SAVE_AS_TABLE, ".arrow .feather .pkl .pickle", None),
    ("a zip archive", _EXTRACT, ".zip", rb"PK\x03\x04"),
    ("a compressed or tar archive", _EXTRACT, ".tar .tgz .7z .rar .bz2 .xz .zst", rb"\x1f\x8b|\xfd7zXZ"),
    ("an image", _EXCLUDE, ".png .jpg .jpeg .gif .webp .heic .tiff .bmp .svg", rb"\x89PNG|\xff\xd8\xff|GIF8[79]a"),
    ("an audio or video file", _EXCLUDE, ".mp3 .m4a .wav .ogg .opus .flac .mp4 .mov .mkv .webm", None),
    ("JavaScript", "From an X archive, pass tweets.js or the archive directory.", ".js", None),
)


def is_unsupported_document(path: Path) -> bool:
    """Return whether the suffix of `path` names an unsupported document format, as opposed to media or an archive."""
    return any(
        files.get_format_suffix(path) in suffixes.split()
        for _, remedy, suffixes, _ in _FORMATS
        if remedy.startswith(("Save", "Export", "Convert"))
    )


def validate_record_lengths(path: Path, texts: Iterable[object]) -> None:
    """Enforce MAX_RECORD_CHARACTERS for a format that is not read line by line. Non-strings are ignored."""
    if any(isinstance(text, str) and len(text) > files.MAX_RECORD_CHARACTERS for text in texts):
        raise XPropsError(
            f"{path} has a paragraph or message over {files.MAX_RECORD_CHARACTERS:,} characters. Split it."
        )


def validate_suffix(path: Path) -> None:
    """Raise `XPropsError` if the suffix of `path` names an unsupported format."""
    for format_name, remedy, suffixes, _ in _FORMATS:
        if files.get_format_suffix(path) in suffixes.split():
            raise XPropsError(
                f"{path} is {format_name} ({files.get_format_suffix(path)}), which is not supported. {remedy}"
            )


def validate_signature(path: Path, content: bytes) -> None:
    """Raise `XPropsError` if `content` starts with the signature of an unsupported format, regardless of suffix."""
    for format_name, remedy, _, signature in _FORMATS:
        if signature and re.match(signature, content):
            raise XPropsError(f"{path} is {format_name}, which is not supported. {remedy}")
