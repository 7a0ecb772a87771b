"""Reports tokens while they are generated, and cancels single sequences."""

import re
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from queue import SimpleQueue
from threading import Event, RLock
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from xprops.backbone.tokens import PlainTextTokenizer

type FinishReason = Literal["stop", "length"]

BYTE_TOKEN_PATTERN = re.compile(r"<0x[0-9A-F]{2}>")


class GeneratedToken(NamedTuple):
    """One generation step of one sequence.

    Args:
        example_index: The index of the sequence among the examples of the call.
        token_id: The new token, which may be the stop token.
        text: The text that this token completes, possibly empty. A sequence's texts concatenate to its output.
        finish_reason: Set on a sequence's last token. "length" means that `max_tokens` stopped it.
    """

    example_index: int
    token_id: int
    text: str
    finish_reason: FinishReason | None


class GenerationCallbacks(NamedTuple):
    """Functions that the decoding loop calls at every step.

    Args:
        on_token: Receives each token. Beam search reports its tokens only when the search has ended.
        is_cancelled: Receives an example index. If it returns True, that sequence is removed from the batch.
    """

    on_token: Callable[[GeneratedToken], object]
    is_cancelled: Callable[[int], bool]


ACTIVE_CALLBACKS: ContextVar[GenerationCallbacks | None] = ContextVar("generation_callbacks", default=None)


@contextmanager
def use_generation_callbacks(callbacks: GenerationCallbacks) -> Iterator[None]:
    """Within this context, every generation in the current thread calls `callbacks`."""
    with ACTIVE_CALLBACKS.set(callbacks):
        yield


class IncrementalDetokenizer:
    """Converts one sequence's tokens to text chunks whose concatenation is its decoded and stripped text.

    Args:
        tokenizer: The backbone's tokenizer.
        is_single_line: Discard everything after the first newline.
    """

    def __init__(self, tokenizer: PlainTextTokenizer, *, is_single_line: bool) -> None:
        self.tokenizer = tokenizer
        self.is_single_line = is_single_line
        self.emitted_length = 0

    def decode_new_text(self, token_ids: list[int], *, is_final: bool) -> str:
        """Return the text of `token_ids`, the whole sequence so far, that is final and was not yet returned."""
        if not is_final and self._may_continue_byte_run(token_ids[-1]):
            return ""
        (text,) = self.tokenizer.decode([token_ids])
        if self.is_single_line:
            text = text.partition("\n")[0]
        if not is_final:  # an incomplete UTF-8 character decodes to the replacement character
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        new_text = text.strip()[self.emitted_length :]
        self.emitted_length += len(new_text)
        return new_text

    def _may_continue_byte_run(self, token_id: int) -> bool:
        """SentencePiece decodes adjacent byte tokens together, and replaces all of them if a later byte is invalid."""
        token = self.tokenizer.hf_tokenizer.convert_ids_to_tokens(token_id) or ""
        return bool(BYTE_TOKEN_PATTERN.fullmatch(token)) or not self.tokenizer.decode([[token_id]])[0]


_lock_by_model: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()  # a lock attribute would prevent deepcopy


def hold_model_lock(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a model's method wait until no other thread is in a decorated method of that model."""

    @wraps(method)
    def call_with_lock(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _lock_by_model.setdefault(model, RLock()):
            return method(model, *args, **kwargs)

    return call_with_lock


def stream_generation(generate: Callable[[], object]) -> Generator[str]:
    """Call `generate`, which generates one sequence, in a thread, and yield its text in non-empty chunks."""
    token_queue: SimpleQueue[GeneratedToken | None] = SimpleQueue()
    is_closed = Event()

    def generate_with_callbacks() -> None:
        with use_generation_callbacks(GenerationCallbacks(token_queue.put, lambda _: is_closed.is_set())):
            generate()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(generate_with_callbacks)
        future.add_done_callback(lambda _: token_queue.put(None))
        try:
            for token in iter(token_queue.get, None):
                if token.text:
                    yield token.text
        finally:
            is_closed.set()
        future.result()
