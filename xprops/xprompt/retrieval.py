"""The retrieval baseline: k-shot examples that are selected for each prompt."""

from collections.abc import Iterable

import numpy as np
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from xprops.grouping import group_by
from xprops.records import Text
from xprops.seeding import derive_seed

# Character n-grams match inflected forms and hashtags, and require no word segmentation.
NGRAM_RANGE = (3, 5)


class ExampleRetriever:
    """Ranks an author's training texts by their TF-IDF cosine similarity to a query.

    Args:
        train_texts: The candidates.
        shots: The number of texts to retrieve.
        seed: Breaks ties, in the order of `sample_few_shot_examples`.
    """

    def __init__(self, train_texts: Iterable[Text], shots: int, seed: int) -> None:
        self.shots = shots
        self.texts_by_author = {
            author: sorted((text.text for text in texts), key=lambda text: derive_seed(seed, text))
            for author, texts in group_by(train_texts, lambda text: text.author).items()
        }
        self.vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=NGRAM_RANGE, sublinear_tf=True)
        self.vectorizer.fit(text for texts in self.texts_by_author.values() for text in texts)
        self.features_by_author = {
            author: self.vectorizer.transform(texts) for author, texts in self.texts_by_author.items()
        }

    def retrieve_examples(self, author: str, query: str) -> str:
        """Return the texts of `author` that are most similar to `query`, one per line, with the most similar last."""
        similarities = (self.features_by_author[author] @ self.vectorizer.transform([query]).T).toarray().ravel()
        ranked_indices = np.argsort(-similarities, kind="stable")[: self.shots]
        return "".join(f"{self.texts_by_author[author][index]}\n" for index in reversed(ranked_indices))
