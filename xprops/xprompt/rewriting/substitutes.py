"""Word-by-word neutralization of an author's sentences by the frozen backbone.

A small model's sampled paraphrase usually copies its input or changes its meaning. The backbone's input therefore has
the sentence twice, as the source and as its paraphrase, and each word's most probable alternative is recorded.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from xprops.backbone import packing
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.tokens import AFTER_WORD

PROMPT = """\
Each text is reworded in plain modern English, word by word.

Text: We purchased numerous volumes, yet seldom perused them.
Plain: We bought many books, but rarely read them.

Text: gonna grab some grub with ya, mate
Plain: going to get some food with you, friend

Text: Whom do you seek, and whence comes this dreadful din?
Plain: Who do you want, and where does this awful noise come from?

Text:"""
SEPARATOR = "\nPlain:"
TRAILING_PUNCTUATION_PATTERN = re.compile(r"\W*$")

CANDIDATE_COUNT = 8
# A candidate's log-ratio is its log-probability in the paraphrase minus that in the source, whose context lacks the
# original word. A high log-ratio indicates a synonym, and a low one a word that is only probable in the context.
LOG_RATIO_WEIGHT = 0.5
# A word's log-rank is the logarithm of its token id, since tokenizers order their vocabulary by frequency.
LOG_RANK_WEIGHT = 0.7
MIN_FIRST_WORD_LOG_RATIO = 2.0  # most alternatives to the first word start a different sentence structure


class Substitute(NamedTuple):
    """A more common word that can replace a word of a sentence.

    Args:
        word_index: The index of the original word in `sentence.split()`.
        word: The replacement.
        score: The log-odds of `word` against the original word in the paraphrase, plus its weighted log-ratio.
        log_rank_difference: The log-rank of the original word minus that of `word`. It is positive.
    """

    word_index: int
    word: str
    score: float
    log_rank_difference: float


class _Candidate(NamedTuple):
    word: str
    log_odds: float
    log_ratio: float


@torch.no_grad()
def find_substitutes(backbone: CausalBackbone, sentences: Sequence[str]) -> list[list[Substitute]]:
    """Return the substitutes of each sentence's words. A sentence that exceeds the context length has none."""
    tokenizer = backbone.tokenizer
    prompt_ids = [backbone.bos_token_id, *tokenizer.encode([PROMPT])[0]]
    (separator_ids,) = tokenizer.encode_after(AFTER_WORD, [SEPARATOR])
    sentence_indices = []
    sequences = []
    position_lists = []  # the positions that predict each word's first token: in the source, then in the paraphrase
    for index, sentence in enumerate(sentences):
        word_id_lists = tokenizer.encode_after(AFTER_WORD, [f" {word}" for word in sentence.split()])
        sentence_ids = list(chain.from_iterable(word_id_lists))
        sequence = [*prompt_ids, *sentence_ids, *separator_ids, *sentence_ids]
        if all(word_id_lists) and len(sequence) <= (backbone.max_position_embeddings or math.inf):
            offsets = list(accumulate(map(len, word_id_lists[:-1]), initial=-1))
            start_positions = (len(prompt_ids), len(sequence) - len(sentence_ids))
            sentence_indices.append(index)
            sequences.append(sequence)
            position_lists.append([start + offset for start in start_positions for offset in offsets])

    token_strings = decode_vocabulary(backbone)
    word_token_ids = [token_id for token_id, token in enumerate(token_strings) if is_word_token(token)]
    log_ranks = {token_strings[token_id][1:].casefold(): math.log1p(token_id) for token_id in reversed(word_token_ids)}
    candidate_ids = torch.tensor(word_token_ids, dtype=torch.long, device=backbone.device)
    substitute_lists: list[list[Substitute]] = [[] for _ in sentences]
    for index, logits in compute_logits(backbone, sequences, position_lists):
        prior_log_probs, log_probs = logits.float().log_softmax(-1).chunk(2)
        original_ids = [sequences[index][position + 1] for position in position_lists[index][: len(log_probs)]]
        original_log_probs = log_probs[range(len(log_probs)), original_ids]
        top_log_probs, top_indices = log_probs[:, candidate_ids].topk(min(CANDIDATE_COUNT, len(candidate_ids)))
        top_ids = candidate_ids[top_indices]
        log_odds = top_log_probs - original_log_probs[:, None]
        log_ratios = top_log_probs - prior_log_probs.gather(1, top_ids)
        candidate_lists = [
            [
                _Candidate(token_strings[token_id][1:], *values)
                for token_id, *values in zip(*word_candidates, strict=True)
            ]
            for word_candidates in zip(top_ids.tolist(), log_odds.tolist(), log_ratios.tolist(), strict=True)
        ]
        sentence_index = sentence_indices[index]
        substitute_lists[sentence_index] = _select_substitutes(
            sentences[sentence_index], candidate_lists, log_ranks, math.log1p(len(token_strings))
        )
    return substitute_lists


