"""Imaginary words as PEFT's trainable tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import TrainableTokensConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.baselines.causal import (
    SharedPromptCache,
    compute_sequence_lengths,
    compute_token_losses,
    generate_lines,
)
from benchmarks.baselines.common import (
    IGNORE_INDEX,
    BaselineOptions,
    compile_model,
    load_model,
    pad_token_ids,
    run_training_loop,
)
from benchmarks.worker import IterationTimer, Job


def load_peft_model(job: Job, options: BaselineOptions) -> Any:
    """Add trainable tokens as in PEFT's guide. `options.optimized` unties the LM head, which then has no gradient."""
    model = load_model(AutoModelForCausalLM, job, options.attention)
    word_embeddings = torch.tensor(job.workload["word_embeddings"])
    original_vocab_size = model.config.vocab_size
    extended_vocab_size = original_vocab_size + len(word_embeddings)
    original_head_weight = model.lm_head.weight.detach().clone() if options.optimized else None
    model.resize_token_embeddings(extended_vocab_size, mean_resizing=False)
    with torch.no_grad():
        # An untied head gets random weights for the new tokens, which could then be generated.
        model.lm_head.weight[original_vocab_size:] = 0
        model.get_input_embeddings().weight[original_vocab_size:] = word_embeddings
    if original_head_weight is not None:
        model.config.tie_word_embeddings = False
        model._tied_weights_keys = None
        model.all_tied_weights_keys = {}
        model.lm_head.weight = nn.Parameter(original_head_weight)
    peft_config = TrainableTokensConfig(token_indices=list(range(original_vocab_size, extended_vocab_size)))
    return get_peft_model(model, peft_config).eval()


def run_training(job: Job, timer: IterationTimer, **overrides: Any) -> None:
    options = replace(BaselineOptions(batch_size=32), **overrides)
    model = load_peft_model(job, options)
    compile_model(model, options.compiled)
    prompt_ids = job.workload["prompt_ids"]
    target_ids = job.workload["target_ids"]
    empty_cache = SharedPromptCache(model, prompt_ids, enabled=False)

    def compute_loss(batch_indices: Sequence[int]) -> Tensor:
        prompts = [prompt_ids[index] for index in batch_indices]
        targets = [target_ids[index] for index in batch_indices]
        if options.optimized:
            token_losses = compute_token_losses(model, prompts, targets, empty_cache, target_logits_only=True)
            return token_losses.sum() / sum(map(len, targets))
        examples = list(zip(prompts, targets, strict=True))
        input_ids, attention_mask = pad_token_ids([prompt + target for prompt, target in examples], job.device)
        label_ids = [[IGNORE_INDEX] * len(prompt) + target for prompt, target in examples]
        labels, _ = pad_token_ids(label_ids, job.device, padding_value=IGNORE_INDEX)
        return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss

    run_training_loop(job, timer, model, compute_loss, compute_sequence_lengths(prompt_ids, target_ids), options)


@torch.no_grad()
def run_generation(job: Job, timer: IterationTimer, **overrides: Any) -> None:
    options = replace(BaselineOptions(batch_size=16), **overrides)
    model = load_peft_model(job, options)
    tokenizer = AutoTokenizer.from_pretrained(job.model_name)
    if options.optimized:
        model = model.merge_and_unload()
    compile_model(model, options.compiled)
    if options.cache == "static":
        model.generation_config.cache_implementation = options.cache
    prompt_ids = job.workload["prompt_ids"]
    max_new_tokens = job.workload["max_new_tokens"]
    reuse_cache = options.cache == "reused"
    timer.run_iterations(
        lambda: generate_lines(job, model, tokenizer, prompt_ids, max_new_tokens, options, reuse_cache=reuse_cache)
    )
