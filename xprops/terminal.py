"""Escaping of untrusted text for terminal output."""

import re

# C0 and C1 controls except tab and line feed, bidirectional overrides, and surrogates, which UTF-8 cannot encode.
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Replace each character that a terminal would interpret with its escape sequence, such as `\u001b` for ESC.

    Args:
        text: Generated text, or text from a corpus or an export.

    Returns:
        The escaped text. Tabs and line feeds are preserved, and JSON stays valid with the same value.
    """
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
