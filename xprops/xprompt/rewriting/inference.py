"""Rewrites a draft sentence by sentence, and preserves its whitespace."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, batched, pairwise
from typing import TYPE_CHECKING

from xprops.errors import XPropsError, format_list
from xprops.metrics.segmentation import split_words
from xprops.sentences import split_sentences
from xprops.xprompt.negative_prompts import NEUTRAL_AUTHOR
from xprops.xprompt.prompts import WordReference
from xprops.xprompt.rewriting.guidance import RewriteGuidance, generate_rewrites
from xprops.xprompt.templates import render_template

if TYPE_CHECKING:
    from xprops.xprompt.model import XPrompt

log = logging.getLogger(__name__)

MAX_OUTPUT_LENGTH_RATIO = 1.5  # of output tokens to input tokens (X-Prompt, appendix B.3)
EXTRA_OUTPUT_TOKENS = 4
MAX_SEGMENT_WORDS = 60  # a longer sentence is split, since training has only short ones


def resolve_word(model: XPrompt, word: str | None) -> tuple[WordReference, str]:
    """Return the reference and the author of `word`. None selects the model's only word."""
    word_names = list(model.words.row_ranges)
    if not word_names:
        raise XPropsError("This model has no words to rewrite with: it has model.word_length=0.")
    if model.has_adapters:
        raise XPropsError("A model with model.lora_rank > 0 has no words to rewrite with. Use generate.")
    if word is None and len(word_names) > 1:
        raise XPropsError(f"The model has several words. Select one with word or --word: {format_list(word_names)}.")
    return model.find_word(word_names[0] if word is None else word)


def rewrite_drafts(model: XPrompt, drafts: Sequence[str], word: str | None, guidance: RewriteGuidance) -> list[str]:
    """Rewrite each sentence of each draft, and preserve the whitespace between the sentences.

    A sentence whose rewrite is below `guidance.min_overlap` is decoded again without guidance. If that rewrite is
    also below it, the sentence is returned unchanged.
    """
    word_reference, author = resolve_word(model, word)
    if author not in model.rewrite_templates:
        log.warning(
            "<%s> was not trained for rewriting, so the result may be a copy of the draft or unrelated to it."
            " Train with --model.rewrite_share=0.1, as configs/xprompt_custom.yaml does.",
            model.authors[author],
        )
    segment_lists = [split_draft(draft) for draft in drafts]
    sentences = list(
        dict.fromkeys(segment for segments in segment_lists for segment in segments if split_words(segment))
    )
    rewrite_by_sentence: dict[str, str] = {}
    zero_guidance = replace(guidance, guidance_scale=1, style_weight=0)
    for attempt_guidance in (guidance,) if guidance == zero_guidance else (guidance, zero_guidance):
        rewrites = _rewrite_sentences(model, sentences, word_reference, author, attempt_guidance) if sentences else []
        for sentence, rewrite in zip(sentences, rewrites, strict=True):
            if compute_overlap(sentence, rewrite) >= guidance.min_overlap:
                rewrite_by_sentence[sentence] = rewrite
        sentences = [sentence for sentence in sentences if sentence not in rewrite_by_sentence]
    if sentences:
        log.warning(
            "%d sentences are unchanged, since the word overlap of their rewrites is below min_overlap=%s.",
            len(sentences),
            guidance.min_overlap,
        )
    return ["".join(rewrite_by_sentence.get(segment, segment) for segment in segments) for segments in segment_lists]


def compute_overlap(sentence: str, rewrite: str) -> float:
    """Return the fraction of the distinct words of `sentence` that occur in `rewrite`, ignoring case."""
    words = set(split_words(sentence.casefold()))
    return len(words.intersection(split_words(rewrite.casefold()))) / len(words)


def split_draft(draft: str) -> list[str]:
    """Split `draft` into sentences and the whitespace around them. The segments concatenate to `draft`."""
    sentence_lengths = [
        len("".join(words))
        for line in draft.splitlines()
        for sentence in split_sentences(line)
        for words in batched(sentence.split(), MAX_SEGMENT_WORDS, strict=False)
    ]
    # `split_sentences` normalizes whitespace, so a sentence is located by its non-whitespace character count.
    character_indices = [index for index, character in enumerate(draft) if not character.isspace()]
    boundaries = [0]
    for start, end in pairwise(accumulate(sentence_lengths, initial=0)):
        boundaries += [character_indices[start], character_indices[end - 1] + 1]
    return [draft[start:end] for start, end in pairwise([*boundaries, len(draft)]) if start < end]


def _rewrite_sentences(
    model: XPrompt, sentences: Sequence[str], word: WordReference, author: str, guidance: RewriteGuidance
) -> list[str]:
    template = model.rewrite_templates.get(author, model.templates.rewrite)
    word_values = (word, NEUTRAL_AUTHOR)
    style_prompts = [render_template(model.templates.train[0], word=value, author=author) for value in word_values]
    prompts = []
    for sentence in sentences:
        rewrite_prompts = [render_template(template, word=value, author=author, text=sentence) for value in word_values]
        prompts += guidance.select_prompts(*rewrite_prompts, *style_prompts)
    token_limits = [
        int(MAX_OUTPUT_LENGTH_RATIO * len(token_ids)) + EXTRA_OUTPUT_TOKENS
        for token_ids in model.backbone.tokenizer.encode(sentences)
    ]
    return generate_rewrites(
        model.backbone, *model.tokenize_prompts(prompts), token_limits, model.prompt_tokenizer.end_token_ids, guidance
    )
