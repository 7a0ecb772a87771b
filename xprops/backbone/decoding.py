"""The decoding config, and the logits processors that it adds to transformers' `generate`."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from itertools import count
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from xprops.backbone.kernels.chunked_loss import MAX_SOFTMAX_ELEMENTS
from xprops.errors import XPropsError, format_list
from xprops.seeding import derive_seed

log = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 64
# The fields that correspond to keywords of transformers' `generate`.
FIELD_BY_TRANSFORMERS_NAME = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "do_sample": "top_p",
    "top_k": "top_p",
}
# The fields of export format 1. xprops 0.3.0 rejects other fields, so their default values are not stored.
FORMAT_1_FIELDS = ("max_tokens", "beams", "top_p", "temperature", "length_penalty", "no_repeat_ngram")
# The fields that may differ between the sequences of a batch, except in beam search.
PER_SEQUENCE_FIELDS = ("max_tokens", "top_p", "temperature", "repetition_penalty")


class GeneratedText(NamedTuple):
    """One output, and whether `DecodingConfig.max_tokens` stopped it before it ended."""

    text: str
    is_truncated: bool


@dataclass
class DecodingConfig:
    """The decoding parameters. The backbone's `generation_config` is ignored.

    Args:
        max_tokens: The maximum number of new tokens. Null follows the target lengths in PROPS, and is 64 in X-Prompt.
        beams: The number of beams. Beam search (above 1) does not sample.
        top_p: Sample from the most probable tokens with this cumulative probability. Null is greedy decoding.
        temperature: Divides the logits when sampling.
        length_penalty: In beam search, the exponent of the length that divides a hypothesis's log-probability.
        no_repeat_ngram: Never repeat an n-gram of this size; 0 disables the constraint.
        repetition_penalty: Above 1, lowers the logits of tokens that were already generated: it divides positive logits
            and multiplies negative logits. The prompt's tokens are not penalized.
        guidance_scale: Above 1, strengthens the effect of a prompt's imaginary words by classifier-free guidance, at up
            to twice the cost. X-Prompt only, and not with beam search.
        guidance_target: "style" strengthens the words, and "content" the rest of the prompt.
    """

    max_tokens: int | None = DEFAULT_MAX_TOKENS
    beams: int = 1
    top_p: float | None = None
    temperature: float = 1.0
    length_penalty: float = 1.0
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    guidance_scale: float = 1.0
    guidance_target: str = "style"

    def __post_init__(self) -> None:
        _validate_integer("max_tokens", self.token_limit, minimum=1)
        _validate_integer("beams", self.beams, minimum=1)
        _validate_integer("no_repeat_ngram", self.no_repeat_ngram, minimum=0)
        if self.top_p is not None and not (_is_finite_number(self.top_p) and 0 < self.top_p <= 1):
            raise XPropsError(f"decoding.top_p must be above 0 and at most 1, got {self.top_p!r}.")
        if not (_is_finite_number(self.temperature) and self.temperature > 0):
            raise XPropsError(
                f"decoding.temperature must be above 0 and finite, got {self.temperature!r}. For greedy decoding, omit"
                " it and pass top_p=None (--greedy in `generate`)."
            )
        if not _is_finite_number(self.length_penalty):
            raise XPropsError(f"decoding.length_penalty must be a finite number, got {self.length_penalty!r}.")
        if not (_is_finite_number(self.repetition_penalty) and self.repetition_penalty > 0):
            raise XPropsError(
                f"decoding.repetition_penalty must be above 0 and finite, got {self.repetition_penalty!r}."
                " 1 disables the penalty."
            )
        if not (_is_finite_number(self.guidance_scale) and self.guidance_scale >= 1):
            raise XPropsError(
                f"decoding.guidance_scale must be at least 1 and finite, got {self.guidance_scale!r}."
                " 1 disables guidance."
            )
        if self.guidance_target not in ("style", "content"):
            raise XPropsError(f'decoding.guidance_target must be "style" or "content", got {self.guidance_target!r}.')
        if self.guidance_scale > 1 and self.beams > 1:
            raise XPropsError(
                f"decoding.guidance_scale={self.guidance_scale} cannot be combined with beams={self.beams}."
                " Set either to 1."
            )

    @property
    def token_limit(self) -> int:
        """`max_tokens`, or DEFAULT_MAX_TOKENS if it is None."""
        return DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with these fields replaced. `max_tokens=None` retains the current limit.

        Overriding `beams` with a value above 1 disables guidance, unless `guidance_scale` is overridden too.
        """
        field_names = [field.name for field in fields(self)]
        for name in overrides:
            if name not in field_names:
                similar_names = get_close_matches(name, field_names)
                suggestion = FIELD_BY_TRANSFORMERS_NAME.get(name) or next(iter(similar_names), None)
                hint = f" Use {suggestion}." if suggestion else ""
                raise XPropsError(f"{name} is not a decoding field; the fields are {format_list(field_names)}.{hint}")
        if overrides.get("beams", 1) != 1:
            overrides = {"guidance_scale": 1.0, **overrides}
        decoding = replace(self, **overrides)
        return replace(decoding, max_tokens=decoding.max_tokens or self.max_tokens)

    def to_export_config(self) -> dict[str, Any]:
        """Return the fields as an export stores them."""
        defaults = asdict(DecodingConfig())
        return {
            name: value for name, value in asdict(self).items() if name in FORMAT_1_FIELDS or value != defaults[name]
        }

    def get_batch_key(self) -> tuple[Any, ...]:
        """Return a hashable value that is equal for configs that can share a `BatchDecodingConfig`."""
        field_names = [field.name for field in fields(DecodingConfig)]
        return tuple(getattr(self, name) for name in field_names if self.beams > 1 or name not in PER_SEQUENCE_FIELDS)

    def get_sequence_config(self, example_index: int) -> DecodingConfig:
        return self

    def select_sequences(self, example_indices: Sequence[int]) -> Self:
        """Return the config of a batch that consists of these examples."""
        return self

    def build_logits_processors(self, seeds: Sequence[int], num_generated: int) -> list[LogitsProcessor]:
        """Return the repetition penalty and the sampler, where enabled. See `to_generate_kwargs` for the arguments."""
        processors: list[LogitsProcessor] = []
        if self.repetition_penalty != 1:
            processors.append(GeneratedTokenPenalty(self.repetition_penalty, num_generated))
        if self.top_p and self.beams == 1:
            processors.append(SeededTopPSampler(self.top_p, self.temperature, seeds))
        return processors

    def to_generate_kwargs(
        self, seeds: Sequence[int], *logits_processors: LogitsProcessor, num_generated: int = 0
    ) -> dict[str, Any]:
        """Return the keywords for transformers' `generate`.

        Args:
            seeds: One per sequence. A sample depends on its seed, and not on the rest of the batch.
            logits_processors: Applied before sampling.
            num_generated: The number of tokens that earlier calls of `generate` have added to these sequences.
        """
        processors = LogitsProcessorList([*logits_processors, *self.build_logits_processors(seeds, num_generated)])
        kwargs: dict[str, Any] = {
            "max_new_tokens": self.token_limit - num_generated,
            "num_beams": self.beams,
            "no_repeat_ngram_size": self.no_repeat_ngram,
            "logits_processor": processors,
        }
        if self.beams > 1:
            kwargs["length_penalty"] = self.length_penalty
        return kwargs


