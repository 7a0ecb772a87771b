"""Style classifiers, independent of the imaginary words and the backbone. Their predictions are model-labelled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pickle import UnpicklingError
from statistics import fmean
from typing import Protocol

lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.pipeline import make_pipeline, make_union
lazy from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from xprops.errors import XPropsError, format_list
from xprops.records import Text
lazy from xprops.pretrained import download_model, load_pretrained_model


class Classifier(Protocol):
    def __call__(self, texts: Sequence[str]) -> list[str]: ...


class NgramStyleClassifier:
    """Logistic regression on word and character n-grams."""

    def __init__(self, train_texts: Sequence[Text]) -> None:
        if len({text.author for text in train_texts}) < 2:
            raise XPropsError("A style classifier requires texts in at least two styles. Train on several authors.")
        features = make_union(
            TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", sublinear_tf=True),
            TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), lowercase=False, sublinear_tf=True),
        )
        self.model = make_pipeline(features, LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000))
        self.model.fit([text.text for text in train_texts], [text.author for text in train_texts])

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return self.model.predict(list(texts)).tolist()


class PretrainedStyleClassifier:
    """A Hugging Face text-classification model, used as a binary style classifier.

    Args:
        name: A hub repository or a local directory.
        label: The model's label for `target_style`. Every other label maps to `source_style`.
        source_style: The name of the source style.
        target_style: The name of the target style.
    """

    def __init__(self, name: str, label: str, source_style: str, target_style: str) -> None:
        with _translate_loading_errors(name):
            model = load_pretrained_model(AutoModelForSequenceClassification, name)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.pipeline = pipeline("text-classification", model=model, tokenizer=tokenizer)
        labels = (self.pipeline.model.config.id2label or {}).values()
        if label not in labels:
            raise XPropsError(
                f"{name} has no label {label!r}; it has {format_list(labels)}."
                " Set model.classifier_label to one of them."
            )
        self.label = label
        self.source_style = source_style
        self.target_style = target_style

    def __call__(self, texts: Sequence[str]) -> list[str]:
        predictions = self.pipeline(list(texts), truncation=True, batch_size=32)
        return [
            self.target_style if prediction["label"] == self.label else self.source_style for prediction in predictions
        ]


def download_classifier(name: str) -> None:
    """Download a `PretrainedStyleClassifier`'s files, without loading them."""
    with _translate_loading_errors(name):
        download_model(name)


@contextmanager
def _translate_loading_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except XPropsError:
        raise
    except (OSError, ValueError, UnpicklingError) as error:
        raise XPropsError(
            f"Cannot load the classifier {model_name}. Check the name and the network, or pass a local directory."
        ) from error


def compute_accuracy(classifier: Classifier, texts: Sequence[Text]) -> float:
    predictions = classifier([text.text for text in texts])
    return 100 * fmean(prediction == text.author for prediction, text in zip(predictions, texts, strict=True))
