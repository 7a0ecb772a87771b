"""Chat messages in tables, as OpenAI's role and content or ShareGPT's from and value."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from datamodules.readers.files import parse_json
from datamodules.readers.tables import JsonCell, Table, normalize_column_name
from xprops.errors import XPropsError

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


class Message(NamedTuple):
    role: str
    content: str


def find_conversation_column(table: Table) -> int | None:
    """Return the index of the column whose cells are lists of messages, or None."""
    column_index = table.find_column(*MESSAGE_COLUMNS)
    if column_index is None or not any(row[column_index].lstrip().startswith("[") for row in table.rows):
        return None
    return column_index


def parse_conversations(table: Table, index: int) -> Iterator[list[Message]]:
    """Yield the messages in the column at `index`, for each row."""
    for record_number, row in enumerate(table.rows, 1):
        location = f"{table.name}, record {record_number}, column {table.columns[index]},"
        messages = _parse_messages(parse_json(row[index].strip() or "[]", location))
        if messages is None:
            raise XPropsError(f'{location} is not a list of text messages. Write each as {{"role": …, "content": …}}.')
        yield messages


def flatten_conversations(table: Table) -> Table:
    """Replace a column of conversations with source, target and instruction columns; return other tables unchanged.

    The last assistant message is the target, the system messages are the instruction, and the other messages before
    the target are the source.
    """
    conversation_index = find_conversation_column(table)
    if conversation_index is None:
        return table
    # Some data sets repeat the first message in a `prompt` column.
    replaced_keys = {
        normalize_column_name(table.columns[conversation_index]),
        "source",
        "target",
        "instruction",
        "system",
        "prompt",
    }
    other_indices = [
        index for index, name in enumerate(table.columns) if normalize_column_name(name) not in replaced_keys
    ]
    instruction_index = table.find_column("instruction", "system")
    rows = []
    for row, messages in zip(table.rows, parse_conversations(table, conversation_index), strict=True):
        instructions = [] if instruction_index is None else [row[instruction_index]]
        instructions += [message.content for message in messages if message.role == "system"]
        turns = [message for message in messages if message.role != "system"]
        target_index = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=len(turns))
        source = _format_messages(turns[:target_index])
        target = turns[target_index].content if target_index < len(turns) else ""
        rows.append([source, target, "\n".join(instructions), *(row[index] for index in other_indices)])
    columns = ["source", "target", "instruction", *(table.columns[index] for index in other_indices)]
    return Table(table.name, columns, rows, table.dropped)


def format_message_cell(cell: str) -> str:
    """Format a cell that is a list of messages as text. Return any other cell unchanged."""
    messages = _parse_messages(json.loads(cell)) if isinstance(cell, JsonCell) else None
    return _format_messages(messages) if messages else cell


def _format_messages(messages: list[Message]) -> str:
    if len(messages) == 1:
        return messages[0].content
    return "\n".join(f"{message.role}: {message.content}" for message in messages)


def _parse_messages(value: object) -> list[Message] | None:
    """Parse `value` as a list of messages, or return None if it has another structure."""
    if not isinstance(value, list):
        return None
    messages = []
    for item in value:
        match item:
            case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
                text = _parse_content(content)
                if text is None:
                    return None
                messages.append(Message(ROLE_ALIASES.get(role.lower(), role.lower()), text))
            case _:
                return None
    return messages


def _parse_content(content: object) -> str | None:
    """Return the text of `content`, or None for other content, such as an image or a tool call."""
    match content:
        case str(text) | {"text": str(text)}:
            return text
        case list(segments) if all(
            isinstance(segment, dict) and isinstance(segment.get("text"), str) for segment in segments
        ):
            return "\n".join(segment["text"] for segment in segments)
    return None
