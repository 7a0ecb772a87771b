"""Conversion of the inputs of `generate`, strings and lists of chat messages, to prompts."""

from collections.abc import Mapping, Sequence
from reprlib import repr as abbreviate

from xprops.errors import XPropsError, format_list
from xprops.xprompt.chat import Message
from xprops.xprompt.prompts import MessageStart, Prompt, WordReference, parse_prompt

type PromptInput = str | Sequence[Message]

ROLES = ("system", "user", "assistant")


def is_single_input(prompts: object) -> bool:
    """Return whether `prompts` is one string or one conversation, as opposed to a list of them."""
    if isinstance(prompts, Mapping):
        raise XPropsError(f"prompts is one message, {abbreviate(prompts)}. Pass a list of messages.")
    if isinstance(prompts, str):
        return True
    return isinstance(prompts, Sequence) and len(prompts) > 0 and isinstance(prompts[0], Mapping)


def parse_input(prompt: PromptInput, *, literal: bool) -> Prompt:
    """Convert a string or a conversation to a prompt.

    Args:
        prompt: A string, or messages with a "role" and a "content", of which the last is the user's.
        literal: Treat `<name>` as text, and not as an imaginary word.
    """
    if isinstance(prompt, str):
        return (prompt,) if literal else parse_prompt(prompt)
    _validate_messages(prompt)
    elements: list[str | WordReference | MessageStart] = []
    for message in prompt:
        elements += [MessageStart(message["role"]), *parse_input(message["content"], literal=literal)]
    return tuple(elements)


def parse_word(word: str) -> WordReference:
    """Parse a word's name or a blend such as `a:0.7+b:0.3`, with or without angle brackets."""
    match parse_prompt(f"<{str(word).removeprefix('<').removesuffix('>')}>"):
        case ("", WordReference() as reference, ""):
            return reference
    raise XPropsError(f"word={word!r} is neither a word's name nor a blend such as 'a:0.7+b:0.3'.")


def _validate_messages(messages: object) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise XPropsError(f"A prompt must be a string or a non-empty list of messages, got {abbreviate(messages)}.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise XPropsError(
                f'messages[{index}] must have a "role" and a string "content", got {abbreviate(message)}.'
            )
        if message.get("role") not in ROLES:
            raise XPropsError(
                f"messages[{index}] has the role {abbreviate(message.get('role'))}; the roles are {format_list(ROLES)}."
            )
    if messages[-1]["role"] != "user":
        raise XPropsError(f"The last message has the role {messages[-1]['role']!r}. End with the user's message.")
