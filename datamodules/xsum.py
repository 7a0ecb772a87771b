"""XSum: one-sentence summaries of BBC articles, conditioned on the article's type (PROPS, section 4.4)."""

from collections import Counter
from dataclasses import replace
from typing import Any

from datamodules.corpus import SPLITS, Corpus
from datamodules.readers.articles import Article, ArticleReader
from datamodules.readers.bbc import parse_article_type
from datamodules.readers.sources import DataSource, InMemoryData, PathArgument, normalize_data_source, normalize_path
from datamodules.readers.xsum import read_xsum
from datamodules.splitting import Splitter, remove_leaks
from datamodules.task import TaskDataModule
from xprops.errors import XPropsError, format_list
from xprops.records import Example

INSTRUCTION = "abstractive summarization"
TRAIN_TYPES = ("world", "politics", "business", "sports")
TEST_TYPES = ("health", "technology")


class XSumDataModule(TaskDataModule):
    cacheable = True

    def __init__(
        self,
        path: DataSource = "EdinburghNLP/xsum",
        test_path: DataSource | None = None,
        split_file: PathArgument | None = None,
        urls: PathArgument | None = None,
        article_types: bool = True,
        out_of_topic: bool = False,
        validation_share: float = 0.05,
        test_share: float = 0.05,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        """XSum, and its out-of-topic variant.

        Args:
            path: Hub data set, or a file, directory or glob of tables, JSON pairs, or .summary or .data files. In
                Python, also a `datasets.Dataset`, a list of dicts or `Example`s (source and target only), or a dict of
                these by split.
            test_path: Test articles, in any form that `path` accepts. They replace the test split of `path`.
            split_file: JSON lists of the IDs in each split. By default the official file, if it is in the articles'
                directory or its parent.
            urls: Path or URL of the list of article URLs, which determine the types. By default XSum-WebArxiveUrls.txt
                in the articles' directory or its parent, and for a hub data set the authors' copy.
            article_types: Whether the type is a condition. If false, no URL list is read or downloaded.
            out_of_topic: Train and validate on world, politics, business and sports; test on health and technology.
            validation_share: Fraction of articles for validation, if the corpus has no such split.
            test_share: Fraction of articles for testing, if the corpus has no such split.
            encoding: Text encoding of the files. By default it is detected.
        """
        super().__init__(**kwargs)
        self.path = normalize_data_source(path)
        self.test_path = normalize_data_source(test_path, "test_path")
        self.split_file = normalize_path(split_file, "split_file")
        self.urls = normalize_path(urls, "urls")
        self.article_types = article_types
        self.out_of_topic = out_of_topic
        self.encoding = encoding
        self.splitter = Splitter(validation_share, 0 if self.test_path or out_of_topic else test_share, self.split_seed)

    def read(self) -> Corpus[Example]:
        reader = self._read_articles(self.path)
        corpus = self.splitter.split((article.split, _build_example(article)) for article in reader.articles)
        corpus.dropped += reader.dropped
        corpus.notes += reader.notes
        if self.test_path:
            test_reader = self._read_articles(self.test_path)
            corpus.dropped += test_reader.dropped + Counter({"replaced by test_path": len(corpus.splits["test"])})
            corpus.notes += [note for note in test_reader.notes if note not in reader.notes]
            corpus.splits["test"] = [_build_example(article) for article in test_reader.articles]

        has_type = ["type" in example.conditions for examples in corpus.splits.values() for example in examples]
        if has_type and self.article_types:
            corpus.notes.append(
                f"{sum(has_type):,} of {len(has_type):,} articles ({sum(has_type) / len(has_type):.0%}) have a type."
            )
        return remove_leaks(self._split_by_type(corpus) if self.out_of_topic else corpus)

    def _read_articles(self, path: str | InMemoryData) -> ArticleReader:
        return read_xsum(
            path, split_file=self.split_file, urls=self.urls, use_urls=self.article_types, encoding=self.encoding
        )

    def _split_by_type(self, corpus: Corpus[Example]) -> Corpus[Example]:
        """Test on `TEST_TYPES` within the test split or, if that split is empty, on all articles of those types."""
        splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
        dropped_counts = corpus.dropped.copy()
        for split, examples in corpus.splits.items():
            for example in examples:
                article_type = example.conditions.get("type")
                if article_type is None:
                    dropped_counts["no article type"] += 1
                elif article_type in TRAIN_TYPES and split != "test":
                    splits[split].append(example)
                elif article_type in TEST_TYPES and (split == "test" or not corpus.splits["test"]):
                    splits["test"].append(example)
                elif article_type in TRAIN_TYPES or article_type in TEST_TYPES:
                    dropped_counts["type belongs to another split"] += 1
                else:
                    dropped_counts["type is in no out-of-topic split"] += 1
        if not (splits["train"] and splits["test"]):
            raise XPropsError(
                f"--data.out_of_topic requires article types, among {format_list(TRAIN_TYPES)} for training and "
                f"{format_list(TEST_TYPES)} for testing, and {self.path} has no such article for one of these splits. "
                "Pass .summary or .data files, or the URL list with --data.urls."
            )
        return replace(corpus, splits=splits, dropped=dropped_counts)


def _build_example(article: Article) -> Example:
    conditions = {"instruction": INSTRUCTION, "outlet": "BBC"}
    article_type = parse_article_type(article.url)
    if article_type:
        conditions["type"] = article_type
    return Example(article.text.replace("\n", " "), article.summary.replace("\n", " "), conditions, task="xsum")
