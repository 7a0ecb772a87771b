"""The LoRA baseline: one PEFT adapter for each author, behind the interface of `XPrompt`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch

from xprops.backbone.base import SequenceScores
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.devices import copy_to_device
from xprops.backbone.lora import inject_lora_adapter
from xprops.backbone.streaming import ACTIVE_CALLBACKS, GenerationCallbacks, use_generation_callbacks
from xprops.base_model import ForwardPass
from xprops.errors import XPropsError, format_list
from xprops.export import ModelExport
from xprops.grouping import group_by
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.xprompt.forward_pass import RewriteExample
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import Prompt, WordReference
from xprops.xprompt.templates import Templates
from xprops.xprompt.words import WordEmbeddings, make_unique_word_name

DEFAULT_LORA_LR = 1e-3
WORD_REPLACEMENT = "the author"


class AuthorLora(XPrompt):
    """A frozen causal backbone with a LoRA adapter for each author, on every linear layer of its blocks.

    `<name>` in a prompt selects that author's adapter, and is tokenized as WORD_REPLACEMENT. A prompt without a word
    runs on the backbone alone. A batch requires one forward pass per distinct author.

    Args:
        rank: The rank of the adapters. `add_words_from_export` replaces it with the export's.
    """

    has_adapters = True

    def __init__(
        self, backbone: CausalBackbone, templates: Templates, decoding: DecodingConfig, *, rank: int = 8, **kwargs: Any
    ) -> None:
        super().__init__(backbone, templates, decoding, **kwargs)
        self.rank = rank
        self._lora_layers: list[Any] = []

    def prepare_forward_pass(
        self, prompts: Sequence[Prompt], texts: Sequence[str | Text], rewrites: Sequence[RewriteExample] = ()
    ) -> ForwardPass:
        assert not rewrites, "Rewrite examples require word embeddings."
        if self.backbone.backbone_config.activation_checkpointing:
            raise XPropsError(
                "model.backbone.activation_checkpointing=true would recompute activations with another author's"
                f" adapter. With model.lora_rank={self.rank}, set it to false."
            )
        return self._prepare_by_author(super().prepare_forward_pass, prompts, texts)

    def score_texts(self, prompts: Sequence[Prompt], texts: Sequence[str | Text]) -> SequenceScores:
        score_group = super().score_texts
        compute_scores = self._prepare_by_author(lambda *group: partial(score_group, *group), prompts, texts)
        return compute_scores()

    def generate_from_prompts(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], decoding: DecodingConfig
    ) -> list[str]:
        outputs: dict[int, str] = {}
        for author, indices in self._group_by_author(prompts).items():
            with self._activate_adapter(author), _map_callback_indices(indices):
                texts = super().generate_from_prompts(
                    [_replace_words(prompts[index]) for index in indices],
                    [seeds[index] for index in indices],
                    decoding.select_sequences(indices),
                )
            outputs.update(zip(indices, texts, strict=True))
        return [outputs[index] for index in range(len(prompts))]

    def nearest(self, *_: Any, **__: Any) -> NoReturn:
        raise XPropsError(f"A model with model.lora_rank={self.rank} has no word embeddings to compare with tokens.")

    def bake(self, *_: Any, **__: Any) -> NoReturn:
        raise XPropsError(f"A model with model.lora_rank={self.rank} has no word embeddings to bake.")

    def rename_word(self, old_name: str, new_name: str) -> None:
        super().rename_word(old_name, new_name)
        self._register_word_names()

    def add_authors(self, authors: Sequence[str], *_: Any, **__: Any) -> None:
        """Add an adapter for each new author. The arguments that describe embeddings are ignored."""
        for author in authors:
            if author not in self.authors:
                self.authors[author] = make_unique_word_name(author, self.authors.values())
                self._inject_adapter(author)
        self._register_word_names()

    def add_words_from_export(self, export: ModelExport) -> None:
        self.validate_export(export)
        if self.authors:
            raise XPropsError(f"{export.source_name} contains LoRA adapters, which cannot be combined. Load it alone.")
        self.rank = export.config["lora_rank"]
        for entry in export.config["words"]:
            self.authors[entry["author"]] = entry["name"]
            self._inject_adapter(entry["author"])
        self._register_word_names()
        self.load_export(export)

    def load_export(self, export: ModelExport) -> None:
        """Copy the adapters by author, so that a checkpoint also loads for a subset of its authors."""
        self.validate_export(export)
        stored_authors = [entry["author"] for entry in export.config["words"]]
        if missing_authors := [author for author in self.authors if author not in stored_authors]:
            raise XPropsError(
                f"{export.source_name} has no adapter for {format_list(missing_authors)};"
                f" its authors are {format_list(stored_authors)}."
            )
        parameters = self.get_trainable_parameters()
        tensors = {name: tensor for name, tensor in export.tensors.items() if name in parameters}
        self.copy_into_parameters(tensors, parameters, export.source_name)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"lora_rank": self.rank}

    def get_export_format(self) -> int:
        return 2

    def _inject_adapter(self, author: str) -> None:
        adapter_name = _get_adapter_name(author)
        blocks = [block for *_, block in self.backbone.iter_blocks()]
        self._lora_layers = inject_lora_adapter(self.backbone.model, adapter_name, self.rank, blocks)
        self._set_active_adapters([])

    def _register_word_names(self) -> None:
        """Register an imaginary word of length 0 for each author, so that prompts and the evaluator can name it."""
        empty_embedding = torch.zeros(0, self.backbone.embedding_dim)
        self.words = WordEmbeddings(dict.fromkeys(self.authors.values(), empty_embedding), self.backbone.embedding_dim)
        self.words.requires_grad_(False).to(self.backbone.device)

    def _set_active_adapters(self, adapter_names: list[str]) -> None:
        # The public `set_adapter` also freezes every other adapter, whose gradients a mixed batch requires.
        for layer in self._lora_layers:
            layer._active_adapter = adapter_names

    @contextmanager
    def _activate_adapter(self, author: str | None) -> Iterator[None]:
        self._set_active_adapters([] if author is None else [_get_adapter_name(author)])
        try:
            yield
        finally:
            self._set_active_adapters([])

    def _group_by_author(self, prompts: Sequence[Prompt]) -> dict[str | None, list[int]]:
        """Return indices into `prompts` by the author whose word they contain. The key is None for no word."""
        author_by_word_name = {word_name: author for author, word_name in self.authors.items()}

        def get_author(index: int) -> str | None:
            words = [element for element in prompts[index] if isinstance(element, WordReference)]
            if not words:
                return None
            word_name, _ = words[0].weights[0]
            self.words.get_row_range(word_name)  # raises for an unknown word
            if any(word != WordReference.from_name(word_name) for word in words):
                raise XPropsError(
                    f"With model.lora_rank={self.rank}, a prompt selects one adapter. Use one word, without a weight."
                )
            return author_by_word_name[word_name]

        return group_by(range(len(prompts)), get_author)

    def _prepare_by_author(
        self, prepare_pass: Callable[..., ForwardPass], prompts: Sequence[Prompt], texts: Sequence[str | Text]
    ) -> ForwardPass:
        """Prepare a pass for each author's prompts and texts. The result runs each with its author's adapter."""
        indices_by_author = self._group_by_author(prompts)
        forward_passes = [
            prepare_pass([_replace_words(prompts[index]) for index in indices], [texts[index] for index in indices])
            for indices in indices_by_author.values()
        ]

        def compute_scores() -> SequenceScores:
            stacked_scores = torch.zeros(len(SequenceScores._fields), len(prompts), device=self.backbone.device)
            for (author, indices), forward_pass in zip(indices_by_author.items(), forward_passes, strict=True):
                with self._activate_adapter(author):
                    scores = forward_pass()
                stacked_scores[:, copy_to_device(indices, stacked_scores.device)] = torch.stack(scores)
            return SequenceScores(*stacked_scores)

        return compute_scores


def _get_adapter_name(author: str) -> str:
    """Return a valid module name that depends on neither the word's name nor the order of the authors."""
    return f"author_{derive_seed(author):x}"


def _map_callback_indices(indices: Sequence[int]) -> AbstractContextManager[None]:
    """Within this context, the active generation callbacks receive `indices[index]` instead of `index`."""
    callbacks = ACTIVE_CALLBACKS.get()
    if callbacks is None:
        return nullcontext()
    return use_generation_callbacks(
        GenerationCallbacks(
            lambda token: callbacks.on_token(token._replace(example_index=indices[token.example_index])),
            lambda index: callbacks.is_cancelled(indices[index]),
        )
    )


def _replace_words(prompt: Prompt) -> Prompt:
    return tuple(WORD_REPLACEMENT if isinstance(element, WordReference) else element for element in prompt)
