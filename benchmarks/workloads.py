"""The examples of each benchmark case: token ids for the baselines, and strings for xprops."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from typing import Any

import torch

from benchmarks.worker import Job, Workload
from datamodules.style import StyleDataModule
from datamodules.xsum import XSumDataModule
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.props.generator import Props
from xprops.props.model import AdaptedModel
from xprops.props.prefixes import PrefixMethod
from xprops.props.tasks import infer_task_defaults
from xprops.records import Example, Text
from xprops.storage import format_jsonl, write_text
from xprops.xprompt.keywords import KeywordConfig
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompt_builder import PromptBuilder, sample_few_shot_examples
from xprops.xprompt.prompts import Prompt, WordReference
from xprops.xprompt.templates import Templates

GENERATION_START_WORDS = ("John", "Mary", "David", "Anna")  # one per author, so that their embeddings differ
TRAINING_START_WORD = "Quetzalcoatl"  # PEFT also adds its tokens to the LM head, where their probability must be low
AUTHOR_COUNT = len(GENERATION_START_WORDS)
EXAMPLES_PER_STEP = 32
SHOT_COUNT = 32
PROPS_CONFIG: dict[str, Any] = {"layers": None, "prompt_length": 20, "rules": 8, "width": 256, "depth": 2}
MAX_SOURCE_TOKENS = 512
MAX_SUMMARY_TOKENS = 62


def build_xprompt_train_workload(job: Job) -> Workload:
    model = load_xprompt_model(job)
    records = _read_style_records(job)
    model.add_authors([record.author for record in records], 1, TRAINING_START_WORD)
    keyword_entries = ({"text": record.text, "keyword": record.keyword} for record in records)
    write_text(Path(job.directory, "keywords.jsonl"), format_jsonl(keyword_entries))
    if job.is_verification:  # no sampling, so all implementations get the same prompts at every step
        prompt_builder = PromptBuilder(model, model.templates.train[:1], 1.0, {})
    else:
        prompt_builder = PromptBuilder(model, model.templates.train, 0.75, {})
    prompts = [prompt_builder.build_training_prompt(record, 0) for record in records]
    target_ids = model.prompt_tokenizer.encode_targets([record.text for record in records])
    return _build_peft_inputs(model, prompts) | {
        "baseline_name": "PEFT",
        "target_ids": target_ids,
        "examples_per_step": EXAMPLES_PER_STEP,
        "batch_tokens": _compute_batch_tokens([len(token_ids) for token_ids in target_ids]),
        "lr": 0.01,
    }


def build_keywords_workload(job: Job) -> Workload:
    return _get_generation_token_ids(load_xprompt_model(job)) | {
        "baseline_name": "transformers",
        "texts": [record.text for record in _read_style_records(job)],
        "keyword_config": asdict(KeywordConfig()),
    }


def build_k_shot_workload(job: Job) -> Workload:
    model = load_xprompt_model(job)
    splits = StyleDataModule(job.corpus, top_authors=2, max_test=job.example_count // 2).splits
    shots_by_author = sample_few_shot_examples(splits["train"], SHOT_COUNT, 0)
    texts_by_author = {
        author: [record.text for record in splits["test"] if record.author == author] for author in shots_by_author
    }
    return {
        "baseline_name": "transformers",
        "shots_by_author": shots_by_author,
        "texts_by_author": texts_by_author,
        "prompt_ids": model.prompt_tokenizer.encode_prompts(
            [(few_shot_prompt,) for few_shot_prompt in shots_by_author.values()]
        ),
        "target_ids_by_prompt": [model.prompt_tokenizer.encode_targets(texts) for texts in texts_by_author.values()],
    }


def build_xprompt_generate_workload(job: Job) -> Workload:
    model = load_xprompt_model(job)
    records = _read_style_records(job)
    authors = sorted({record.author for record in records})
    for author, start_word in zip(authors, GENERATION_START_WORDS, strict=False):
        model.add_authors([author], 1, start_word, freeze_existing=False)
    model.save(Path(job.directory, "export"))
    prompts = [model.render_prompt(model.templates.test, record.author, keyword=record.keyword) for record in records]
    return {
        **_get_generation_token_ids(model),
        **_build_peft_inputs(model, prompts),
        "baseline_name": "PEFT",
        "prompt_strings": [_format_prompt(prompt) for prompt in prompts],
        "max_new_tokens": model.decoding.max_tokens,
    }


def build_props_train_workload(job: Job) -> Workload:
    examples = _read_xsum_examples(job)
    model = _build_props_model(job, examples)
    with torch.no_grad():  # a forward pass sets the prefix, whose length the baseline must match
        model(examples[:1])
    assert isinstance(model.method, PrefixMethod)
    prefix = model.backbone.attention_overrides.get(model.method.attention_modules[0].module).prefix
    assert prefix is not None
    return _tokenize_examples(model, examples) | {
        "baseline_name": "plain prefix tuning on transformers",
        "prefix_length": prefix.keys.shape[2],
        "examples_per_step": EXAMPLES_PER_STEP,
        "batch_tokens": _compute_batch_tokens([token_counts[0] for token_counts in model.count_tokens(examples)]),
        "lr": 1e-3,
    }


def build_beam_search_workload(job: Job) -> Workload:
    examples = _read_xsum_examples(job)
    model = _build_props_model(job, examples)
    model.save(Path(job.directory, "export"))
    return _tokenize_examples(model, examples) | {
        "baseline_name": "transformers",
        "texts": [example.source for example in examples],
        "decoding_config": asdict(model.decoding),
    }


def build_style_data_config(job: Job) -> dict[str, Any]:
    return {
        "path": job.corpus,
        "top_authors": AUTHOR_COUNT,
        "max_train": job.example_count // AUTHOR_COUNT,
        "max_validation": 1,
        "max_test": 1,
    }


def build_xsum_data_config(job: Job) -> dict[str, Any]:
    return {
        "path": job.corpus,
        "article_types": False,
        "max_train": job.example_count,
        "max_validation": 1,
        "max_test": 1,
    }


def build_backbone_config(job: Job) -> BackboneConfig:
    return BackboneConfig(job.model_name, dtype=job.dtype)  # type: ignore[arg-type]


def load_xprompt_model(job: Job, device: str = "cpu") -> XPrompt:
    """Load an X-Prompt model that has no imaginary words yet."""
    backbone = load_causal_backbone(build_backbone_config(job), torch.device(device))
    return XPrompt(backbone, Templates(), DecodingConfig()).to(device)


def _compute_batch_tokens(token_counts: list[int]) -> int:
    """Return the `data.batch_tokens` at which xprops takes as many steps per epoch as the baseline."""
    step_count = math.ceil(len(token_counts) / EXAMPLES_PER_STEP)
    return math.ceil(sum(token_counts) / step_count)


def _read_style_records(job: Job) -> list[Text]:
    """Read shuffled records. Each keyword is the text's longest word, since a random model cannot extract keywords."""
    records = [
        replace(record, keyword=max(record.text.replace("<", " ").split(), key=len))
        for record in StyleDataModule(**build_style_data_config(job)).splits["train"]
    ]
    Random(0).shuffle(records)
    return records


