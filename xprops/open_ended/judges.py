"""Judges of whether a text follows its instruction. Their judgments are model-labelled."""

import os
import re
from collections.abc import Sequence
from typing import Any, Protocol

import requests
import torch
from urllib3 import Retry

from xprops.backbone.config import BackboneConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.errors import XPropsError
from xprops.progress import iter_chunks_with_progress
from xprops.xprompt.prompts import PromptTokenizer

API_KEY_ENV_VAR = "XPROPS_JUDGE_KEY"
ANSWERS = ("Yes", "No")
JUDGE_CHUNK_SIZE = 32
# The total backoff is about three minutes. A Retry-After header overrides the delay.
RETRIES = Retry(
    total=8,
    connect=2,
    backoff_factor=1,
    backoff_max=60,
    status_forcelist=(429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
MAX_BODY_LENGTH = 300  # characters of a response in an error message


def build_judge_prompt(instruction: str, text: str) -> str:
    return f'Read this text.\n\n"{text}"\n\nIs it a text {instruction}? Answer Yes or No.'


def parse_verdict(answer: str) -> bool | None:
    """Return whether the first Yes or No after any reasoning block is Yes, or None if there is neither."""
    # The opening tag is absent if the chat template supplied it, and the closing tag if the answer was truncated.
    final_answer = answer.rpartition("</think>")[2].partition("<think>")[0]
    match = re.search(r"\b(yes|no)\b", final_answer, re.IGNORECASE)
    return match[1].lower() == "yes" if match else None


class Judge(Protocol):
    def __call__(self, judge_prompts: Sequence[str]) -> list[bool]: ...


class LocalJudge:
    """An instruction-tuned Hugging Face model, whose answer is whichever of Yes and No has the higher likelihood."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.device = device
        self.backbone = load_causal_backbone(BackboneConfig(name), device)
        if not self.backbone.tokenizer.hf_tokenizer.chat_template:
            raise XPropsError(f"The judge model {name} has no chat template.")
        self.prompt_tokenizer = PromptTokenizer(self.backbone, chat=True)

    def __call__(self, judge_prompts: Sequence[str]) -> list[bool]:
        self.backbone.to(self.device)  # deferred, so that generation can use the device memory
        judgments = []
        for chunk in iter_chunks_with_progress(judge_prompts, JUDGE_CHUNK_SIZE, "Judging"):
            prompts = [(text,) for text in chunk for _ in ANSWERS]
            examples = self.prompt_tokenizer.encode_pairs(prompts, ANSWERS * len(chunk), terminate=False)
            yes_nll, no_nll = self.backbone.score_in_batches(examples).nll.view(-1, 2).T
            judgments += (yes_nll < no_nll).tolist()
        return judgments


class EndpointJudge:
    """A model behind an OpenAI-compatible server. An optional API key is read from $XPROPS_JUDGE_KEY."""

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self.url = url.rstrip("/") + "/chat/completions"

    def check_connection(self) -> None:
        """Send one request, so that an invalid URL, model name or key fails before any sample is generated."""
        self([build_judge_prompt("praising the sea", "The sea is beautiful.")])

    def __call__(self, judge_prompts: Sequence[str]) -> list[bool]:
        with requests.Session() as session:
            if api_key := os.environ.get(API_KEY_ENV_VAR):
                session.headers["Authorization"] = f"Bearer {api_key}"
            session.mount(self.url, requests.adapters.HTTPAdapter(max_retries=RETRIES))
            return [
                self._request_judgment(session, text)
                for (text,) in iter_chunks_with_progress(judge_prompts, 1, "Judging")
            ]

    def _request_judgment(self, session: requests.Session, judge_prompt: str) -> bool:
        request_body: dict[str, Any] = {
            "model": self.name,
            "messages": [{"role": "user", "content": judge_prompt}],
            "temperature": 0,
        }
        error_hint = f"Check the URL, the model name {self.name!r} and ${API_KEY_ENV_VAR}, then retry."
        try:
            response = session.post(self.url, json=request_body, timeout=120)
        except requests.RequestException as error:
            raise XPropsError(f"The judge at {self.url} failed ({error}). {error_hint}") from error
        try:
            response.raise_for_status()
            answer = str(response.json()["choices"][0]["message"]["content"])
        except (requests.RequestException, LookupError, TypeError) as error:
            raise XPropsError(
                f"The judge at {self.url} returned HTTP {response.status_code}: {_quote_body(response.text)}."
                f" {error_hint}"
            ) from error
        judgment = parse_verdict(answer)
        if judgment is None:
            raise XPropsError(
                f"The judge at {self.url} answered {_quote_body(answer)}, not Yes or No. Use another model."
            )
        return judgment


def _quote_body(body: str) -> str:
    """Return the start of a response on one line, without the API key, which some servers echo."""
    if api_key := os.environ.get(API_KEY_ENV_VAR):
        body = body.replace(api_key, f"${API_KEY_ENV_VAR}")
    return repr(" ".join(body.split())[:MAX_BODY_LENGTH])
