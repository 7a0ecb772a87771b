"""Encoder-decoder backbones."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from xprops.backbone.architecture import Architecture
from xprops.backbone.base import Backbone, BatchPreparer, SequenceScores
from xprops.backbone.batching import batch_by_length, iter_generation_batches
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig, GeneratedText
from xprops.backbone.devices import DeviceLimit, copy_to_device
from xprops.backbone.families import get_family
from xprops.backbone.generation import GenerationLoop
from xprops.backbone.kv_cache import SharedCrossAttentionCache
from xprops.backbone.languages import find_language_code, get_language_codes
from xprops.backbone.scoring import score_hidden_states, score_logits, select_target_positions
from xprops.backbone.tokens import TokenizedExample, pad

MAX_ENCODER_BATCH_TOKENS = DeviceLimit(cpu=1024, accelerator=32768)


class SpecialTokenIds(NamedTuple):
    """The special tokens before and after a source, and those that the decoder starts from."""

    source_prefix_ids: list[int]
    source_suffix_ids: list[int]
    decoder_start_ids: list[int]


class Seq2SeqBackbone(Backbone):
    """An encoder-decoder `Backbone`. An example's `prompt_ids` are the encoder's input."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        backbone_config: BackboneConfig,
        architecture: Architecture,
        dtype: torch.dtype,
        *,
        is_trainable: bool = False,
    ) -> None:
        super().__init__(model, tokenizer, backbone_config, architecture, dtype, is_trainable=is_trainable)
        self.language_codes = get_language_codes(self.tokenizer.hf_tokenizer)
        self._special_ids_by_languages: dict[tuple[str, str] | None, SpecialTokenIds] = {
            None: self._find_special_token_ids(None)
        }

    def add_special_tokens(
        self, source_ids: list[int], target_ids: list[int], languages: tuple[str, str] | None
    ) -> TokenizedExample:
        if languages not in self._special_ids_by_languages:
            self._special_ids_by_languages[languages] = self._find_special_token_ids(languages)
        prefix_ids, suffix_ids, decoder_start_ids = self._special_ids_by_languages[languages]
        prompt_ids = [*prefix_ids, *source_ids, *suffix_ids]
        return TokenizedExample(prompt_ids, [*target_ids, self.tokenizer.eos_token_id], decoder_start_ids)

    def forward(self, examples: Sequence[TokenizedExample]) -> SequenceScores:
        start_lengths = [len(example.decoder_start_ids) for example in examples]
        sequences = [[*example.decoder_start_ids, *example.target_ids[:-1]] for example in examples]
        # Causal attention already masks right padding, so the decoder requires no attention mask.
        decoder_input_ids, _ = pad(sequences, self.device)
        longest_target = max((example.target_ids for example in examples), key=len)
        self.validate_sequence_length(decoder_input_ids.shape[1], "A target", longest_target)
        encoder_hidden_states, attention_mask = self.compute_hidden_states(examples)
        if self.architecture.output_head is None:
            output = self.model(
                encoder_outputs=BaseModelOutput(encoder_hidden_states),
                attention_mask=attention_mask.long(),
                decoder_input_ids=decoder_input_ids,
                use_cache=False,
            )
            return score_logits(self, select_target_positions(output.logits, start_lengths, examples), examples)

        output = self.get_decoder()(
            decoder_input_ids,
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=attention_mask,
            use_cache=False,
        )
        hidden_states = select_target_positions(output.last_hidden_state, start_lengths, examples)
        return score_hidden_states(self, hidden_states, examples)

    def compute_hidden_states(self, examples: Sequence[TokenizedExample]) -> tuple[Tensor, Tensor]:
        sources = [example.prompt_ids for example in examples]
        input_ids, attention_mask = pad(sources, self.device)
        self.validate_sequence_length(input_ids.shape[1], "A source", max(sources, key=len))
        output = self.model.get_encoder()(input_ids, attention_mask=attention_mask.long())
        return output.last_hidden_state, attention_mask

    @torch.no_grad()
    def generate_outputs(
        self,
        examples: Sequence[TokenizedExample],
        decoding: DecodingConfig,
        seeds: Sequence[int],
        prepare_batch: BatchPreparer | None = None,
    ) -> list[GeneratedText]:
        start_length = max((len(example.decoder_start_ids) for example in examples), default=0)
        description = f"An output of max_tokens={decoding.token_limit}"
        self.validate_sequence_length(start_length + decoding.token_limit, description)
        loop = GenerationLoop(self, decoding, seeds, prepare_batch)
        for batch_indices in iter_generation_batches(self, [len(example.prompt_ids) for example in examples], decoding):
            start_ids = copy_to_device([examples[index].decoder_start_ids for index in batch_indices], self.device)
            hidden_states, attention_mask = self._encode_sources(examples, batch_indices, prepare_batch)
            cache = None
            if self.architecture.supports("in_place_cache"):
                # `generate` would copy the encoder output for each beam, so it gets a one-token placeholder.
                cache = SharedCrossAttentionCache(hidden_states, attention_mask, decoding.beams)
                hidden_states, attention_mask = hidden_states[:, :1], attention_mask[:, :1]
            loop.generate_batch(batch_indices, self._call_generate, (start_ids, hidden_states, attention_mask), cache)
        return [GeneratedText(text.strip(), is_truncated) for text, is_truncated in loop.get_outputs()]

    def _encode_sources(
        self, examples: Sequence[TokenizedExample], batch_indices: list[int], prepare_batch: BatchPreparer | None
    ) -> tuple[Tensor, Tensor]:
        """Run `compute_hidden_states` in chunks: the encoder is faster on small batches, which have less padding."""
        sources = [examples[index].prompt_ids for index in batch_indices]
        max_tokens = MAX_ENCODER_BATCH_TOKENS.get_limit(self.device)
        hidden_states_by_index: dict[int, Tensor] = {}
        for chunk in batch_by_length([len(source_ids) for source_ids in sources], max_tokens, len(sources)):
            chunk_indices = [batch_indices[index] for index in chunk]
            if prepare_batch:
                prepare_batch(chunk_indices)
            hidden_states, _ = self.compute_hidden_states([examples[index] for index in chunk_indices])
            hidden_states_by_index.update(zip(chunk_indices, hidden_states, strict=True))
        _, attention_mask = pad(sources, self.device)
        hidden_states = pad_sequence([hidden_states_by_index[index] for index in batch_indices], batch_first=True)
        return hidden_states, attention_mask

    def _call_generate(
        self,
        generated_ids: Tensor,
        start_ids: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        decoder_input_ids = torch.cat([start_ids, generated_ids], 1)
        with ExitStack() as exit_stack:
            if "cache" in kwargs:  # a hook replaces the placeholder with the cache's complete encoder output
                cache = kwargs["cache"]
                hook_handle = self.model.get_decoder().register_forward_pre_hook(
                    lambda _, args, decoder_kwargs: (args, decoder_kwargs | cache.decoder_kwargs), with_kwargs=True
                )
                exit_stack.enter_context(hook_handle)
            output_ids = self.model.generate(
                encoder_outputs=BaseModelOutput(encoder_hidden_states),
                attention_mask=attention_mask.long(),
                decoder_input_ids=decoder_input_ids,
                decoder_attention_mask=torch.ones_like(decoder_input_ids),
                decoder_start_token_id=start_ids[:, 0].tolist(),
                **kwargs,
            )
        return output_ids[:, start_ids.shape[1] :]

    def _find_special_token_ids(self, languages: tuple[str, str] | None) -> SpecialTokenIds:
        """Find the special tokens from a sample text: mBART-cc25 puts the language token last, and mBART-50 first."""
        tokenizer = self.tokenizer.hf_tokenizer
        starts_from_target_suffix = get_family(self.model.config.model_type).starts_from_target_suffix
        if self.language_codes:
            default_languages = (tokenizer.src_lang, tokenizer.tgt_lang or tokenizer.src_lang)
            if starts_from_target_suffix:
                default_languages = ("en", "en")
            tokenizer.src_lang, tokenizer.tgt_lang = (
                find_language_code(language, self.language_codes, self.backbone_config.name)
                for language in languages or default_languages
            )
        source_prefix, source_suffix = _split_special_tokens(tokenizer("a", return_special_tokens_mask=True))
        target_prefix, target_suffix = _split_special_tokens(
            tokenizer(text_target="a", return_special_tokens_mask=True)
        )
        if starts_from_target_suffix:
            return SpecialTokenIds(source_prefix, source_suffix, [target_suffix[-1], *target_prefix])
        if self.language_codes and not target_prefix:
            # NLLB's legacy_behaviour puts the language token last, but the decoder still starts from it.
            target_prefix = target_suffix[-1:]
        start_token_id = self.model.generation_config.decoder_start_token_id
        if start_token_id is None:  # T5Gemma's decoder starts from one BOS token
            return SpecialTokenIds(source_prefix, source_suffix, target_prefix or [self.config.bos_token_id])
        return SpecialTokenIds(source_prefix, source_suffix, [start_token_id, *target_prefix])


def _split_special_tokens(encoding: BatchEncoding) -> tuple[list[int], list[int]]:
    """Return the special tokens before and after the text."""
    input_ids = encoding["input_ids"]
    is_special = encoding["special_tokens_mask"]
    return input_ids[: is_special.index(0)], input_ids[len(input_ids) - is_special[::-1].index(0) :]
