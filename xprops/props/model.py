"""A backbone adapted by PROPS or by one of its baselines."""

import heapq
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch

from xprops.backbone.base import Backbone, SequenceScores
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig, GeneratedText, warn_about_truncation
from xprops.backbone.loading import load_backbone
from xprops.backbone.tokens import TokenizedExample
from xprops.base_model import ForwardPass, PromptedModel
from xprops.errors import XPropsError
from xprops.export import ModelExport
from xprops.props.generator import Props
from xprops.props.method import Method, Request
from xprops.props.tasks import TaskDefaults, resolve_task
from xprops.props.token_counts import TokenCounter
from xprops.records import Example
from xprops.seeding import derive_seed
from xprops.xprompt.chat import ChatMode, resolve_chat_mode
from xprops.xprompt.prompts import PromptTokenizer

LONGEST_TARGET_CANDIDATES = 1000
RETOKENIZATION_MARGIN = 4  # tokens that a truncated source may gain when it is decoded and put in a chat template


class AdaptedModel(PromptedModel):
    """A backbone with a `Method`.

    Args:
        backbone_config: The backbone to load.
        device: Determines the backbone's "auto" dtype.
        method: The method, not yet attached.
        tasks: The task defaults by name.
        decoding: The default decoding config.
        max_source_tokens: The length at which sources are truncated.
        max_target_tokens: The length at which targets are truncated.
        chat: Make the source a user message and the target its reply. "auto" does so on an instruction-tuned backbone.
        system_prompt: The system message before each source.
    """

    model_type = "props"

    def __init__(
        self,
        backbone_config: BackboneConfig,
        device: torch.device,
        method: Method,
        tasks: Mapping[str, TaskDefaults],
        decoding: DecodingConfig,
        max_source_tokens: int,
        max_target_tokens: int,
        *,
        chat: ChatMode = False,
        system_prompt: str | None = None,
    ) -> None:
        # A method's effect differs between examples, so they cannot share packed tokens.
        backbone = load_backbone(
            backbone_config,
            device,
            is_trainable=method.tunes_backbone,
            use_packing=False,
            required_features=method.required_features,
        )
        super().__init__(backbone)
        self.method = method
        self.tasks = dict(tasks)
        self.has_automatic_limit = decoding.max_tokens is None
        self.decoding = replace(decoding, max_tokens=decoding.max_tokens or max_target_tokens)
        self.max_source_tokens = max_source_tokens
        self.max_target_tokens = max_target_tokens
        self.system_prompt = system_prompt
        self.chat_tokenizer = _build_chat_tokenizer(self.backbone, chat, system_prompt)
        self._validate_max_lengths(max(max_target_tokens, self.decoding.token_limit))
        self.extend_generation_limit([])
        method.attach(self.backbone, list(tasks))

    def extend_generation_limit(self, examples: Sequence[Example]) -> None:
        """If `decoding.max_tokens` was null, increase it to the longest target plus EOS, within the backbone's context.

        Args:
            examples: The training examples. Only those with the longest targets in bytes are tokenized.
        """
        if not self.has_automatic_limit:
            return
        targets = (example.target for example in examples)
        longest_targets = heapq.nlargest(LONGEST_TARGET_CANDIDATES, targets, key=lambda target: len(target.encode()))
        token_limit = max([self.max_target_tokens, *map(len, self.backbone.encode_targets(longest_targets))]) + 1
        if self.backbone.max_position_embeddings:
            token_limit = min(token_limit, self.backbone.max_position_embeddings - self._count_context_tokens())
        self.decoding = replace(self.decoding, max_tokens=token_limit)

    def _count_context_tokens(self) -> int:
        """Return the number of decoder positions before the target of the longest source."""
        if self.chat_tokenizer:
            return len(self.chat_tokenizer.encode_prompts([()])[0]) + self.max_source_tokens + RETOKENIZATION_MARGIN
        tokenized_example = self.backbone.add_special_tokens([0] * self.max_source_tokens, [], None)
        return len(
            tokenized_example.prompt_ids
            if isinstance(self.backbone, CausalBackbone)
            else tokenized_example.decoder_start_ids
        )

    def _validate_max_lengths(self, max_target_tokens: int) -> None:
        backbone = self.backbone
        required_length = max(
            len(backbone.add_special_tokens([0] * self.max_source_tokens, [], None).prompt_ids),
            self._count_context_tokens() + max_target_tokens,
        )
        if backbone.max_position_embeddings and required_length > backbone.max_position_embeddings:
            raise XPropsError(
                f"The longest example would have {required_length} tokens, but the context of"
                f" {backbone.backbone_config.name} is {backbone.max_position_embeddings} (max_position_embeddings)."
                " Lower model.max_source_tokens, model.max_target_tokens or model.decoding.max_tokens."
            )

    def generate(
        self,
        sources: str | Sequence[str],
        conditions: Mapping[str, str] | None = None,
        *,
        task: str | None = None,
        languages: tuple[str, str] | None = None,
        seed: int | None = None,
        **decoding: Any,
    ) -> Any:
        """Generate the target of each source.

        Args:
            sources: A text, or a list of texts.
            conditions: Texts by name, such as {"instruction": ...}, which may be new. The task supplies defaults.
            task: The name of a trained task, if there are several.
            languages: The codes of source and target, such as ("en", "fr"), for mBART, M2M100 and NLLB.
            seed: The sampling seed. None selects a random seed.
            decoding: Overrides of the fields of `DecodingConfig`.

        Returns:
            A text if `sources` is a text, else a list of texts.
        """
        config = self.decoding.apply_overrides(decoding)
        texts = [sources] if isinstance(sources, str) else sources
        examples = self.build_examples(texts, conditions, task=task, languages=languages)
        outputs = self.generate_with_warnings(examples, config, secrets.randbits(60) if seed is None else seed)
        return outputs[0] if isinstance(sources, str) else outputs

    def build_examples(
        self,
        sources: Sequence[str],
        conditions: Mapping[str, str] | None = None,
        *,
        task: str | None = None,
        languages: tuple[str, str] | None = None,
    ) -> list[Example]:
        """Return an example without a target for each source. `generate` describes the arguments."""
        if not all(isinstance(source, str) for source in sources):
            raise XPropsError("A source of a PROPS model must be a string. Pass the text of the user's message.")
        if languages and not self.backbone.language_codes:
            raise XPropsError(
                f"languages={languages} cannot apply: {self.backbone.backbone_config.name} has no language tokens."
                " Omit it, and select the language by the task or the instruction."
            )
        task_defaults = resolve_task(self.tasks, task, conditions or {})
        return [task_defaults.build_example(source, conditions or {}, languages) for source in sources]

    def generate_with_warnings(self, examples: Sequence[Example], decoding: DecodingConfig, seed: int) -> list[str]:
        """Return the texts of `generate_outputs`, and log a warning about truncated or lossy sources and outputs."""
        self._build_token_counter().warn_about_lost_source_text(examples)
        outputs = self.generate_outputs(examples, decoding, seed)
        warn_about_truncation(outputs, decoding)
        return [output.text for output in outputs]

    def forward(self, examples: Sequence[Example], seed: int | None = None) -> SequenceScores:
        """Score the targets. A seed enables the method's training noise."""
        return self.prepare_forward_pass(examples, seed)()

    def prepare_forward_pass(self, examples: Sequence[Example], seed: int | None = None) -> ForwardPass:
        """Tokenize the examples, and return the function that computes the result of `forward`."""
        tokenized_examples = self.tokenize_examples(examples)

        def compute_scores() -> SequenceScores:
            self._prepare_backbone(examples, tokenized_examples, seed)
            with self.backbone.autocast(self.backbone.is_trainable):
                return self.backbone(tokenized_examples)

        return compute_scores

    def generate_from_examples(self, examples: Sequence[Example], decoding: DecodingConfig, seed: int = 0) -> list[str]:
        """Return the texts of `generate_outputs`."""
        return [output.text for output in self.generate_outputs(examples, decoding, seed)]

    @torch.no_grad()
    def generate_outputs(
        self, examples: Sequence[Example], decoding: DecodingConfig, seed: int = 0
    ) -> list[GeneratedText]:
        """Return each example's output, and whether `decoding.max_tokens` truncated it."""
        # A target can change how the end of its prompt is tokenized, so it is removed.
        tokenized_examples = self.tokenize_examples([replace(example, target="") for example in examples])

        def prepare_batch(batch_indices: Sequence[int]) -> None:
            batch = [examples[index] for index in batch_indices]
            self._prepare_backbone(batch, [tokenized_examples[index] for index in batch_indices], None)

        with self.backbone.autocast(self.backbone.is_trainable):
            seeds = [derive_seed(seed, tokenized_example.prompt_ids) for tokenized_example in tokenized_examples]
            stop_kwargs = {"stop_token_ids": self.chat_tokenizer.end_token_ids} if self.chat_tokenizer else {}
            return self.backbone.generate_outputs(tokenized_examples, decoding, seeds, prepare_batch, **stop_kwargs)

    @torch.no_grad()
    def rules(self, conditions: Sequence[str]) -> dict[str, list[int]]:
        """Return the indices of the rules that PROPS selects, by condition text."""
        if not isinstance(self.method, Props):
            raise XPropsError(f"{type(self.method).__name__} has no rules; only PROPS does.")
        with self.backbone.autocast():
            gates = self.method.compute_gates(self.method.of_text(self.backbone, conditions), None)
        return {text: k_hot.nonzero().flatten().tolist() for text, k_hot in zip(conditions, gates, strict=True)}

    def count_tokens(self, records: Sequence[Example]) -> list[tuple[int, ...]]:
        """Return the `TokenCounts` of each record."""
        return list(self._build_token_counter().count_tokens(records))

    def _build_token_counter(self) -> TokenCounter:
        return TokenCounter(self.backbone, self.method, self.max_source_tokens, self.max_target_tokens)

    def tokenize_examples(self, examples: Sequence[Example]) -> list[TokenizedExample]:
        """Tokenize and truncate the sources and targets."""
        sources = [self.method.source_of(example) for example in examples]
        targets = [example.target for example in examples]
        if self.chat_tokenizer:
            prompts = [(source,) for source in self._truncate_sources(sources)]
            tokenized_examples = self.chat_tokenizer.encode_pairs(prompts, targets)
        else:
            languages = [example.languages for example in examples]
            tokenized_examples = self.backbone.encode_pairs(sources, targets, languages, self.max_source_tokens)
        # Truncation also removes EOS, so that the model is not trained to stop early.
        return [
            tokenized_example._replace(target_ids=tokenized_example.target_ids[: self.max_target_tokens + 1])
            for tokenized_example in tokenized_examples
        ]

    def _truncate_sources(self, sources: Sequence[str]) -> list[str]:
        tokenizer = self.backbone.tokenizer
        token_limit = self.max_source_tokens
        return [
            source if len(token_ids) <= token_limit else tokenizer.decode([token_ids[:token_limit]])[0]
            for source, token_ids in zip(sources, tokenizer.encode(sources), strict=True)
        ]

    def _prepare_backbone(
        self, examples: Sequence[Example], tokenized_examples: Sequence[TokenizedExample], seed: int | None
    ) -> None:
        request = Request(
            conditions=[[text for text in example.conditions.values() if text] for example in examples],
            tasks=[example.task for example in examples],
            sources=[tokenized_example._replace(target_ids=[]) for tokenized_example in tokenized_examples],
            seed=seed,
        )
        self.backbone.attention_overrides.clear()
        with self.backbone.autocast():
            self.method(self.backbone, request)

    def validate_export(self, export: ModelExport) -> None:
        super().validate_export(export)
        uses_chat = export.config.get("chat", False)
        if uses_chat != bool(self.chat_tokenizer):
            option = f"model.chat={str(uses_chat).lower()}"
            raise XPropsError(f"{export.source_name} was trained with {option}, unlike this run. Pass --{option}.")

    def initialize_from_export(self, export: ModelExport) -> None:
        """Load an export of the same method. The parameters of tasks that it lacks retain their initial values."""
        self.validate_export(export)
        method_name = export.config["method"]["name"]
        if method_name != type(self.method).__name__:
            raise XPropsError(
                f"{export.source_name} was trained with {method_name}, but this run's method is"
                f" {type(self.method).__name__}."
            )
        parameters = {
            name: parameter
            for name, parameter in self.get_trainable_parameters().items()
            if name in export.tensors or ".of_task." not in name
        }
        self.copy_into_parameters(export.tensors, parameters, export.source_name)

    @classmethod
    def from_export(cls, export: ModelExport, backbone_config: BackboneConfig, device: torch.device) -> Self:
        config = export.config
        method = Method.from_config(config["method"])
        decoding = DecodingConfig(**config["decoding"])
        tasks = TaskDefaults.from_config(config["tasks"])
        model = cls(
            backbone_config,
            device,
            method,
            tasks,
            decoding,
            config["max_source_tokens"],
            config["max_target_tokens"],
            chat=config.get("chat", False),
            system_prompt=config.get("system_prompt"),
        )
        model.load_export(export)
        return model

    def get_config(self) -> dict[str, Any]:
        return {
            "method": self.method.get_config(),
            "tasks": [asdict(task) for task in self.tasks.values()],
            "max_source_tokens": self.max_source_tokens,
            "max_target_tokens": self.max_target_tokens,
            "chat": self.chat_tokenizer is not None,
            "system_prompt": self.system_prompt,
        }

    def get_export_format(self) -> int:
        return 2 if self.chat_tokenizer else self.method.export_format


def _build_chat_tokenizer(backbone: Backbone, chat: ChatMode, system_prompt: str | None) -> PromptTokenizer | None:
    """Return the tokenizer that applies the chat template, or None if the backbone takes plain sources."""
    uses_chat = resolve_chat_mode(chat, backbone)
    if not uses_chat and not system_prompt:
        return None
    if not isinstance(backbone, CausalBackbone):
        raise XPropsError(
            f"model.{'chat' if uses_chat else 'system_prompt'} requires a chat template, but"
            f" {backbone.backbone_config.name} is an encoder-decoder. Use an instruction-tuned causal backbone."
        )
    return PromptTokenizer(backbone, chat=uses_chat, multiline=True, system_prompt=system_prompt)