@dataclass(kw_only=True)
class BatchDecodingConfig(DecodingConfig):
    """One config per example. They may differ in PER_SEQUENCE_FIELDS. Build it with `merge_decoding_configs`."""

    sequence_configs: Sequence[DecodingConfig]
    seeds: Sequence[int] = ()  # one per example; they replace the seeds that the model derives

    def get_sequence_config(self, example_index: int) -> DecodingConfig:
        return self.sequence_configs[example_index]

    def select_sequences(self, example_indices: Sequence[int]) -> Self:
        seeds = [self.seeds[index] for index in example_indices] if self.seeds else []
        return replace(self, sequence_configs=[self.sequence_configs[index] for index in example_indices], seeds=seeds)

    def build_logits_processors(self, seeds: Sequence[int], num_generated: int) -> list[LogitsProcessor]:
        seeds = self.seeds or seeds
        indices_by_sampling_key: dict[tuple[float | None, ...], list[int]] = {}
        for batch_index, config in enumerate(self.sequence_configs):
            sampling_key = (config.top_p, config.temperature, config.repetition_penalty)
            indices_by_sampling_key.setdefault(sampling_key, []).append(batch_index)
        processors: list[LogitsProcessor] = []
        for batch_indices in indices_by_sampling_key.values():
            subset_seeds = [seeds[batch_index] for batch_index in batch_indices] if seeds else []
            for processor in self.sequence_configs[batch_indices[0]].build_logits_processors(
                subset_seeds, num_generated
            ):
                processors.append(BatchSubsetProcessor(processor, batch_indices))
        return processors


