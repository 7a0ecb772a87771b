"""Append-only JSON Lines files of texts and their keywords: a user-specified file, and the default cache."""

import json
import logging
import os
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from datamodules.caching.store import evict_least_recently_used, make_private_directory
from xprops.backbone.causal import CausalBackbone
from xprops.errors import XPropsError
from xprops.seeding import hash_json
from xprops.storage import get_cache_root
from xprops.xprompt.keywords import KeywordConfig

log = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 5.0


class KeywordFile:
    """The file at `data.keyword_file`. An invalid line or I/O error raises, and existing bytes are never modified."""

    creation_mode = 0o666

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(f"{path}.lock", thread_local=False)

    def read_bytes(self) -> bytes:
        with self._handle_os_errors():
            if self.path.exists():
                return self.path.read_bytes()
        return b""

    def parse(self, content: bytes) -> dict[str, str | None]:
        """Return the keywords in `content` by text."""
        keywords = {}
        for line_number, line in enumerate(content.removeprefix(BOM_UTF8).splitlines(), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line.decode(errors="surrogatepass"))
            except ValueError, RecursionError:
                record = None
            match record:
                case {"text": str(text), "keyword": str() | None as keyword}:
                    keywords[text] = keyword
                case _:
                    self._handle_invalid_line(line_number)
        return keywords

    def try_lock(self) -> bool:
        """Try to acquire the file lock. Return False if LOCK_TIMEOUT_SECONDS elapse first."""
        with self._handle_os_errors():
            self._make_directory()
            try:
                self._lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
            except Timeout:
                return False
        return True

    def unlock(self) -> None:
        self._lock.release()

    def append(self, keywords: Mapping[str, str | None]) -> None:
        """Append one line per entry of `keywords`. If the write fails, truncate the file to its original size."""
        lines = [
            json.dumps({"text": text, "keyword": keyword}, ensure_ascii=False) for text, keyword in keywords.items()
        ]
        content = "\n".join([*lines, ""]).encode(errors="surrogatepass")
        with self._handle_os_errors(), open(self.path, "ab+", buffering=0, opener=self._open) as file:
            original_size = file.tell()
            if original_size and os.pread(file.fileno(), 1, original_size - 1) != b"\n":
                content = b"\n" + content
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(original_size)
                raise

    def _open(self, path: str, flags: int) -> int:
        return os.open(path, flags, self.creation_mode)

    def _make_directory(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def _handle_invalid_line(self, line_number: int) -> None:
        raise XPropsError(
            f'Line {line_number} of {self.path} is not a UTF-8 JSON object with a string "text" and a string or null'
            ' "keyword". Correct or delete that line, or pass another --data.keyword_file.'
        )

    @contextmanager
    def _handle_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise XPropsError(
                f"Cannot use {self.path} ({error.strerror}). Pass a writable --data.keyword_file."
            ) from error


class KeywordCache(KeywordFile):
    """The default keyword file. It is owner-only, counts toward the cache size limit, and tolerates all errors."""

    creation_mode = 0o600
    _has_warned = False

    @classmethod
    def for_backbone(cls, backbone: CausalBackbone, config: KeywordConfig) -> Self:
        settings = asdict(config)
        if config.method == KeywordConfig.method:  # stored caches, which can take hours to extract, have no such key
            del settings["method"]
        return cls(get_cache_root() / "keywords" / f"{hash_json(backbone.fingerprint, settings)}.jsonl")

    def read_bytes(self) -> bytes:
        content = super().read_bytes()
        if content:
            with self._handle_os_errors():
                self._make_directory()
                os.utime(self.path)  # for least-recently-used eviction
        return content

    def unlock(self) -> None:
        super().unlock()
        evict_least_recently_used()

    def _make_directory(self) -> None:
        make_private_directory(self.path.parent)

    def _handle_invalid_line(self, line_number: int) -> None:
        """Skip the line, so that its keyword is extracted again."""

    @contextmanager
    def _handle_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                log.warning("Keywords are not cached (%s). Set XPROPS_CACHE to a writable directory.", error)
            self._has_warned = True
