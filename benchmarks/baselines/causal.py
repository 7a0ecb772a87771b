"""Scoring and generation with an unmodified causal model of transformers."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.baselines.common import (
    IGNORE_INDEX,
    BaselineOptions,
    TokenIds,
    compile_model,
    load_model,
    map_batches,
    pad_token_ids,
)
from benchmarks.worker import IterationTimer, Job
from xprops.backbone.packing import find_common_prefix
from xprops.xprompt.keywords import parse_candidates

MAX_RANKING_BATCH_SIZE = 16  # scoring has more tokens per sequence than a decoding step, and is faster in small batches


class SharedPromptCache:
    """The KV cache of the leading tokens that all prompts have in common. It is empty unless `enabled`."""

    def __init__(self, model: Any, prompt_ids: Sequence[TokenIds], *, enabled: bool) -> None:
        self.token_ids: TokenIds = find_common_prefix([token_ids[:-1] for token_ids in prompt_ids]) if enabled else []
        self.device = model.device
        if self.token_ids:
            input_ids = torch.tensor([self.token_ids], device=self.device)
            self.cache = model(input_ids, use_cache=True, logits_to_keep=1).cache

    def build_inputs(self, sequences: Sequence[TokenIds]) -> dict[str, Any]:
        """Return model inputs for complete sequences, with padding between the shared prompt and each suffix."""
        suffixes = [token_ids[len(self.token_ids) :] for token_ids in sequences]
        suffix_ids, suffix_mask = pad_token_ids(suffixes, self.device, padding_side="left")
        shared_prompt_ids = suffix_ids.new_tensor(self.token_ids).expand(len(sequences), -1)
        inputs = {
            "input_ids": torch.cat([shared_prompt_ids, suffix_ids], 1),
            "attention_mask": torch.cat([torch.ones_like(shared_prompt_ids), suffix_mask], 1),
        }
        if self.token_ids:
            cache = deepcopy(self.cache)
            cache.batch_repeat_interleave(len(sequences))
            inputs["cache"] = cache
        return inputs


def compute_sequence_lengths(prompt_ids: Sequence[TokenIds], target_ids: Sequence[TokenIds]) -> list[int]:
    return [len(prompt) + len(target) for prompt, target in zip(prompt_ids, target_ids, strict=True)]


def compute_token_losses(
    model: Any,
    prompt_ids: Sequence[TokenIds],
    target_ids: Sequence[TokenIds],
    shared_prompt: SharedPromptCache,
    *,
    target_logits_only: bool,
) -> Tensor:
    """Return the cross-entropy of each target token, left-padded with zeros to (batch_size, max_target_length)."""
    sequences = [prompt + target[:-1] for prompt, target in zip(prompt_ids, target_ids, strict=True)]
    inputs = shared_prompt.build_inputs(sequences)
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    for input_name in ("input_ids", "position_ids"):
        inputs[input_name] = inputs[input_name][:, len(shared_prompt.token_ids) :]
    labels, _ = pad_token_ids(target_ids, model.device, padding_side="left", padding_value=IGNORE_INDEX)
    max_target_length = labels.shape[1]
    logits_to_keep = max_target_length if target_logits_only else 0
    logits = model(**inputs, use_cache=bool(shared_prompt.token_ids), logits_to_keep=logits_to_keep).logits
    target_logits = logits[:, -max_target_length:].flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(target_logits, labels.flatten(), reduction="none").view_as(labels)


def score_targets(
    model: Any, prompt_ids: list[TokenIds], target_ids: list[TokenIds], options: BaselineOptions
) -> list[float]:
    """Return the negative log-likelihood of each target, given its prompt."""
    shared_prompt = SharedPromptCache(model, prompt_ids, enabled=options.optimized and bool(prompt_ids))

    def score_batch(batch_indices: Sequence[int]) -> list[float]:
        token_losses = compute_token_losses(
            model,
            [prompt_ids[index] for index in batch_indices],
            [target_ids[index] for index in batch_indices],
            shared_prompt,
            target_logits_only=options.optimized,
        )
        return token_losses.sum(1).tolist()

    return map_batches(score_batch, compute_sequence_lengths(prompt_ids, target_ids), options)


def generate_lines(
    job: Job,
    model: Any,
    tokenizer: Any,
    prompt_ids: list[TokenIds],
    max_new_tokens: int,
    options: BaselineOptions,
    *,
    reuse_cache: bool,
) -> list[str]:
    """Greedily decode after each prompt, up to the first newline."""
    shared_prompt = SharedPromptCache(model, prompt_ids, enabled=reuse_cache)

    def generate_batch(batch_indices: Sequence[int]) -> list[str]:
        inputs = shared_prompt.build_inputs([prompt_ids[index] for index in batch_indices])
        output_ids = model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            begin_suppress_tokens=job.workload["blank_token_ids"],
            eos_token_id=[tokenizer.eos_token_id, *job.workload["newline_token_ids"]],
            pad_token_id=tokenizer.eos_token_id,
        )
        generated_ids = output_ids[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(generated_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.partition("\n")[0].strip() for text in texts]

    return map_batches(generate_batch, [len(token_ids) for token_ids in prompt_ids], options)


@torch.no_grad()
def run_keywords(job: Job, timer: IterationTimer, **overrides: Any) -> None:
    options = replace(BaselineOptions(batch_size=16), **overrides)
    ranking_options = replace(options, batch_size=min(options.batch_size, MAX_RANKING_BATCH_SIZE))
    model = load_model(AutoModelForCausalLM, job, options.attention)
    tokenizer = AutoTokenizer.from_pretrained(job.model_name)
    compile_model(model, options.compiled)
    texts = job.workload["texts"]
    keyword_config = job.workload["keyword_config"]
    bos_token_id = job.workload["bos_token_id"]
    encode_text = partial(tokenizer.encode, add_special_tokens=False)

    def extract_candidates() -> list[list[str]]:
        prompt_ids = [[bos_token_id, *encode_text(keyword_config["extraction"].format(text=text))] for text in texts]
        lines = generate_lines(
            job, model, tokenizer, prompt_ids, keyword_config["max_tokens"], options, reuse_cache=options.optimized
        )
        return [
            parse_candidates(text, line)[: keyword_config["candidates"]]
            for text, line in zip(texts, lines, strict=True)
        ]

    def select_keywords() -> list[str]:
        texts_with_candidates = list(zip(texts, extract_candidates(), strict=True))
        candidate_pairs = [
            (text, keyword)
            for text, candidates in texts_with_candidates
            if len(candidates) > 1
            for keyword in candidates
        ]
        prompt_ids = [
            [bos_token_id, *encode_text(keyword_config["ranking"].format(keyword=keyword) + "\n")]
            for _, keyword in candidate_pairs
        ]
        target_ids = [encode_text(text + "\n") for text, _ in candidate_pairs]
        losses = score_targets(model, prompt_ids, target_ids, ranking_options)
        loss_by_candidate = dict(zip(candidate_pairs, losses, strict=True))
        return [
            min(candidates, key=lambda keyword: loss_by_candidate.get((text, keyword), 0), default="")
            for text, candidates in texts_with_candidates
        ]

    timer.run_iterations(select_keywords)


@torch.no_grad()
def run_k_shot(job: Job, timer: IterationTimer, **overrides: Any) -> None:
    options = replace(BaselineOptions(batch_size=4), **overrides)
    model = load_model(AutoModelForCausalLM, job, options.attention)
    compile_model(model, options.compiled)

    def score_texts() -> list[float]:
        losses = []
        for prompt, target_ids in zip(job.workload["prompt_ids"], job.workload["target_ids_by_prompt"], strict=True):
            losses += score_targets(model, [prompt] * len(target_ids), target_ids, options)
        return losses

    timer.run_iterations(score_texts)
