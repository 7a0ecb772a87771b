"""Sentence boundaries."""

import re
from functools import cache

lazy from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

ABBREVIATIONS = (
    "mr mrs ms messrs dr prof rev hon gen gov sen rep capt col lt sgt maj adm st mt ft jr sr esq co corp inc ltd "
    "jan feb apr aug sept oct nov dec vs viz vol nos pp cf fig e.g i.e a.m p.m u.s u.s.a u.s.s u.s.s.r u.n u.k d.c h.r"
)

_SENTENCE_END = re.compile(r"[.!?…。！？।؟][\"'”’»)\]]*$")
_FINAL_PERIOD = re.compile(r"[^.]\.$")
_NON_LATIN_BOUNDARY = re.compile(r"(?<=[。！？।])(?=\w| )")
_WORD = re.compile(r"\w")


def ends_sentence(line: str) -> bool:
    """Return whether `line` ends with sentence-final punctuation, which closing quotes or brackets may follow."""
    return _SENTENCE_END.search(line) is not None


def split_sentences(paragraph: str) -> list[str]:
    """Split a single-line paragraph into sentences."""
    segment_groups: list[list[str]] = []
    for segment in _get_sentence_tokenizer().tokenize(paragraph):
        if segment_groups and _is_false_boundary(segment_groups[-1][-1], segment):
            segment_groups[-1].append(segment)
        else:
            segment_groups.append([segment])
    return [sentence.strip() for group in segment_groups for sentence in _NON_LATIN_BOUNDARY.split(" ".join(group))]


def _is_false_boundary(previous_segment: str, segment: str) -> bool:
    """Return whether Punkt split mid-sentence, as in `"Why?" she asked`, `alas! he left` or `. . .`."""
    return not _WORD.search(segment) or (segment[0].islower() and not _FINAL_PERIOD.search(previous_segment))


@cache
def _get_sentence_tokenizer() -> PunktSentenceTokenizer:
    """Return an untrained Punkt tokenizer, since the pretrained model requires a download."""
    parameters = PunktParameters()
    parameters.abbrev_types = set(ABBREVIATIONS.split())
    return PunktSentenceTokenizer(parameters)
