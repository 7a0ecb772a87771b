"""Synthetic drafts: an author's sentence with neutral substitutes, random words and perturbed formatting."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from random import Random

from xprops.metrics.segmentation import split_words
from xprops.xprompt.rewriting.substitutes import TRAILING_PUNCTUATION_PATTERN, Substitute, is_word_token, normalize_word

MAX_ATTEMPTS = 8
MAX_EDITED_FRACTION = 0.6  # of a sentence's words; a draft with more edits no longer determines its sentence
SUBSTITUTION_LOG_ODDS_OFFSET = -0.5
# A rare word that recurs in an author's sentences is a style marker, so drafts replace it more often.
MIN_MARKER_COUNT = 3
MARKER_LOG_RANK_WEIGHT = 1.3
INSERTION_PROBABILITY = 0.65
REPLACEMENT_PROBABILITY = 0.15
COMPOUND_PROBABILITY = 0.6
CONTRACTION_PROBABILITY = 0.7
LOWERCASE_PROBABILITY = 0.6
# Punctuation gets a space before it, loses that space, is removed, or is unchanged.
PUNCTUATION_REPLACEMENTS = {r" \1": 0.45, r"\1": 0.25, "": 0.15, r"\g<0>": 0.15}
CONTRACTIONS = {"am": "'m", "are": "'re", "is": "'s", "will": "'ll", "would": "'d", "have": "'ve", "not": "n't"}

_PUNCTUATION_PATTERN = re.compile(r"\s*([,.!?;:]+)(?=\s|$)")
_CONTRACTIBLE_PATTERN = re.compile(
    r"\b(I|you|he|she|it|we|they|that|there|what|who) (am|are|is|will|would|have)(?= \w)"
    r"|\b(do|does|did|is|are|was|were|have|has|could|would|should) (not)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class NeutralizedSentence:
    """A sentence of an author, and the (word_index, word, probability) of each substitution in its drafts."""

    text: str
    substitutions: list[tuple[int, str, float]]


def neutralize_sentences(
    sentences: Sequence[str], substitute_lists: Sequence[Sequence[Substitute]]
) -> list[NeutralizedSentence]:
    """Assign a probability to each substitute in one author's sentences."""
    word_counts = Counter(normalize_word(word) for sentence in sentences for word in sentence.split())
    neutralized_sentences = []
    for sentence, substitutes in zip(sentences, substitute_lists, strict=True):
        words = sentence.split()
        substitutions = []
        for word_index, word, score, log_rank_difference in substitutes:
            log_odds = score + SUBSTITUTION_LOG_ODDS_OFFSET
            if word_counts[normalize_word(words[word_index])] >= MIN_MARKER_COUNT:
                log_odds += MARKER_LOG_RANK_WEIGHT * log_rank_difference
            substitutions.append((word_index, word, (1 + math.tanh(log_odds / 2)) / 2))  # the sigmoid
        neutralized_sentences.append(NeutralizedSentence(sentence, substitutions))
    return neutralized_sentences


class DraftSampler:
    """Samples drafts. Random words are drawn from `token_strings`, the backbone's vocabulary."""

    def __init__(self, token_strings: Sequence[str]) -> None:
        lowercase_tokens = [token for token in token_strings if token.islower()]
        self.words = [token[1:] for token in lowercase_tokens if is_word_token(token)]
        self.stems = [word for word in self.words if len(word) <= 3]
        self.suffixes = [token for token in lowercase_tokens if token.isalpha() and len(token) <= 6]

    def sample_draft(self, sentence: NeutralizedSentence, rng: Random) -> str | None:
        """Return a draft that differs from `sentence` within MAX_EDITED_FRACTION, or None after MAX_ATTEMPTS."""
        max_edit_count = MAX_EDITED_FRACTION * len(split_words(sentence.text))
        for _ in range(MAX_ATTEMPTS):
            draft = _perturb_format(" ".join(self._perturb_words(sentence, rng)), rng)
            if draft != sentence.text and count_word_edits(sentence.text, draft) <= max_edit_count:
                return draft
        return None

    def _perturb_words(self, sentence: NeutralizedSentence, rng: Random) -> list[str]:
        words = sentence.text.split()
        for word_index, substitute, probability in sentence.substitutions:
            if rng.random() < probability:
                words[word_index] = substitute + TRAILING_PUNCTUATION_PATTERN.findall(words[word_index])[0]
        if self.words and rng.random() < REPLACEMENT_PROBABILITY:
            words[rng.randrange(len(words))] = self._sample_random_word(rng)
        if self.words and rng.random() < INSERTION_PROBABILITY:
            words.insert(rng.randrange(len(words)), self._sample_random_word(rng))
        return words

    def _sample_random_word(self, rng: Random) -> str:
        """Return a vocabulary word, or a compound of two tokens, since a draft's rare words span several tokens."""
        if self.stems and self.suffixes and rng.random() < COMPOUND_PROBABILITY:
            return rng.choice(self.stems) + rng.choice(self.suffixes)
        return rng.choice(self.words)


def count_word_edits(first_text: str, second_text: str) -> int:
    """Return the number of words that are inserted, deleted or replaced, ignoring case and punctuation."""
    matcher = SequenceMatcher(None, split_words(first_text.casefold()), split_words(second_text.casefold()))
    return sum(
        max(first_end - first_start, second_end - second_start)
        for operation, first_start, first_end, second_start, second_end in matcher.get_opcodes()
        if operation != "equal"
    )


def _perturb_format(draft: str, rng: Random) -> str:
    if rng.random() < CONTRACTION_PROBABILITY:
        draft = _CONTRACTIBLE_PATTERN.sub(_contract_words, draft)
    if rng.random() < LOWERCASE_PROBABILITY:
        draft = draft.lower()
    (replacement,) = rng.choices(list(PUNCTUATION_REPLACEMENTS), list(PUNCTUATION_REPLACEMENTS.values()))
    return _PUNCTUATION_PATTERN.sub(replacement, draft)


def _contract_words(match: re.Match[str]) -> str:
    first_word, second_word = match[0].split()
    return first_word + CONTRACTIONS[second_word.casefold()]
