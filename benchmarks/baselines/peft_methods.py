"""PEFT's soft prompt, prefix and LoRA, trained for one epoch. A style corpus gets one adapter per author."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from peft.tuners.cartridge.utils import initialize_kv_prefix_from_text
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, get_linear_schedule_with_warmup

from benchmarks.baselines.common import IGNORE_INDEX, TokenIds, load_model, pad_token_ids
from benchmarks.worker import Job
from xprops.backbone.devices import get_peak_memory_bytes

type Batch = Sequence[tuple[TokenIds, TokenIds, TokenIds]]  # the fields of each `TokenizedExample`

NUM_VIRTUAL_TOKENS = 32
LORA_RANK = 8
WARMUP_FRACTION = 0.1


def train_peft_method(job: Job, start_time: float, method_name: str, lr: float) -> dict[str, float]:
    """Return the final validation loss, the seconds since `start_time` without validation, and the peak memory."""
    is_causal = job.workload["is_causal"]
    auto_class = AutoModelForCausalLM if is_causal else AutoModelForSeq2SeqLM
    base_model = load_model(auto_class, job, "eager" if job.device == "cpu" else "sdpa")
    torch.manual_seed(0)
    validation_seconds = total_nll = 0.0
    token_count = 0
    for group in job.workload["groups"]:
        model = get_peft_model(base_model, _build_peft_config(method_name, is_causal=is_causal)).eval()
        if method_name == "prefix" and is_causal:  # a random prefix starts from a much higher loss
            tokenizer = AutoTokenizer.from_pretrained(job.model_name)
            initialize_kv_prefix_from_text(
                model, tokenizer, text=group["sample_text"], use_chat_template=False, max_length=NUM_VIRTUAL_TOKENS
            )
        _train_model(job, model, group["train_batches"], lr)

        validation_start_time = time.time()
        with torch.no_grad():
            for batch in group["validation_batches"]:
                batch_token_count = sum(len(target_ids) for _, target_ids, _ in batch)
                total_nll += float(_compute_loss(job, model, batch)) * batch_token_count
                token_count += batch_token_count
        validation_seconds += time.time() - validation_start_time
        if method_name == "lora":
            model.unload()
    return {
        "loss": total_nll / token_count,
        "seconds": time.time() - start_time - validation_seconds,
        "memory_bytes": get_peak_memory_bytes(torch.device(job.device)),
    }


def _build_peft_config(method_name: str, *, is_causal: bool) -> Any:
    task_type = "CAUSAL_LM" if is_causal else "SEQ_2_SEQ_LM"
    if method_name == "lora":
        return LoraConfig(task_type=task_type, r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    if method_name == "prefix":
        return PrefixTuningConfig(task_type=task_type, num_virtual_tokens=NUM_VIRTUAL_TOKENS)
    return PromptTuningConfig(
        task_type=task_type,
        num_virtual_tokens=NUM_VIRTUAL_TOKENS,
        num_transformer_submodules=1,
        prompt_tuning_init="SAMPLE_VOCAB",
    )


def _train_model(job: Job, model: Any, batches: Sequence[Batch], lr: float) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0, fused=True)
    scheduler = get_linear_schedule_with_warmup(optimizer, int(WARMUP_FRACTION * len(batches)), len(batches))
    for batch in batches:
        _compute_loss(job, model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if job.device != "cpu":
        torch.accelerator.synchronize(job.device)


def _compute_loss(job: Job, model: Any, batch: Batch) -> Tensor:
    """Return the mean loss over the batch's target tokens."""
    decoder_inputs = {}
    if job.workload["is_causal"]:
        sequences = [prompt_ids + target_ids for prompt_ids, target_ids, _ in batch]
        label_ids = [[IGNORE_INDEX] * len(prompt_ids) + target_ids for prompt_ids, target_ids, _ in batch]
    else:
        sequences = [prompt_ids for prompt_ids, _, _ in batch]
        label_ids = [[IGNORE_INDEX] * (len(start_ids) - 1) + target_ids for _, target_ids, start_ids in batch]
        decoder_inputs["decoder_input_ids"], decoder_inputs["decoder_attention_mask"] = pad_token_ids(
            [start_ids + target_ids[:-1] for _, target_ids, start_ids in batch], job.device
        )
    input_ids, attention_mask = pad_token_ids(sequences, job.device)
    labels, _ = pad_token_ids(label_ids, job.device, padding_value=IGNORE_INDEX)
    return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **decoder_inputs).loss
