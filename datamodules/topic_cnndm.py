"""Topic-CNN-DM: summaries of one topic in a news article, conditioned on that topic (PROPS, section 4.4)."""

from typing import Any

from datamodules.corpus import Corpus
from datamodules.readers.articles import Article
from datamodules.readers.cnndm import TOPIC_SEPARATOR, detect_outlet, parse_topic, read_cnndm, sample_topic
from datamodules.readers.sources import DataSource, normalize_data_source
from datamodules.splitting import Splitter, remove_leaks
from datamodules.task import TaskDataModule
from xprops.records import Example

INSTRUCTION = "topic abstractive summarization"


class TopicCnnDmDataModule(TaskDataModule):
    cacheable = True

    def __init__(
        self,
        path: DataSource = "abisee/cnn_dailymail",
        validation_share: float = 0.05,
        test_share: float = 0.05,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        """The published Topic-CNN-DM files, or topics constructed from plain CNN/DailyMail.

        Args:
            path: Directory of the published .source and .target files; or plain CNN/DailyMail as a hub data set,
                tables, JSON pairs or .story files. In Python, also a `datasets.Dataset`, a list of dicts or
                `Example`s (source and target only), or a dict of these by split.
            validation_share: Fraction of articles for validation, if the corpus has no such split.
            test_share: Fraction of articles for testing, if the corpus has no such split.
            encoding: Text encoding of the files. By default it is detected.
        """
        super().__init__(**kwargs)
        self.path = normalize_data_source(path)
        self.encoding = encoding
        self.splitter = Splitter(validation_share, test_share, self.split_seed)

    def read(self) -> Corpus[Example]:
        reader = read_cnndm(self.path, self.encoding)
        has_topics = any(TOPIC_SEPARATOR in article.text for article in reader.articles)
        assigned_examples = []
        for article in reader.articles:
            result = parse_topic(article) if has_topics else sample_topic(article, self.split_seed)
            if result:
                assigned_examples.append((article.split, _build_example(*result)))
            else:
                reader.dropped["no topic"] += 1

        corpus = self.splitter.split(assigned_examples)
        corpus.dropped += reader.dropped
        corpus.notes += reader.notes
        if not has_topics:
            corpus.notes.append(
                f"No article has a {TOPIC_SEPARATOR} separator, so topics are names sampled from the highlights. "
                "Metrics are not comparable with those on the published Topic-CNN-DM."
            )
        return remove_leaks(corpus)


def _build_example(topic: str, article: Article) -> Example:
    conditions = {"instruction": INSTRUCTION}
    outlet = detect_outlet(article.text)
    if outlet:
        conditions["outlet"] = outlet
    conditions["topic"] = topic
    return Example(article.text.replace("\n", " "), article.summary.replace("\n", " "), conditions, task="topic_cnndm")
