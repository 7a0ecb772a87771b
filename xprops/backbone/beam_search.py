"""Removes finished examples from the model's batch during transformers' beam search.

A beam search cannot be restarted, so its loop retains every example. Hooks pass only the unfinished examples' beams to
the model, and return zero logits for the other beams, which the loop ignores. This uses two private loop methods.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache


class BeamSearchCompactor:
    """Tracks the unfinished examples of one call of `model.generate`.

    Args:
        cache: The KV cache of that call. It contains only the active beams.
        num_beams: The number of beams per example.
        get_min_finished_count: Maps the number of active beams to the number that must finish before they are removed.
        on_removal: Called with the remaining examples, as indices into the call's batch.
    """

    def __init__(
        self,
        cache: Cache,
        num_beams: int,
        get_min_finished_count: Callable[[int], float],
        on_removal: Callable[[list[int]], None],
    ) -> None:
        self.cache = cache
        self.num_beams = num_beams
        self.get_min_finished_count = get_min_finished_count
        self.on_removal = on_removal
        self.batch_size = 0
        self.active_indices: Tensor | None = None  # indices into the loop's batch; None until the first removal

    @contextmanager
    def attach(self, model: Any) -> Iterator[None]:
        """Within this context, a beam search of `model` skips its finished examples."""
        check_early_stop = model._check_early_stop_heuristic

        def check_and_remove(**kwargs: Any) -> Tensor:
            is_unfinished = check_early_stop(**kwargs)
            self._remove_finished_examples(is_unfinished.flatten())
            return is_unfinished

        model._check_early_stop_heuristic = check_and_remove
        model._reorder_cache = self._reorder_cache
        try:
            with (
                model.register_forward_pre_hook(self._select_inputs, with_kwargs=True),
                model.register_forward_hook(self._expand_logits),
            ):
                yield
        finally:
            del model._check_early_stop_heuristic, model._reorder_cache

    def _remove_finished_examples(self, is_unfinished: Tensor) -> None:
        """`is_unfinished` is boolean, (num_examples,). An example never changes from False to True."""
        is_beam_unfinished = is_unfinished.repeat_interleave(self.num_beams)
        self.batch_size = len(is_beam_unfinished)
        is_retained = is_beam_unfinished if self.active_indices is None else is_beam_unfinished[self.active_indices]
        retained_count = int(is_retained.sum())
        if not retained_count or len(is_retained) - retained_count < self.get_min_finished_count(len(is_retained)):
            return
        self.cache.batch_select_indices(is_retained.nonzero().flatten())
        self.active_indices = is_beam_unfinished.nonzero().flatten()
        self.on_removal(is_unfinished.nonzero().flatten().tolist())

    def _reorder_cache(self, cache: Cache, beam_idx: Any) -> Cache:
        if self.active_indices is not None:  # a beam's parent is in the same example, so its offset is unchanged
            parent_offsets = beam_idx[self.active_indices] - self.active_indices
            beam_idx = torch.arange(len(parent_offsets), device=beam_idx.device) + parent_offsets
        cache.reorder_cache(beam_idx)
        return cache

    def _select_inputs(self, _model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.active_indices is None:
            return None
        tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        return args, kwargs | {name: tensor[self.active_indices] for name, tensor in tensors.items()}

    def _expand_logits(self, _model: Any, _args: tuple[Any, ...], output: Any) -> None:
        if self.active_indices is not None:
            logits = output.logits.new_zeros(self.batch_size, *output.logits.shape[1:])
            output.logits = logits.index_copy_(0, self.active_indices, output.logits)
