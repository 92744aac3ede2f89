"""The forms in which a row may hold its prompt: a chat, a chat as JSON, or plain text."""

from __future__ import annotations

import json
import re
from typing import Any

from .errors import InputError

Chat = list[dict[str, Any]]

_STARTS_AS_JSON = re.compile(r"\s*(\[\s*)?\{")
_STARTS_AS_CHAT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from)["']\s*:""")


def chat_or_text(prompt: Any, column: str) -> Chat | str:
    """In a chat, each message's content is one text."""
    if isinstance(prompt, str) and _STARTS_AS_JSON.match(prompt):
        prompt = _unpacked(prompt, column)
    if isinstance(prompt, list):
        prompt = [_message(message, column) for message in prompt]
    elif not isinstance(prompt, str):
        raise _malformed(column, f"it is of type {type(prompt).__name__}")
    if not (prompt if isinstance(prompt, str) else any(x["content"] for x in prompt)):
        raise InputError(f"{column} is empty")
    return prompt


def _malformed(column: str, fault: str) -> InputError:
    return InputError(f"{column} must be text or a list of {{role, content}} texts, but {fault}")


def _unpacked(text: str, column: str) -> Any:
    """The messages that the whole text encodes, or else the text."""
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text.strip())
    except (ValueError, RecursionError) as error:
        if _STARTS_AS_CHAT.match(text):
            raise InputError(
                f"{column} looks like a chat stored as text, but is not JSON ({error}). Store it "
                "as a list of messages"
            ) from None
        return text
    messages = value if isinstance(value, list) else [value]
    is_chat = all(isinstance(x, dict) and _names_a_speaker(x) for x in messages)
    return messages if is_chat and end == len(text.strip()) else text


def _names_a_speaker(message: dict[str, Any]) -> bool:
    """The second pair is ShareGPT's, which is refused as it is in a list."""
    return message.keys() >= {"role", "content"} or message.keys() >= {"from", "value"}


def _message(message: Any, column: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _malformed(column, "a message has no role")
    if isinstance(content := message.get("content"), list):
        # Few templates of text models take parts. Those that do put nothing between them.
        return message | {"content": "".join(_part(part, column) for part in content)}
    if not isinstance(content, str):
        raise _malformed(column, f"the {message['role']} message has no text as its content")
    return message


def _part(part: Any, column: str) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type")) not in ("text", "input_text", "output_text", None):
            raise InputError(f"{column}: only text is supported, not a part of type {kind!r}")
        part = part.get("text")
    if not isinstance(part, str):
        raise _malformed(column, "a part of a message has no text")
    return part
