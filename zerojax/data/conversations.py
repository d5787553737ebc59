"""Reads the forms in which data sets store a conversation: messages, ShareGPT's, Alpaca's and lists of prompts."""

import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from zerojax.data.records import check_characters
from zerojax.errors import ConfigError

Message = dict[str, Any]
Note = Callable[[str], None]  # reports a fault of the current record

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_INSTRUCTION_FIELDS = ("instruction", "prompt", "question", "query")
_REPLY_FIELDS = ("output", "response", "answer", "completion")
FORMS = [
    ("prompt", "completion"),
    *((field,) for field in MESSAGE_FIELDS),
    *itertools.product(_INSTRUCTION_FIELDS, _REPLY_FIELDS),
]
OPTIONAL_FIELDS = (
    *("input", "context", "history", "system", "system_prompt"),
    *("tools", "functions", "documents", "chat_template_kwargs"),
)
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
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


def from_messages(record: Mapping[str, Any], note: Note) -> Conversation:
    field = next(field for field in MESSAGE_FIELDS if record.get(field) is not None)
    return _conversation(record, _list(record, field, _EXAMPLE), field, note)


def from_prompt(record: Mapping[str, Any], note: Note) -> Conversation | None:
    """Returns None if the prompt and the completion are both text."""
    prompt, completion = _as_messages(record["prompt"]), _as_messages(record["completion"])
    if prompt is None and completion is None:
        return None
    prompt = prompt or [{"role": "user", "content": record["prompt"]}]
    completion = completion or [{"role": "assistant", "content": record["completion"]}]
    return _conversation(record, prompt + completion, "prompt' and 'completion", note, len(completion))


def from_instruction(record: Mapping[str, Any], note: Note) -> Conversation | None:
    """Returns None if the record has no instruction, or no reply."""
    asked = [field for field in _INSTRUCTION_FIELDS if record.get(field) is not None][:1]
    asked += [field for field in ("input", "context") if record.get(field) is not None]
    reply = next((field for field in _REPLY_FIELDS if record.get(field) is not None), None)
    if not asked or not reply:
        return None
    if _as_messages(record[asked[0]]) or _as_messages(record[reply]):
        return from_prompt({**record, "prompt": record[asked[0]], "completion": record[reply]}, note)
    pairs = _list(record, "history", '[["question", "answer"], ...]')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ConfigError('\'history\' should be a list such as [["question", "answer"], ...]')
    question = "\n\n".join(filter(None, (text_of(record, field) for field in asked)))
    messages = [
        {"role": role, "content": content}
        for pair in [*pairs, [question, text_of(record, reply)]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(record, messages, "history", note)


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
    record: Mapping[str, Any], entries: list[Any], field: str, note: Note, completion_size: int | None = None
) -> Conversation:
    if not all(map(_is_message, entries)):
        raise ConfigError(f"'{field}' should be a list such as {_EXAMPLE}")
    # A conversation with the usual name for the assistant has the template's own names for its other roles too.
    has_own_roles = any(entry.get("role") == "assistant" for entry in entries)
    faults: set[str] = set()
    messages = [_message(entry, has_own_roles, faults.add) for entry in entries]
    system = next(
        (key for key in ("system", "system_prompt") if record.get(key) and isinstance(record[key], str)), None
    )
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record[system]})
    elif system and messages and messages[0].get("content") != record[system]:
        faults.add(f"'{system}' is left out, since the messages start with a system prompt of their own")
    for fault in sorted(faults):
        note(fault)
    options = parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ConfigError("'chat_template_kwargs' should be an object such as {\"enable_thinking\": false}")
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(documents := parsed(record.get("documents")), list):
        options["documents"] = documents
    tools = _objects(record, "tools") or _objects(record, "functions") or ([] if record.get("tools") == [] else None)
    return Conversation(messages, tools, options, len(messages) - (completion_size or len(messages)))


def _message(entry: Message, has_own_roles: bool, note: Note) -> Message:
    message = dict(entry)
    if not isinstance(entry.get("role"), str):
        message["role"], has_own_roles = message.pop("from"), False
    if message.get("content") is None and "value" in message:
        message["content"] = message.pop("value")
    if not has_own_roles:
        message["role"] = _ROLES.get(message["role"].lower(), message["role"].lower())
    if message["role"] in ("function_call", "tool_call") and not has_own_roles:
        message |= {"role": "assistant", "content": "", "tool_calls": _objects(message, "content")}
    elif message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = _objects(message, "function_call")
    elif message.get("tool_calls"):
        message["tool_calls"] = _objects(message, "tool_calls")
    content = message.get("content")
    if message["role"] in ("system", "developer", "user", "assistant") and isinstance(content, list):
        message["content"] = kept = [part for part in content if part_text(part) is not None or _is_thought(part)]
        if len(kept) < len(content):
            note("parts of a message that are not text, such as images, are left out")
    return message


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("thinking"), str)


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, dict) or not any(isinstance(entry.get(key), str) for key in ("role", "from")):
        return False
    return len(entry) > 1


def _as_messages(value: Any) -> list[Any] | None:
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
