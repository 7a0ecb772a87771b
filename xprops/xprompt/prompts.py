"""Parsing and tokenization of prompts that contain imaginary words."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

from xprops.backbone.causal import CausalBackbone
from xprops.backbone.tokens import AFTER_NEWLINE, AFTER_WORD, TokenizedExample
from xprops.errors import XPropsError
from xprops.grouping import group_by
from xprops.xprompt.chat import PLACEHOLDER, ChatTemplate

WORD_NAME_PATTERN = r"[^\W_][\w.-]*"
_TERM_PATTERN = rf"({WORD_NAME_PATTERN})(?::\s*(-?\d*\.?\d+))?"
_WORD_PATTERN = re.compile(rf"(\\?)<({_TERM_PATTERN}(?:\s*\+\s*{_TERM_PATTERN})*)>")


@dataclass(frozen=True)
class WordReference:
    """An imaginary word, or a weighted sum of several."""

    weights: tuple[tuple[str, float], ...]

    @classmethod
    def from_name(cls, name: str) -> WordReference:
        return cls(((name, 1.0),))


@dataclass(frozen=True)
class MessageStart:
    """Starts a chat message. A prompt without a `MessageStart` is a single user message."""

    role: str


type Prompt = tuple[str | WordReference | MessageStart, ...]


def parse_prompt(text: str) -> Prompt:
    r"""Parse `<name>` as a word, `<a:0.7+b:0.3>` as a blend, `<a+b>` as their mean, and `\<name>` as text."""
    elements: list[str | WordReference] = []
    previous_end = 0
    for match in _WORD_PATTERN.finditer(text):
        terms = re.findall(_TERM_PATTERN, match[2])
        word = WordReference(tuple((name, float(weight) if weight else 1 / len(terms)) for name, weight in terms))
        elements += [text[previous_end : match.start()], match[0][1:] if match[1] else word]
        previous_end = match.end()
    return (*elements, text[previous_end:])


type WordEncoder = Callable[[WordReference], list[int]]


class TemplateOutput(NamedTuple):
    """Text rendered by a chat template. Special tokens are parsed only in elements of this type."""

    text: str


class _Segment(NamedTuple):
    """Text that is tokenized in one call."""

    text: str
    is_first: bool
    parse_special: bool


type _Element = str | TemplateOutput | WordReference

_INDEXED_PLACEHOLDER_PATTERN = re.compile(rf"{PLACEHOLDER}(\d+){PLACEHOLDER}")


class PromptTokenizer:
    """Tokenizes a prompt and its text as one string, in which each imaginary word is a token boundary.

    Without `chat`, the string follows BOS, a prompt that ends in a colon gets a newline, and a text ends in a newline
    (in EOS, if it is multiline or the tokenizer discards newlines). With `chat`, the prompt is the conversation and the
    text is the assistant's reply, up to the end-of-turn token.

    Args:
        backbone: Provides the tokenizer.
        chat: Use the backbone's chat template.
        multiline: Texts may contain newlines.
        system_prompt: The default system message. It is never parsed.
    """

    def __init__(
        self, backbone: CausalBackbone, *, chat: bool = False, multiline: bool = False, system_prompt: str | None = None
    ) -> None:
        self.tokenizer = backbone.tokenizer
        self.backbone_name = backbone.backbone_config.name
        self.chat = chat
        self.multiline = multiline
        self.system_prompt = system_prompt
        self.template = ChatTemplate(self.tokenizer, self.backbone_name) if chat else None
        self.start_token_ids = [] if chat else [backbone.bos_token_id]
        self.terminator = "\n" if self.tokenizer.newline_ids and not chat and not multiline else ""
        self.end_token_ids = [] if self.terminator else [self.tokenizer.eos_token_id]
        if self.template:
            self.end_token_ids = [self.template.end_of_turn_id]
        if system_prompt:
            self.render_prompt(())  # raises if the backbone does not support system messages

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize each text at the start of a line, with its terminator. For scoring, see `encode_pairs`."""
        id_lists = self.tokenizer.encode_after(AFTER_NEWLINE, [text + self.terminator for text in texts])
        return [token_ids + self.end_token_ids for token_ids in id_lists]

    def encode_prompts(self, prompts: Sequence[Prompt], encode_word: WordEncoder = lambda _: []) -> list[list[int]]:
        """Tokenize each prompt without a target, for generation."""
        unique_prompts = list(dict.fromkeys(prompts))
        id_lists = self._encode_sequences([self.render_prompt(prompt) for prompt in unique_prompts], encode_word)
        ids_by_prompt = dict(zip(unique_prompts, id_lists, strict=True))
        return [ids_by_prompt[prompt] for prompt in prompts]

    def encode_pairs(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        encode_word: WordEncoder = lambda _: [],
        *,
        terminate: bool | Sequence[bool] = True,
    ) -> list[TokenizedExample]:
        """Tokenize each prompt together with its text.

        Args:
            prompts: One for each text.
            texts: The targets.
            encode_word: Returns the token ids of an imaginary word.
            terminate: Whether to append the terminator; one flag, or one per text. False scores an incomplete text.

        Returns:
            The tokens of each joined string, split where the text starts.
        """
        terminate_flags = [terminate] * len(texts) if isinstance(terminate, bool) else terminate
        rendered_prompts = {prompt: self.render_prompt(prompt) for prompt in dict.fromkeys(prompts)}
        joined_sequences = [
            [*rendered_prompts[prompt], *self._render_text(text, is_terminated)]
            for prompt, text, is_terminated in zip(prompts, texts, terminate_flags, strict=True)
        ]
        id_lists = self._encode_sequences([*rendered_prompts.values(), *joined_sequences], encode_word)
        ids_by_prompt = dict(zip(rendered_prompts, id_lists, strict=False))
        joined_id_lists = id_lists[len(rendered_prompts) :]
        return [
            self.tokenizer.split_pair(ids_by_prompt[prompt], joined_ids + (self.end_token_ids if is_terminated else []))
            for prompt, joined_ids, is_terminated in zip(prompts, joined_id_lists, terminate_flags, strict=True)
        ]

    def append_instruction(self, conversation: Prompt, instruction: Prompt) -> Prompt:
        """Return the prompt of a reply: `conversation`, with `instruction` as the last paragraph of its last message.

        In that position, "the following text" in a template refers to the reply, as it does without a conversation.
        It also avoids the system role, which base models and some chat templates do not support.
        """
        if self.chat and not any(instruction):
            return conversation
        return (*conversation, "\n\n", *instruction)

    def render_prompt(self, prompt: Prompt) -> list[_Element]:
        """Return the elements of the model's input string for `prompt`."""
        messages = _split_messages(prompt)
        if self.system_prompt and messages[0][0] != "system":
            messages.insert(0, ("system", [self.system_prompt]))
        if self.template is None:
            if len(messages) > 1:
                raise XPropsError(self._describe_missing_template())
            elements = messages[0][1]
            ends_in_colon = bool(elements) and isinstance(elements[-1], str) and elements[-1].endswith(":")
            return [*elements, "\n"] if ends_in_colon else elements
        replaced_elements: list[_Element] = []
        conversation = [
            {"role": role, "content": self._insert_placeholders(elements, replaced_elements)}
            for role, elements in messages
        ]
        return _fill_placeholders(self.template.render_messages(conversation), replaced_elements)

    def _describe_missing_template(self) -> str:
        subject = "model.system_prompt" if self.system_prompt else "A system message or a multi-turn conversation"
        if self.tokenizer.hf_tokenizer.chat_template:
            return f"{subject} requires the chat template, but model.chat is false. Train with --model.chat=true."
        return f"{subject} requires a chat template, which {self.backbone_name} lacks. Use an instruction-tuned model."

    def _render_text(self, text: str, terminate: bool) -> list[_Element]:
        if self.template is None:
            return [text + self.terminator if terminate else text]
        replaced_elements: list[_Element] = []
        content = self._insert_placeholders([text], replaced_elements)
        suffix = self.template.reply_suffix if terminate else ""
        return _fill_placeholders(self.template.reply_prefix + content + suffix, replaced_elements)

    def _insert_placeholders(self, elements: Sequence[_Element], replaced_elements: list[_Element]) -> str:
        """Return a message's content, with its words and control-token strings moved to `replaced_elements`.

        A placeholder contains its element's index, since a template may repeat, reorder or omit messages.
        """
        assert self.template is not None

        def make_placeholder(element: _Element) -> str:
            replaced_elements.append(element)
            return f"{PLACEHOLDER}{len(replaced_elements) - 1}{PLACEHOLDER}"

        content = ""
        for element in elements:
            if isinstance(element, str):
                content += self.template.control_token_pattern.sub(lambda match: make_placeholder(match[0]), element)
            else:
                content += make_placeholder(element)
        return content

    def _encode_sequences(self, sequences: Sequence[Sequence[_Element]], encode_word: WordEncoder) -> list[list[int]]:
        segmented_sequences = [_split_segments(elements) for elements in sequences]
        unique_segments = dict.fromkeys(
            item for items in segmented_sequences for item in items if isinstance(item, _Segment)
        )
        ids_by_segment: dict[_Segment, list[int]] = {}
        for (is_first, parse_special), segments in group_by(unique_segments, lambda segment: segment[1:]).items():
            texts = [segment.text for segment in segments]
            id_lists = self.tokenizer.encode_after(() if is_first else AFTER_WORD, texts, parse_special=parse_special)
            ids_by_segment.update(zip(segments, id_lists, strict=True))
        encoded_sequences = []
        for items in segmented_sequences:
            token_ids = list(self.start_token_ids)
            for item in items:
                token_ids += encode_word(item) if isinstance(item, WordReference) else ids_by_segment[item]
            encoded_sequences.append(token_ids)
        return encoded_sequences


