"""Regex-based sentence splitting and name extraction for English news, fast enough for a complete corpus."""

import re
from itertools import pairwise

SENTENCE_END_PATTERN = re.compile(r"""[.!?]["'”’]?\s+(?=["'“‘]?[A-Z])""")
ABBREVIATION_PATTERN = re.compile(r"\b(?:[A-Z]|Mr|Mrs|Ms|Dr|Prof|St|Sen|Rep|Gov|Gen|Lt|Col|Sgt|Rev|Jr)\Z")

_NAME_WORD = r"[A-ZÀ-ÖØ-Þ]\w+(?:-\w+)*"
CAPITALIZED_PHRASE_PATTERN = re.compile(rf"\b{_NAME_WORD}(?: {_NAME_WORD})*")
MID_SENTENCE_NAME_PATTERN = re.compile(rf"(?<=[\w,;] ){_NAME_WORD}")
NON_NAME_PATTERN = re.compile(
    "The|An|In|It|Mr|Mrs|Ms|Dr|CNN|(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
    "|January|February|March|April|May|June|July|August|September|October|November|December"
)


def split_news_sentences(text: str) -> list[str]:
    sentences = []
    start = 0
    for boundary_match in SENTENCE_END_PATTERN.finditer(text):
        if not ABBREVIATION_PATTERN.search(text, max(0, boundary_match.start() - 5), boundary_match.start()):
            sentences.append(text[start : boundary_match.end()].strip())
            start = boundary_match.end()
    return [*sentences, text[start:].strip()]


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` at word boundaries."""
    start = text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        if not (text[max(0, start - 1) : start].isalnum() or text[end : end + 1].isalnum()):
            return True
        start = text.find(phrase, start + 1)
    return False


def find_shared_mentions(article: str, summary: str) -> list[str]:
    """Return the names that occur in both texts, in the summary's order.

    A name is a sequence of capitalized words whose last word occurs capitalized mid-sentence in the article.
    """
    phrases = []
    for capitalized_phrase in CAPITALIZED_PHRASE_PATTERN.findall(summary):
        phrases.append("")
        for word in capitalized_phrase.split():
            if phrases[-1] and contains_phrase(article, f"{phrases[-1]} {word}"):
                phrases[-1] += f" {word}"
            else:
                phrases.append("" if NON_NAME_PATTERN.fullmatch(word) else word)
    name_words = set(MID_SENTENCE_NAME_PATTERN.findall(article))
    return [phrase for phrase in dict.fromkeys(phrases) if phrase.rpartition(" ")[2] in name_words]


def find_closest_sentence(article: str, summary: str) -> str:
    """Return the first sentence with the highest unigram and bigram F1 against `summary`."""
    summary_ngrams = _extract_ngrams(summary)

    def compute_overlap(sentence: str) -> float:
        ngrams = _extract_ngrams(sentence)
        return len(ngrams & summary_ngrams) / max(1, len(ngrams) + len(summary_ngrams))

    return max(split_news_sentences(article), key=compute_overlap)


def _extract_ngrams(text: str) -> set[str | tuple[str, str]]:
    words = re.findall(r"\w+", text.lower())
    return {*words, *pairwise(words)}
