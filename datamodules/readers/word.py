"""Word documents (.docx)."""

import zipfile
import zlib
from io import BytesIO
from pathlib import Path

lazy import docx

from datamodules.readers import files, formats
from datamodules.readers.cleaning import DroppedRecord
from datamodules.readers.documents import Document, Heading
from xprops.errors import XPropsError

_HEADING_STYLES = ("heading", "title", "subtitle", "toc", "caption")
_BLOCKS = ".//*[self::w:p or self::w:tbl][not(ancestor::w:tbl or ancestor::w:p)]"
# python-docx's Paragraph.text omits the runs in tracked insertions, content controls and smart tags.
_ACCEPTED_RUNS = ".//w:r[not(ancestor::w:del or ancestor::w:moveFrom or ancestor::w:txbxContent)]"


def read_docx(path: Path) -> Document:
    """Return the body of a Word document, with tracked changes accepted."""
    content = BytesIO(files.read_bytes(path))
    try:
        files.validate_size(path, sum(member.file_size for member in zipfile.ZipFile(content).infolist()))
        document = docx.Document(content)
    except XPropsError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError) as error:
        raise XPropsError(
            f"{path} is not a valid Word (docx) document ({files.summarize_error(error)}). Save it again,"
            " or as plain text."
        ) from error
    heading_levels = {
        style.style_id: int(style.name[-1]) if style.name[-1].isdecimal() else 0
        for style in document.styles
        if (style.name or "").lower().startswith(_HEADING_STYLES)
    }
    headings = {}
    paragraphs: list[str | DroppedRecord] = []
    for block in document.element.body.xpath(_BLOCKS):
        if block.tag.endswith("}tbl"):
            paragraphs.append(DroppedRecord("table"))
        elif text := "".join(run.text for run in block.xpath(_ACCEPTED_RUNS)).strip():
            if block.style in heading_levels:
                headings[len(paragraphs)] = Heading(heading_levels[block.style], text)
                paragraphs.append(DroppedRecord("heading"))
            else:
                paragraphs.append(text)
    formats.validate_record_lengths(path, paragraphs)
    return Document(None, paragraphs, headings)
