"""A backbone's chat template, rendered without reasoning and independently of the current date."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Literal

from jinja2 import TemplateError

from xprops.backbone.base import Backbone
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.tokens import PlainTextTokenizer
from xprops.errors import XPropsError, format_list

type Message = Mapping[str, str]
type ChatMode = bool | Literal["auto"]

PLACEHOLDER = "\0"
MARKUP_TOKEN_PATTERN = re.compile(r"<.+>|\[.+\]")  # excludes added tokens that are words or whitespace
TEMPLATE_VARIABLES = {
    "enable_thinking": False,  # Qwen3, SmolLM3
    "thinking": False,  # DeepSeek V3.1, Granite
}
FIXED_DATE = datetime(2024, 7, 26)  # the date that Llama 3 templates use if `strftime_now` is undefined
DATE_DIRECTIVES = ["%-d", "%-m", *(f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyYzZ")]


class ChatTemplate:
    """Renders a conversation, and describes the text around the assistant's reply.

    Attributes:
        prompt_suffix: The text between the template's generation prompt and `reply_prefix`.
        reply_prefix: The spaces between the prompt and the reply. They are tokenized with the reply.
        reply_suffix: The whitespace between the reply and the end-of-turn token.
        end_of_turn_id: The added token that follows the reply in the template, or else EOS.
        control_token_pattern: Matches the parts of a message that must be tokenized apart from the template's output:
            PLACEHOLDER, each special token, and the first character of each non-special token that the template uses.
    """

    def __init__(self, tokenizer: PlainTextTokenizer, backbone_name: str) -> None:
        self.hf_tokenizer = tokenizer.hf_tokenizer
        self.backbone_name = backbone_name
        if not self.hf_tokenizer.chat_template:
            raise XPropsError(
                f"{backbone_name} has no chat template. Use an instruction-tuned model, or set model.chat=false."
            )
        self._source = build_date_macro() + self.hf_tokenizer.get_chat_template()
        added_tokens = self.hf_tokenizer.added_tokens_decoder.values()
        special_tokens = [
            *self.hf_tokenizer.all_special_tokens,
            *(token.content for token in added_tokens if token.special),
        ]

        user_message = {"role": "user", "content": "message"}
        prompt = self._apply_template([user_message])
        conversation = self._apply_template([user_message, {"role": "assistant", "content": PLACEHOLDER}])
        text_before_reply, has_reply, text_after_reply = conversation.partition(PLACEHOLDER)
        header = text_before_reply.removeprefix(prompt) if has_reply and text_before_reply.startswith(prompt) else ""
        self.prompt_suffix = header.rstrip(" ")
        self.reply_prefix = header.removeprefix(self.prompt_suffix)
        # DeepSeek-R1's template ignores TEMPLATE_VARIABLES and opens a reasoning block, which must be closed.
        if (prompt + self.prompt_suffix).rstrip().endswith("<think>"):
            self.prompt_suffix += "\n</think>\n\n"

        # Added tokens that are not special, such as Qwen's <tool_call> or DeepSeek's role markers, are parsed even with
        # `split_special_tokens`. Tokenizing their first character separately leaves them as text.
        markup_tokens = [
            token.content
            for token in added_tokens
            if MARKUP_TOKEN_PATTERN.fullmatch(token.content) and token.content in self._source + conversation
        ]
        special_pattern = _compile_alternatives([PLACEHOLDER, *special_tokens]).pattern
        markup_pattern = _compile_alternatives([PLACEHOLDER, *markup_tokens]).pattern
        self.control_token_pattern = re.compile(f"{special_pattern}|(?={markup_pattern}).")

        end_of_turn_candidates = [*special_tokens, *(token.content for token in added_tokens if token.content.strip())]
        end_of_turn_match = _compile_alternatives([PLACEHOLDER, *end_of_turn_candidates]).match(
            text_after_reply.lstrip()
        )
        self.reply_suffix = text_after_reply.removesuffix(text_after_reply.lstrip()) if end_of_turn_match else ""
        self.end_of_turn_id = (
            self.hf_tokenizer.convert_tokens_to_ids(end_of_turn_match[0])
            if end_of_turn_match
            else tokenizer.eos_token_id
        )

    def render_messages(self, messages: Sequence[Message]) -> str:
        """Render a conversation that ends in a user message, up to the start of the reply."""
        if messages[0]["role"] == "system" and not self._renders_system_message:
            raise XPropsError(
                f"The chat template of {self.backbone_name} discards system messages."
                " Remove the system message or model.system_prompt, and put its text in the user's message."
            )
        return self._apply_template(messages) + self.prompt_suffix

    @cached_property
    def _renders_system_message(self) -> bool:
        messages = [{"role": "system", "content": PLACEHOLDER}, {"role": "user", "content": "message"}]
        return PLACEHOLDER in self._apply_template(messages)

    def _apply_template(self, messages: Sequence[Message]) -> str:
        try:
            return self.hf_tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                **TEMPLATE_VARIABLES,
            )
        except TemplateError as error:
            roles = format_list(message["role"] for message in messages)
            raise XPropsError(
                f"The chat template of {self.backbone_name} rejects messages with the roles {roles}: {error}"
            ) from error


def resolve_chat_mode(chat: ChatMode, backbone: Backbone) -> bool:
    """Return whether to use the chat template. "auto" uses it if the backbone is instruction-tuned.

    Some base models, such as Qwen's, have a chat template whose end-of-turn token they were not trained to generate.
    A model therefore counts as instruction-tuned only if that token is one of its EOS tokens.
    """
    if chat != "auto":
        return bool(chat)
    if not isinstance(backbone, CausalBackbone) or not backbone.tokenizer.hf_tokenizer.chat_template:
        return False
    config_eos_ids = getattr(backbone.model.config, "eos_token_id", None)
    eos_token_ids = [
        backbone.tokenizer.eos_token_id,
        *(config_eos_ids if isinstance(config_eos_ids, list) else [config_eos_ids]),
    ]
    return ChatTemplate(backbone.tokenizer, backbone.backbone_config.name).end_of_turn_id in eos_token_ids


def build_date_macro() -> str:
    """Return Jinja source that shadows `strftime_now`. transformers accepts no callable template variable."""
    filters = "".join(f" | replace('{directive}', '{FIXED_DATE.strftime(directive)}')" for directive in DATE_DIRECTIVES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _compile_alternatives(token_strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(token_strings), key=len, reverse=True))))
