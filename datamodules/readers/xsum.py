"""Reads XSum (Narayan et al. 2018): per-article release files, the split file and the URL list."""

import re
from pathlib import Path

from datamodules.corpus import SPLITS
from datamodules.readers.articles import Article, ArticleReader
from datamodules.readers.bbc import read_urls, remove_boilerplate
from datamodules.readers.downloads import download_file
from datamodules.readers.files import find_files, get_format_stem, is_file, read_json, read_text
from datamodules.readers.hub import is_hub_name
from datamodules.readers.sidecar_files import find_sidecar_file
from datamodules.readers.sources import InMemoryData
from datamodules.splitting import infer_split_from_path
from xprops.errors import XPropsError, format_list

SPLIT_FILE = "XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json"
URL_FILE = "XSum-WebArxiveUrls.txt"
AUTHORS_URLS = f"https://raw.githubusercontent.com/EdinburghNLP/XSum/master/XSum-Dataset/{URL_FILE}"

HEADING_PATTERN = re.compile(r"\[(?:SN|XSUM)\]([A-Z-]+)\[(?:SN|XSUM)\]")


def read_xsum(
    path: str | InMemoryData, *, split_file: str | None, urls: str | None, use_urls: bool, encoding: str | None
) -> ArticleReader:
    """Read articles, remove their boilerplate, and assign splits and URLs where available.

    Args:
        path: A file, directory, glob, hub data set or in-memory data.
        split_file: JSON lists of the IDs in each split, or None to search for the official file.
        urls: Path or URL of the URL list, or None to search for it or, for a hub data set, download it.
        use_urls: Whether to set `Article.url`.
        encoding: Text encoding of the files, or None to detect it.
    """
    reader = ArticleReader(dict.fromkeys((".summary", ".data"), read_release_file), encoding)
    if isinstance(path, InMemoryData):
        url_by_id = read_urls(download_url_list(urls)) if use_urls and urls else {}
        reader.read_in_memory(path)
    elif is_hub_name(path):
        # Download the URL list first, so that a failure is reported before the slow article download.
        url_by_id = read_urls(download_url_list(urls)) if use_urls else {}
        reader.read_hub(path)
    else:
        files = find_files(path)
        urls = urls or _find_sidecar_path(files, URL_FILE)
        url_by_id = read_urls(download_url_list(urls)) if use_urls and urls else {}
        reader.read_files(
            [file for file in files if get_format_stem(file) not in (Path(SPLIT_FILE).stem, Path(URL_FILE).stem)]
        )
        # Splits assigned by the input files take precedence over an auto-detected split file.
        if len({article.split for article in reader.articles} - {None}) < 2:
            split_file = split_file or _find_sidecar_path(files, SPLIT_FILE)

    if split_file:
        _apply_split_file(reader, _require_file(split_file, "--data.split_file"))
    for article in reader.articles:
        article.text = remove_boilerplate(article.text)
        article.url = (article.url or url_by_id.get(article.id, "")) if use_urls else ""
    _drop_empty_and_duplicates(reader)
    return reader


def read_release_file(file: Path, encoding: str | None = None) -> Article:
    article = parse_sections(read_text(file, encoding), str(file))
    article.id, article.split = get_format_stem(file), infer_split_from_path(file)
    return article


def parse_sections(text: str, source_name: str) -> Article:
    """Read `[SN]NAME[SN]` sections, which the authors' download scripts write as `[XSUM]NAME[XSUM]`."""
    _, *segments = HEADING_PATTERN.split(text)
    sections = {name: body.strip() for name, body in zip(segments[::2], segments[1::2], strict=True)}
    # A page that failed to download leaves an empty file, which is counted as dropped.
    if (text.strip() and not sections) or 2 * len(sections) != len(segments):
        raise XPropsError(
            f"{source_name} is not one XSum article; its sections are {format_list(segments[::2], 8)}. "
            "It requires [SN]FIRST-SENTENCE[SN] and [SN]RESTBODY[SN], once each."
        )
    summary = sections.get("FIRST-SENTENCE") or sections.get("INTRODUCTION", "")
    return Article(sections.get("RESTBODY", ""), summary, url=sections.get("URL", ""))


def read_split_file(file: Path) -> dict[str, str]:
    """Return the split of each article ID."""
    ids_by_split = read_json(file)
    if not isinstance(ids_by_split, dict) or not all(isinstance(ids_by_split.get(split), list) for split in SPLITS):
        raise XPropsError(f"{file} is not a split file. It requires lists of IDs under {format_list(SPLITS)}.")
    return {str(article_id): split for split in SPLITS for article_id in ids_by_split[split]}


def _apply_split_file(reader: ArticleReader, file: Path) -> None:
    split_by_id = read_split_file(file)
    splits = [split_by_id.get(article.id) for article in reader.articles]
    if len(set(splits) - {None}) < 2:
        reader.notes.append(f"{file.name} does not apply: it assigns these articles to fewer than two splits.")
        return
    for article, split in zip(reader.articles, splits, strict=True):
        article.split = split


def _drop_empty_and_duplicates(reader: ArticleReader) -> None:
    articles_by_key: dict[tuple[str, str] | int, Article] = {}
    for index, article in enumerate(reader.articles):
        # IDs can repeat across files that each number their rows from 0, so the key includes the summary.
        key = (article.id, article.summary) if article.id else index
        if not article.text:
            reader.dropped["no article text"] += 1
        elif articles_by_key.setdefault(key, article) is not article:
            reader.dropped["repeated article"] += 1
            articles_by_key[key].url = articles_by_key[key].url or article.url
    reader.articles = list(articles_by_key.values())


def download_url_list(urls: str | None) -> Path:
    """Return the local path of the URL list. `urls` is a file or a URL; None selects the authors' copy."""
    urls = urls or AUTHORS_URLS
    if urls.startswith(("http://", "https://")):
        return download_file(urls, read_urls, option="--data.urls")
    return _require_file(urls, "--data.urls")


def _find_sidecar_path(files: list[Path], name: str) -> str | None:
    file = find_sidecar_file(files, name)
    return str(file) if file else None


def _require_file(path: str, option: str) -> Path:
    if not is_file(file := Path(path).expanduser()):
        raise XPropsError(f"{path} is not a file. Correct {option}, or omit it.")
    return file