def merge_decoding_configs(configs: Sequence[DecodingConfig], seeds: Sequence[int] = ()) -> DecodingConfig:
    """Return a config that decodes example i with `configs[i]` and, if `seeds` is not empty, `seeds[i]`.

    The configs must have the same `get_batch_key`.
    """
    if len({config.get_batch_key() for config in configs}) != 1:
        raise XPropsError(
            f"The decoding configs of a batch may differ only in {format_list(PER_SEQUENCE_FIELDS)}, and not at all"
            " in beam search. Generate them separately."
        )
    if all(config == configs[0] for config in configs) and not (seeds and configs[0].top_p and configs[0].beams == 1):
        return configs[0]
    max_length_config = max(configs, key=lambda config: config.token_limit)
    return BatchDecodingConfig(**asdict(max_length_config), sequence_configs=configs, seeds=seeds)


def warn_about_truncation(outputs: Sequence[GeneratedText], decoding: DecodingConfig) -> None:
    num_truncated = sum(output.is_truncated for output in outputs)
    if num_truncated:
        log.warning(
            "%d of %d outputs are truncated at max_tokens=%d.", num_truncated, len(outputs), decoding.token_limit
        )


def _validate_integer(field_name: str, value: object, minimum: int) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise XPropsError(f"decoding.{field_name} must be at least {minimum} and an integer, got {value!r}.")


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


class SeededTopPSampler(LogitsProcessor):
    """Top-p sampling by rejection, which avoids sorting the vocabulary. The sampled token gets the highest score."""

    def __init__(self, top_p: float, temperature: float, seeds: Sequence[int]) -> None:
        self.top_p = top_p
        self.temperature = temperature
        self.seeds = seeds

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        chunk_size = max(1, MAX_SOFTMAX_ELEMENTS.get_limit(scores.device) // scores.shape[1])
        step = input_ids.shape[1]
        sampled_ids = [
            self._sample_tokens(scores[start : start + chunk_size], self.seeds[start:], step)
            for start in range(0, len(scores), chunk_size)
        ]
        return scores.zero_().scatter_(1, torch.cat(sampled_ids), 1.0)

    def _sample_tokens(self, scores: Tensor, seeds: Sequence[int], step: int) -> Tensor:
        probs = (scores / self.temperature).softmax(-1)
        cumulative_probs = probs.cumsum(-1)
        sampled_ids = torch.zeros(len(probs), 1, dtype=torch.long, device=probs.device)
        pending_indices = list(range(len(probs)))
        for attempt in count():
            uniform_samples = probs.new_tensor(
                [derive_seed(seeds[index], step, attempt) / 2**60 for index in pending_indices]
            )
            candidate_ids = torch.searchsorted(cumulative_probs, uniform_samples[:, None] * cumulative_probs[:, -1:])
            candidate_ids.clamp_(max=probs.shape[1] - 1)  # out of range only if the logits are not finite
            sampled_ids[pending_indices] = candidate_ids
            preceding_mass = (probs - probs.gather(1, candidate_ids)).clamp_(min=0).sign_().mul_(probs).sum(-1)
            rejected_indices = [index for index, mass in enumerate(preceding_mass.tolist()) if mass >= self.top_p]
            if not rejected_indices:
                break
            pending_indices = [pending_indices[index] for index in rejected_indices]
            probs = probs[rejected_indices]
            cumulative_probs = cumulative_probs[rejected_indices]
        return sampled_ids


class GeneratedTokenPenalty(LogitsProcessor):
    """The repetition penalty, for one call of `generate` on sequences that end in `num_generated` generated tokens.

    transformers' implementation would also penalize a decoder's start tokens, which in BART include EOS.
    """

    def __init__(self, penalty: float, num_generated: int) -> None:
        self.penalty = penalty
        self.num_generated = num_generated
        self.start_length: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if self.start_length is None:
            self.start_length = input_ids.shape[1] - self.num_generated
        generated_ids = input_ids[:, self.start_length :]
        logits = scores.gather(1, generated_ids)
        return scores.scatter(1, generated_ids, torch.where(logits < 0, logits * self.penalty, logits / self.penalty))


class BatchSubsetProcessor(LogitsProcessor):
    """Applies `processor` only to the sequences at `batch_indices`."""

    def __init__(self, processor: LogitsProcessor, batch_indices: list[int]) -> None:
        self.processor = processor
        self.batch_indices = batch_indices

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores[self.batch_indices] = self.processor(input_ids[self.batch_indices], scores[self.batch_indices])
        return scores


class SuppressBlankFirstToken(LogitsProcessor):
    """Suppresses the tokens in `blank_token_mask`, boolean (vocab_size,), at the first generation step."""

    def __init__(self, blank_token_mask: Tensor) -> None:
        self.blank_token_mask = blank_token_mask

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        return scores if input_ids.shape[1] else scores.masked_fill(self.blank_token_mask, -torch.inf)
