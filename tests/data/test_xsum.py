import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.readers import articles, xsum
from datamodules.readers.bbc import parse_article_id, parse_article_type, remove_boilerplate
from datamodules.readers.tables import Table
from datamodules.xsum import XSumDataModule
from xprops.errors import XPropsError

ARCHIVE_URL = "http://web.archive.org/web/20160101000000/http://www.bbc.co.uk:80/"
SECTIONS = ["sport/golf/", "news/world-asia-", "news/health-", "news/"]


def write_jsonl(path, indices):
    rows = [
        {"id": 10_000_000 + index, "document": f"Story {index}.\nIt ends.", "summary": f"Gist {index}."}
        for index in indices
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def format_url_list(url_count):
    return "".join(f"{ARCHIVE_URL}{SECTIONS[index % 4]}{10_000_000 + index}\n" for index in range(url_count))


def get_indices_by_split(corpus):
    return {
        split: sorted(int(example.target.removeprefix("Gist ")[:-1]) for example in examples)
        for split, examples in corpus.splits.items()
    }


def get_split_sizes(corpus):
    return [len(corpus.splits[split]) for split in ("train", "validation", "test")]


@pytest.fixture
def mock_hub(monkeypatch):
    def mock_read_hub_dataset(name, config):
        rows = [[f"Story {index}.", f"Gist {index}.", str(10_000_000 + index)] for index in range(4)]
        rows_by_split = {"train": rows[:2], "validation": rows[2:3], "test": rows[3:]}
        return {
            split: Table(name, ["document", "summary", "id"], split_rows) for split, split_rows in rows_by_split.items()
        }

    monkeypatch.setattr(articles, "read_hub_dataset", mock_read_hub_dataset)


@pytest.fixture
def url_list_server(monkeypatch, tmp_path):
    """A loopback HTTP server that serves `xsum.AUTHORS_URLS`. The download cache starts empty."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(server.body) + server.missing_bytes))
            self.end_headers()
            self.wfile.write(server.body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count, server.status, server.body, server.missing_bytes = 0, 200, format_url_list(4), 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XPROPS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(xsum, "AUTHORS_URLS", f"http://127.0.0.1:{server.server_port}/urls.txt")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_hub_dataset_downloads_url_list_once(mock_hub, url_list_server):
    corpus = XSumDataModule().read()
    assert get_indices_by_split(corpus) == {"train": [0, 1], "validation": [2], "test": [3]}
    assert list(corpus.splits["train"][0].conditions.items()) == [
        ("instruction", "abstractive summarization"),
        ("outlet", "BBC"),
        ("type", "sports"),
    ]
    assert "type" not in corpus.splits["test"][0].conditions
    assert corpus.notes == ["3 of 4 articles (75%) have a type."]
    assert XSumDataModule().read() == corpus
    assert url_list_server.request_count == 1


@pytest.mark.parametrize("server_overrides", [{"status": 404}, {"body": "<html>Sign in</html>"}, {"missing_bytes": 10}])
def test_failed_download_names_option_and_is_not_cached(mock_hub, url_list_server, server_overrides):
    original_values = {attribute: getattr(url_list_server, attribute) for attribute in server_overrides}
    vars(url_list_server).update(server_overrides)
    with pytest.raises(XPropsError, match=r"^Could not download .* --data\.urls=FILE\.$"):
        XSumDataModule().read()
    vars(url_list_server).update(original_values)
    assert XSumDataModule().read().splits["validation"][0].conditions["type"] == "health"


def test_article_types_false_skips_download(mock_hub, url_list_server):
    assert get_split_sizes(XSumDataModule(article_types=False).read()) == [2, 1, 1]
    assert url_list_server.request_count == 0


@pytest.mark.parametrize(
    ("url_path", "expected_type"),
    [
        ("sport/0/football/12345678", "sports"),
        ("news/world-us-canada-12345678", "world"),
        ("news/uk-politics-12345678", "politics"),
        ("news/uk-scotland-scotland-politics-12345678", "politics"),
        ("news/election-2015-12345678", "politics"),
        ("news/uk-scotland-scotland-business-12345678", "business"),
        ("news/uk-wales-12345678?from=business", "uk"),
        ("news/12345678", None),
        ("newsbeat/article/12345678/world-of-music", None),
    ],
)
def test_url_parses_to_id_and_type(url_path, expected_type):
    assert (parse_article_id(ARCHIVE_URL + url_path), parse_article_type(ARCHIVE_URL + url_path)) == (
        "12345678",
        expected_type,
    )


def test_remove_boilerplate_preserves_article_text():
    boilerplate = "Share this with\nEmail\nTwitter\nCopy this link\nMedia playback is unsupported on your device\n"
    article_text = "The most used sites:\nTwitter\nEmail"
    assert remove_boilerplate(f"{boilerplate}9 May 2015 Last updated at 10:00 BST\n{article_text}") == article_text


def test_single_file_is_split_by_seed(tmp_path):
    path = write_jsonl(tmp_path / "news.jsonl", range(100))
    corpus = XSumDataModule(path, test_share=0.2).read()
    assert get_split_sizes(corpus) == [75, 5, 20]
    assert all(example.source == f"Story {example.target[5:]} It ends." for example in corpus.splits["test"])
    assert get_indices_by_split(XSumDataModule(path, test_share=0.2, split_seed=1).read()) != get_indices_by_split(
        corpus
    )
    write_jsonl(tmp_path / "news.jsonl", reversed(range(100)))
    assert get_indices_by_split(XSumDataModule(path, test_share=0.2).read()) == get_indices_by_split(corpus)


def test_file_names_assign_splits_and_leaks_are_removed(tmp_path):
    write_jsonl(tmp_path / "xsum-train.jsonl", [0, 1])
    write_jsonl(tmp_path / "dev.jsonl", [2])
    (tmp_path / "test.csv").write_text("Document,Summary\nSTORY 1. It ends.,Gist 3.\n,Gist 4.\n")
    corpus = XSumDataModule(str(tmp_path)).read()
    assert get_indices_by_split(corpus) == {"train": [0], "validation": [2], "test": [3]}
    assert corpus.dropped == {"also in a held-out split": 1, "no article text": 1}


def test_release_files_use_split_file_in_parent_directory(tmp_path):
    (tmp_path / "pages").mkdir()
    for index in range(4):
        text = (
            f"[SN]URL[SN]\n{ARCHIVE_URL}sport/1\n\n"
            f"[SN]FIRST-SENTENCE[SN]\nGist {index}.\n\n[SN]RESTBODY[SN]\nStory {index}.\n"
        )
        (tmp_path / "pages" / f"{index}.summary").write_text(text, newline="\r\n")
    (tmp_path / "pages" / "4.summary").touch()
    (tmp_path / xsum.SPLIT_FILE).write_text(json.dumps({"train": ["2"], "validation": ["1"], "test": ["0"]}))
    for path in (tmp_path, tmp_path / "pages"):
        corpus = XSumDataModule(str(path)).read()
        assert get_indices_by_split(corpus) == {"train": [2], "validation": [1], "test": [0]}
        assert corpus.dropped == {"in no split": 1, "no article text": 1}


def test_test_path_provides_test_split_for_json_pair(tmp_path):
    (tmp_path / "bbc_articles.json").write_text(json.dumps({f"{index}": f"Story {index}." for index in range(5)}))
    (tmp_path / "bbc_summaries.json").write_text(json.dumps({f"{index}": f"Gist {index}." for index in (3, 2, 1, 0)}))
    corpus = XSumDataModule(str(tmp_path / "bbc_articles.json"), write_jsonl(tmp_path / "new.jsonl", [8, 9])).read()
    assert get_split_sizes(corpus) == [3, 1, 2]
    assert get_indices_by_split(corpus)["test"] == [8, 9]
    assert all(example.source[6:] == example.target[5:] for example in corpus.splits["train"])
    assert corpus.dropped == {"no summary": 1}


def test_out_of_topic_train_and_test_types_are_disjoint(tmp_path):
    for split, start_index in (("train", 0), ("validation", 4), ("test", 8)):
        write_jsonl(tmp_path / f"{split}.jsonl", range(start_index, start_index + 4))
    with pytest.raises(XPropsError, match=r"requires article types.*--data\.urls"):
        XSumDataModule(str(tmp_path), out_of_topic=True).read()
    (tmp_path / xsum.URL_FILE).write_text(format_url_list(12))
    corpus = XSumDataModule(str(tmp_path), out_of_topic=True).read()
    assert get_indices_by_split(corpus) == {"train": [0, 1], "validation": [4, 5], "test": [10]}
    assert corpus.dropped == {"no article type": 3, "type belongs to another split": 4}


def test_out_of_topic_test_split_contains_only_health_and_technology(tmp_path):
    sections = ["world-asia", "uk-wales", "health", "technology", "entertainment-arts", "science-environment"]
    urls = [f"{ARCHIVE_URL}news/{sections[index % 6]}-{10_000_000 + index}\n" for index in range(60)]
    (tmp_path / xsum.URL_FILE).write_text("".join(urls))
    corpus = XSumDataModule(write_jsonl(tmp_path / "news.jsonl", range(60)), out_of_topic=True).read()
    assert Counter(example.conditions["type"] for example in corpus.splits["test"]) == {"health": 10, "technology": 10}
    assert corpus.dropped == {"type is in no out-of-topic split": 30}


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("news.jsonl", '{"body": "a", "summary": "b"}', "no document column; found body, summary"),
        ("news.txt", "Some words.", r"Found no articles in news\.txt"),
        ("1.summary", "Some words.", "is not one XSum article"),
        ("articles.json", '{"1": "Some words."}', r"summaries\.json in one directory"),
        ("val.source", "Some words.", r"Put val\.target in the same directory"),
    ],
)
def test_invalid_file_raises(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(XPropsError, match=message):
        XSumDataModule(str(tmp_path)).read()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    texts=st.tuples(*[st.text("ab[]SN£ \n")] * 3),
    layout=st.sampled_from([("SN", "FIRST-SENTENCE"), ("XSUM", "INTRODUCTION")]),
    order=st.permutations(range(3)),
)
def test_sections_parse_in_any_layout_and_order(texts, layout, order):
    tag, summary_section_name = layout
    section_names = ("RESTBODY", summary_section_name, "URL")
    article = xsum.parse_sections(
        "".join(f"[{tag}]{section_names[index]}[{tag}]\n{texts[index]}\n\n" for index in order), "location"
    )
    assert [article.text, article.summary, article.url] == [text.strip() for text in texts]


def test_xsum_sample_is_split_by_seed(shared_data):
    corpus = XSumDataModule(str(shared_data / "xsum" / "xsum-1000.jsonl.gz"), test_share=0.2).read()
    assert sum(get_split_sizes(corpus)) + corpus.dropped.total() == 1_000
    assert get_split_sizes(corpus)[2] >= 200
    assert not any("Media playback" in example.source for split in corpus.splits.values() for example in split)


def test_xsum_json_pair_with_test_path(shared_data):
    directory = shared_data / "xsum"
    corpus = XSumDataModule(
        str(directory / "xsum_train_articles.json.gz"), str(directory / "xsum-1000.jsonl.gz")
    ).read()
    assert sum(get_split_sizes(corpus)) + corpus.dropped.total() == 2_000
    assert get_split_sizes(corpus)[2] == 1_000


def test_xsum_release_files_have_expected_splits_and_types(shared_data):
    corpus = XSumDataModule(str(shared_data / "xsum" / "bbc-summary-data")).read()
    assert get_split_sizes(corpus) == [2, 1, 1]
    assert not any("Â" in example.source for split in corpus.splits.values() for example in split)

    corpus = XSumDataModule(str(shared_data / "xsum" / "xsum-extracts-from-downloads"), out_of_topic=True).read()
    assert sum(get_split_sizes(corpus)) + corpus.dropped.total() == 248
    train_type_counts = Counter(
        example.conditions["type"] for split in ("train", "validation") for example in corpus.splits[split]
    )
    assert (train_type_counts["sports"], train_type_counts["world"]) == (71, 33)
    assert {example.conditions["type"] for example in corpus.splits["test"]} == {"health", "technology"}
    assert not any("Copy this link" in example.source for split in corpus.splits.values() for example in split)
