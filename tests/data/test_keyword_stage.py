import errno
import io
import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from datamodules import keyword_stage
from datamodules.caching import keyword_files, store
from datamodules.caching.keyword_files import KeywordCache, KeywordFile
from xprops import distributed
from xprops.errors import XPropsError
from xprops.seeding import hash_json
from xprops.xprompt.keywords import KeywordConfig

TEXTS = [f"text {index}" for index in range(7)]
KEYWORDS = {text: text[-1] for text in TEXTS}


@pytest.fixture(autouse=True)
def extracted_texts(monkeypatch, tmp_path):
    """Mock `select_keywords` to select each text's last character, and return the list of texts that it receives."""
    texts = []

    def mock_select_keywords(backbone, chunk, config):
        texts.extend(chunk)
        time.sleep(0.01)
        return [text[-1] for text in chunk]

    monkeypatch.setattr(keyword_stage, "select_keywords", mock_select_keywords)
    monkeypatch.setattr(keyword_stage, "EXTRACTION_CHUNK_SIZE", 2)
    monkeypatch.setenv("XPROPS_CACHE", str(tmp_path / "cache"))
    return texts


def open_keyword_cache(fingerprint="abc", candidates=3):
    return KeywordCache.for_backbone(SimpleNamespace(fingerprint=fingerprint), KeywordConfig(candidates))


def run_keyword_stage(keyword_file, texts=TEXTS, **kwargs):
    return keyword_stage.get_or_extract_keywords(texts, None, None, keyword_file, **kwargs)


def test_cache_path_depends_on_method_and_is_stable_for_generated_keywords():
    config = KeywordConfig()
    stored_settings = {"candidates": 3, "max_tokens": 12, "extraction": config.extraction, "ranking": config.ranking}
    assert open_keyword_cache().path.stem == hash_json("abc", stored_settings)
    rarest_cache = KeywordCache.for_backbone(SimpleNamespace(fingerprint="abc"), KeywordConfig(method="rarest"))
    assert rarest_cache.path != open_keyword_cache().path


def test_interrupted_stage_resumes_and_repeats_only_partial_line(extracted_texts):
    def interrupt_third_chunk(function, chunk):
        if len(extracted_texts) == 4:
            raise SystemExit(143)
        return function(chunk)

    with pytest.raises(SystemExit):
        run_keyword_stage(open_keyword_cache(), map_inference=interrupt_third_chunk)
    path = open_keyword_cache().path
    path.write_bytes(path.read_bytes()[:-5])
    assert run_keyword_stage(open_keyword_cache()) == run_keyword_stage(open_keyword_cache()) == KEYWORDS
    assert extracted_texts == [*TEXTS[:4], *TEXTS[3:]]


def test_concurrent_runs_extract_each_text_once(extracted_texts):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: run_keyword_stage(open_keyword_cache()), range(3))) == [KEYWORDS] * 3
    assert extracted_texts == TEXTS


def test_ranks_continue_collectives_while_another_run_holds_lock(monkeypatch):
    monkeypatch.setattr(keyword_files, "LOCK_TIMEOUT_SECONDS", 0.01)
    other_run_cache, lock_results = open_keyword_cache(), []
    assert other_run_cache.try_lock()

    def mock_all_gather_object(item):
        if isinstance(item, bool):
            lock_results.append(item)
            if len(lock_results) == 3:
                other_run_cache.unlock()
        return [item]

    monkeypatch.setattr(distributed, "all_gather_object", mock_all_gather_object)
    assert run_keyword_stage(open_keyword_cache()) == KEYWORDS
    assert lock_results == [False, False, False, True]


@pytest.mark.parametrize(
    "content",
    [
        b'{"text": "text 0", "keyword": "custom"}',
        b'{"keyword": "custom", "text": "text 0"}',
        b'\xef\xbb\xbf{"text":"text 0","keyword":"custom","note":1}\r\n\r\n',
    ],
)
def test_user_file_is_preserved_and_all_records_are_used(tmp_path, content):
    path = tmp_path / "custom.jsonl"
    path.write_bytes(content)
    for _ in range(2):
        assert run_keyword_stage(KeywordFile(path)) == KEYWORDS | {"text 0": "custom"}
    assert path.read_bytes().startswith(content)


@pytest.mark.parametrize("line", [b"my notes", b'{"text": "a", "keyword": 5}', b'{"text": "a", "keyw', b"[1]", b"\xff"])
def test_invalid_line_in_user_file_raises_without_modifying_it(tmp_path, line):
    path, content = tmp_path / "custom.jsonl", b'{"text": "b", "keyword": null}\n' + line
    path.write_bytes(content)
    with pytest.raises(XPropsError, match=r"Line 2 of .*custom\.jsonl"):
        run_keyword_stage(KeywordFile(path))
    assert path.read_bytes() == content


def test_failed_append_leaves_user_file_unchanged(tmp_path, monkeypatch):

    class FullDiskFile(io.FileIO):
        def write(self, content):
            super().write(content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    path, content = tmp_path / "custom.jsonl", json.dumps({"text": "b", "keyword": "c"})
    path.write_text(content)
    monkeypatch.setattr(keyword_files, "open", lambda path, *_, **__: FullDiskFile(path, "a+"), raising=False)
    with pytest.raises(XPropsError, match="No space left"):
        run_keyword_stage(KeywordFile(path))
    assert path.read_text() == content


def test_cache_is_owner_only():
    cache = open_keyword_cache()
    run_keyword_stage(cache)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.path, cache.path.parent)] == [0o600, 0o700]


def test_cache_counts_toward_size_limit(monkeypatch):
    old_cache = open_keyword_cache("old")
    run_keyword_stage(old_cache)
    monkeypatch.setattr(store, "MAX_BYTES", 1.5 * old_cache.path.stat().st_size)
    new_cache = open_keyword_cache("new")
    run_keyword_stage(new_cache)
    assert (old_cache.path.exists(), new_cache.path.exists()) == (False, True)


def test_corrupt_cache_is_rebuilt():
    cache = open_keyword_cache()
    run_keyword_stage(cache)
    cache.path.write_bytes(b"\0\xff" * 100)
    assert run_keyword_stage(open_keyword_cache()) == KEYWORDS
    assert cache.parse(cache.read_bytes()) == KEYWORDS


def test_unwritable_cache_is_skipped(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in place of the directory")
    assert run_keyword_stage(open_keyword_cache()) == KEYWORDS
    assert caplog.text.count("Keywords are not cached") == 1


def test_cache_path_depends_on_backbone_and_config():
    assert (
        open_keyword_cache().path
        == open_keyword_cache().path
        not in (open_keyword_cache("other").path, open_keyword_cache(candidates=2).path)
    )