def _get_word_name(word: WordReference) -> str:
    name, _weight = word.weights[0]
    return name


def _format_prompt(prompt: Prompt) -> str:
    """Format a prompt in the `<name>` syntax of `XPrompt.generate`."""
    return "".join(
        f"<{_get_word_name(segment)}>" if isinstance(segment, WordReference) else str(segment) for segment in prompt
    )


def _build_peft_inputs(model: XPrompt, prompts: list[Prompt]) -> Workload:
    """Encode imaginary words as PEFT's added tokens, whose ids start at `vocab_size`."""

    def get_word_ids(word: WordReference) -> list[int]:
        return [model.backbone.vocab_size + model.words.row_ranges[_get_word_name(word)][0]]

    return {
        "prompt_ids": model.prompt_tokenizer.encode_prompts(prompts, get_word_ids),
        "word_embeddings": model.words.table.tolist(),
    }


def _get_generation_token_ids(model: XPrompt) -> Workload:
    blank_token_mask, newline_token_mask = model.backbone.line_token_masks
    return {
        "bos_token_id": model.backbone.bos_token_id,
        "blank_token_ids": blank_token_mask.nonzero().flatten().tolist(),
        "newline_token_ids": newline_token_mask.nonzero().flatten().tolist(),
    }


def _read_xsum_examples(job: Job) -> list[Example]:
    return XSumDataModule(**build_xsum_data_config(job)).splits["train"]


def _build_props_model(job: Job, examples: list[Example]) -> AdaptedModel:
    torch.manual_seed(0)
    return AdaptedModel(
        build_backbone_config(job),
        torch.device("cpu"),
        Props(**PROPS_CONFIG),
        infer_task_defaults(examples),
        DecodingConfig(MAX_SUMMARY_TOKENS, beams=6, no_repeat_ngram=3),
        MAX_SOURCE_TOKENS,
        MAX_SUMMARY_TOKENS,
    )


def _tokenize_examples(model: AdaptedModel, examples: list[Example]) -> Workload:
    tokenized_examples = model.tokenize_examples(examples)
    return {
        "source_ids": [example.prompt_ids for example in tokenized_examples],
        "target_ids": [example.target_ids for example in tokenized_examples],
        "decoder_start_ids": tokenized_examples[0].decoder_start_ids,
    }
