"""Decides which form a record has, and refuses one that has more parts than its form can hold."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from zerojax.data import conversations
from zerojax.data.columns import Fields
from zerojax.data.conversations import Conversation, Note, is_blank, parsed, text_of
from zerojax.errors import ConfigError, format_list

_HEADINGS = {"user": "### Instruction:\n", "assistant": "### Response:\n"}  # Alpaca's, for a model with no template
_BEFORE_A_PROMPT = ("system", "system_prompt", "context", "input")
_LABELS = ("role", "from", "type", "weight")  # which say what kind of thing a message or a part is


class Completion(NamedTuple):
    prompt: str
    completion: str


class Pair(NamedTuple):
    """Two answers to one prompt. Both are chats, or neither."""

    chosen: Completion | Conversation
    rejected: Completion | Conversation


Content = str | Completion | Conversation | Pair


def is_pair(record: dict[str, Any], fields: Fields) -> bool:
    return fields.text == "text" and _has_pair(fields.select(record))


def _has_pair(record: dict[str, Any]) -> bool:
    """Elsewhere these names may be labels, such as a flag on an example."""
    answers = [record.get(field) for field in conversations.PAIR_FIELDS]
    return all(isinstance(answer, str | list | dict) for answer in answers) and not all(map(is_blank, answers))


def read_record(record: dict[str, Any], fields: Fields, has_template: bool, note: Note) -> Content:
    """Returns what the model is to see of a record."""
    record = fields.select(record)
    if fields.text != "text":
        return _plain(record, fields.text)
    sources, content = _first_form(record, has_template)
    if isinstance(content, Conversation) and fields.ignored:
        messages = [{k: v for k, v in m.items() if k.casefold() not in fields.ignored} for m in content.messages]
        if not all("role" in message for message in messages):
            raise ConfigError("a message needs its 'role'; take that out of data.ignore_fields")
        content = content._replace(messages=messages)
    others = [
        field for field in record if field not in (*sources, "chat_template_kwargs") and not is_blank(record[field])
    ]
    if not others:
        return content
    seen = "\n".join(_strings(content))
    others = [field for field in others if field not in conversations.PAIR_FIELDS or _is_prose(record[field])]
    missing = [field for field in others if field in fields.known and not _is_within(record[field], seen)]
    body = content.messages if isinstance(content, Conversation) else content
    if "text" in missing and _is_within(body, record["text"]):
        missing.remove("text")  # it is the other fields, formatted
    if missing:
        raise ConfigError(
            f"the record is read by its '{sources[0]}', and has no place for {format_list(map(repr, missing))}; "
            "merge the fields, or name those that are not to be trained on, as in "
            f"data.ignore_fields=[{','.join(missing)}]"
        )
    for field in others:
        if field not in fields.known and _is_prose(record[field]) and not _is_within(record[field], seen):
            note(f"{field[:40]!r} is no field of a record, so it is not read; data.ignore_fields silences this")
    return content


def _first_form(record: dict[str, Any], has_template: bool) -> tuple[list[str], Content]:
    """Returns the fields that make the form, and the content."""

    def has(field: str) -> bool:
        return not is_blank(record.get(field))

    if _has_pair(record):
        return _pair(record)
    if has("messages"):
        return ["messages"], conversations.from_messages(record, "messages")
    if None not in (record.get("prompt"), record.get("completion")) and (has("prompt") or has("completion")):
        return ["prompt", "completion"], conversations.from_prompt(record) or _completion(record)
    if has("text"):
        return ["text"], _plain(record, "text")
    if field := next(filter(has, conversations.MESSAGE_FIELDS), None):
        return [field], conversations.from_messages(record, field)
    if record.get("prompt") == record.get("completion") == "" and not any(map(has, conversations.FIELDS)):
        return ["prompt", "completion"], ""
    if found := conversations.from_instruction(record):
        sources, conversation = found
        return sources, conversation if has_template else _under_headings(conversation)
    if field := next((field for field in conversations.MESSAGE_FIELDS if record.get(field) is not None), None):
        return [field], Conversation([])
    return ["text"], _plain(record, "text")


def _pair(record: dict[str, Any]) -> tuple[list[str], Pair]:
    """Without a prompt, or if chats repeat it, the prompt is all that the two answers start with."""
    asked = [field for field in conversations.INSTRUCTION_FIELDS if not is_blank(record.get(field))][:1]
    prompt, given = record[asked[0]] if asked else "", [record[field] for field in conversations.PAIR_FIELDS]
    chats = [conversations.as_messages(answer) for answer in given]
    if any(chats) != all(chats):
        raise ConfigError("'chosen' and 'rejected' should both be strings, or both be lists of messages")
    answers: list[Any] = chats if all(chats) else [text_of(record, field) for field in conversations.PAIR_FIELDS]
    shared = len([*itertools.takewhile(lambda both: both[0] == both[1], zip(*answers, strict=False))])
    if all(chats) and (shared := min(shared, min(map(len, answers)) - 1)):
        start, answers = answers[0][:shared], [answer[shared:] for answer in answers]
        is_repeated = not asked or _is_within(prompt, "\n".join(_strings(start)))
        earlier = conversations.as_messages(prompt) or [{"role": "user", "content": prompt}]
        prompt = start if is_repeated else earlier + start
    elif all(chats) and not asked:
        raise ConfigError("'chosen' and 'rejected' start with different messages, and there is no 'prompt'; add one")
    elif not asked:
        shared -= answers[0][:shared].endswith(" ")  # which belongs to the next word
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
    sides = ({**record, "prompt": prompt, "completion": answer} for answer in answers)
    return [*conversations.PAIR_FIELDS, *asked], Pair(*(conversations.from_prompt(x) or _completion(x) for x in sides))


def _plain(record: dict[str, Any], field: str) -> str:
    if field not in record:
        fields = format_list(f"{key!r}{' (null)' if value is None else ''}" for key, value in record.items())
        if field == "text" and not record.keys().isdisjoint(conversations.PAIR_FIELDS):
            raise ConfigError(
                "a preference pair needs 'chosen' and 'rejected', each a string or a list of messages; got "
                f"{json.dumps({key: record.get(key) for key in conversations.PAIR_FIELDS}, default=str)[:120]}"
            )
        raise ConfigError(
            f"a record needs '{field}', 'prompt' and 'completion', 'instruction' and 'output', 'chosen' and "
            f"'rejected', 'messages' or 'conversations', and this has {fields or 'nothing'}; set "
            "data.text_field to the one with the text"
        )
    if not isinstance(text := record[field], str):
        raise ConfigError(f"'{field}' should be a string; got {json.dumps(text)[:60]}")
    return text


def _completion(record: dict[str, Any]) -> Completion:
    """The prompt comes last, since the completion continues it."""
    prompt = text_of(record, "prompt")
    earlier = dict.fromkeys(text_of(record, field) for field in _BEFORE_A_PROMPT if not is_blank(record.get(field)))
    paragraphs = [f"{text}\n\n" for text in earlier if not conversations.contains(prompt, text)]
    return Completion("".join(paragraphs) + prompt, text_of(record, "completion"))


def _under_headings(conversation: Conversation) -> Completion:
    *earlier, reply = conversation.messages
    turns = [f"{_HEADINGS.get(message['role'], '')}{text_of(message, 'content')}\n\n" for message in earlier]
    return Completion("".join(turns) + _HEADINGS["assistant"], text_of(reply, "content"))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Conversation):
        value = [value.messages, value.tools, value.options]
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _LABELS]
    elif conversations.is_parts(value) and all(isinstance(p, dict) and p.get("type") == "text" for p in value):
        value = "".join(conversations.part_text(part) or "" for part in value)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
    elif value not in (None, "null"):
        yield str(value)


def _is_within(value: Any, text: Any) -> bool:
    """Whether `text` has all the strings of a value, which may be stored as JSON."""
    return isinstance(text, str) and all(
        conversations.contains(text, string) or ((inner := parsed(string)) is not string and _is_within(inner, text))
        for string in _strings(value)
    )


def _is_prose(value: Any) -> bool:
    """As opposed to an id, a label, a date or an address."""
    items = value if isinstance(value, list) else [value]
    return sum(len(item[:200].split()) for item in items if isinstance(item, str)) > 2
