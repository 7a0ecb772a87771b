"""The HTTP endpoints.

LitServe's `OpenAISpec` is not used: it always reports finish_reason="stop", drops `seed`, sends status 200 before the
worker has validated a streamed request, and lets the worker continue after a client has disconnected.
"""

import asyncio
import json
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from litserve.specs.base import LitSpec
from litserve.utils import LitAPIStatus, ResponseBufferItem
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from commands.server.schema import MAX_REQUEST_BYTES, ChatRequest, ChoiceUpdate, RequestError, ServerLimits
from xprops.errors import format_list

CLIENT_CLOSED_STATUS = 499  # nginx's convention; no client receives it


class ChatCompletionsSpec(LitSpec):
    """OpenAI's chat completions and model list. Set `model_names` before the first request."""

    def __init__(self, limits: ServerLimits) -> None:
        super().__init__()
        self.api_path = "/v1/chat/completions"
        self.limits = limits
        self.model_names: list[str] = []
        self.start_time = int(time.time())
        self.sequence_counts: dict[str, int] = {}  # of each unfinished request, by id
        self.disconnect_tasks: set[asyncio.Task[None]] = set()  # the event loop holds only weak references
        self.add_endpoint(self.api_path, self.create_completion, ["POST"])
        self.add_endpoint("/v1/models", self.list_models, ["GET"])
        self.add_endpoint("/v1/models/{name:path}", self.get_model, ["GET"])

    @property
    def stream(self) -> bool:
        return True

    async def list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._describe_model(name) for name in self.model_names]})

    async def get_model(self, name: str) -> Response:
        self._validate_model_name(name)
        return JSONResponse(self._describe_model(name))

    async def create_completion(self, http_request: Request) -> Response:
        request = ChatRequest.parse_body(await _read_body(http_request))
        self._validate_model_name(request.model)
        self._validate_queue_size(request.n)
        request_id = f"chatcmpl-{uuid.uuid4().hex}"
        events = self._submit_request(request_id, request, http_request)
        accepted_event = await anext(events)
        reply_builder = _ReplyBuilder(request_id, request, accepted_event.prompt_tokens)
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                reply_builder.stream_chunks(events), media_type="text/event-stream", headers=headers
            )
        return JSONResponse(await reply_builder.build_completion(events))

    def abort_requests(self) -> None:
        """End every unfinished reply with an error."""
        for request_id in list(self.sequence_counts):
            self._release_request(request_id, RequestError(503, "The server is shutting down. Retry later."))

    def _describe_model(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self.start_time, "owned_by": "xprops"}

    def _validate_model_name(self, name: str) -> None:
        if name not in self.model_names:
            message = f"model={name!r} is not served; the models are {format_list(self.model_names)}."
            raise RequestError(404, message, "model", "model_not_found")

    def _validate_queue_size(self, sequence_count: int) -> None:
        max_queue_size = self.limits.max_queue_size
        if sequence_count > max_queue_size:
            raise RequestError(
                400, f"n={sequence_count} exceeds max_queue_size={max_queue_size}.", "n", "invalid_value"
            )
        if sum(self.sequence_counts.values()) + sequence_count > max_queue_size:
            raise RequestError(
                429, f"The queue is full (max_queue_size={max_queue_size}). Retry later.", code="queue_full"
            )

    async def _submit_request(self, request_id: str, request: ChatRequest, http_request: Request) -> AsyncIterator[Any]:
        """Send the request to the worker, and yield its `RequestAccepted` and then each `ChoiceUpdate`."""
        buffer = ResponseBufferItem(asyncio.Event(), deque())
        self.response_buffer[request_id] = buffer
        self.sequence_counts[request_id] = request.n
        task = asyncio.create_task(self._release_on_disconnect(request_id, http_request))
        self.disconnect_tasks.add(task)
        task.add_done_callback(self.disconnect_tasks.discard)
        self.request_queue.put((request_id, request))
        unfinished_count = request.n
        try:
            async for event in self.data_streamer(buffer.response_queue, buffer.event):
                if isinstance(event, RequestError):
                    raise event
                yield event
                if isinstance(event, ChoiceUpdate) and event.finish_reason:
                    unfinished_count -= 1
                if not unfinished_count:
                    return
        finally:
            self._release_request(request_id)

    async def _release_on_disconnect(self, request_id: str, http_request: Request) -> None:
        while (await http_request.receive())["type"] != "http.disconnect":  # also sent after a complete response
            pass
        self._release_request(request_id)

    def _release_request(self, request_id: str, error: RequestError | None = None) -> None:
        """Free the request's slots in the queue, cancel its unfinished sequences, and end its reply with `error`."""
        if self.sequence_counts.pop(request_id, None) is None:
            return
        buffer = self.response_buffer.pop(request_id)
        error = error or RequestError(CLIENT_CLOSED_STATUS, "The client disconnected.")
        buffer.response_queue.append((error, LitAPIStatus.OK))
        buffer.event.set()
        with suppress(OSError, EOFError):  # a signal to the process group also ends the queue's process
            self.request_queue.put((request_id, None))


