"""The ways to spell one conversation. Templates disagree about nulls, lists of parts and the arguments of calls."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from zerojax.data.conversations import Conversation, Message, function_of, is_parts, parsed, part_text, with_function


def spellings(conversation: Conversation) -> Iterator[Conversation]:
    """Yields the conversation as it is, and then each different spelling of it."""
    found = [conversation]
    yield conversation
    for alternatives in _CHOICES:
        for earlier in list(found):
            for respell in alternatives:
                if (other := respell(earlier)) not in found:
                    found.append(other)
                    yield other


def count_garbled(conversation: Conversation, text: str) -> int:
    """Counts the values that the template took for another type, and wrote as a Python literal or encoded twice."""
    count = 0
    for message in conversation.messages:
        content = message.get("content")
        if is_parts(content) and any(isinstance(part, dict) or message["role"] != "tool" for part in content or ()):
            count += str(content) in text or json.dumps(content, ensure_ascii=False) in text
        elif isinstance(content, dict | list):
            count += str(content) in text
        for call in message.get("tool_calls") or ():
            if isinstance(arguments := function_of(call).get("arguments"), str):
                is_misread = arguments not in text and isinstance(parsed(arguments), dict)
                count += is_misread or _as_json(arguments) in text or json.dumps(arguments) in text
    return count


def count_nulls(conversation: Conversation, text: str) -> int:
    """Counts the words in `text` that may be the conversation's null fields, written out."""
    fields = {key for message in conversation.messages for key, value in message.items() if value is None}
    return text.count("None") * bool(fields) + text.count("null") * ("content" in fields)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _in_messages(change: Callable[[Message], Message]) -> Callable[[Conversation], Conversation]:
    return lambda conversation: conversation._replace(messages=[change(message) for message in conversation.messages])


def _in_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": [change(call) for call in calls]} if calls else message


def _without_nulls(message: Message) -> Message:
    """Tables give every message every column, with null or an empty list where it has none."""
    kept = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    kept = _in_calls(kept, lambda call: {key: value for key, value in call.items() if value is not None})
    return kept | {"content": kept.get("content", "")}


def _null_beside_calls(message: Message) -> Message:
    message = _without_nulls(message)
    return message | {"content": None} if message.get("tool_calls") and not message["content"] else message


def _as_string(message: Message) -> Message:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return message
    is_result = message["role"] not in ("system", "developer", "user", "assistant")
    if not isinstance(content, list) or (is_result and not all(isinstance(p, dict) and part_text(p) for p in content)):
        return message | {"content": _as_json(content)}
    thought = "".join(part["thinking"] for part in content if part_text(part) is None)
    reasoning = {"reasoning_content": thought} if thought else {}
    return message | reasoning | {"content": "".join(part_text(part) or "" for part in content)}


def _as_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _arguments(convert: Callable[[Any], Any]) -> Callable[[Conversation], Conversation]:
    def change(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": convert(function.get("arguments") or {})}

    return _in_messages(lambda message: _in_calls(message, lambda call: with_function(call, change)))


def _nested(conversation: Conversation) -> Conversation:
    def nest(item: dict[str, Any]) -> dict[str, Any]:
        if isinstance(item.get("function"), dict):
            return {"type": "function"} | item
        return {"type": "function", "function": item} | ({"id": item["id"]} if "id" in item else {})

    messages = [_in_calls(message, nest) for message in conversation.messages]
    return conversation._replace(messages=messages, tools=[nest(tool) for tool in conversation.tools or ()] or None)


_CHOICES = (
    (_in_messages(_without_nulls), _in_messages(_null_beside_calls)),
    (_arguments(parsed), _arguments(lambda value: value if isinstance(value, str) else _as_json(value))),
    (_nested,),
    (_in_messages(_as_string), _in_messages(_as_parts)),
)
