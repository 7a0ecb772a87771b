"""Forms batches from the waiting requests, and runs them."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from commands.server.models import PreparedPrompt, ServedModel
from commands.server.schema import ChatRequest, ChoiceUpdate, RequestAccepted, RequestError, ServerLimits
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.streaming import GeneratedToken, GenerationCallbacks, use_generation_callbacks
from xprops.errors import XPropsError

log = logging.getLogger(__name__)

# In seconds. A batch starts when no request has arrived for ARRIVAL_TIMEOUT, or after BATCH_TIMEOUT.
ARRIVAL_TIMEOUT = 0.03
BATCH_TIMEOUT = 0.25


@dataclass(eq=False)
class Choice:
    """The state of one of a request's `n` sequences.

    Args:
        request_id: Identifies the request in messages to the HTTP process.
        index: The choice's index in its request.
        request: The request.
        model: The imaginary word or PROPS task.
        prompt: The prompt, with its token ids.
        decoding: The run's decoding config, with the request's overrides.
        seed: The sampling seed.
        text: The generated text.
        token_count: The number of generated tokens.
        sent_length: The number of characters that the client has received.
        is_finished: Whether the sequence has completed, failed or been cancelled.
        is_isolated: Whether the sequence is retried with batch size 1, after its batch failed.
    """

    request_id: str
    index: int
    request: ChatRequest
    model: ServedModel
    prompt: PreparedPrompt
    decoding: DecodingConfig
    seed: int
    text: str = ""
    token_count: int = 0
    sent_length: int = 0
    is_finished: bool = False
    is_isolated: bool = False

    def add_token(self, token: GeneratedToken) -> ChoiceUpdate | None:
        """Apply the request's stop strings, and return the text that the client should now receive, if any."""
        self.text += token.text
        self.token_count += 1
        finish_reason = token.finish_reason
        stop_positions = [self.text.index(stop) for stop in self.request.stop if stop in self.text]
        if stop_positions:
            self.text = self.text[: min(stop_positions)]
            finish_reason = "stop"
        self.is_finished = finish_reason is not None
        end_index = len(self.text) if self.is_finished else self._find_partial_stop()
        new_text = self.text[self.sent_length : end_index]
        if not self.is_finished and not (self.request.stream and new_text):
            return None
        self.sent_length += len(new_text)
        return ChoiceUpdate(self.index, new_text, finish_reason, self.token_count)

    def _find_partial_stop(self) -> int:
        """Return the position from which the text could still become a stop string, or the text's length."""
        max_stop_length = max(map(len, self.request.stop), default=0)
        for position in range(max(0, len(self.text) - max_stop_length), len(self.text)):
            if any(stop.startswith(self.text[position:]) for stop in self.request.stop):
                return position
        return len(self.text)


