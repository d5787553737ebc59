"""Puts marks into a conversation. Where they come out in a template's text shows what it wrote, and where."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from zerojax.data.conversations import REASONING_FIELDS, Conversation, Message, is_parts, parsed, with_function

MARK = "\ue000"  # a private-use character, which ordinary text does not contain
_NUMBERED = re.compile(r"(?i)(?:\ue000|\\ue000)(\d+)_")  # a template may write it as JSON's escape
_TAG = re.compile(r"(<[^<>\s]{1,40}>)")

NewMark = Callable[[str], str]  # returns a mark, given a name for the kind of thing that it goes into


class LeftOut(NamedTuple):
    """The kind of each piece of a conversation that a template does not write."""

    always: list[str]
    from_history: list[str]  # pieces of a reply that it writes only while that is the last message


def left_out(conversation: Conversation, render: Callable[[Conversation], str | None]) -> LeftOut:
    kinds: list[str] = []

    def new_mark(kind: str) -> str:
        kinds.append(kind)
        return f"{MARK}{len(kinds) - 1}_"

    messages, replies = [], {}
    for index, message in enumerate(conversation.messages):
        first = len(kinds)
        messages.append(mark_names(mark_message(message, new_mark), new_mark))
        if message["role"] == "assistant":
            replies[index] = range(first, len(kinds))
    tools = conversation.tools and [
        _mark_name(tool, lambda: new_mark("the list of tools")) for tool in conversation.tools
    ]
    options = dict(conversation.options)
    if options.get("documents"):
        options["documents"] = _mark_values(options["documents"], lambda: new_mark("text of 'documents'"))
    marked = conversation._replace(messages=messages, tools=tools, options=options)
    if (text := render(marked)) is None:
        return LeftOut([], [])
    missing, from_history = set(range(len(kinds))) - _numbers(text), set()
    for index, numbers in replies.items():
        if lost := missing.intersection(numbers):
            from_history |= lost & _numbers(render(marked.before(index + 1)) or "")
    return LeftOut([kinds[n] for n in sorted(missing - from_history)], [kinds[n] for n in sorted(from_history)])


def _numbers(text: str) -> set[int]:
    return set(map(int, _NUMBERED.findall(text)))


def mark_message(message: Message, new_mark: NewMark) -> Message:
    """Marks the text, the reasoning and the arguments of calls."""
    marked, content = dict(message), message.get("content")
    kind = "the system prompt" if message["role"] == "system" else f"text of the role '{message['role']}'"

    def mark_part(part: Any) -> Any:
        if not isinstance(part, dict):
            return _mark_values(part, lambda: new_mark(kind))
        texts = {key: part[key] for key in ("text", "content", "value", "thinking") if isinstance(part.get(key), str)}
        return part | {k: _mark_text(v, "reasoning" if k == "thinking" else kind, new_mark) for k, v in texts.items()}

    def mark_arguments(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        if not isinstance(values := parsed(arguments), dict):
            return function | {"arguments": _mark_values(arguments, lambda: new_mark("tool calls"))}
        if isinstance(arguments, dict) and any(value and isinstance(value, str) for value in arguments.values()):
            mark = new_mark("tool calls")
            return function | {"arguments": {key: _mark_values(v, lambda: mark) for key, v in arguments.items()}}
        added = {MARK: new_mark("tool calls")}
        if isinstance(arguments, dict):
            return function | {"arguments": arguments | added}
        item = (", " if values else "") + json.dumps(added, ensure_ascii=False)[1:-1]
        head, brace, tail = str(arguments).rpartition("}")
        return function | {"arguments": head + item + brace + tail}

    if isinstance(content, str):
        marked["content"] = _mark_text(content, kind, new_mark)
    elif isinstance(content, list) and (is_parts(content) or message["role"] == "assistant"):
        marked["content"] = [mark_part(part) for part in content]
    elif content is not None:
        marked["content"] = _mark_values(content, lambda: new_mark(kind))
    # Data sets often repeat the reasoning under the names that several templates read.
    thoughts: dict[str, str] = {}
    for field in REASONING_FIELDS:
        if isinstance(text := message.get(field), str):
            if text not in thoughts:
                thoughts[text] = _mark_text(text, "reasoning", new_mark)
            marked[field] = thoughts[text]
    if message.get("tool_calls"):
        marked["tool_calls"] = [with_function(call, mark_arguments) for call in message["tool_calls"]]
    return marked


def mark_names(message: Message, new_mark: NewMark) -> Message:
    """Marks the names of the tools that the message calls."""
    calls = [_mark_name(call, lambda: new_mark("tool calls")) for call in message.get("tool_calls") or ()]
    return message | {"tool_calls": calls} if calls else message


def _mark_name(item: dict[str, Any], new_mark: Callable[[], str]) -> dict[str, Any]:
    return with_function(item, lambda function: function | {"name": f"{function.get('name', '')}{new_mark()}"})


def _mark_text(text: str, kind: str, new_mark: NewMark) -> str:
    """Marks both ends of each stretch between tags. Templates look for tags, and trim the white space around them."""
    pieces = _TAG.split(text)
    reasoning_ends = pieces.index("</think>") if "</think>" in pieces else -1
    for index in range(0, len(pieces), 2):
        if core := pieces[index].strip():
            name = "reasoning" if index < reasoning_ends else kind
            pieces[index] = pieces[index].replace(core, f"{new_mark(name)}{core}{new_mark(name)}", 1)
    return "".join(pieces)


def _mark_values(value: Any, new_mark: Callable[[], str]) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "type" else _mark_values(item, new_mark) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_values(item, new_mark) for item in value]
    return value + new_mark() if isinstance(value, str) and value else value
