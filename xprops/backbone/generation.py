"""Runs transformers' decoding loop on batches, and removes finished sequences from them.

That loop computes every sequence until all have finished. It is therefore stopped once enough sequences have finished,
and restarted on the remaining sequences. Beam search uses `BeamSearchCompactor` instead. In both cases,
per-example state outside the KV cache follows the remaining examples through `prepare_batch`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, LogitsProcessor, StoppingCriteria, StoppingCriteriaList

from xprops.backbone.base import Backbone, BatchPreparer
from xprops.backbone.beam_search import BeamSearchCompactor
from xprops.backbone.decoding import BatchDecodingConfig, DecodingConfig, GeneratedText, SuppressBlankFirstToken
from xprops.backbone.devices import copy_to_device
from xprops.backbone.logits import use_float32_top_logits
from xprops.backbone.streaming import ACTIVE_CALLBACKS, FinishReason, GeneratedToken, IncrementalDetokenizer
from xprops.errors import XPropsError

# Finished sequences are removed when they reach both thresholds. Each beam counts as a sequence.
MIN_FINISHED_COUNT = 8
MIN_FINISHED_FRACTION = 0.2


class GenerationLoop:
    """Runs `model.generate` and removes finished sequences from the batch.

    It calls the callbacks of an enclosing `use_generation_callbacks`.

    Args:
        backbone: The model and its tokenizer.
        decoding: The decoding config.
        seeds: One sampling seed per example, or an empty sequence.
        prepare_batch: Called with the example indices of the active sequences, whenever they change.
        blank_token_mask: Boolean, (vocab_size,). Tokens to suppress at the first generation step.
        newline_token_mask: Boolean, (vocab_size,). Tokens that end a sequence and are part of its text.
        stop_token_ids: Tokens that end a sequence as EOS does. If non-empty, a sequence cannot end at its first step.
    """

    supports_guidance = False

    def __init__(
        self,
        backbone: Backbone,
        decoding: DecodingConfig,
        seeds: Sequence[int],
        prepare_batch: BatchPreparer | None,
        blank_token_mask: Tensor | None = None,
        newline_token_mask: Tensor | None = None,
        stop_token_ids: Sequence[int] = (),
    ) -> None:
        if decoding.guidance_scale != 1 and not self.supports_guidance:
            raise XPropsError(
                f"decoding.guidance_scale={decoding.guidance_scale} applies to X-Prompt words only. Set it to 1."
            )
        self.model = backbone.model
        self.tokenizer = backbone.tokenizer
        self.decoding = decoding
        self.seeds = seeds
        self.prepare_batch = prepare_batch
        self.generated_ids_by_index: dict[int, list[int]] = {}
        self.callbacks = ACTIVE_CALLBACKS.get()
        # Tracking copies every step's tokens to the host, so it is enabled only if required.
        self.tracks_tokens = self.callbacks is not None or isinstance(decoding, BatchDecodingConfig)
        self.trackers: dict[int, _SequenceTracker] = {}

        self.stop_token_ids = {self.tokenizer.eos_token_id, *stop_token_ids}
        is_stop = torch.isin(torch.arange(backbone.output_vocab_size), torch.tensor(list(self.stop_token_ids)))
        self.logits_processors: list[LogitsProcessor] = []
        if blank_token_mask is None and stop_token_ids:
            blank_token_mask = is_stop
        if blank_token_mask is not None:
            is_suppressed = copy_to_device(blank_token_mask | is_stop, backbone.device)
            self.logits_processors.append(SuppressBlankFirstToken(is_suppressed))
        self.newline_token_ids: set[int] = set()
        if newline_token_mask is not None:
            self.newline_token_ids = set(newline_token_mask.nonzero().flatten().tolist())
            is_stop |= newline_token_mask
        self.stop_token_mask = copy_to_device(is_stop, backbone.device)

    def generate_batch(
        self, example_indices: list[int], generate: Callable[..., Tensor], inputs: Sequence[Tensor], cache: Cache | None
    ) -> None:
        """Generate one batch, and store its token ids for `get_outputs`.

        Args:
            example_indices: The index of each sequence among all examples.
            generate: `generate(generated_ids, *inputs, **kwargs)` calls `model.generate`, and returns all token ids
                generated so far, (batch_size, num_generated).
            inputs: Tensors whose first dimension is the batch.
            cache: The KV cache. With None, finished sequences stay in the batch.
        """
        can_restart = cache is not None and self.decoding.beams == 1
        generated_ids = self.stop_token_mask.new_zeros(len(example_indices), 0, dtype=torch.long)
        if self.tracks_tokens:
            self.trackers |= {index: _SequenceTracker(self, index) for index in example_indices}
        while example_indices:
            kwargs = self._build_generate_kwargs(example_indices, generated_ids.shape[1], can_restart)
            if cache is not None:
                kwargs["cache"] = cache
            if self.prepare_batch:
                self.prepare_batch(example_indices)
            with use_float32_top_logits(self.model), self._compact_beam_search(example_indices, cache):
                generated_ids = generate(generated_ids, *inputs, **kwargs)
            self.generated_ids_by_index.update(zip(example_indices, generated_ids.tolist(), strict=True))
            if self.tracks_tokens and self.decoding.beams > 1:
                for index in example_indices:
                    for token_id in self.generated_ids_by_index[index]:
                        self.trackers[index].add_token(token_id)
            if cache is None or not can_restart or generated_ids.shape[1] == self.decoding.token_limit:
                return
            is_finished = self.stop_token_mask[generated_ids[:, -1]]
            if self.tracks_tokens:
                is_finished = is_finished.new_tensor([self.trackers[index].is_finished for index in example_indices])
            active_indices = is_finished.logical_not().nonzero().flatten()
            example_indices = [example_indices[index] for index in active_indices.tolist()]
            if example_indices:
                generated_ids = generated_ids[active_indices]
                inputs = [tensor[active_indices] for tensor in inputs]
                cache.batch_select_indices(active_indices)

    def get_outputs(self) -> list[GeneratedText]:
        """Return the decoded outputs, in the order of their example indices."""
        tracked_ids_by_index = {index: tracker.token_ids for index, tracker in self.trackers.items()}
        ids_by_index = self.generated_ids_by_index | tracked_ids_by_index
        sequences = [self._trim_sequence(token_ids) for _, token_ids in sorted(ids_by_index.items())]
        texts = self.tokenizer.decode([token_ids for token_ids, _ in sequences])
        return [GeneratedText(text, is_truncated) for text, (_, is_truncated) in zip(texts, sequences, strict=True)]

    def _compact_beam_search(self, example_indices: list[int], cache: Cache | None) -> AbstractContextManager[None]:
        if cache is None or self.decoding.beams == 1:
            return nullcontext()

        def prepare_remaining_examples(batch_indices: list[int]) -> None:
            if self.prepare_batch:
                self.prepare_batch([example_indices[index] for index in batch_indices])

        compactor = BeamSearchCompactor(cache, self.decoding.beams, _get_min_finished_count, prepare_remaining_examples)
        return compactor.attach(self.model)

    def _build_generate_kwargs(
        self, example_indices: list[int], num_generated: int, can_restart: bool
    ) -> dict[str, Any]:
        decoding = self.decoding.select_sequences(example_indices)
        seeds = [self.seeds[index] for index in example_indices] if self.seeds else []
        kwargs = decoding.to_generate_kwargs(seeds, *self.logits_processors, num_generated=num_generated)
        restart_threshold = _get_min_finished_count(len(example_indices))
        criteria = StoppingCriteriaList()
        trackers = [self.trackers[index] for index in example_indices] if self.tracks_tokens else []
        if not trackers or decoding.beams > 1:
            criteria.append(_StopTokenCriteria(self.stop_token_mask, restart_threshold if can_restart else torch.inf))
        if trackers:
            criteria.append(_TrackerCriteria(trackers, can_restart=can_restart, is_beam_search=decoding.beams > 1))
        return kwargs | {"stopping_criteria": criteria}

    def _trim_sequence(self, token_ids: list[int]) -> tuple[list[int], bool]:
        """Return the token ids without the stop token and padding, and whether the sequence is truncated."""
        for index, token_id in enumerate(token_ids):
            if token_id in self.newline_token_ids:
                return token_ids[: index + 1], False
            if token_id in self.stop_token_ids:
                return token_ids[:index], False
        return token_ids, True


def _get_min_finished_count(sequence_count: int) -> float:
    return max(MIN_FINISHED_COUNT, MIN_FINISHED_FRACTION * sequence_count)


class _StopTokenCriteria(StoppingCriteria):
    """Stops a sequence at a token in `stop_token_mask`, and the batch once `min_finished_count` have stopped."""

    def __init__(self, stop_token_mask: Tensor, min_finished_count: float) -> None:
        self.stop_token_mask = stop_token_mask
        self.min_finished_count = min_finished_count

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        is_finished = self.stop_token_mask[input_ids[:, -1]]
        return is_finished | (is_finished.sum() >= self.min_finished_count)


class _SequenceTracker:
    """Stores one sequence's tokens on the host, applies its `max_tokens`, and calls the loop's callbacks."""

    def __init__(self, loop: GenerationLoop, example_index: int) -> None:
        self.callbacks = loop.callbacks
        self.stop_token_ids = loop.stop_token_ids
        self.newline_token_ids = loop.newline_token_ids
        self.example_index = example_index
        self.token_limit = loop.decoding.get_sequence_config(example_index).token_limit
        self.detokenizer = IncrementalDetokenizer(loop.tokenizer, is_single_line=bool(loop.newline_token_ids))
        self.token_ids: list[int] = []
        self.is_finished = False

    def is_cancelled(self) -> bool:
        return self.callbacks is not None and self.callbacks.is_cancelled(self.example_index)

    def add_token(self, token_id: int) -> None:
        if self.is_finished or self.is_cancelled():
            self.is_finished = True
            return
        self.token_ids.append(token_id)
        finish_reason: FinishReason | None = None
        text_ids = self.token_ids
        if token_id in self.newline_token_ids:
            finish_reason = "stop"
        elif token_id in self.stop_token_ids:
            finish_reason = "stop"
            text_ids = text_ids[:-1]
        elif len(self.token_ids) == self.token_limit:
            finish_reason = "length"
        if self.callbacks:
            text = self.detokenizer.decode_new_text(text_ids, is_final=finish_reason is not None)
            self.callbacks.on_token(GeneratedToken(self.example_index, token_id, text, finish_reason))
        self.is_finished = finish_reason is not None or self.is_cancelled()


class _TrackerCriteria(StoppingCriteria):
    """Passes each step's tokens to the trackers. If `can_restart`, it stops the batch once a sequence has finished."""

    def __init__(self, trackers: list[_SequenceTracker], *, can_restart: bool, is_beam_search: bool) -> None:
        self.trackers = trackers
        self.can_restart = can_restart
        self.is_beam_search = is_beam_search
        self.is_stopped = False

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        is_finished = torch.zeros_like(input_ids[:, -1], dtype=torch.bool)
        if self.is_beam_search:  # the sequences are candidates, which are not final
            return is_finished | all(tracker.is_cancelled() for tracker in self.trackers)
        # transformers may defer its stop check, and then runs one more step on padding, which it discards.
        if not self.is_stopped:
            # Under guidance, two sequences share a tracker.
            for tracker, token_id in dict(zip(self.trackers, input_ids[:, -1].tolist(), strict=True)).items():
                tracker.add_token(token_id)
            self.is_stopped = self.can_restart and any(tracker.is_finished for tracker in self.trackers)
        return is_finished.new_tensor([self.is_stopped or tracker.is_finished for tracker in self.trackers])
