"""X-Prompt and its baselines."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import torch
from torch.optim import Optimizer

from lightning_modules.base import PromptModule
from xprops.backbone.architecture import Feature
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.base_model import ForwardPass
from xprops.errors import XPropsError, format_list
from xprops.export import ModelExport, read_export
from xprops.metrics.aggregation import STATISTICS_FIELD
from xprops.protocols import RecordResult, ShardingStrategy, VoicesDataModuleProtocol
from xprops.records import Text
from xprops.seeding import get_global_seed
from xprops.xprompt.author_lora import DEFAULT_LORA_LR, AuthorLora
from xprops.xprompt.chat import resolve_chat_mode
from xprops.xprompt.documents import append_example_separators, estimate_max_tokens
from xprops.xprompt.evaluation import DISTRIBUTIONS, XPromptEvaluator
from xprops.xprompt.excerpts import truncate_few_shot_texts
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompt_builder import PromptBuilder, sample_few_shot_examples
from xprops.xprompt.retrieval import ExampleRetriever
from xprops.xprompt.rewriting.training import RewriteObjective, prepare_rewrite_training
from xprops.xprompt.templates import Templates

LR_PER_EMBEDDING_RMS = 0.2
EMBEDDING_SAMPLE_STRIDE = 7


class XPromptModule(PromptModule[XPrompt]):
    model_class = XPrompt

    def __init__(
        self,
        templates: Templates = Templates(),  # noqa: B008 (never mutated)
        word_length: int = 1,
        start_word: str = "John",
        template_augmentation: bool = True,
        content_augmentation: bool = True,
        keyword_share: float = 0.75,
        shots: int = 0,
        chat: bool | Literal["auto"] = False,
        keep_words: bool = True,
        attribution_candidates: int = 8,
        decoding: DecodingConfig = DecodingConfig(top_p=0.9),  # noqa: B008 (never mutated)
        system_prompt: str | None = None,
        retrieval: bool = False,
        lora_rank: int = 0,
        kv_prefix_length: int = 0,
        kv_prefix_lr: float = 0.012,
        kv_prefix_distillation_tokens: int = 4096,
        rewrite_share: float = 0.0,
        rewrite_sentences: int = 400,
        **kwargs: Any,
    ) -> None:
        """Learns an imaginary word for each author.

        Args:
            templates: The prompt templates.
            word_length: The number of tokens in an imaginary word. 0 selects the baselines that have no trained word.
            start_word: The ordinary word whose embedding initializes each imaginary word.
            template_augmentation: Train on all training templates, not only the first.
            content_augmentation: Put the text's keyword in training prompts.
            keyword_share: The fraction of training prompts that include their keyword.
            shots: The number of the author's training texts that fill {examples}.
            chat: Send prompts through the backbone's chat template. "auto" does so if the backbone is
                instruction-tuned; with `start_from`, it follows the first export.
            keep_words: Freeze the words of `start_from`, and learn only new authors.
            attribution_candidates: The maximum number of candidate words for a test text, including its author's.
            decoding: How samples are generated. It is stored in the export. With `data.multiline`, a null `max_tokens`
                follows the length of the training texts.
            system_prompt: The system message in training, and the default in generation. Requires a chat template.
            retrieval: Fill {examples} with the texts that are most similar to the prompt's keyword or instruction.
            lora_rank: Above 0, learn a LoRA adapter of this rank for each author instead of a word.
            kv_prefix_length: The number of keys and values that a word adds to each layer. Above 0, each training text
                is scored twice, with and without them. It has no effect with `word_length=0`.
            kv_prefix_lr: The peak learning rate of those keys and values, with any optimizer.
            kv_prefix_distillation_tokens: The number of tokens of the author's texts that are distilled into the KV
                prefix before training. 0 disables distillation.
            rewrite_share: Above 0, also train each word to rewrite drafts, on this many target characters per
                character of training text. It has no effect with `word_length=0`.
            rewrite_sentences: The number of training sentences, over all authors, that drafts are made from.
        """
        super().__init__(**kwargs)
        if not 0 <= rewrite_share < math.inf:
            raise XPropsError(f"model.rewrite_share must be >= 0 and finite, got {rewrite_share}.")
        if rewrite_sentences < 1:
            raise XPropsError(f"model.rewrite_sentences must be >= 1, got {rewrite_sentences}.")
        if kv_prefix_lr <= 0:
            raise XPropsError(f"model.kv_prefix_lr must be > 0, got {kv_prefix_lr}.")
        templates.validate(learns_words=word_length > 0 or lora_rank > 0)
        for name, value in (
            ("word_length", word_length),
            ("shots", shots),
            ("lora_rank", lora_rank),
            ("kv_prefix_length", kv_prefix_length),
            ("kv_prefix_distillation_tokens", kv_prefix_distillation_tokens),
        ):
            if value < 0:
                raise XPropsError(f"model.{name} must be >= 0, got {value}.")
        if not 0 <= keyword_share <= 1:
            raise XPropsError(f"model.keyword_share must be from 0 to 1, got {keyword_share}.")
        if self.weight_decay:
            raise XPropsError(
                f"model.weight_decay={self.weight_decay} would shrink words that are not in the batch. Set it to 0."
            )
        if lora_rank and word_length:
            raise XPropsError(f"model.lora_rank={lora_rank} requires model.word_length=0, got {word_length}.")
        if lora_rank and self.start_from:
            raise XPropsError(f"model.lora_rank={lora_rank} does not support model.start_from. Set it to null.")
        if retrieval and (not shots or word_length or lora_rank):  # in training, a text would retrieve itself
            raise XPropsError(
                "model.retrieval=true requires model.shots >= 1, model.word_length=0 and model.lora_rank=0,"
                f" got {shots}, {word_length} and {lora_rank}."
            )
        if lora_rank and self.compile_mode == "auto":  # each author's adapter would require its own graph
            self.compile_mode = False
        self.retrieval = retrieval
        self.lora_rank = lora_rank
        self.templates = templates
        self.word_length = word_length
        self.kv_prefix_length = kv_prefix_length
        self.kv_prefix_lr = kv_prefix_lr
        self.kv_prefix_distillation_tokens = kv_prefix_distillation_tokens
        self.rewrite_share = rewrite_share
        self.rewrite_sentences = rewrite_sentences
        self.rewrite_objective: RewriteObjective | None = None
        self.start_word = start_word
        self.template_augmentation = template_augmentation
        self.keyword_share = keyword_share if content_augmentation else 0.0
        self.shots = shots
        self.chat = chat
        self.system_prompt = system_prompt
        self.keep_words = keep_words
        self.attribution_candidates = attribution_candidates
        self.decoding = decoding
        self.has_trainable_parameters = word_length > 0 or lora_rank > 0

    def setup(self, stage: str) -> None:
        if self.lora_rank and isinstance(self.trainer.strategy, ShardingStrategy):
            raise XPropsError(
                f"model.lora_rank={self.lora_rank} runs one forward pass per author, which FSDP and DeepSpeed cannot"
                " synchronize. Pass --trainer.strategy=ddp."
            )
        super().setup(stage)
        self.authors = self._get_corpus_authors()
        if unknown_authors := [author for author in self.authors if author not in self.prompted_model.authors]:
            raise XPropsError(
                f"The model has no word for {format_list(unknown_authors)}."
                " To add authors, pass its export as model.start_from."
            )
        templates = self.templates.train if self.template_augmentation else self.templates.train[:1]
        example_texts = self.datamodule.splits["train"]
        if self.shots and self.datamodule.multiline:
            excerpts = truncate_few_shot_texts(example_texts, self.shots, self.prompted_model.backbone)
            example_texts = append_example_separators(excerpts)
        few_shot_examples = sample_few_shot_examples(example_texts, self.shots, get_global_seed())
        self.prompt_builder = PromptBuilder(self.prompted_model, templates, self.keyword_share, few_shot_examples)
        if self.retrieval:
            self.prompt_builder.retriever = ExampleRetriever(example_texts, self.shots, get_global_seed())

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.rewrite_share and self.word_length:
            datamodule = cast(VoicesDataModuleProtocol, self.datamodule)
            self.rewrite_objective = prepare_rewrite_training(
                self.prompted_model,
                datamodule.splits["train"],
                self.rewrite_share,
                self.rewrite_sentences,
                partial(datamodule.find_substitutes, map_inference=self.map_inference),
            )

    def build_model(self, device: torch.device) -> XPrompt:
        model = self._create_model(
            [read_export(source) for source in self.start_from], device, multiline=self.datamodule.multiline
        )
        if self.datamodule.multiline and self.decoding.max_tokens is None:
            max_tokens = estimate_max_tokens(model.backbone, self.datamodule.splits["train"])
            model.decoding = replace(self.decoding, max_tokens=max_tokens)
        authors = self._get_corpus_authors()
        if self.keep_words and self.trainer.state.fn == "fit" and model.authors.keys() >= set(authors):
            raise XPropsError(
                "Every author already has a word in model.start_from. Add an author, or set model.keep_words=false."
            )
        model.add_authors(authors, self.word_length, self.start_word, freeze_existing=self.keep_words)
        if self.word_length and self.kv_prefix_length:
            strategy = self.trainer.strategy
            if device.type != "cpu" and not (isinstance(strategy, ShardingStrategy) and strategy.shards_weights):
                model.to(device)  # initialization runs the backbone
            loads_checkpoint = self.is_resuming or self.trainer.state.fn != "fit"  # it replaces the prefixes
            distillation_tokens = 0 if loads_checkpoint else self.kv_prefix_distillation_tokens
            model.add_kv_prefixes(
                self.datamodule.splits["train"], self.kv_prefix_length, get_global_seed(), distillation_tokens
            )
        return model

    def rebuild_model(self, export: ModelExport, device: torch.device) -> XPrompt:
        return self._create_model([export], device, multiline=export.config.get("multiline", False))

    def _create_model(self, exports: Sequence[ModelExport], device: torch.device, *, multiline: bool) -> XPrompt:
        required_features: list[Feature] = []
        if self.word_length and self.kv_prefix_length:
            required_features.append("kv_prefixes")
        if self.decoding.guidance_scale != 1:
            required_features.append("left_padding")
        backbone = load_causal_backbone(self.backbone_config, device, required_features=required_features)
        chat = exports[0].config["chat"] if exports and self.chat == "auto" else resolve_chat_mode(self.chat, backbone)
        create_model = partial(AuthorLora, rank=self.lora_rank) if self.lora_rank else XPrompt
        model = create_model(
            backbone, self.templates, self.decoding, chat=chat, multiline=multiline, system_prompt=self.system_prompt
        )
        for export in exports:
            model.add_words_from_export(export)
        return model

    def _get_corpus_authors(self) -> list[str]:
        return list(dict.fromkeys(text.author for texts in self.datamodule.splits.values() for text in texts))

    def get_init_arguments(self) -> dict[str, Any]:
        return super().get_init_arguments() | {
            "word_length": self.word_length,
            "kv_prefix_length": self.kv_prefix_length,
            "kv_prefix_lr": self.kv_prefix_lr,
            "kv_prefix_distillation_tokens": self.kv_prefix_distillation_tokens,
            "rewrite_share": self.rewrite_share,
            "rewrite_sentences": self.rewrite_sentences,
            "template_augmentation": self.template_augmentation,
            "keyword_share": self.keyword_share,
            "shots": self.shots,
            "retrieval": self.retrieval,
            "lora_rank": self.lora_rank,
            "attribution_candidates": self.attribution_candidates,
        }

    @classmethod
    def parse_init_arguments(cls, export: ModelExport) -> dict[str, Any]:
        return {
            "templates": Templates(**export.config["templates"]),
            "decoding": DecodingConfig(**export.config["decoding"]),
            "chat": export.config["chat"],
            "system_prompt": export.config.get("system_prompt"),
        }

    def get_default_lr(self) -> float:
        """Scale the learning rate by the embeddings' RMS, since Adam updates each element by about that rate."""
        if self.lora_rank:
            return DEFAULT_LORA_LR
        backbone = self.prompted_model.backbone
        token_ids = torch.arange(0, backbone.vocab_size, EMBEDDING_SAMPLE_STRIDE, device=backbone.device)
        return LR_PER_EMBEDDING_RMS * float(backbone.embed_tokens(token_ids).float().square().mean().sqrt())

    def get_optimizer_parameters(self) -> list[Any]:
        words = self.prompted_model.words
        if words.prefix_table is None:
            return super().get_optimizer_parameters()
        return [{"params": [words.table]}, {"params": [words.prefix_table], "lr": self.kv_prefix_lr}]

    def validate_optimizer(self, optimizer: Optimizer) -> None:
        weight_decay = optimizer.defaults.get("weight_decay")
        if weight_decay and self.start_from and self.keep_words:
            raise XPropsError(
                f"optimizer.weight_decay={weight_decay} would shrink the frozen words of model.start_from. Set it to 0."
            )

    def prepare_forward_pass(self, records: Sequence[Text], seed: int) -> ForwardPass:
        prompts = [self.prompt_builder.build_training_prompt(text, seed) for text in records]
        rewrites = self.rewrite_objective.sample_examples(records, seed) if self.rewrite_objective else []
        return self.prompted_model.prepare_forward_pass(prompts, records, rewrites)

    def evaluate_records(self, records: Sequence[Text]) -> list[RecordResult]:
        evaluator = self._build_evaluator()
        if not self.trainer.predicting:
            return evaluator.evaluate_texts(records)
        return [
            RecordResult(row={**text.output_fields, "keyword": text.keyword, "prediction": output}, scores={})
            for text, output in zip(records, evaluator.generate_texts(records), strict=True)
        ]

    def compute_metrics(self, records: Sequence[Text], results: Sequence[RecordResult]) -> dict[str, float]:
        for result in results:
            row, scores = result["row"], result["scores"]
            if row:
                row[STATISTICS_FIELD] = {name: scores[name] for name in DISTRIBUTIONS if name in scores}
        return self._build_evaluator().compute_metrics(records, results)

    def _build_evaluator(self) -> XPromptEvaluator:
        return XPromptEvaluator(
            self.prompt_builder,
            self.authors,
            self.split,
            self.attribution_candidates,
            include_controls=not self.is_fit_validation,
        )
