"""The request body, the server's limits, and the messages between the HTTP process and the worker."""

from dataclasses import dataclass, fields
from reprlib import repr as abbreviate
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from xprops.errors import XPropsError, format_list

MAX_REQUEST_BYTES = 256 * 1024
MAX_CHOICES = 16
MIN_SAMPLING_TEMPERATURE = 1e-4  # lower values select greedy decoding, to avoid overflow in the scaled logits

# OpenAI's parameters that are not implemented, with the no-op values that are accepted for each.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
}
# OpenAI's parameters that only label a request.
IGNORED_PARAMETERS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


@dataclass(frozen=True)
class ServerLimits:
    """The bounds on the work that clients can request. A sequence is one of a request's `n` choices.

    Args:
        max_prompt_tokens: The maximum length of a prompt, with its templates.
        max_tokens: The maximum of a request's `max_tokens`.
        max_batch_size: The maximum number of sequences that are generated together.
        max_queue_size: The maximum number of sequences that are running or waiting.
    """

    max_prompt_tokens: int = 2048
    max_tokens: int = 1024
    max_batch_size: int = 32
    max_queue_size: int = 128

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) < 1:
                raise XPropsError(f"--{field.name} must be at least 1, got {getattr(self, field.name)}.")


class RequestError(Exception):
    """An error reply. The arguments are the HTTP status and the fields of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)  # pickling passes them to the constructor again
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def to_json(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            error_type = "rate_limit_error"
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}


class ChatMessage(BaseModel):
    """A message. Other fields are ignored, since clients send complete replies back as history."""

    role: Literal["system", "user", "assistant"]
    content: str

    @field_validator("role", mode="before")
    @classmethod
    def rename_developer_role(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def join_text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("Only text parts are supported")
        return "\n".join(part["text"] for part in content)


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    """The body of POST /v1/chat/completions. The fields from `repetition_penalty` on are not OpenAI's."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=4)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    guidance_scale: float | None = Field(None, ge=1, le=10)
    conditions: dict[str, str] = Field({}, max_length=32)

    @model_validator(mode="before")
    @classmethod
    def drop_null_values(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body

    @field_validator("stop", mode="before")
    @classmethod
    def wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse_body(cls, body: bytes) -> Self:
        """Parse and validate JSON, or raise a `RequestError` that names the first invalid parameter."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first_error = error.errors()[0]
            param = ".".join(map(str, first_error["loc"])) or None
            value_suffix = (
                ""
                if first_error["type"] in ("missing", "json_invalid")
                else f", got {abbreviate(first_error['input'])}"
            )
            reason = first_error["msg"].removeprefix("Value error, ")
            message = f"{param or 'The request body'}: {reason}{value_suffix}."
            raise RequestError(400, message, param, "invalid_value") from error
        for name, value in (request.model_extra or {}).items():
            if name not in IGNORED_PARAMETERS and value not in NEUTRAL_VALUES.get(name, ()):
                message = (
                    f"{name}={abbreviate(value)} is not supported; the parameters are {format_list(cls.model_fields)}."
                )
                raise RequestError(400, message, name, "unsupported_parameter")
        if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            message = (
                f"max_tokens={request.max_tokens} contradicts max_completion_tokens={request.max_completion_tokens}."
            )
            raise RequestError(400, f"{message} Remove one.", "max_tokens", "invalid_value")
        return request

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def get_decoding_overrides(self, default_top_p: float | None) -> dict[str, Any]:
        """Return the fields of `DecodingConfig` that the request sets, apart from `max_tokens`."""
        overrides = self.model_dump(include={"repetition_penalty", "guidance_scale"}, exclude_none=True)
        if self.top_p == 0 or (self.temperature is not None and self.temperature < MIN_SAMPLING_TEMPERATURE):
            return overrides | {"beams": 1, "top_p": None}
        if self.temperature is not None or self.top_p is not None:
            overrides |= {"beams": 1, "top_p": self.top_p or default_top_p or 1.0}
        if self.temperature is not None:
            overrides["temperature"] = self.temperature
        return overrides


class RequestAccepted(NamedTuple):
    """The worker's first message about a valid request. For an invalid request, it sends a `RequestError`."""

    prompt_tokens: int


class ChoiceUpdate(NamedTuple):
    """New text of one choice. The last update has a `finish_reason`."""

    choice_index: int
    text: str
    finish_reason: str | None
    completion_tokens: int
