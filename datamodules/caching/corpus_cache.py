"""On-disk cache of large corpora and of values derived from them.

An entry's name is a hash of the DataModule's config. Its version covers the code and the input files, so a modified
input replaces the entry instead of adding another.
"""

import gc
import hashlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from os.path import expanduser
from pathlib import Path
from typing import Any

import datamodules
import xprops
from datamodules.caching import dependencies, store
from datamodules.corpus import SPLITS, Corpus
from xprops.errors import XPropsError
from xprops.records import Example, Text
from xprops.seeding import hash_json

MIN_CACHED_BYTES = 2 * 2**20
RECORDS_PER_CHUNK = 4096
LIBRARIES = (
    *("chardet", "datasets", "defusedxml", "ftfy", "lxml", "markdown-it-py", "nltk", "openpyxl", "pyarrow"),
    *("python-docx", "pyyaml", "tokenizers", "transformers", "webvtt-py"),
)


IMPORT_TIME = time.time()


def compute_code_hash() -> str | None:
    """Hash the source files and library versions that reading depends on.

    Returns:
        The hash, or None if a source file was modified after import, because the running code then differs from it.
    """
    hasher = hashlib.sha256(sys.version.encode())
    for package_file in (datamodules.__file__, xprops.__file__):
        for file in sorted(Path(package_file).parent.rglob("[!.]*.py")):
            hasher.update(file.read_bytes())
            if IMPORT_TIME < file.stat().st_mtime <= time.time():
                return None
    for library in LIBRARIES:
        hasher.update(f"{library} {version(library)}".encode())
    return hasher.hexdigest()


# Computed on first use, so that commands that read no corpus hash no files.
get_code_hash = cache(compute_code_hash)


class CorpusCache[Record: (Text, Example)]:
    """The cache entries of one corpus.

    Args:
        key: The result of `build_corpus_key`. None disables caching.
    """

    def __init__(self, key: str | None) -> None:
        self.name = key and hash_json(key, str(Path.cwd()), expanduser("~"))  # noqa: PTH111 - Path.home may raise
        self.input_fingerprint: str | None = None
        """The fingerprint of the corpus's dependencies. None before it is read, and if it is not cached."""

    def load_or_read(self, read: Callable[[], Corpus[Record]]) -> Corpus[Record]:
        """Load a valid cache entry, or call `read` and cache the corpus if its inputs total >= MIN_CACHED_BYTES."""
        with _disable_gc():
            code_hash = self.name and get_code_hash()
            if not (self.name and code_hash):
                return read()
            corpus = store.load_entry(self.name, code_hash, self._restore_corpus)
            if corpus:
                return corpus
            with dependencies.record_dependencies() as dependency_log:
                corpus = read()
            if dependency_log.is_cacheable and dependency_log.total_bytes >= MIN_CACHED_BYTES:
                self.input_fingerprint = dependency_log.fingerprint
                store.save_entry(self.name, code_hash, _serialize_corpus(corpus, dependency_log))
            return corpus

    def get_or_compute[Value](self, name: object, compute: Callable[[], Value], source: str = "") -> Value:
        """Return a cached value that is derived from the corpus, computing it on a miss.

        Args:
            name: A JSON value that identifies the entry.
            compute: Returns the value, as JSON. A result of None is not cached.
            source: The fingerprint of any other input. A change replaces the entry.
        """
        if self.input_fingerprint is None:
            return compute()
        name_and_version = hash_json(self.name, name), hash_json(get_code_hash(), self.input_fingerprint, source)
        with _disable_gc():
            value = store.load_entry(*name_and_version, next)
            if value is None:
                value = compute()
                if value is not None:
                    store.save_entry(*name_and_version, [value])
            return value

    def _restore_corpus(self, chunks: Iterator[Any]) -> Corpus[Record] | None:
        header = next(chunks)
        try:
            if dependencies.compute_current_fingerprint(header["calls"]) != header["fingerprint"]:
                return None
        except OSError, XPropsError:  # An input is missing. The uncached read raises the error.
            return None
        corpus: Corpus[Record] = Corpus({split: [] for split in SPLITS}, Counter(header["dropped"]), header["notes"])
        corpus.hashes = header["hashes"]
        for split, columns in chunks:
            corpus.splits[split] += _columns_to_records(columns)
        for warning in header["warnings"]:
            dependencies.log_cached_warning(warning)
        self.input_fingerprint = header["fingerprint"]
        return corpus


def _serialize_corpus[Record: (Text, Example)](
    corpus: Corpus[Record], dependency_log: dependencies.DependencyLog
) -> Iterator[Any]:
    yield {
        "calls": list(dependency_log.results_by_call),
        "fingerprint": dependency_log.fingerprint,
        "warnings": dependency_log.warnings,
        "dropped": corpus.dropped,
        "notes": corpus.notes,
        "hashes": corpus.hashes,
    }
    for split, records in corpus.splits.items():
        for start in range(0, len(records), RECORDS_PER_CHUNK):
            yield split, _records_to_columns(records[start : start + RECORDS_PER_CHUNK])


def _records_to_columns(records: Sequence[Any]) -> dict[str, Any]:
    """Convert records to columns. Repeated metadata is dictionary-encoded, so restored records share it."""
    metadata_values: list[Any]
    if isinstance(records[0], Text):
        columns = {"text": [record.text for record in records]}
        metadata_values = [
            (record.author, record.prompt, record.is_continued, record.document_id) for record in records
        ]
    else:
        columns = {"source": [record.source for record in records], "target": [record.target for record in records]}
        metadata_values = [
            (tuple(record.conditions.items()), record.task, record.languages, record.extra_references)
            for record in records
        ]
    index_by_metadata = {metadata: index for index, metadata in enumerate(dict.fromkeys(metadata_values))}
    return {
        **columns,
        "labels": list(index_by_metadata),
        "label_indices": [index_by_metadata[metadata] for metadata in metadata_values],
    }


def _columns_to_records(columns: dict[str, Any]) -> list[Any]:
    if "text" in columns:
        text_metadata = map(columns["labels"].__getitem__, columns["label_indices"])
        return [
            Text(author, text, None, prompt, is_continued, document_id)
            for text, (author, prompt, is_continued, document_id) in zip(columns["text"], text_metadata, strict=True)
        ]
    metadata_values = [
        (dict(conditions), task, languages and tuple(languages), tuple(extra_references))
        for conditions, task, languages, extra_references in columns["labels"]
    ]
    record_fields = zip(columns["source"], columns["target"], columns["label_indices"], strict=True)
    return [Example(source, target, *metadata_values[index]) for source, target, index in record_fields]


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection: records form no cycles, and traversing them doubles the time to load a corpus."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Move the records to the oldest generation, which avoids two more traversals.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
