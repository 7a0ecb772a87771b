"""Content augmentation's keywords (X-Prompt, section 2.2.2): generated and ranked by the backbone, or by frequency."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import regex

from xprops.backbone.causal import CausalBackbone
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.tokens import PlainTextTokenizer, TokenizedExample
from xprops.metrics.segmentation import UNSEGMENTED_SCRIPTS
from xprops.xprompt.prompts import PromptTokenizer
from xprops.xprompt.templates import render_template

# A small model rarely follows the paper's zero-shot prompt, so this template is few-shot.
EXTRACTION_TEMPLATE = """\
The night train to Lisbon was late again, so we slept in the station.
Top keywords of the above text are: night train, Lisbon, station

Honestly, nothing beats fresh bread and a good crossword on Sunday!
Top keywords of the above text are: bread, crossword, Sunday

The committee will vote on the farm budget before the harvest.
Top keywords of the above text are: committee, farm budget, harvest

{text}
Top keywords of the above text are:"""

MAX_KEYWORD_WORDS = 3  # a longer keyword would leak too much of the target text
# A link, an address or a mention, which the first alternative skips; or a word. Two characters count as a word in a
# script without spaces.
_CANDIDATE_PATTERN = regex.compile(
    rf"(?<!\S)(?=\S*(?://|@))[!-~]+|((?:{UNSEGMENTED_SCRIPTS}\p{{M}}*){{2}}|(?:(?!{UNSEGMENTED_SCRIPTS})\w)+)"
)
MAX_KEYWORD_CHARACTERS = 30


@dataclass
class KeywordConfig:
    """Keyword extraction and ranking.

    Args:
        candidates: The maximum number of candidates to rank for each text.
        max_tokens: The maximum number of tokens to generate for a candidate list.
        extraction: The prompt that asks for keywords; {text} is the text.
        ranking: The prompt after which a text is scored (Eq. 3).
        method: "generated" is the paper's, which the other fields configure. "rarest" selects each text's rarest word,
            without running the model.
    """

    candidates: int = 3
    max_tokens: int = 12
    extraction: str = EXTRACTION_TEMPLATE
    ranking: str = "Write with keyword {keyword}:"
    method: Literal["generated", "rarest"] = "generated"


def select_keywords(backbone: CausalBackbone, texts: Sequence[str], config: KeywordConfig) -> list[str | None]:
    """Return for each text the candidate that minimizes its negative log-likelihood, or None without candidates."""
    if config.method == "rarest":
        return [find_rarest_word(backbone.tokenizer, text) for text in texts]
    candidate_lists = extract_candidates(backbone, texts, config)
    keywords = [candidates[0] if candidates else None for candidates in candidate_lists]
    indexed_candidates = [
        (text_index, keyword)
        for text_index, candidates in enumerate(candidate_lists)
        if len(candidates) > 1
        for keyword in candidates
    ]
    if not indexed_candidates:
        return keywords
    examples = PromptTokenizer(backbone).encode_pairs(
        [render_template(config.ranking, keyword=keyword) for _, keyword in indexed_candidates],
        [texts[text_index] for text_index, _ in indexed_candidates],
    )
    losses = backbone.score_in_batches(examples).nll
    # In descending order, the last assignment for each text is the candidate with the lowest loss.
    for candidate_index in losses.argsort(descending=True, stable=True).tolist():
        text_index, keyword = indexed_candidates[candidate_index]
        keywords[text_index] = keyword
    return keywords


def find_rarest_word(tokenizer: PlainTextTokenizer, text: str) -> str | None:
    """Return the word of `text` with the lowest unigram probability, or None if `text` has fewer than two words.

    A vocabulary is ordered by frequency, so by Zipf's law a token's surprisal is about the logarithm of its id.
    """
    words = [word for word in _CANDIDATE_PATTERN.findall(text) if word]
    candidates = [word for word in words if len(word) <= MAX_KEYWORD_CHARACTERS and regex.match(r"\p{L}", word)]
    if len(words) < 2 or not candidates:
        return None
    # Lower case, since capitals are part of the style and would make any word rare.
    token_ids = tokenizer.encode([f" {word.lower()}" for word in candidates])
    surprisals = [sum(map(math.log1p, word_ids)) for word_ids in token_ids]
    return candidates[surprisals.index(max(surprisals))]


def extract_candidates(backbone: CausalBackbone, texts: Sequence[str], config: KeywordConfig) -> list[list[str]]:
    """Generate each text's keyword candidates. A text whose prompt exceeds the context length gets []."""
    prompts = ["".join(map(str, render_template(config.extraction, text=text))) for text in texts]
    max_prompt_length = (backbone.max_position_embeddings or math.inf) - config.max_tokens
    example_by_text = {
        text: TokenizedExample([backbone.bos_token_id, *prompt_ids], [])
        for text, prompt_ids in zip(texts, backbone.tokenizer.encode(prompts), strict=True)
        if len(prompt_ids) < max_prompt_length
    }
    outputs = backbone.generate(
        list(example_by_text.values()), DecodingConfig(config.max_tokens), (), stop_at_newline=True
    )
    output_by_text = dict(zip(example_by_text, outputs, strict=True))
    return [parse_candidates(text, output_by_text.get(text, ""))[: config.candidates] for text in texts]


def parse_candidates(text: str, output: str) -> list[str]:
    """Return the comma-separated items of `output` that are proper substrings of `text`, in its letter case."""
    candidates = []
    for candidate in re.split("[,;，、]", output):
        candidate = candidate.strip(" .!?:\"'“”")
        match = _search_keyword(text, candidate)
        is_short = len(candidate.split()) <= MAX_KEYWORD_WORDS and len(candidate) < len(text.strip(" .!?"))
        if match and is_short and re.search(r"\w", candidate):
            candidates.append(match[0])
    return list(dict.fromkeys(candidates))


def can_select_keyword(text: str, casefolded_keywords: Iterable[str]) -> bool:
    """Return False only if `select_keywords` cannot select any of `casefolded_keywords` for `text`, in any case."""
    casefolded_text = text.casefold()
    has_same_boundaries = len(casefolded_text) == len(text)  # "ß" is a word boundary, but its "ss" is not
    return any(
        keyword in casefolded_text and (not has_same_boundaries or _search_keyword(casefolded_text, keyword))
        for keyword in casefolded_keywords
    )


def _search_keyword(text: str, keyword: str) -> re.Match[str] | None:
    # ASCII boundaries only: scripts written without spaces have no word boundaries.
    return re.search(rf"(?<![a-z0-9]){re.escape(keyword)}(?![a-z0-9])", text, re.IGNORECASE)
