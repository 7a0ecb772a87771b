"""Tables of replies: the column of the message that each text answers, and conversations."""

import shlex

from datamodules.caching import dependencies
from datamodules.readers.conversations import find_conversation_column, parse_conversations
from datamodules.readers.tables import SAMPLE_ROW_COUNT, Table, normalize_column_name
from xprops.errors import XPropsError

# A table with one column of each list, and no text column, is a table of replies.
PROMPT_COLUMNS = ("prompt", "question", "instruction", "input", "message", "customer_message", "inquiry", "request")
REPLY_COLUMNS = ("reply", "response", "completion", "answer", "output")
MIN_MESSAGE_WORDS = 3


def flatten_replies(table: Table) -> Table | None:
    """Return a row per assistant turn, with the preceding user turn as `prompt`, or None for any other table."""
    conversation_index = find_conversation_column(table)
    if conversation_index is None:
        return None
    replaced_keys = {normalize_column_name(table.columns[conversation_index]), "text", "prompt", "system"}
    other_indices = [
        index for index, name in enumerate(table.columns) if normalize_column_name(name) not in replaced_keys
    ]
    columns = ["text", "prompt", *(table.columns[index] for index in other_indices)]
    reply_table = Table(table.name, columns, [], table.dropped.copy())
    for row, messages in zip(table.rows, parse_conversations(table, conversation_index), strict=True):
        if all(message.role != "assistant" for message in messages):
            reply_table.dropped["no assistant turn"] += 1
        prompt = ""
        for message in messages:
            if message.role == "user":
                prompt = message.content
            elif message.role == "assistant":
                reply_table.rows.append([message.content, prompt, *(row[index] for index in other_indices)])
                prompt = ""
    return reply_table


def find_reply_columns(table: Table) -> tuple[str, str] | None:
    """Return the names of the prompt column and the reply column, if `table` has exactly one of each."""
    prompt_columns = _find_message_columns(table, PROMPT_COLUMNS, min_words=0)
    reply_columns = _find_message_columns(table, REPLY_COLUMNS, min_words=0)
    return (prompt_columns[0], reply_columns[0]) if len(prompt_columns) == len(reply_columns) == 1 else None


def validate_no_reply_column(table: Table, text_index: int) -> None:
    """Raise `XPropsError` if `table` has a reply column, since column `text_index` may then contain the prompts."""
    reply_columns = _find_message_columns(table, REPLY_COLUMNS)
    if reply_columns:
        text_argument = shlex.quote(table.columns[text_index])
        reply_argument = shlex.quote(reply_columns[0])
        raise XPropsError(
            f"{table.name} has the columns {text_argument} and {reply_argument}, and either may be the author's. Pass"
            f" --data.text_column={reply_argument} --data.prompt_column={text_argument} to learn the replies, or"
            f" --data.text_column={text_argument}."
        )


def warn_about_unused_prompts(table: Table, text_index: int) -> None:
    """Warn if a column other than `text_index` is named in PROMPT_COLUMNS and contains messages."""
    columns = [name for name in _find_message_columns(table, PROMPT_COLUMNS) if name != table.columns[text_index]]
    if columns:
        dependencies.log_cached_warning(
            f"The column {columns[0]!r} of {table.name} is not read. If the texts reply to it, pass"
            f" --data.prompt_column={shlex.quote(columns[0])}."
        )


def _find_message_columns(table: Table, names: tuple[str, ...], min_words: int = MIN_MESSAGE_WORDS) -> list[str]:
    """Return the columns with one of `names` whose first cells have at least `min_words` words on average."""
    normalized_names = set(map(normalize_column_name, names))
    sample_rows = table.rows[:SAMPLE_ROW_COUNT]
    return [
        name
        for index, name in enumerate(table.columns)
        if normalize_column_name(name) in normalized_names
        and sum(len(row[index].split()) for row in sample_rows) >= min_words * len(sample_rows)
    ]
