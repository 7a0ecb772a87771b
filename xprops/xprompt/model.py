"""A frozen causal model with imaginary words."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self, overload

import torch

from xprops.backbone.base import SequenceScores
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig, warn_about_truncation
from xprops.backbone.kv_prefixes import WordInputs
from xprops.backbone.loading import load_causal_backbone
from xprops.backbone.tokens import TokenizedExample
from xprops.base_model import ForwardPass
from xprops.errors import XPropsError
from xprops.export import ModelExport
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.xprompt import forward_pass, kv_prefix, word_export
from xprops.xprompt.chat import Message
from xprops.xprompt.forward_pass import RewriteExample
from xprops.xprompt.merge import save_merged_model
from xprops.xprompt.messages import PromptInput, is_single_input, parse_input
from xprops.xprompt.negative_prompts import build_negative_prompts
from xprops.xprompt.prompts import Prompt, PromptTokenizer, WordReference, parse_prompt
from xprops.xprompt.rewriting.guidance import RewriteGuidance
from xprops.xprompt.rewriting.inference import rewrite_drafts
from xprops.xprompt.round_trip import validate_round_trip
from xprops.xprompt.templates import Templates, render_template
from xprops.xprompt.word_model import WordModel

log = logging.getLogger(__name__)


class XPrompt(WordModel):
    """A frozen causal backbone with trainable imaginary words.

    Args:
        backbone: The frozen language model.
        templates: The prompt templates for training and evaluation.
        decoding: The default decoding config.
        chat: Wrap prompts in the backbone's chat template.
        multiline: Texts may contain newlines, and end in the EOS or end-of-turn token.
        system_prompt: The default system message.
    """

    model_type = "xprompt"
    has_adapters = False

    def __init__(
        self,
        backbone: CausalBackbone,
        templates: Templates,
        decoding: DecodingConfig,
        *,
        chat: bool = False,
        multiline: bool = False,
        system_prompt: str | None = None,
    ) -> None:
        super().__init__(backbone)
        self.templates = templates
        self.decoding = decoding
        self.prompt_tokenizer = PromptTokenizer(backbone, chat=chat, multiline=multiline, system_prompt=system_prompt)
        self._has_logged_omitted_prefixes = False

    # Inference on strings

    @overload
    def generate(self, prompts: str | list[Message], **kwargs: Any) -> str: ...
    @overload
    def generate(self, prompts: list[str] | list[list[Message]], **kwargs: Any) -> list[str]: ...
    def generate(
        self, prompts: Any, *, word: str | None = None, literal: bool = False, seed: int | None = None, **decoding: Any
    ) -> str | list[str]:
        """Generate a text after each prompt: a whole document if the model is multiline, else one line.

        Args:
            prompts: A string or a list of chat messages, in which `<name>` is an imaginary word; or a list of those.
            word: Reply to each prompt with this word. See `build_prompt`.
            literal: Treat `<name>` in the prompts as text. `word` implies it.
            seed: Makes sampling reproducible.
            decoding: Overrides for fields of `DecodingConfig`.

        Returns:
            A string for a single prompt, or one string per prompt.
        """
        if is_single_input(prompts):
            return self.generate([prompts], word=word, literal=literal, seed=seed, **decoding)[0]
        seed = secrets.randbits(60) if seed is None else seed
        seeds = [derive_seed(seed, index) for index in range(len(prompts))]
        parsed_prompts = [self.build_prompt(prompt, word=word, literal=literal) for prompt in prompts]
        return self.generate_from_prompts(parsed_prompts, seeds, self.decoding.apply_overrides(decoding))

    @overload
    def rewrite_text(self, drafts: str, **kwargs: Any) -> str: ...
    @overload
    def rewrite_text(self, drafts: list[str], **kwargs: Any) -> list[str]: ...
    def rewrite_text(self, drafts: str | list[str], *, word: str | None = None, **guidance: float) -> str | list[str]:
        """Rewrite a draft, or each of a list, sentence by sentence in the style of a word. It is deterministic.

        Args:
            drafts: Plain text, in which `<name>` is not a word.
            word: A word's name, or a blend. It is optional if the model has one word.
            guidance: The fields of `RewriteGuidance`.
        """
        if isinstance(drafts, str):
            return rewrite_drafts(self, [drafts], word, RewriteGuidance(**guidance))[0]
        return rewrite_drafts(self, drafts, word, RewriteGuidance(**guidance))

    def build_prompt(self, prompt: PromptInput, *, word: str | None = None, literal: bool = False) -> Prompt:
        """Parse a string or a list of chat messages, for `generate_from_prompts`.

        Args:
            prompt: The text, or messages with a "role" and a "content".
            word: A word's name, or a blend such as "a:0.7+b:0.3". `prompt` is then literal, and the first training
                template follows its last message, as in training on replies.
            literal: Treat `<name>` as text. Set this or `word` for untrusted input.
        """
        conversation = parse_input(prompt, literal=literal or word is not None)
        if word is None:
            return conversation
        word_reference, author = self.find_word(word)
        instruction = render_template(self.templates.train[0], word=word_reference, author=author)
        return self.prompt_tokenizer.append_instruction(conversation, instruction)

    @torch.no_grad()
    def embed_prompt(self, prompts: Any, *, word: str | None = None, literal: bool = False) -> Any:
        """Return the input embeddings of a prompt, for vLLM's `prompt_embeds`. KV prefixes are omitted.

        Args:
            prompts: As in `generate`. BOS or the chat template is included.
            word: As in `generate`.
            literal: As in `generate`.

        Returns:
            A CPU tensor in the backbone's dtype, (sequence_length, embedding_dim); or a list, for a list of prompts.
        """
        if self.has_adapters:
            raise XPropsError("A model with model.lora_rank > 0 has no word embeddings. Use generate.")
        if not is_single_input(prompts):
            return [self.embed_prompt(prompt, word=word, literal=literal) for prompt in prompts]
        if self.words.prefix_ranges and not self._has_logged_omitted_prefixes:
            log.warning("embed_prompt returns the embeddings without the KV prefixes, which only xprops can apply.")
            self._has_logged_omitted_prefixes = True
        (example,), word_embeddings = self.tokenize_prompts([self.build_prompt(prompts, word=word, literal=literal)])
        token_ids = example.prompt_ids
        return self.backbone.embed_tokens(torch.tensor(token_ids, device=self.backbone.device), word_embeddings).cpu()

    def perplexity(self, prompt: str, texts: Sequence[str]) -> float:
        """Return the token-weighted perplexity of `texts`, each conditioned on `prompt`."""
        scores = self.score_texts([parse_prompt(prompt)] * len(texts), texts)
        return float((scores.nll.sum() / scores.num_tokens.sum()).exp())

    def attribute(self, text: str) -> dict[str, float]:
        """Return each word's posterior probability for `text` under a uniform prior, in descending order."""
        word_names = list(self.words.row_ranges)
        if not word_names:
            raise XPropsError("This model has no words to attribute a text to: it has model.word_length=0.")
        scores = self.score_texts(
            [self.build_attribution_prompt(name) for name in word_names], [text] * len(word_names)
        )
        probabilities = (-scores.nll).softmax(0).tolist()
        return dict(sorted(zip(word_names, probabilities, strict=True), key=lambda item: -item[1]))

    def bake(self, output_directory: str | PathLike[str]) -> None:
        """Save a standard Hugging Face model and tokenizer with the words merged in, in the current dtype."""
        save_merged_model(self.backbone, self.prompt_tokenizer, self.words, Path(output_directory))
        if self.words.prefix_ranges:
            kv_prefix.log_omitted_prefixes(self.test_perplexities.values())

    # Training and evaluation on parsed prompts

    def forward(self, prompts: Sequence[Prompt], texts: Sequence[str | Text]) -> SequenceScores:
        """Score each text after its prompt, in one differentiable forward pass."""
        return self.prepare_forward_pass(prompts, texts)()

    def prepare_forward_pass(
        self, prompts: Sequence[Prompt], texts: Sequence[str | Text], rewrites: Sequence[RewriteExample] = ()
    ) -> ForwardPass:
        """Tokenize the prompts, texts and `rewrites`, and return the function that scores them."""
        return forward_pass.prepare_forward_pass(self, prompts, texts, rewrites)

    @torch.no_grad()
    def score_texts(self, prompts: Sequence[Prompt], texts: Sequence[str | Text]) -> SequenceScores:
        return self.backbone.score_in_batches(*self.tokenize_examples(prompts, texts))

    @torch.no_grad()
    def generate_from_prompts(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], decoding: DecodingConfig
    ) -> list[str]:
        negative_prompts = build_negative_prompts(prompts, decoding, self.words, self.templates.train[0])
        examples, word_embeddings = self.tokenize_prompts([*prompts, *negative_prompts.values()])
        negative_examples = dict(zip(negative_prompts, examples[len(prompts) :], strict=True))
        outputs = self.backbone.generate_outputs(
            examples[: len(prompts)],
            decoding,
            seeds,
            word_embeddings=word_embeddings,
            stop_at_newline=not self.prompt_tokenizer.multiline,
            stop_token_ids=self.prompt_tokenizer.end_token_ids,
            negative_examples=negative_examples if decoding.guidance_scale > 1 else None,
        )
        if self.prompt_tokenizer.multiline and decoding.max_tokens == self.decoding.max_tokens:
            warn_about_truncation(outputs, decoding)
        return [output.text for output in outputs]

    def render_prompt(self, template: str, author: str, **field_values: str | None) -> Prompt:
        """Render `template` with the name and the word of `author`."""
        word = WordReference.from_name(self.authors[author]) if self.words.row_ranges else None
        return render_template(template, word=word, author=author, **field_values)

    def build_reply_prompt(self, prompt: Prompt, text: Text) -> Prompt:
        """Return `prompt` after the message that `text` replies to, if there is one."""
        return prompt if text.prompt is None else self.prompt_tokenizer.append_instruction((text.prompt,), prompt)

    def build_attribution_prompt(self, name: str) -> Prompt:
        return render_template(self.templates.train[0], word=WordReference.from_name(name), author=name)

    def count_tokens(self, records: Sequence[Text]) -> list[tuple[int, ...]]:
        """Count the tokens of each text and its message, so that batches do not depend on the method's prompts.

        Raises:
            XPropsError: Over `MAX_LOSSY_TEXT_FRACTION` of an author's texts lose characters in tokenization.
        """
        target_ids = self.prompt_tokenizer.encode_targets([record.text for record in records])
        validate_round_trip(self.backbone, records, target_ids)
        messages = list({record.prompt for record in records if record.prompt})
        message_lengths = dict(zip(messages, map(len, self.backbone.tokenizer.encode(messages)), strict=True))
        token_counts: list[tuple[int, ...]] = []
        for record, token_ids in zip(records, target_ids, strict=True):
            target_length = len(token_ids) - 1 if record.is_continued else len(token_ids)
            token_counts.append((message_lengths.get(record.prompt or "", 0) + target_length, target_length))
        return token_counts

    def tokenize_prompts(self, prompts: Sequence[Prompt]) -> tuple[list[TokenizedExample], WordInputs]:
        """Like `tokenize_examples`, without targets."""
        ids_by_word, word_embeddings = self.words(_iter_words(prompts))
        id_lists = self.prompt_tokenizer.encode_prompts(prompts, ids_by_word.__getitem__)
        return [TokenizedExample(prompt_ids, []) for prompt_ids in id_lists], word_embeddings

    def tokenize_examples(
        self, prompts: Sequence[Prompt], texts: Sequence[str | Text]
    ) -> tuple[list[TokenizedExample], WordInputs]:
        """Return the tokenized examples, and the embedding table that their negative token ids index."""
        examples, words = self.encode_examples(prompts, texts)
        _, word_embeddings = self.words(words)
        return examples, word_embeddings

    def encode_examples(
        self, prompts: Sequence[Prompt], texts: Sequence[str | Text]
    ) -> tuple[list[TokenizedExample], list[WordReference]]:
        """Return the tokenized examples, and the words of their negative token ids. This runs no tensor operation.

        A `Text` is conditioned on the message that it replies to, and has no terminator if it is continued.
        """
        records = [Text("", text) if isinstance(text, str) else text for text in texts]
        prompts = [self.build_reply_prompt(prompt, record) for prompt, record in zip(prompts, records, strict=True)]
        ids_by_word = self.words.assign_token_ids(_iter_words(prompts))
        examples = self.prompt_tokenizer.encode_pairs(
            prompts,
            [record.text for record in records],
            ids_by_word.__getitem__,
            terminate=[not record.is_continued for record in records],
        )
        return examples, list(ids_by_word)

    # Serialization

    def add_words_from_export(self, export: ModelExport) -> None:
        """Add an export's words. A word whose name collides with a different word's gets a numeric suffix."""
        self.validate_export(export)
        word_export.merge_words(self, export)

    def validate_export(self, export: ModelExport) -> None:
        super().validate_export(export)
        word_export.validate_compatibility(self, export)

    def load_export(self, export: ModelExport) -> None:
        """Copy the embeddings by author, so that a checkpoint also loads for a subset of its authors."""
        self.validate_export(export)
        word_export.copy_words_by_author(self, export)

    @classmethod
    def from_exports(
        cls, exports: Sequence[ModelExport], backbone_config: BackboneConfig, device: torch.device
    ) -> Self:
        model = cls(load_causal_backbone(backbone_config, device), **word_export.parse_model_arguments(exports[0]))
        for export in exports:
            model.add_words_from_export(export)
        return model

    def get_config(self) -> dict[str, Any]:
        return word_export.build_config(self)

    def record_metrics(self, export: ModelExport, metrics: Mapping[str, float]) -> None:
        kv_prefix.record_perplexities(export, metrics)

    def get_export_format(self) -> int:
        return word_export.get_minimum_format(self)


def _iter_words(prompts: Sequence[Prompt]) -> Iterator[WordReference]:
    return (element for prompt in prompts for element in prompt if isinstance(element, WordReference))
