"""Reads the forms in which data sets store a conversation: messages, ShareGPT's, Alpaca's and lists of prompts."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from zerojax.data.records import check_characters
from zerojax.errors import ConfigError

Message = dict[str, Any]
Note = Callable[[str], None]  # reports a fault of the current record

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PAIR_FIELDS = ("chosen", "rejected")
INSTRUCTION_FIELDS = ("instruction", "prompt", "question", "query")
_REPLY_FIELDS = ("output", "response", "answer", "completion")
FORMS = [
    ("prompt", "completion"),
    PAIR_FIELDS,
    *((field,) for field in MESSAGE_FIELDS),
    *itertools.product(INSTRUCTION_FIELDS, _REPLY_FIELDS),
]
FIELDS = (
    *(*MESSAGE_FIELDS, *INSTRUCTION_FIELDS, *_REPLY_FIELDS, *PAIR_FIELDS),
    *("input", "context", "history", "system", "system_prompt"),
    *("tools", "functions", "documents", "chat_template_kwargs"),
)
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = '[{"role": "user", "content": "..."}, ...]'


class Conversation(NamedTuple):
    """`options` are further variables for the template. The replies before `first_counted` are part of the prompt."""

    messages: list[Message]
    tools: Any = None
    options: Mapping[str, Any] = {}
    first_counted: int = 0

    def counts(self, index: int) -> bool:
        return index >= self.first_counted and self.messages[index].get("weight") != 0

    def with_message(self, index: int, message: Message) -> "Conversation":
        return self._replace(messages=[*self.messages[:index], message, *self.messages[index + 1 :]])

    def before(self, index: int) -> "Conversation":
        return self._replace(messages=self.messages[:index])


def from_messages(record: Mapping[str, Any], field: str) -> Conversation:
    return _conversation(record, _list(record, field, _EXAMPLE), field)


def from_prompt(record: Mapping[str, Any]) -> Conversation | None:
    """Returns None if the prompt and the completion are both text."""
    prompt, completion = as_messages(record["prompt"]), as_messages(record["completion"])
    if prompt is None and completion is None:
        return None
    prompt = prompt or [{"role": "user", "content": record["prompt"]}]
    completion = completion or [{"role": "assistant", "content": record["completion"]}]
    return _conversation(record, prompt + completion, "prompt' and 'completion", len(completion))


def from_instruction(record: Mapping[str, Any]) -> tuple[list[str], Conversation] | None:
    """Returns the fields that it reads and the conversation, or None if either side of it is missing."""

    def given(fields: tuple[str, ...]) -> list[str]:
        present = [field for field in fields if record.get(field) is not None]
        return [field for field in present if not is_blank(record[field])] or present[:1]

    instructions, replies = given(INSTRUCTION_FIELDS), given(_REPLY_FIELDS)
    asked = instructions[:1] + [field for field in ("input", "context") if record.get(field) is not None]
    if not asked or not replies:
        return None
    reply = replies[0]
    if conversation := from_prompt({**record, "prompt": record[asked[0]], "completion": record[reply]}):
        return [asked[0], reply], conversation
    for field in instructions[1:]:
        text = text_of(record, field)
        others = [text_of(record, other) for other in asked if not is_blank(record[other])]
        if not any(contains(text, other) or contains(other, text) for other in others):
            asked.append(field)
    pairs = _list(record, "history", '[["question", "answer"], ...]')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ConfigError('\'history\' should be a list such as [["question", "answer"], ...]')
    question = "\n\n".join(filter(None, (text_of(record, field) for field in asked)))
    messages = [
        {"role": role, "content": content}
        for pair in [*pairs, [question, text_of(record, reply)]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*asked, reply, "history"], _conversation(record, messages, "history")


def is_blank(value: Any) -> bool:
    return not value or value.isspace() if isinstance(value, str) else value in (None, [], {})


def contains(text: str, part: str) -> bool:
    """Whether `part` is in `text`, other than as a piece of a longer word or number."""
    part, start = part.strip(), -1
    while (start := text.find(part, start + 1)) >= 0:
        stop = start + len(part)
        edges = text[max(start - 1, 0) : start] + part[:1], part[-1:] + text[stop : stop + 1]
        if not any(re.fullmatch("[A-Za-z]{2}|[0-9]{2}", edge) for edge in edges):
            return True
    return False


def text_of(record: Mapping[str, Any], field: str) -> str:
    """The text of a field that is a string or a list of parts."""
    value = record[field]
    parts = [part_text(part) for part in value] if isinstance(value, list) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ConfigError(f"'{field}' should be a string; got {json.dumps(value)[:60]}")
    return "".join(parts)  # type: ignore[arg-type]


def part_text(part: Any) -> str | None:
    """The text of one part of a message's content, or None if it is of another kind."""
    if isinstance(part, dict) and (part.get("type") or "text") in _TEXT_PARTS:
        part = next((part[key] for key in ("text", "content", "value") if part.get(key) is not None), None)
    return part if isinstance(part, str) else None