class _ReplyBuilder:
    """Formats one request's `ChoiceUpdate`s as a completion or as server-sent events."""

    def __init__(self, request_id: str, request: ChatRequest, prompt_tokens: int) -> None:
        self.request = request
        self.common_fields = {"id": request_id, "created": int(time.time()), "model": request.model}
        self.prompt_tokens = prompt_tokens
        self.last_updates: dict[int, ChoiceUpdate] = {}

    async def build_completion(self, updates: AsyncIterator[ChoiceUpdate]) -> dict[str, Any]:
        self.last_updates = {update.choice_index: update async for update in updates}  # one update per choice
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": update.text},
                "finish_reason": update.finish_reason,
            }
            for index, update in sorted(self.last_updates.items())
        ]
        return self.common_fields | {"object": "chat.completion", "choices": choices, "usage": self._compute_usage()}

    async def stream_chunks(self, updates: AsyncIterator[ChoiceUpdate]) -> AsyncIterator[str]:
        for index in range(self.request.n):
            yield self._format_chunk([{"index": index, "delta": {"role": "assistant"}, "finish_reason": None}])
        try:
            async for update in updates:
                self.last_updates[update.choice_index] = update
                delta = {"content": update.text}
                choice = {"index": update.choice_index, "delta": delta, "finish_reason": update.finish_reason}
                yield self._format_chunk([choice])
        except RequestError as error:
            yield _format_event(error.to_json())
            return
        if self.request.stream_options.include_usage:
            yield self._format_chunk([], usage=self._compute_usage())
        yield "data: [DONE]\n\n"

    def _format_chunk(self, choices: list[dict[str, Any]], **fields: Any) -> str:
        return _format_event(self.common_fields | {"object": "chat.completion.chunk", "choices": choices} | fields)

    def _compute_usage(self) -> dict[str, int]:
        completion_tokens = sum(update.completion_tokens for update in self.last_updates.values())
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
        }


def _format_event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _read_body(http_request: Request) -> bytes:
    # A web page can post other content types to a loopback address without the browser's CORS check.
    content_type = http_request.headers.get("content-type", "")
    if content_type.partition(";")[0].strip().lower() != "application/json":
        raise RequestError(415, f"Content-Type must be application/json, got {content_type!r}.")
    body = bytearray()
    try:
        async for chunk in http_request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise RequestError(413, f"The request body exceeds {MAX_REQUEST_BYTES} bytes. Shorten the messages.")
    except ClientDisconnect as error:
        raise RequestError(CLIENT_CLOSED_STATUS, "The client disconnected.") from error
    return bytes(body)


async def build_error_response(http_request: Request, error: Exception) -> Response:
    """Convert a `RequestError`, or an `HTTPException` of the router, to OpenAI's error shape."""
    if isinstance(error, HTTPException):
        error = RequestError(error.status_code, f"{http_request.method} {http_request.url.path}: {error.detail}.")
    assert isinstance(error, RequestError)
    return JSONResponse(error.to_json(), error.status, {"Retry-After": "1"} if error.status == 429 else None)
