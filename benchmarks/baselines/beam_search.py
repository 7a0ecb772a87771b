"""Beam search with unmodified transformers, without a prefix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from benchmarks.baselines.common import BaselineOptions, compile_model, load_model, map_batches, pad_token_ids
from benchmarks.worker import IterationTimer, Job


@torch.no_grad()
def run_beam_search(job: Job, timer: IterationTimer, **overrides: Any) -> None:
    options = replace(BaselineOptions(batch_size=16), **overrides)
    model = load_model(AutoModelForSeq2SeqLM, job, options.attention)
    tokenizer = AutoTokenizer.from_pretrained(job.model_name)
    compile_model(model, options.compiled)
    source_ids = job.workload["source_ids"]
    decoder_start_ids = job.workload["decoder_start_ids"]
    decoding_config = job.workload["decoding_config"]
    model.generation_config = GenerationConfig(
        num_beams=decoding_config["beams"],
        max_new_tokens=decoding_config["max_tokens"],
        no_repeat_ngram_size=decoding_config["no_repeat_ngram"],
        decoder_start_token_id=decoder_start_ids[0],
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        cache_implementation=options.cache,
    )

    def generate_batch(batch_indices: Sequence[int]) -> list[str]:
        input_ids, attention_mask = pad_token_ids(
            [source_ids[index] for index in batch_indices], job.device, padding_value=tokenizer.pad_token_id
        )
        decoder_input_ids = input_ids.new_tensor([decoder_start_ids] * len(batch_indices))
        generated_ids = model.generate(input_ids, attention_mask=attention_mask, decoder_input_ids=decoder_input_ids)
        texts = tokenizer.batch_decode(generated_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]

    source_lengths = [len(token_ids) for token_ids in source_ids]
    timer.run_iterations(lambda: map_batches(generate_batch, source_lengths, options))
