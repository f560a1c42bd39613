"""Chat messages, as data sets and logs hold them."""

from typing import Any

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def messages_in(value: Any) -> list[tuple[str, str]] | None:
    """Each one's role and text. None if `value` is no list of messages of text."""
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return None
    messages = []
    for each in value:
        role, text = each.get("role", each.get("from")), _text_of(each.get("content", each.get("value")))
        if not isinstance(role, str) or text is None:
            return None
        messages.append((_ROLES.get(role.lower(), role.lower()), text))
    return messages


def reply_in(value: Any) -> str | None:
    """The model's text in a chat, in one message, or in a response as OpenAI's API and Inspect give it."""
    if isinstance(value, dict) and isinstance(value.get("completion"), str):
        return value["completion"]
    if isinstance(value, dict) and isinstance(choices := value.get("choices"), list):
        return reply_in(choices[0].get("message")) if choices and isinstance(choices[0], dict) else ""
    messages = messages_in([value] if isinstance(value, dict) else value) or []
    return next((text for role, text in reversed(messages) if role == "assistant"), None)


def _text_of(content: Any) -> str | None:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [part for part in content if part.get("type") != "reasoning"]
        return "".join(part["text"] for part in parts) if all(isinstance(p.get("text"), str) for p in parts) else None
    return content if isinstance(content, str) else None
