import gzip

import ftfy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.readers import cleaning, files
from datamodules.readers.cleaning import fix_text, normalize_line, remove_urls
from xprops.errors import XPropsError


def find_relative_paths(path, root):
    return [file.relative_to(root).as_posix() for file in files.find_files(str(path))]


def test_directories_and_globs_expand_to_sorted_non_hidden_files(tmp_path):
    for relative_path in ("b.txt", "a/c.txt", "a/d.csv", ".hidden", ".git/e.txt", "~$book.xlsx", "[2020].txt", "2.txt"):
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / relative_path).touch()
    assert find_relative_paths(tmp_path, tmp_path) == ["2.txt", "[2020].txt", "a/c.txt", "a/d.csv", "b.txt"]
    assert find_relative_paths(tmp_path / "**" / "*.csv", tmp_path) == ["a/d.csv"]
    assert find_relative_paths(tmp_path / "[2020].txt", tmp_path) == ["[2020].txt"]


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").touch()
    assert find_relative_paths("~/a.txt", tmp_path) == ["a.txt"]


@pytest.mark.parametrize(("relative_path", "message"), [("missing.csv", "does not exist"), ("", "contains no files")])
def test_missing_path_or_empty_directory_raises(tmp_path, relative_path, message):
    with pytest.raises(XPropsError, match=message):
        files.find_files(str(tmp_path / relative_path))


def test_suffix_and_stem_ignore_gzip_suffix(tmp_path):
    path = tmp_path / "My.Tweets.CSV.gz"
    assert (files.get_format_stem(path), files.get_format_suffix(path)) == ("My.Tweets", ".csv")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(
            ("Zoë said that it’s £5 at the door\r\n", encoding_name)
            for encoding_name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
        ),
        ("text\ncafé\n", "latin-1"),
        ("今日はいい天気ですね。", "cp932"),
        ("今天天气很好，我们去公园。", "gbk"),
        ("source,target\nrain,Вечером снова пошёл дождь\n", "cp1251"),
        ("source,target\nrain,Wieczorem znów zaczął padać gęsty śnieg\n", "cp1250"),
        ("source,target\nrain,Το βράδυ άρχισε πάλι να βρέχει\n", "cp1253"),
        ("source,target\nrain,Akşam yine yağmur yağmaya başladı\nsun,Bugün hava çok güzel, dışarı çıkalım\n", "cp1254"),
    ],
)
def test_encoding_is_detected(tmp_path, text, encoding):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress(text.encode(encoding)))
    assert files.read_text(path) == text


@pytest.mark.parametrize(
    "text",
    ["é", "BMW é", "~{ab~}", "a\x1b[0m", '<meta charset="cp1252">é', "plain " * 50_000 + "é"],
    ids=len,
)
def test_ambiguous_utf8_is_decoded_as_utf8(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode())
    assert files.read_text(tmp_path / "a") == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff"), max_size=12))
def test_short_utf8_round_trips(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "short.txt"
    path.write_bytes(text.encode())
    assert files.read_text(path) == text


def test_legacy_encoding_is_logged(tmp_path, caplog):
    for encoding in ("ascii", "utf-8", "cp1252"):
        (tmp_path / encoding).write_bytes("It’s shut.".encode(encoding, "ignore"))
        files.read_text(tmp_path / encoding)
    assert [message.partition(" as ")[0] for message in caplog.messages] == [f"Reading {tmp_path / 'cp1252'}"]


def test_binary_file_raises(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    with pytest.raises(XPropsError, match=r"not a text file.*--data\.encoding"):
        files.read_text(tmp_path / "a.csv")


def test_explicit_encoding_is_used_or_raises(tmp_path):
    (tmp_path / "a").write_bytes("Привет".encode("cp1251"))
    assert files.read_text(tmp_path / "a", "cp1251") == "Привет"
    for invalid_encoding in ("utf-8", "klingon"):
        with pytest.raises(XPropsError, match=r"--data\.encoding"):
            files.read_text(tmp_path / "a", invalid_encoding)


def test_lines_split_only_at_cr_and_lf(tmp_path):
    (tmp_path / "a").write_bytes("a\r\n\nb\u2028c\x85d\re\n".encode())
    assert files.read_lines(tmp_path / "a") == ["a", "", "b\u2028c\x85d", "e"]


def test_aligned_files_are_zipped_or_raise_with_line_counts(tmp_path):
    for file_name, text in {"a": "1\n\n3\n", "b": "x\ny\nz\n\n \n", "c": "x\n"}.items():
        (tmp_path / file_name).write_text(text)
    assert files.read_aligned([tmp_path / "a", tmp_path / "b"]) == [("1", "x"), ("", "y"), ("3", "z")]
    with pytest.raises(XPropsError, match=r"a has 3, .*c has 1"):
        files.read_aligned([tmp_path / "a", tmp_path / "c"])


@pytest.mark.parametrize(
    ("file_name", "build_content", "read_file", "message"),
    [
        ("bomb.gz", lambda: gzip.compress(b"a" * 2**20) * 5000, files.read_text, "limit"),
        ("truncated.gz", lambda: gzip.compress(b"some text")[:-6], files.read_text, "complete"),
        ("long.txt", lambda: b"a" * (files.MAX_RECORD_CHARACTERS + 1), files.read_lines, "line 1"),
        ("deep.json", lambda: b"[" * 100_000, files.read_json, "nests"),
        ("deep.json", lambda: b'[{"a":' * 2500 + b"1" + b"}]" * 2500, files.read_json, "more than 1,000 levels"),
        ("truncated.json", lambda: b'{"a":\n', files.read_json, "line 2"),
    ],
)
def test_corrupt_or_oversized_file_raises(tmp_path, monkeypatch, file_name, build_content, read_file, message):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 20 * 2**20)
    (tmp_path / file_name).write_bytes(build_content())
    with pytest.raises(XPropsError, match=message):
        read_file(tmp_path / file_name)


@pytest.mark.parametrize(
    ("corrupt_text", "expected"),
    [("cafÃ© Â£5", "café £5"), ("a &amp; b <3", "a & b <3"), ("&quot;hi&quot;\nyo", '"hi"\nyo')],
)
def test_fix_text_repairs_mojibake_and_entities(corrupt_text, expected):
    assert fix_text(corrupt_text) == expected


@pytest.mark.parametrize("text", ["“It’s” 👩‍🎨", "你好，世界", "Привет", "AT&T; R&D", "می‌خواهم"])
def test_fix_text_preserves_valid_text(text):
    assert fix_text(text) == text


def test_normalize_line_collapses_whitespace():
    assert normalize_line(" a\r\n b\t\xa0c ") == "a b c"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://example.org/a?b=1 now", "see now"),
        ("look pic.twitter.com/a1B", "look"),
        ("cut off https://t.…", "cut off"),
        ("cut off https:/…", "cut off"),
        ("看https://example.org/a这里", "看 这里"),
        ("awww.so cute, http is a protocol", "awww.so cute, http is a protocol"),
    ],
)
def test_urls_are_removed(text, expected):
    assert remove_urls(text) == expected


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text() | st.lists(st.sampled_from([*"aéÃ©à€’?; \t\n\xa0\x85\u0301\ufffc", "&amp", "â€™"])).map("".join))
def test_cleaning_fast_paths_match_ftfy(text):
    repaired_text = ftfy.fix_text(text, cleaning._FTFY_CONFIG)
    assert (fix_text(text), normalize_line(text)) == (repaired_text, " ".join(repaired_text.split()))
