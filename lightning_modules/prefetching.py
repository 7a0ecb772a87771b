"""Draws the prompts of the next batch and tokenizes it in a background thread, during the current training step."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from xprops.backbone.token_cache import MAX_TOKEN_CACHE_BYTES, TokenCache
from xprops.backbone.tokens import PlainTextTokenizer
from xprops.base_model import ForwardPass
from xprops.batch import MicroBatch


class _Job(NamedTuple):
    records: list[Any]
    seed: int
    micro_batch_count: int


class BatchPrefetcher:
    """Prepares the forward passes of training batches, one batch in advance.

    Args:
        prepare_pass: Returns the forward pass of a micro-batch, given its records and the batch's seed.
        tokenizer: The tokenizer that `prepare_pass` uses.
        device: The training device, which determines the size of the token cache.
    """

    def __init__(
        self,
        prepare_pass: Callable[[Sequence[Any], int], ForwardPass],
        tokenizer: PlainTextTokenizer,
        device: torch.device,
    ) -> None:
        self._prepare_pass = prepare_pass
        self._tokenizer = tokenizer
        self._cache = TokenCache(MAX_TOKEN_CACHE_BYTES.get_limit(device))
        self._hf_tokenizer_copy = tokenizer.copy_hf_tokenizer()
        self._next_job: _Job | None = None
        self._next_passes: Future[list[ForwardPass]] = Future()

    @contextmanager
    def prepare_batch(self, batch: MicroBatch[Any], micro_batch_count: int) -> Iterator[list[ForwardPass]]:
        """Yield the forward pass of each non-empty micro-batch, and prepare `batch.next_batch` within this context.

        The thread is joined on exit. An exception in it is raised by the call for the batch that caused it. A batch
        that was not prefetched with these arguments, as at the start of an epoch, is prepared in the calling thread.
        """
        job = _Job(list(batch.records), batch.seed, micro_batch_count)
        with self._tokenizer.use_cache(self._cache), ThreadPoolExecutor(1, "prefetch") as executor:
            forward_passes = self._next_passes.result() if job == self._next_job else self._run_job(job)
            if batch.next_batch is not None:
                self._next_job = _Job(list(batch.next_batch.records), batch.next_batch.seed, micro_batch_count)
                self._next_passes = executor.submit(self._run_job_in_background, self._next_job)
            yield forward_passes

    def _run_job(self, job: _Job) -> list[ForwardPass]:
        index_chunks = np.array_split(np.arange(len(job.records)), job.micro_batch_count)
        micro_batches = [[job.records[index] for index in indices.tolist()] for indices in index_chunks]
        return [self._prepare_pass(records, job.seed) for records in micro_batches if records]

    def _run_job_in_background(self, job: _Job) -> list[ForwardPass]:
        with self._tokenizer.use_copy_in_thread(self._hf_tokenizer_copy):
            return self._run_job(job)