class BatchScheduler:
    """Serves requests in order of arrival, in one thread, since the tokenizer and the backbone have per-call state.

    Args:
        models: The imaginary words and PROPS tasks by name.
        limits: The server's limits.
        message_queue: Provides (request_id, request) to submit a request, and (request_id, None) to cancel it.
        send_event: Receives a request id and a `RequestAccepted`, a `ChoiceUpdate` or a `RequestError`.
    """

    def __init__(
        self,
        models: Mapping[str, ServedModel],
        limits: ServerLimits,
        message_queue: SimpleQueue[tuple[str, ChatRequest | None]],
        send_event: Callable[[str, object], None],
    ) -> None:
        self.models = models
        self.limits = limits
        self.message_queue = message_queue
        self.send_event = send_event
        self.choices: list[Choice] = []  # running or waiting

    def run_next_batch(self) -> None:
        """Wait for a request, and generate the oldest sequence in a batch with all compatible sequences."""
        if not self.choices:
            self._receive_message(timeout=None)
        deadline = time.monotonic() + BATCH_TIMEOUT
        while 0 < len(self.choices) < self.limits.max_batch_size and time.monotonic() < deadline:
            if not self._receive_message(ARRIVAL_TIMEOUT):
                break
        if self.choices:
            self._generate_batch(self._select_batch())
        self.choices = [choice for choice in self.choices if not choice.is_finished]

    def _receive_message(self, timeout: float | None) -> bool:
        """Handle one message from `message_queue`. Return False if no message arrives within `timeout` seconds."""
        try:
            request_id, request = self.message_queue.get(timeout=timeout)
        except Empty:
            return False
        if request is None:
            for choice in self.choices:
                choice.is_finished |= choice.request_id == request_id
            self.choices = [choice for choice in self.choices if not choice.is_finished]
            return True
        try:
            self._accept_request(request_id, request)
        except Exception as error:
            self.send_event(request_id, _convert_error(error))
        return True

    def _accept_request(self, request_id: str, request: ChatRequest) -> None:
        model = self.models[request.model]
        prompt = model.prepare_prompt(request)
        overrides = request.get_decoding_overrides(model.decoding.top_p)
        overrides["max_tokens"] = self._resolve_max_tokens(request, model, prompt)
        decoding = model.decoding.apply_overrides(overrides)
        seed = secrets.randbits(60) if request.seed is None else request.seed
        for index in range(request.n):
            choice_seed = model.derive_choice_seed(seed, index, prompt)
            self.choices.append(Choice(request_id, index, request, model, prompt, decoding, choice_seed))
        self.send_event(request_id, RequestAccepted(len(prompt.token_ids)))

    def _resolve_max_tokens(self, request: ChatRequest, model: ServedModel, prompt: PreparedPrompt) -> int:
        """Validate lengths and return `max_tokens`: the request's, or the run's clamped to the available length."""
        limits = self.limits
        if len(prompt.token_ids) > limits.max_prompt_tokens:
            message = (
                f"The prompt has {len(prompt.token_ids)} tokens, which exceeds"
                f" max_prompt_tokens={limits.max_prompt_tokens}. Shorten the messages."
            )
            raise RequestError(400, message, "messages", "context_length_exceeded")
        requested_tokens = request.token_limit or 1
        if requested_tokens > limits.max_tokens:
            message = f"max_tokens={requested_tokens} exceeds the server's limit of {limits.max_tokens}. Lower it."
            raise RequestError(400, message, "max_tokens", "invalid_value")
        available_tokens = model.context_length - prompt.decoder_length
        if requested_tokens > available_tokens:
            message = (
                f"The prompt of {len(prompt.token_ids)} tokens and max_tokens={requested_tokens} exceed the model's"
                f" context of {model.context_length} tokens. Shorten the messages, or lower max_tokens."
            )
            raise RequestError(400, message, "messages", "context_length_exceeded")
        return request.token_limit or min(model.decoding.token_limit, limits.max_tokens, available_tokens)

    def _select_batch(self) -> list[Choice]:
        first_choice, *other_choices = self.choices
        batch = [first_choice]
        for choice in other_choices:
            if first_choice.is_isolated or len(batch) == self.limits.max_batch_size:
                break
            # The longest prompt plus the largest token_limit must not exceed context_length.
            prompt_length = max(member.prompt.decoder_length for member in (*batch, choice))
            token_limit = max(member.decoding.token_limit for member in (*batch, choice))
            if (
                choice.model.model is first_choice.model.model
                and choice.decoding.get_batch_key() == first_choice.decoding.get_batch_key()
                and prompt_length + token_limit <= first_choice.model.context_length
                and not choice.is_isolated
            ):
                batch.append(choice)
        return batch

    def _generate_batch(self, batch: list[Choice]) -> None:
        def send_token(token: GeneratedToken) -> None:
            choice = batch[token.example_index]
            update = choice.add_token(token)
            if update:
                self.send_event(choice.request_id, update)

        def is_cancelled(example_index: int) -> bool:
            # The bound lets generation continue while invalid requests keep arriving.
            for _ in range(self.message_queue.qsize()):
                self._receive_message(timeout=0)
            return batch[example_index].is_finished

        start_time = time.monotonic()
        try:
            with use_generation_callbacks(GenerationCallbacks(send_token, is_cancelled)):
                batch[0].model.generate_batch(
                    [choice.prompt for choice in batch],
                    [choice.seed for choice in batch],
                    [choice.decoding for choice in batch],
                )
        except Exception as error:
            self._handle_batch_error(batch, error)
            return
        log.info(
            "Generated %d tokens in %.1f s for a batch of %d: %s",
            sum(choice.token_count for choice in batch),
            time.monotonic() - start_time,
            len(batch),
            ", ".join(sorted({choice.request.model for choice in batch})),
        )

    def _handle_batch_error(self, batch: list[Choice], error: Exception) -> None:
        """Fail a batch of size 1. Otherwise retry each choice separately; its seed reproduces the text already sent."""
        if len(batch) == 1:
            batch[0].is_finished = True
            self.send_event(batch[0].request_id, _convert_error(error))
            return
        log.warning("A batch of %d failed (%r). Its sequences are retried with batch size 1.", len(batch), error)
        for choice in batch:
            choice.is_isolated = True
            choice.text = ""
            choice.token_count = 0


def _convert_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, XPropsError):
        return RequestError(400, str(error))
    log.error("A request failed.", exc_info=error)
    return RequestError(500, f"Generation failed with {type(error).__name__}. The server's log has the cause.")
