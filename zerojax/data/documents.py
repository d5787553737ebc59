"""Turns text and JSON Lines into spans of tokens, in bounded memory."""

import functools
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerojax.config.schema import DataConfig
from zerojax.data import files
from zerojax.data.chat import ChatTemplate
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError, format_list

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_BATCH_CHARACTERS = 2**20
_SPAN_CHARACTERS = 2**16
# No common tokenizer merges across these places: before a space between words, and after a single line break.
_BOUNDARIES = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)"))


class Span(NamedTuple):
    """A contiguous part of one document.

    Attributes:
        content: its token ids, or its text if it is not yet tokenised.
        starts_document: whether it is the document's first span.
        loss_mask: whether the loss counts its tokens. This is one flag for all of them, or in a chat one for each.
        context: the text just before it, so that the tokenizer does not treat it as the start of a text.
    """

    content: Any
    starts_document: bool = False
    loss_mask: Any = True
    context: str = ""


class DocumentReader:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._text_field = tokenizer, config.text_field
        self.template = tokenizer.chat_template
        if config.chat_template:
            self.template = "".join(files.read_blocks(Path(config.chat_template).expanduser(), lambda _: None))

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        if self.template is None:
            raise ConfigError(
                f"chat messages need a template, and the tokenizer {self.tokenizer.name} has none; set "
                "data.chat_template to a Jinja file, or data.tokenizer to an instruction-tuned model"
            )
        return ChatTemplate(self.template, self.tokenizer)

    def read_files(self, paths: Iterable[Path], advance: Callable[[int], None]) -> Iterator[Span]:
        return self._tokenize(span for path in paths for span in self._read_file(path, advance))

    def read_text(self, text: str) -> Iterator[Span]:
        return self._tokenize(self._with_special_tokens(_split_text([text])))

    def _read_file(self, path: Path, advance: Callable[[int], None]) -> Iterator[Span]:
        if files.suffix(path) not in _JSON_LINES:
            blocks = files.read_blocks(path, advance)
            if (first := next(blocks, "")).startswith('{"'):
                warnings.warn(
                    f"{path} is read as plain text; if it is JSON Lines, end its name in .jsonl", stacklevel=1
                )
            yield from self._with_special_tokens(_split_text(itertools.chain([first], blocks)))
            return
        for number, line in enumerate(files.read_lines(path, advance), start=1):
            try:
                line = line.lstrip("\ufeff").strip()  # concatenated files have byte-order marks inside
                if line and not line.startswith(("#", "//")):
                    yield from self._read_record(_parse(line))
            except ConfigError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None

    def _read_record(self, record: dict[str, Any]) -> Iterator[Span]:
        has_custom_field = self._text_field != "text"
        if "messages" in record and not has_custom_field:
            ids, loss_mask = self.chat.encode(_messages(record["messages"]), record.get("tools"))
            yield Span(ids, True, loss_mask)
        elif {"prompt", "completion"} <= record.keys() and not has_custom_field:
            prompt, completion = _text(record, "prompt"), _text(record, "completion")
            yield from self._with_special_tokens(
                [Span(prompt, loss_mask=False), Span(completion, context=prompt[-1:] and "\n")], False
            )
        elif self._text_field in record:
            yield from self._with_special_tokens(_split_text([_text(record, self._text_field)]))
        else:
            raise ConfigError(
                f"a record needs '{self._text_field}', 'prompt' and 'completion', or 'messages', and this has "
                f"{format_list(map(repr, record)) or 'nothing'}; set data.text_field to the one with the text"
            )

    def _with_special_tokens(self, spans: Iterable[Span], start_in_loss: bool = True) -> Iterator[Span]:
        has_started = False
        for span in spans:
            if not has_started:
                yield Span(self.tokenizer.first, True, start_in_loss)
            has_started = True
            yield span
        if has_started and self.tokenizer.eos is not None:
            yield Span([self.tokenizer.eos])

    def _tokenize(self, spans: Iterable[Span]) -> Iterator[Span]:
        """Replaces each span's text by token ids. It works in batches, which lets the tokenizer use every core."""
        for batch in _batched(spans):
            texts = [span for span in batch if isinstance(span.content, str)]
            encoded = iter(self.tokenizer.encode_all([span.context + span.content for span in texts]))
            contexts = list({span.context for span in texts})
            context_ids = dict(zip(contexts, self.tokenizer.encode_all(contexts), strict=True))
            for span in batch:
                if isinstance(span.content, str):
                    ids, context = next(encoded), context_ids[span.context]
                    splits_cleanly = np.array_equal(ids[: len(context)], context)
                    span = span._replace(
                        content=ids[len(context) :] if splits_cleanly else self.tokenizer.encode_all([span.content])[0]
                    )
                yield span


def _batched(spans: Iterable[Span]) -> Iterator[list[Span]]:
    batch, size = [], 0
    for span in spans:
        batch.append(span)
        size += len(span.content) + 16
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _split_text(blocks: Iterable[str]) -> Iterator[Span]:
    """Splits a text into spans at places where that does not change its tokens. A blank text gives no spans."""
    pending, context = "", ""
    for block in (
        text[start : start + _SPAN_CHARACTERS] for text in blocks for start in range(0, len(text), _SPAN_CHARACTERS)
    ):
        pending += block
        if len(pending) >= 2 * _SPAN_CHARACTERS:
            cut = next(
                (match.end() for boundary in _BOUNDARIES if (match := boundary.match(pending, _SPAN_CHARACTERS))),
                len(pending),
            )
            yield Span(pending[:cut], context=context)
            pending, context = pending[cut:], pending[cut - 1]
    if context or pending.strip():
        yield Span(pending, context=context)


def _parse(line: str) -> dict[str, Any]:
    form = 'each line should be one JSON object, such as {"text": "..."}'
    try:
        record = json.loads(line)
        if re.search(r"(?i)\\ud[89a-f]", line):
            json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ConfigError("it has half of a surrogate pair, which is no character; remove it") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid JSON ({getattr(error, 'msg', error)}); {form}") from None
    if not isinstance(record, dict):
        raise ConfigError(f"it holds a {type(record).__name__}; {form}")
    return record


def _text(record: dict[str, Any], field: str) -> str:
    if not isinstance(record[field], str):
        raise ConfigError(f"'{field}' should be a string; got {json.dumps(record[field])[:60]}")
    return record[field]


def _messages(messages: Any) -> list[dict[str, Any]]:
    def is_message(entry: Any) -> bool:
        has_content = isinstance(entry, dict) and (isinstance(entry.get("content"), str) or "tool_calls" in entry)
        return has_content and isinstance(entry.get("role"), str)

    if not isinstance(messages, list) or not all(map(is_message, messages)):
        raise ConfigError('\'messages\' should be a list such as [{"role": "user", "content": "..."}, ...]')
    if not any(message["role"] == "assistant" for message in messages):
        raise ConfigError("no message has the role 'assistant', so there is nothing to learn; add the reply")
    return messages