def _merge_strings(elements: Sequence[_Element]) -> list[_Element]:
    """Join adjacent texts of the same type, and drop empty strings."""
    merged_elements: list[_Element] = []
    for element in elements:
        previous_element = merged_elements[-1] if merged_elements else None
        if isinstance(element, str) and isinstance(previous_element, str):
            merged_elements[-1] = previous_element + element
        elif isinstance(element, TemplateOutput) and isinstance(previous_element, TemplateOutput):
            merged_elements[-1] = TemplateOutput(previous_element.text + element.text)
        elif element != "":
            merged_elements.append(element)
    return merged_elements


def _split_messages(prompt: Prompt) -> list[tuple[str, list[_Element]]]:
    """Return the role and the content of each message. The list is never empty."""
    messages: list[tuple[str, list[_Element]]] = []
    if not prompt or not isinstance(prompt[0], MessageStart):
        messages.append(("user", []))
    for element in prompt:
        if isinstance(element, MessageStart):
            messages.append((element.role, []))
        else:
            messages[-1][1].append(element)
    return [(role, _merge_strings(elements)) for role, elements in messages]


def _fill_placeholders(text: str, replaced_elements: Sequence[_Element]) -> list[_Element]:
    first_text, *indices_and_texts = _INDEXED_PLACEHOLDER_PATTERN.split(text)
    elements: list[_Element] = [TemplateOutput(first_text)]
    for index, following_text in batched(indices_and_texts, 2, strict=True):
        elements += [replaced_elements[int(index)], TemplateOutput(following_text)]
    return elements


def _split_segments(elements: Sequence[_Element]) -> list[_Segment | WordReference]:
    merged_elements = _merge_strings(elements)
    segments: list[_Segment | WordReference] = []
    for index, element in enumerate(merged_elements):
        if isinstance(element, WordReference):
            segments.append(element)
            continue
        text = element if isinstance(element, str) else element.text
        if index + 1 < len(merged_elements) and isinstance(merged_elements[index + 1], WordReference):
            text = text.removesuffix(" ")  # like a vocabulary token, a word includes the space before it
        segments.append(_Segment(text, is_first=index == 0, parse_special=isinstance(element, TemplateOutput)))
    return segments
