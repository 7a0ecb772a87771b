"""Word and sentence segmentation for text metrics, in any script and without downloaded models."""

import unicodedata

import regex
lazy from nltk import wordpunct_tokenize

# Scripts that put no spaces between words. Line_Break=SA is Thai, Lao, Khmer, Myanmar and the Tai scripts.
UNSEGMENTED_SCRIPTS = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}ーｰ\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}\p{Line_Break=SA}]"
)
_UNSEGMENTED_PATTERN = regex.compile(rf"{UNSEGMENTED_SCRIPTS}\p{{M}}*")
# Combining marks and joiners belong to their word: Indic vowels are marks, and Persian words contain U+200C.
_WORD_PATTERN = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}\u200c\u200d]*")
_LETTER_PATTERN = regex.compile(r"\p{L}")
_NON_LATIN_LETTER_PATTERN = regex.compile(r"(?!\p{Latin})\p{L}")
_UNSEGMENTED_LETTER_PATTERN = regex.compile(rf"(?=\p{{L}}){UNSEGMENTED_SCRIPTS}")

_ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|jr|sr|gen|gov|sen|rep|lt|col|sgt|capt|rev|mt|vs|inc|ltd|corp|co|fig|approx"
_CLOSING_PUNCTUATION = r"""["'\p{Pe}\p{Pf}]*"""
_SENTENCE_END_PATTERN = regex.compile(
    # A period is not a sentence boundary after an initial, an abbreviation or another period.
    rf"(?:(?<!\b(?:\p{{Cased}}|(?i:{_ABBREVIATIONS}))|\.)\.|[!?]){_CLOSING_PUNCTUATION}(?=\s)"
    rf"|(?![.!?．])\p{{Sentence_Terminal}}{_CLOSING_PUNCTUATION}"
)

# The minimum fraction of a text's letters that must be in a script. This excludes isolated names and symbols.
MIN_SCRIPT_FRACTION = 0.1


def is_non_latin(text: str) -> bool:
    return _uses_script(text, _NON_LATIN_LETTER_PATTERN)


def is_unsegmented(text: str) -> bool:
    """Whether `text` is written in a script without spaces between words, such as Chinese, Japanese or Thai."""
    return _uses_script(text, _UNSEGMENTED_LETTER_PATTERN)


def _uses_script(text: str, letter_pattern: regex.Pattern[str]) -> bool:
    script_letter_count = 0 if text.isascii() else len(letter_pattern.findall(text))
    if not script_letter_count:
        return False
    return script_letter_count >= MIN_SCRIPT_FRACTION * len(_LETTER_PATTERN.findall(text))


def separate_characters(text: str) -> str:
    """Normalize `text` to NFC, and put spaces around each character of an unsegmented script."""
    return _UNSEGMENTED_PATTERN.sub(r" \g<0> ", unicodedata.normalize("NFC", text))


def split_words(text: str) -> list[str]:
    """Return the words of `text`. In an unsegmented script, each character is a word."""
    return _WORD_PATTERN.findall(separate_characters(text))


def split_words_and_punctuation(text: str) -> list[str]:
    """Like `split_words`, with each run of punctuation as a token."""
    return wordpunct_tokenize(separate_characters(text))


def insert_sentence_breaks(text: str) -> str:
    """Put a line break after each sentence of `text`."""
    return _SENTENCE_END_PATTERN.sub("\\g<0>\n", text)
