"""Decoder-only backbones.

A negative token id `~index` refers to `word_embeddings[index]`, a table of learned embeddings with shape
(num_word_tokens, embedding_dim). The vocabulary and the output head never change. If imaginary words have KV
prefixes, `word_embeddings` is a `PrefixedEmbeddings`.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from xprops.backbone import packing
from xprops.backbone.architecture import Architecture
from xprops.backbone.attention import to_additive_mask, use_shared_prompt_kv
from xprops.backbone.attention_transforms import (
    KeyValueRecorder,
    PackedAttention,
    PaddedPrefixAttention,
    build_prefix,
    pad_without_prefixes,
)
from xprops.backbone.base import Backbone, BatchPreparer, SequenceScores
from xprops.backbone.causal_generation import generate_batches
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig, GeneratedText
from xprops.backbone.devices import copy_to_device
from xprops.backbone.generation import GenerationLoop
from xprops.backbone.guided_generation import GuidedGenerationLoop
from xprops.backbone.kernels.eager_attention import KeyValues
from xprops.backbone.kv_prefixes import WordInputs, has_prefix_tokens, insert_prefix_tokens, remove_prefix_tokens
from xprops.backbone.scoring import score_hidden_states, score_logits, select_target_positions
from xprops.backbone.tokens import AFTER_NEWLINE, TokenizedExample, pad
from xprops.backbone.word_embeddings import accept_word_ids, insert_word_embeddings, wrap_input_ids


class CausalBackbone(Backbone):
    """A decoder-only `Backbone`.

    Args:
        use_packing: Compute tokens that sequences share only once, if the model supports it. Must be False for a
            method whose effect differs between examples.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        backbone_config: BackboneConfig,
        architecture: Architecture,
        dtype: torch.dtype,
        *,
        is_trainable: bool = False,
        use_packing: bool = True,
    ) -> None:
        super().__init__(model, tokenizer, backbone_config, architecture, dtype, is_trainable=is_trainable)
        self.use_packing = use_packing and architecture.supports("packing")
        self.spec_by_module = {model.get_submodule(spec.path): spec for spec in architecture.attention_specs}
        self.bos_token_id = self.tokenizer.bos_token_id

    def add_special_tokens(
        self, source_ids: list[int], target_ids: list[int], languages: tuple[str, str] | None
    ) -> TokenizedExample:
        prompt_ids = [self.bos_token_id, *source_ids, *self.tokenizer.newline_ids]
        return TokenizedExample(prompt_ids, [*target_ids, self.tokenizer.eos_token_id])

    def encode_targets(self, targets: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode_after(AFTER_NEWLINE, targets)

    def encode_pairs(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        languages: Sequence[tuple[str, str] | None],
        max_source_tokens: int,
    ) -> list[TokenizedExample]:
        """Tokenize source + newline + target as one string, since tokens may merge across the newline."""
        encode_texts = self.tokenizer.encode
        eos_token_id = self.tokenizer.eos_token_id
        prompts = [source + "\n" for source in sources]
        joined_texts = [prompt + target for prompt, target in zip(prompts, targets, strict=True)]
        examples = []
        for source_ids, prompt_ids, joined_ids in zip(
            encode_texts(sources), encode_texts(prompts), encode_texts(joined_texts), strict=True
        ):
            prompt_ids, target_ids, _ = self.tokenizer.split_pair(prompt_ids, joined_ids)
            if len(source_ids) > max_source_tokens:
                examples.append(self.add_special_tokens(source_ids[:max_source_tokens], target_ids, None))
            else:
                examples.append(TokenizedExample([self.bos_token_id, *prompt_ids], [*target_ids, eos_token_id]))
        return examples

    def forward(
        self,
        examples: Sequence[TokenizedExample],
        word_embeddings: WordInputs = None,
        shared_prompt_length: int = 0,
    ) -> SequenceScores:
        """Score each example's target after its prompt.

        Args:
            examples: The batch.
            word_embeddings: The embeddings of negative token ids.
            shared_prompt_length: The length of the prompt in `prefill_shared_prompt`, which `examples` omit.
        """
        examples, word_embeddings = insert_prefix_tokens(examples, word_embeddings)
        sequences = _build_input_ids(examples)
        self._validate_example_lengths(examples, shared_prompt_length)
        if self.use_packing and (shared_prompt_length or packing.should_pack(sequences)):
            packed_batch = packing.pack_sequences(sequences)
            target_indices: list[int] = []
            for example, token_indices in zip(examples, packed_batch.token_indices, strict=True):
                target_indices += token_indices[len(example.prompt_ids) - 1 :]
            hidden_states = self.forward_packed(packed_batch, word_embeddings, shared_prompt_length)
            hidden_states = hidden_states.index_select(0, copy_to_device(target_indices, self.device))
            return score_hidden_states(self, hidden_states, examples)

        batch = pad_without_prefixes(sequences, self.device)
        prompt_lengths = [len(remove_prefix_tokens(example.prompt_ids)) for example in examples]
        kwargs: dict[str, Any] = {"attention_mask": batch.attention_mask}
        if batch.prefix_rows.numel():
            transform = PaddedPrefixAttention(self.spec_by_module, batch, word_embeddings)
            kwargs["attention_transform"] = transform
            kwargs["position_ids"] = transform.build_position_ids(batch.attention_mask)
        if self.architecture.output_head is None:
            logits = self._run_module(self.model, batch.input_ids, word_embeddings, **kwargs).logits
            return score_logits(self, select_target_positions(logits, prompt_lengths, examples), examples)
        hidden_states = self._run_module(self.get_decoder(), batch.input_ids, word_embeddings, **kwargs)[0]
        return score_hidden_states(self, select_target_positions(hidden_states, prompt_lengths, examples), examples)

    @torch.no_grad()
    def score_in_batches(
        self, examples: Sequence[TokenizedExample], word_embeddings: WordInputs = None
    ) -> SequenceScores:
        """Score any number of examples in bounded memory, without gradients."""
        examples, word_embeddings = insert_prefix_tokens(examples, word_embeddings)
        stacked_scores = torch.zeros(len(SequenceScores._fields), len(examples), device=self.device)
        max_tokens = packing.MAX_PACKED_TOKENS.get_limit(self.device)
        prompts = [example.prompt_ids for example in examples]
        max_length = max(map(len, _build_input_ids(examples)), default=0)
        for shared_prompt_ids, example_indices in self.group_prompts(prompts, max_length):
            shared_prompt_length = len(shared_prompt_ids)
            suffixes = [
                examples[index]._replace(prompt_ids=examples[index].prompt_ids[shared_prompt_length:])
                for index in example_indices
            ]
            sequences = _build_input_ids(suffixes)
            self._validate_example_lengths(suffixes, shared_prompt_length)
            if not self.use_packing:  # a unique first token makes `split_into_packs` count every token
                sequences = [[index, *sequence] for index, sequence in enumerate(sequences)]
            with self.prefill_shared_prompt(shared_prompt_ids, word_embeddings):
                for batch in packing.split_into_packs(sequences, max_tokens):
                    scores = self([suffixes[index] for index in batch], word_embeddings, shared_prompt_length)
                    batch_indices = copy_to_device([example_indices[index] for index in batch], self.device)
                    stacked_scores[:, batch_indices] = torch.stack(scores)
        return SequenceScores(*stacked_scores)

    def compute_hidden_states(self, examples: Sequence[TokenizedExample]) -> tuple[Tensor, Tensor]:
        input_ids, attention_mask = pad([example.prompt_ids for example in examples], self.device)
        return self.get_decoder()(input_ids, attention_mask=attention_mask, use_cache=False)[0], attention_mask

    @torch.no_grad()
    def generate_outputs(
        self,
        examples: Sequence[TokenizedExample],
        decoding: DecodingConfig,
        seeds: Sequence[int],
        prepare_batch: BatchPreparer | None = None,
        *,
        word_embeddings: WordInputs = None,
        stop_at_newline: bool = False,
        stop_token_ids: Sequence[int] = (),
        negative_examples: Mapping[int, TokenizedExample] | None = None,
    ) -> list[GeneratedText]:
        """Generate a continuation of each prompt. See `Backbone.generate_outputs` for the positional arguments.

        Args:
            word_embeddings: The embeddings of negative token ids.
            stop_at_newline: Generate exactly one non-empty line.
            stop_token_ids: Tokens that end a sequence, in addition to EOS.
            negative_examples: By example index, the negative prompts of classifier-free guidance.
        """
        loop_class = GenerationLoop if negative_examples is None else GuidedGenerationLoop
        negative_examples = negative_examples or {}
        if negative_examples:
            self.require_feature("left_padding")
        all_examples, word_embeddings = insert_prefix_tokens([*examples, *negative_examples.values()], word_embeddings)
        prompts = [example.prompt_ids for example in all_examples]
        prompts_by_example = [[prompt_ids] for prompt_ids in prompts[: len(examples)]]
        for index, prompt_ids in zip(negative_examples, prompts[len(examples) :], strict=True):
            prompts_by_example[index].append(prompt_ids)
        longest_prompt = max(prompts, key=len, default=[])
        description = f"A prompt with max_tokens={decoding.token_limit} new tokens"
        self.validate_sequence_length(len(longest_prompt) + decoding.token_limit, description, longest_prompt)
        blank_mask, newline_mask = self.line_token_masks if stop_at_newline else (None, None)
        loop = loop_class(self, decoding, seeds, prepare_batch, blank_mask, newline_mask, stop_token_ids)
        generate_batches(self, loop, prompts_by_example, word_embeddings)
        return [
            GeneratedText((text.partition("\n")[0] if stop_at_newline else text).strip(), is_truncated)
            for text, is_truncated in loop.get_outputs()
        ]

    def embed_tokens(self, input_ids: Tensor, word_embeddings: WordInputs = None) -> Tensor:
        return insert_word_embeddings(super().embed_tokens(input_ids.clamp(min=0)), input_ids, word_embeddings)

    def group_prompts(self, prompts: Sequence[list[int]], max_length: int) -> list[tuple[list[int], list[int]]]:
        """Return (shared_prompt_ids, indices into `prompts`) per group.

        Nothing is shared without packing, or if a sequence of `max_length` tokens exceeds a sliding window, since every
        query attends to the whole shared prompt.
        """
        windows = [spec.sliding_window for spec in self.architecture.attention_specs if spec.sliding_window]
        if self.use_packing and all(max_length <= window for window in windows):
            return packing.group_by_shared_prompt(prompts)
        return [([], list(range(len(prompts))))] if prompts else []

    def prefill_shared_prompt(
        self, shared_prompt_ids: list[int], word_embeddings: WordInputs
    ) -> AbstractContextManager[None]:
        """Compute a prompt's KV cache once, and return a context in which every sequence attends to it."""
        if not shared_prompt_ids:
            return use_shared_prompt_kv({})
        if has_prefix_tokens(shared_prompt_ids):
            packed_batch = packing.pack_sequences([shared_prompt_ids])
            token_indices = copy_to_device(packed_batch.token_indices[0], self.device)
            layers = [
                KeyValues(keys[:, :, token_indices], values[:, :, token_indices], None)
                for keys, values, _ in self.compute_packed_key_values(packed_batch, word_embeddings, 0)
            ]
        else:
            layers = self._compute_key_values(shared_prompt_ids, word_embeddings)
        return use_shared_prompt_kv({module: layers[spec.kv_index] for module, spec in self.spec_by_module.items()})

    def compute_kv_prefix(self, token_ids: list[int]) -> Tensor:
        """Return the keys and values of `token_ids`, in the format of `PrefixedEmbeddings.key_values`."""
        return build_prefix(self._compute_key_values(token_ids, None))

    def compute_packed_key_values(
        self, packed: packing.PackedBatch, word_embeddings: WordInputs, shared_prompt_length: int
    ) -> list[KeyValues]:
        """Return each layer's keys and values of a packed batch, which `packed.token_indices` index."""
        recorder = KeyValueRecorder(self.spec_by_module)
        self.forward_packed(packed, word_embeddings, shared_prompt_length, recorder)
        return recorder.layers

    def _compute_key_values(self, token_ids: list[int], word_embeddings: WordInputs) -> list[KeyValues]:
        recorder = KeyValueRecorder(self.spec_by_module)
        input_ids = copy_to_device([token_ids], self.device)
        self._run_module(self.get_decoder(), input_ids, word_embeddings, attention_transform=recorder)
        return [KeyValues(keys.contiguous(), values.contiguous(), None) for keys, values, _ in recorder.layers]

    def forward_packed(
        self,
        packed: packing.PackedBatch,
        word_embeddings: WordInputs,
        shared_prompt_length: int,
        recorder: KeyValueRecorder | None = None,
    ) -> Tensor:
        """Return the last hidden states of a packed batch, (num_tokens, hidden_size)."""
        mask = to_additive_mask(copy_to_device(packed.attention_mask, self.device), self.dtype)
        output = self._run_module(
            self.get_decoder(),
            copy_to_device(packed.input_ids, self.device)[None],
            word_embeddings,
            position_ids=copy_to_device(packed.position_ids + shared_prompt_length, self.device)[None],
            attention_mask=mask,
            attention_transform=PackedAttention(self.spec_by_module, packed, word_embeddings, mask, recorder),
        )
        return output.last_hidden_state[0]

    def _run_module(self, module: nn.Module, input_ids: Tensor, word_embeddings: WordInputs, **kwargs: Any) -> Any:
        """Call the model or its decoder, without a cache, on `input_ids` that may be negative."""
        with accept_word_ids(module, self.model.get_input_embeddings(), word_embeddings):
            return module(inputs_embeds=wrap_input_ids(input_ids), use_cache=False, **kwargs)

    @cached_property
    def line_token_masks(self) -> tuple[Tensor, Tensor]:
        """Boolean masks, (vocab_size,), of the tokens that would leave a line blank and of those that end a line."""
        token_strings = (self.tokenizer.token_strings + [""] * self.vocab_size)[: self.output_vocab_size]
        is_blank = [not token.partition("\n")[0].strip() for token in token_strings]
        has_newline = ["\n" in token for token in token_strings]
        return torch.tensor(is_blank), torch.tensor(has_newline)

    def _validate_example_lengths(self, examples: Sequence[TokenizedExample], shared_prompt_length: int) -> None:
        prompt_ids, target_ids, _ = max(examples, key=lambda example: len(example.prompt_ids) + len(example.target_ids))
        prompt_length = shared_prompt_length + len(prompt_ids)
        length = prompt_length + len(target_ids[:-1])
        self.validate_sequence_length(length, f"A text with its prompt of {prompt_length} tokens", target_ids)


def _build_input_ids(examples: Sequence[TokenizedExample]) -> list[list[int]]:
    """Concatenate each prompt and target, without the last target token, which is only a label."""
    return [example.prompt_ids + example.target_ids[:-1] for example in examples]
