"""Guided greedy decoding of a rewrite. Without guidance, a rewrite prompt mostly reproduces its draft."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from xprops.backbone.causal import CausalBackbone
from xprops.backbone.causal_generation import generate_batches
from xprops.backbone.decoding import DecodingConfig, merge_decoding_configs
from xprops.backbone.generation import GenerationLoop
from xprops.backbone.guidance import compute_top_p_mask
from xprops.backbone.kv_prefixes import WordInputs, insert_prefix_tokens
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError
from xprops.xprompt.prompts import Prompt

CANDIDATE_TOP_P = 0.95
MAX_STYLE_LOG_RATIO = 4.0  # limits the insertion of names that are frequent in the author's texts


@dataclass
class RewriteGuidance:
    """The guidance weights and the acceptance threshold of a rewrite.

    Args:
        guidance_scale: Above 1, penalizes copying, by guidance against the rewrite prompt without the word.
        style_weight: Above 0, favors the tokens that the word makes more probable in a prompt without the draft.
        min_overlap: A rewrite that retains a lower fraction of its sentence's words is rejected. 0 accepts all.
    """

    guidance_scale: float = 1.5
    style_weight: float = 0.4
    min_overlap: float = 0.5

    def __post_init__(self) -> None:
        if not 1 <= self.guidance_scale < math.inf:
            raise XPropsError(f"guidance_scale must be >= 1 and finite, got {self.guidance_scale}.")
        if not 0 <= self.style_weight < math.inf:
            raise XPropsError(f"style_weight must be >= 0 and finite, got {self.style_weight}.")
        if not 0 <= self.min_overlap <= 1:
            raise XPropsError(f"min_overlap must be from 0 to 1, got {self.min_overlap}.")

    def select_prompts(
        self,
        rewrite_prompt: Prompt,
        negative_rewrite_prompt: Prompt,
        style_prompt: Prompt,
        negative_style_prompt: Prompt,
    ) -> list[Prompt]:
        """Return the prompts of one sequence that have a non-zero weight. A negative prompt has no word."""
        prompts = [rewrite_prompt]
        if self.guidance_scale > 1:
            prompts.append(negative_rewrite_prompt)
        if self.style_weight:
            prompts += [style_prompt, negative_style_prompt]
        return prompts


class RewriteProcessor(LogitsProcessor):
    """Combines the consecutive batch rows of each sequence, which then generate the same token and finish together.

    Args:
        guidance: The weights and the layout of the rows.
        row_count: The number of rows per sequence.
        stop_token_mask: Boolean, (vocab_size,). `style_weight` skips these tokens, since the draft sets the length.
    """

    def __init__(self, guidance: RewriteGuidance, row_count: int, stop_token_mask: Tensor) -> None:
        self.guidance = guidance
        self.row_count = row_count
        self.stop_token_mask = stop_token_mask

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        log_probs = scores.log_softmax(-1).unflatten(0, (-1, self.row_count)).unbind(1)
        guided_scores = log_probs[0].clone()
        if self.guidance.guidance_scale > 1:
            guided_scores += (self.guidance.guidance_scale - 1) * (log_probs[0] - log_probs[1])
        if self.guidance.style_weight:
            log_ratios = (log_probs[-2] - log_probs[-1]).clamp(-MAX_STYLE_LOG_RATIO, MAX_STYLE_LOG_RATIO)
            guided_scores += self.guidance.style_weight * log_ratios.masked_fill(self.stop_token_mask, 0)
        is_candidate = compute_top_p_mask(log_probs[0].exp(), CANDIDATE_TOP_P)
        return guided_scores.masked_fill(~is_candidate, -torch.inf).repeat_interleave(self.row_count, 0)


@torch.no_grad()
def generate_rewrites(
    backbone: CausalBackbone,
    examples: Sequence[TokenizedExample],
    word_embeddings: WordInputs,
    token_limits: Sequence[int],
    stop_token_ids: Sequence[int],
    guidance: RewriteGuidance,
) -> list[str]:
    """Generate one line for each sequence.

    Args:
        backbone: The frozen model.
        examples: The results of `guidance.select_prompts` for each sequence, concatenated.
        word_embeddings: The embeddings of negative token ids.
        token_limits: The maximum number of new tokens for each sequence.
        stop_token_ids: Tokens that end a sequence, in addition to EOS and a newline.
        guidance: The weights of the rows.
    """
    examples, word_embeddings = insert_prefix_tokens(examples, word_embeddings)
    prompts = [example.prompt_ids for example in examples]
    decoding = merge_decoding_configs([DecodingConfig(token_limit) for token_limit in token_limits])
    longest_prompt = max(prompts, key=len)
    sequence_length = len(longest_prompt) + decoding.token_limit
    backbone.validate_sequence_length(sequence_length, "A sentence with its rewrite", longest_prompt)

    row_count = len(prompts) // len(token_limits)
    loop = GenerationLoop(backbone, decoding, (), None, *backbone.line_token_masks, stop_token_ids)
    loop.logits_processors.append(RewriteProcessor(guidance, row_count, loop.stop_token_mask))
    prompts_by_sequence = [prompts[start : start + row_count] for start in range(0, len(prompts), row_count)]
    generate_batches(backbone, loop, prompts_by_sequence, word_embeddings)
    return [output.text.partition("\n")[0].strip() for output in loop.get_outputs()]
