"""Read a style corpus as texts with authors: select each file's reader, and count dropped records."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NoReturn

from datamodules.caching import dependencies
from datamodules.readers import (
    blocks,
    chat_exports,
    chats,
    detection,
    emails,
    files,
    formats,
    hub,
    markdown,
    prose,
    speaker_headings,
    subtitles,
    tables,
    transcripts,
    tweets,
    word,
)
from datamodules.readers.authors import AuthorRegistry, FileAuthor, PathAuthors
from datamodules.readers.cleaning import (
    TWITTER_URL,
    DroppedRecord,
    KeepLinks,
    collapse_whitespace,
    map_lines,
    normalize_line,
    remove_urls,
)
from datamodules.readers.documents import Document, join_document, split_document
from datamodules.readers.sotu import read_sotu_texts
from datamodules.readers.sources import InMemoryData, read_in_memory_tables
from xprops.errors import XPropsError, format_list
from xprops.records import Text
from xprops.sentences import split_sentences

Format = Literal["auto", "table", "chat", "transcript", "blocks", "prose", "lines"]

type Records = Iterable[Text | DroppedRecord]
# Called only if a file's content specifies no author, since it raises if the file name is ambiguous.
type AuthorGetter = Callable[[], str]

SUFFIXES = (*tables.SUFFIXES, ".txt", ".xml", ".docx", *markdown.SUFFIXES, *emails.SUFFIXES, *subtitles.SUFFIXES)
IGNORED_FILE_STEMS = ("readme", "license", "licence")
DIALOGUE_FORMATS = ("chat", "transcript", "blocks")

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"[^"\n]+"\s*:')


def read_texts(
    path: str | InMemoryData,
    *,
    format: Format = "auto",
    text_column: str | None = None,
    author_column: str | None = None,
    file_author: FileAuthor = "auto",
    header: Sequence[str] | None = None,
    encoding: str | None = None,
    keep_links: KeepLinks = False,
    prompt_column: str | None = None,
    multiline: bool = False,
) -> tuple[list[Text], Counter[str]]:
    """Read a file, directory, glob, hub dataset, "sotu:NAME,NAME" or in-memory data.

    `StyleDataModule` documents the options.

    Returns:
        The texts, and the number of records dropped for each reason.
    """
    reader = _TextCorpusReader(
        format, text_column, author_column, file_author, header, encoding, prompt_column, multiline
    )
    texts = []
    dropped_counts = Counter[str]()
    for record in reader.read_corpus(path):
        filtered_record = record if isinstance(record, DroppedRecord) else _filter_record(record, keep_links=keep_links)
        if isinstance(filtered_record, DroppedRecord):
            dropped_counts[filtered_record.reason] += 1
        else:
            texts.append(filtered_record)
    column_by_option = {"text_column": text_column, "author_column": author_column, "prompt_column": prompt_column}
    for option, column in column_by_option.items():
        if column and not reader.has_read_table:
            raise XPropsError(
                f"--data.{option}={column} applies to tables, and {path} has no table. Pass --data.{option}=null, or"
                " --data.format=table if it is delimited text."
            )
    return texts, dropped_counts


def _filter_record(record: Text, *, keep_links: KeepLinks) -> Text | DroppedRecord:
    if not record.text:
        return DroppedRecord("empty")
    if not record.author:
        return DroppedRecord("no author")
    if tweets.is_retweet(record.text):
        return DroppedRecord("retweet")
    text_without_urls = map_lines(remove_urls, record.text)
    if text_without_urls != record.text and not text_without_urls.strip(" \n.,;:()<>"):
        return DroppedRecord("bare link")
    if keep_links == "auto":
        keep_links = not TWITTER_URL.search(record.text)
    return record if keep_links or text_without_urls == record.text else replace(record, text=text_without_urls)


@dataclass
class _TextCorpusReader:
    format: Format
    text_column: str | None
    author_column: str | None
    file_author: FileAuthor
    header: Sequence[str] | None
    encoding: str | None
    prompt_column: str | None
    multiline: bool
    registry: AuthorRegistry = field(default_factory=AuthorRegistry)
    # The files whose path-derived author is shared with at least one other file.
    files_with_siblings: set[Path] = field(default_factory=set)
    has_read_table: bool = False

    @property
    def expected_columns(self) -> list[str]:
        named_columns = filter(None, (self.text_column, self.author_column, self.prompt_column))
        return [*named_columns, *tweets.TEXT_COLUMNS, *tweets.AUTHOR_COLUMNS]

    @cached_property
    def export_reader(self) -> chat_exports.ChatExportReader:
        return chat_exports.ChatExportReader(self.encoding, self.registry)

    def read_corpus(self, path: str | InMemoryData) -> Iterator[Text | DroppedRecord]:
        if isinstance(path, InMemoryData):
            for table in read_in_memory_tables(path).values():
                yield from self.parse_table(table, partial(_raise_no_author_column, table))
            return
        scheme, _, presidents = path.partition(":")
        if scheme == "sotu":
            yield from read_sotu_texts(presidents.split(",") if presidents else None, multiline=self.multiline)
            return
        if hub.is_hub_name(path):
            for table in hub.read_hub_dataset(path).values():
                yield from self.parse_table(table, lambda: path.partition("/")[2])
            return
        paths = files.find_files(path)
        root = Path(os.path.commonpath([file.absolute().parent for file in paths]))
        directory = Path(os.path.expanduser(path))  # noqa: PTH111
        if dependencies.get_path_type(str(directory)) == "directory":
            root = directory.absolute()
            paths = _select_corpus_files(directory, paths)
        path_authors = PathAuthors(root, self.file_author)
        if self.multiline:
            self.files_with_siblings = path_authors.find_files_with_siblings(paths)
        for file in paths:
            yield from self.read_file(file, partial(path_authors.get_author, file))
        if self.multiline and self.file_author == "auto":
            path_authors.validate_file_names_are_authors(self.files_with_siblings)

    def read_file(self, path: Path, get_author: AuthorGetter) -> Records:
        """Select the reader by the suffix of `path`, and then by its first bytes."""
        suffix = files.get_format_suffix(path)
        if tweets.is_archive(path):
            return self.read_table(path, get_author)
        formats.validate_suffix(path)
        if suffix == ".xml":
            return transcripts.read_play_xml(path, self.encoding)
        if suffix == ".docx":
            return self.parse_document(word.read_docx(path), path, get_author)
        if (
            suffix == ".json"
            and self.format in ("auto", "chat", "prose")
            and not (self.text_column or self.author_column)
        ):
            messages = self.export_reader.read_messages(path)
            if messages is not None:
                formats.validate_record_lengths(
                    path, (message.text for message in messages if isinstance(message, Text))
                )
                return self.split_if_prose(messages)
        if self.format == "table" or (tables.is_table(path) and self.format != "lines"):
            return self.read_table(path, get_author)
        # Skip the signature check for a pipe, which can be read only once.
        content = files.read_bytes(path) if files.is_file(path) else b""
        formats.validate_signature(path, content)
        if suffix in emails.SUFFIXES or emails.is_email(content):
            documents = emails.read_emails(path, self.encoding, self.registry)
            if self.file_author != "auto":  # Use the path-derived author instead of each email's sender.
                documents = (replace(document, author=None) for document in documents)
            return (record for document in documents for record in self.split_document(document, get_author))
        return self.read_text_file(path, get_author)

    def read_text_file(self, path: Path, get_author: AuthorGetter) -> Records:
        suffix = files.get_format_suffix(path)
        lines = files.read_lines(path, self.encoding)
        first_lines = "\n".join(lines[:100])
        if first_lines.count("\0") > 1:
            raise XPropsError(
                f"{path} is a binary file. Exclude it from --data.path, or pass --data.encoding if it is text."
            )
        if suffix in subtitles.SUFFIXES or subtitles.is_subtitle_file(lines):
            has_one_author = self.file_author != "auto"
            return self.split_if_prose(
                subtitles.parse_subtitles(lines, path, get_author, has_one_author=has_one_author)
            )
        has_speaker_headings = self.format in ("auto", "blocks") and speaker_headings.has_speaker_headings(lines)
        if suffix in markdown.SUFFIXES or markdown.has_front_matter(lines) or has_speaker_headings:
            document = markdown.parse_markdown(lines, path)
            if document is not None:
                return self.parse_document(document, path, get_author)
        if self.format == "prose" and self.multiline:
            return self.split_document(prose.parse_plain_document(lines), get_author)
        if self.format != "auto":
            return _parse_lines(lines, self.format, path, get_author)
        if self.header or detection.has_table_header(lines, self.expected_columns):
            return self.read_table(path, get_author)
        if _JSON_START.match(first_lines):
            raise XPropsError(
                f"{path} contains JSON. Rename it to .json, or pass --data.format=lines to read it as text."
            )
        if layout := detection.detect_dialogue(lines, path):
            return _parse_lines(lines, layout, path, get_author)
        if self.multiline and path in self.files_with_siblings and prose.is_short_document(lines):
            return self.split_document(prose.parse_plain_document(lines), get_author)
        if not prose.is_prose(lines):
            return _parse_lines(lines, "lines", path, get_author)
        document = Document(None, list(prose.parse_paragraphs(lines)))
        detection.validate_heading_count(document.paragraphs, path)
        return self.split_document(prose.parse_plain_document(lines) if self.multiline else document, get_author)

    def parse_document(self, document: Document, path: Path, get_author: AuthorGetter) -> Records:
        """Read a Markdown or Word document, whose paragraphs may be the turns of a transcript."""
        lines = document.get_lines()
        speakers = speaker_headings.find_speakers(document)
        if speakers and self.format in ("auto", *DIALOGUE_FORMATS) and not detection.has_speakers(lines):
            if self.format != "auto":
                return speaker_headings.parse_turns(document, speakers)
            # Recurring headings are ambiguous: they may be section titles, such as "Added" and "Fixed".
            raise XPropsError(
                f"{path} has recurring headings ({format_list(dict.fromkeys(speakers.values()), 3)}). Pass"
                " --data.format=blocks if they name speakers, or --data.format=prose if it has one author."
            )
        layout: Format | None = self.format
        if self.format == "auto" and detection.has_speakers(lines):
            layout = detection.detect_dialogue(lines, path)
        if layout is None or layout not in DIALOGUE_FORMATS:
            return self.split_document(document, get_author)
        dropped_records = [paragraph for paragraph in document.paragraphs if isinstance(paragraph, DroppedRecord)]
        return [*dropped_records, *_parse_lines(lines, layout, path, get_author)]

    def split_document(self, document: Document, get_author: AuthorGetter) -> Records:
        author = get_author() if document.author is None else document.author
        if self.multiline and self.format != "lines":
            return join_document(document, author)
        return split_document(document, author, by_line=self.format == "lines")

    def read_table(self, path: Path, get_author: AuthorGetter) -> Records:
        table = tweets.read_tweets(
            path, expected_columns=self.expected_columns, header=self.header, encoding=self.encoding
        )
        return self.parse_table(table, get_author, is_archive=tweets.is_archive(path))

    def parse_table(self, table: tables.Table, get_author: AuthorGetter, *, is_archive: bool = False) -> Records:
        self.has_read_table = True
        records = tweets.parse_text_table(
            table,
            text_column=self.text_column,
            author_column=self.author_column,
            get_author=get_author,
            has_one_author=is_archive or self.file_author != "auto",
            prompt_column=self.prompt_column,
            multiline=self.multiline,
        )
        if self.format in ("transcript", "blocks") or (self.format == "auto" and tweets.has_speakers(table)):
            return (_parse_turn_record(record) if isinstance(record, Text) else record for record in records)
        return self.split_if_prose(records)

    def split_if_prose(self, records: Records) -> Iterator[Text | DroppedRecord]:
        for record in records:
            if self.format == "prose" and not self.multiline and isinstance(record, Text) and record.text:
                yield from (replace(record, text=sentence) for sentence in split_sentences(record.text))
            else:
                yield record


def _parse_turn_record(record: Text) -> Text | DroppedRecord:
    """Parse a record of a tabulated transcript, preserving its line breaks and its prompt."""
    turn = transcripts.parse_turn(record.author, collapse_whitespace(record.text))
    if isinstance(turn, DroppedRecord):
        return turn
    text = map_lines(transcripts.remove_stage_directions, record.text) if "\n" in record.text else turn.text
    return replace(record, author=turn.author, text=text)


def _raise_no_author_column(table: tables.Table) -> NoReturn:
    raise XPropsError(
        f"{table.name} has no author column; found {format_list(table.columns)}. Add a column named author, or set"
        " author_column."
    )


def _parse_lines(lines: Sequence[str], layout: Format, path: Path, get_author: AuthorGetter) -> Records:
    match layout:
        case "chat":
            return chats.parse_messages(lines, path)
        case "transcript":
            return transcripts.parse_transcript(lines)
        case "blocks":
            return blocks.parse_blocks(lines)
        case "prose":
            return prose.parse_prose(lines, get_author())
        case _:
            author = get_author()
            return (Text(author, normalize_line(line)) for line in lines if line.strip())


def _select_corpus_files(directory: Path, paths: list[Path]) -> list[Path]:
    """Return the files of `directory` that contain texts."""
    # The text files of an X archive are its documentation and licenses.
    archive_paths = list(filter(tweets.is_archive, paths))
    paths = [path for path in paths if not (tweets.is_archive_sidecar(path) or chat_exports.is_slack_metadata(path))]
    selected_paths = archive_paths or list(filter(_is_corpus_file, paths))
    skipped_paths = sorted(set(paths) - set(selected_paths))
    unsupported_paths = list(filter(formats.is_unsupported_document, skipped_paths))
    if not selected_paths:
        for path in unsupported_paths or skipped_paths:
            formats.validate_suffix(path)
        raise XPropsError(
            f"{directory} has no {format_list(SUFFIXES, len(SUFFIXES))} files. Select other files with a glob:"
            f" --data.path='{directory}/*'."
        )
    if len(unsupported_paths) > len(selected_paths) and not archive_paths:
        file_names = format_list((path.name for path in unsupported_paths), 3)
        raise XPropsError(
            f"Most documents in {directory} have an unsupported format: {file_names}."
            f" Save them as text, or read only the supported files with"
            f" --data.path='{directory}/**/*{selected_paths[0].suffix}'."
        )
    if skipped_paths:
        file_names = format_list((path.relative_to(directory) for path in skipped_paths), 5)
        dependencies.log_cached_warning(f"Not read from {directory}: {file_names}")
    return selected_paths


def _is_corpus_file(path: Path) -> bool:
    return (
        files.get_format_suffix(path) in SUFFIXES and files.get_format_stem(path).casefold() not in IGNORED_FILE_STEMS
    )