def is_parts(content: Any) -> bool:
    """Whether the content is a list of parts. A tool's result may be any other JSON."""
    return isinstance(content, list) and any(part_text(part) is not None for part in content)


def parsed(value: Any) -> Any:
    """The list or object that a string holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            inner = json.loads(value)
        except ValueError:
            return value
        check_characters(inner, value)
        return inner
    return value


def _conversation(
    record: Mapping[str, Any], entries: list[Any], field: str, completion_size: int | None = None
) -> Conversation:
    if not all(map(_is_message, entries)):
        raise ConfigError(f"'{field}' should be a list such as {_EXAMPLE}")
    # A conversation with the usual name for the assistant has the template's own names for its other roles too.
    keeps_roles = any(entry.get("role") == "assistant" for entry in entries)
    messages = [_message(entry, keeps_roles) for entry in entries]
    prompts = dict.fromkeys(text_of(record, key) for key in ("system", "system_prompt") if record.get(key))
    if prompts and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": "\n\n".join(prompts)})
    options = parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ConfigError("'chat_template_kwargs' should be an object such as {\"enable_thinking\": false}")
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(documents := parsed(record.get("documents")), list):
        options["documents"] = documents
    tools = _objects(record, "tools") or _objects(record, "functions") or ([] if record.get("tools") == [] else None)
    return Conversation(messages, tools, options, len(messages) - (completion_size or len(messages)))


def _message(entry: Message, keeps_roles: bool) -> Message:
    message = dict(entry)
    if not isinstance(entry.get("role"), str):
        message["role"], keeps_roles = message.pop("from"), False
    if message.get("content") is None and "value" in message:
        message["content"] = message.pop("value")
    if not keeps_roles:
        message["role"] = _ROLES.get(message["role"].lower(), message["role"].lower())
    if message["role"] in ("function_call", "tool_call") and not keeps_roles:
        message |= {"role": "assistant", "content": "", "tool_calls": _objects(message, "content")}
    elif message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = _objects(message, "function_call")
    elif message.get("tool_calls"):
        message["tool_calls"] = _objects(message, "tool_calls")
    if message["role"] in ("system", "developer", "user", "assistant"):
        _check_content(message)
    return message


def _check_content(message: Message) -> None:
    content = message.get("content")
    if isinstance(content, list) and not all(part_text(part) is not None or _is_thought(part) for part in content):
        raise ConfigError(
            "a message has a part that is not text, such as an image, which the model cannot see; remove the part or "
            "the record"
        )
    if content is None and not any(message.get(field) for field in ("tool_calls", "tools", *REASONING_FIELDS)):
        others = [key for key, value in message.items() if value and key not in ("role", "name", "weight")]
        if others:
            raise ConfigError(f"a message has {others[0]!r} but no 'content'; put its text in 'content'")


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("thinking"), str)


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, dict) or not any(isinstance(entry.get(key), str) for key in ("role", "from")):
        return False
    return len(entry) > 1


def as_messages(value: Any) -> list[Any] | None:
    """The messages in a prompt or a completion, or None if it is text. Text may well be JSON, so it is not parsed."""
    entries = value if isinstance(value, list) else [value]
    return entries if any(map(_is_message, entries)) else None


def _list(record: Mapping[str, Any], field: str, example: str) -> list[Any]:
    """A list that may be stored as a JSON string, as may each of its items. Null and blank mean that it is empty."""
    value = parsed(record.get(field))
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    if not isinstance(value, list | dict):
        raise ConfigError(f"'{field}' should be a list such as {example}; got {json.dumps(value)[:60]}")
    return [parsed(item) for item in value] if isinstance(value, list) else [value]


def _objects(record: Mapping[str, Any], field: str) -> list[dict[str, Any]]:
    """A list of tools, or of calls to them."""
    example = '[{"type": "function", "function": {"name": "...", ...}}]'
    items = _list(record, field, example)
    if not all(isinstance(item, dict) for item in items):
        raise ConfigError(f"'{field}' should be a list such as {example}; got {json.dumps(items)[:60]}")
    return [with_function(item, _parsed_schema) for item in items]


def _parsed_schema(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"parameters": parsed(function["parameters"])} if "parameters" in function else function


def function_of(item: Mapping[str, Any]) -> dict[str, Any]:
    """The name and the rest of a tool or a call, which may or may not be nested under `function`."""
    inner = parsed(item.get("function"))
    return inner if isinstance(inner, dict) else dict(item)


def with_function(item: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    changed = change(function_of(item))
    return item | {"function": changed} if isinstance(parsed(item.get("function")), dict) else changed
