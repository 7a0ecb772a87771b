"""Chat exports in JSON: Slack, Discord, Telegram and Messenger."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.readers import files
from datamodules.readers.authors import AuthorRegistry
from datamodules.readers.cleaning import DroppedRecord, normalize_line
from xprops.errors import XPropsError
from xprops.records import Text

type Message = Mapping[str, Any]
type MessageParser = Callable[[Message], Text | DroppedRecord]

_EXPORT_KEY = re.compile(r'"(?:ts|messages|participants)"\s*:|"author"\s*:\s*\{')
_SLACK_USER_SUBTYPES = (None, "thread_broadcast", "reply_broadcast", "file_share", "me_message")
_SLACK_MARKUP = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")
_DISCORD_USER_TYPES = (None, 0, 19, "Default", "Reply")
_DISCORD_MARKUP = re.compile(r"<@!?(\d+)>|<a?(:\w+:)\d+>")


class _FieldError(Exception):
    """A message's field has an invalid type."""


def is_slack_metadata(path: Path) -> bool:
    """Return whether `path` is at the top level of a Slack export, whose messages are all in subdirectories."""
    index_files = (path.with_name(name) for name in ("users.json", "channels.json"))
    return files.get_format_suffix(path) == ".json" and all(map(files.is_file, index_files))


@dataclass
class ChatExportReader:
    """Reads the JSON files of one corpus, with a consistent author name for each account."""

    encoding: str | None
    registry: AuthorRegistry
    slack_users: dict[Path, dict[str, Message]] = field(default_factory=dict)

    def read_messages(self, path: Path) -> list[Text | DroppedRecord] | None:
        """Return a record for each message in `path`, or None if it is not a chat export."""
        json_text = files.read_text(path, self.encoding)
        if not _EXPORT_KEY.search(json_text):
            return None
        try:
            content = files.parse_json(json_text, str(path))
        except XPropsError:  # JSON Lines, or invalid JSON, which the table reader reports
            return None
        messages = content.get("messages") if isinstance(content, dict) else content
        has_participants = isinstance(content, dict) and "participants" in content
        if has_participants and not messages:
            raise XPropsError(f'{path} has "participants" but no "messages". Export the chat again, or exclude it.')
        if not (isinstance(messages, list) and messages and all(isinstance(item, dict) for item in messages)):
            return None
        parse_message = self._select_parser(messages, path, is_wrapped=isinstance(content, dict))
        if parse_message is None:
            if has_participants:
                raise XPropsError(f'{path} has "participants", but no message has "sender_name". Export it again.')
            return None
        records = []
        for message_number, message in enumerate(messages, 1):
            try:
                records.append(parse_message(message))
            except (_FieldError, AttributeError, KeyError, TypeError) as error:
                cause = error if isinstance(error, _FieldError) else "a field has an unexpected structure"
                raise XPropsError(
                    f"{path}, message {message_number}: {cause}. Correct it, or export it again."
                ) from error
        return records

    def _select_parser(self, messages: list[Message], path: Path, *, is_wrapped: bool) -> MessageParser | None:
        if any(message.get("type") == "message" and "ts" in message for message in messages):
            return partial(
                self._parse_slack, users=self._load_slack_users(path.absolute().parent.parent / "users.json")
            )
        if all(isinstance(message.get("author"), dict) and "content" in message for message in messages):
            return self._parse_discord
        if is_wrapped and any("from_id" in message for message in messages):
            return self._parse_telegram
        if is_wrapped and any("sender_name" in message for message in messages):
            return _parse_messenger
        return None

    def _load_slack_users(self, path: Path) -> dict[str, Message]:
        if path not in self.slack_users:
            users = files.read_json(path, self.encoding) if files.is_file(path) else []
            try:
                self.slack_users[path] = {user["id"]: user for user in users}
            except (KeyError, TypeError) as error:
                raise XPropsError(f'{path} must be a list of objects with an "id". Export it again.') from error
        return self.slack_users[path]

    def _parse_slack(self, message: Message, users: Mapping[str, Message]) -> Text | DroppedRecord:
        if message.get("subtype") not in _SLACK_USER_SUBTYPES or "user" not in message:
            return DroppedRecord("system message")

        def render_markup(match: re.Match[str]) -> str:
            target, label = match.groups()
            if target.startswith("@"):
                return "@" + (label or users.get(target[1:], {}).get("name") or target[1:])
            if target.startswith("!"):
                return label or "@" + target[1:]
            if target.startswith("#"):
                return "#" + (label or target[1:])
            return label or target

        user = users.get(message["user"], {})
        profiles = [message.get("user_profile") or {}, user, user.get("profile") or {}]
        display_name = _find_name(profiles, ("real_name", "display_name", "name")) or message["user"]
        text = _SLACK_MARKUP.sub(render_markup, _get_string(message, "text"))
        return _build_record(self.registry.get_name(message["user"], display_name), text)

    def _parse_discord(self, message: Message) -> Text | DroppedRecord:
        message_type = message.get("type")
        # Other tables have an author object, `content` and a `type` too; Discord's types are not lowercase.
        if message_type not in _DISCORD_USER_TYPES and not str(message_type).islower():
            return DroppedRecord("system message")
        name_keys = ("screen_name", "username", "name", "nickname")
        mentioned_names = {user["id"]: _find_name([user], name_keys) for user in message.get("mentions") or ()}
        text = _DISCORD_MARKUP.sub(
            lambda match: match[2] or "@" + mentioned_names.get(match[1], match[1]), _get_string(message, "content")
        )
        account_id = str(message["author"].get("id", ""))
        display_name = _find_name([message["author"]], name_keys) or account_id
        return _build_record(self.registry.get_name(account_id or display_name, display_name), text)

    def _parse_telegram(self, message: Message) -> Text | DroppedRecord:
        if message.get("type") == "service" or "from_id" not in message:
            return DroppedRecord("system message")
        if "forwarded_from" in message:
            return DroppedRecord("quotation")
        # Formatted text is a list of strings and {"type": ..., "text": ...} objects.
        text = "".join(
            segment if isinstance(segment, str) else segment["text"] for segment in message.get("text") or ""
        )
        account_id = str(message["from_id"])
        return _build_record(
            self.registry.get_name(account_id, normalize_line(_get_string(message, "from") or account_id)), text
        )


def _parse_messenger(message: Message) -> Text | DroppedRecord:
    """A message without a sender gets an empty author, and so is dropped as "no author"."""
    return _build_record(normalize_line(_get_string(message, "sender_name")), _get_string(message, "content"))


def _get_string(message: Message, key: str) -> str:
    """Return a string field, or "" if it is missing or null."""
    value = message.get(key)
    if not isinstance(value, str | None):
        raise _FieldError(f'"{key}" must be a string, got {json.dumps(value)[:40]}')
    return value or ""


def _find_name(profiles: list[Message], keys: Iterable[str]) -> str:
    return next((normalize_line(str(profile[key])) for key in keys for profile in profiles if profile.get(key)), "")


def _build_record(author: str, text: str) -> Text | DroppedRecord:
    return Text(author, normalize_line(text)) if text else DroppedRecord("attachment")