def decode_vocabulary(backbone: CausalBackbone) -> list[str]:
    """Return each token's text after another token, since SentencePiece drops the space at the start of a text."""
    token_strings = backbone.tokenizer.token_strings[: backbone.vocab_size]
    repeated_strings = backbone.tokenizer.decode([[token_id, token_id] for token_id in range(len(token_strings))])
    return [text.removeprefix(token) for token, text in zip(token_strings, repeated_strings, strict=True)]


def is_word_token(token: str) -> bool:
    """Return whether `token` is a space followed by letters."""
    return token.startswith(" ") and token[1:].isalpha()


def normalize_word(word: str) -> str:
    """Return `word` without case and trailing punctuation."""
    return TRAILING_PUNCTUATION_PATTERN.sub("", word).casefold()


def _select_substitutes(
    sentence: str, candidate_lists: Sequence[Sequence[_Candidate]], log_ranks: Mapping[str, float], max_log_rank: float
) -> list[Substitute]:
    """Select at most one candidate for each word. A word that is not in `log_ranks` has `max_log_rank`."""
    words = [normalize_word(word) for word in sentence.split()]
    substitutes = []
    for word_index, (word, candidates) in enumerate(zip(words, candidate_lists, strict=True)):
        valid_substitutes = []
        for candidate in candidates:
            candidate_word = candidate.word.casefold()
            log_rank_difference = log_ranks.get(word, max_log_rank) - log_ranks[candidate_word]
            # Another word of the sentence would start a reordering, and a prefix of the word would truncate it.
            is_new_word = candidate_word not in words and not word.startswith(candidate_word)
            is_plausible = candidate.word.islower() if word_index else candidate.log_ratio >= MIN_FIRST_WORD_LOG_RATIO
            if word[:1].isalpha() and is_new_word and is_plausible and log_rank_difference > 0:
                score = candidate.log_odds + LOG_RATIO_WEIGHT * candidate.log_ratio
                valid_substitutes.append(
                    Substitute(word_index, candidate.word, round(score, 2), round(log_rank_difference, 2))
                )
        if valid_substitutes:
            substitutes.append(
                max(valid_substitutes, key=lambda item: item.score + LOG_RANK_WEIGHT * item.log_rank_difference)
            )
    return substitutes


def compute_logits(
    backbone: CausalBackbone, sequences: Sequence[list[int]], position_lists: Sequence[list[int]]
) -> Iterator[tuple[int, Tensor]]:
    """Yield each sequence's index, and its logits at its positions, (position_count, vocab_size)."""
    output_head = backbone.architecture.output_head
    if not backbone.use_packing or output_head is None or output_head.softcap:
        for index, sequence in enumerate(sequences):
            logits = backbone.model(torch.tensor([sequence], device=backbone.device), use_cache=False).logits
            yield index, logits[0, position_lists[index]]
        return
    for batch in packing.split_into_packs(sequences, packing.MAX_PACKED_TOKENS.get_limit(backbone.device)):
        packed_batch = packing.pack_sequences([sequences[index] for index in batch])
        hidden_states = backbone.forward_packed(packed_batch, None, 0)
        for index, token_indices in zip(batch, packed_batch.token_indices, strict=True):
            selected_states = hidden_states[[token_indices[position] for position in position_lists[index]]]
            yield index, torch.nn.functional.linear(*output_head.get_linear_inputs(backbone.model, selected_states))
