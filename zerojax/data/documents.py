"""Turns text and JSON Lines into runs of tokens, in bounded memory."""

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
_CHARACTERS_AT_ONCE = 2**20
_PIECE = 2**16
# Where no common tokenizer joins the two sides: before a space between words, or after a lone line end.
_BOUNDARIES = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)"))


class Run(NamedTuple):
    """Consecutive tokens of one document, or text that is to become some."""

    content: Any
    starts: bool = False  # the document
    counted: Any = True  # by the loss: all of them or none, or in a chat a flag for each
    context: str = ""  # the text just before, which keeps a tokenizer from taking this for a beginning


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

    def read_files(self, paths: Iterable[Path], advance: Callable[[int], None]) -> Iterator[Run]:
        return self._tokenized(run for path in paths for run in self._file(path, advance))

    def read_text(self, text: str) -> Iterator[Run]:
        return self._tokenized(self._document(_in_pieces([text])))

    def _file(self, path: Path, advance: Callable[[int], None]) -> Iterator[Run]:
        if files.suffix(path) not in _JSON_LINES:
            blocks = files.read_blocks(path, advance)
            if (first := next(blocks, "")).startswith('{"'):
                warnings.warn(
                    f"{path} is read as plain text; if it is JSON Lines, end its name in .jsonl", stacklevel=1
                )
            yield from self._document(_in_pieces(itertools.chain([first], blocks)))
            return
        for number, line in enumerate(files.read_lines(path, advance), start=1):
            try:
                line = line.lstrip("\ufeff").strip()  # joining files leaves their marks inside
                if line and not line.startswith(("#", "//")):
                    yield from self._record(_parse(line))
            except ConfigError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None

    def _record(self, record: dict[str, Any]) -> Iterator[Run]:
        has_own_field = self._text_field != "text"
        if "messages" in record and not has_own_field:
            ids, counted = self.chat.encode(_messages(record["messages"]), record.get("tools"))
            yield Run(ids, True, counted)
        elif {"prompt", "completion"} <= record.keys() and not has_own_field:
            prompt, completion = _text(record, "prompt"), _text(record, "completion")
            yield from self._document(
                [Run(prompt, counted=False), Run(completion, context=prompt[-1:] and "\n")], False
            )
        elif self._text_field in record:
            yield from self._document(_in_pieces([_text(record, self._text_field)]))
        else:
            raise ConfigError(
                f"a record needs '{self._text_field}', 'prompt' and 'completion', or 'messages', and this has "
                f"{format_list(map(repr, record)) or 'nothing'}; set data.text_field to the one with the text"
            )

    def _document(self, runs: Iterable[Run], counts_start: bool = True) -> Iterator[Run]:
        is_begun = False
        for run in runs:
            if not is_begun:
                yield Run(self.tokenizer.first, True, counts_start)
            is_begun = True
            yield run
        if is_begun and self.tokenizer.eos is not None:
            yield Run([self.tokenizer.eos])

    def _tokenized(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Many texts at once, since the tokenizer then uses every core."""
        for batch in _batched(runs):
            texts = [run for run in batch if isinstance(run.content, str)]
            wholes = iter(self.tokenizer.encode_all([run.context + run.content for run in texts]))
            contexts = list({run.context for run in texts})
            known = dict(zip(contexts, self.tokenizer.encode_all(contexts), strict=True))
            for run in batch:
                if isinstance(run.content, str):
                    ids, context = next(wholes), known[run.context]
                    is_apart = np.array_equal(ids[: len(context)], context)
                    run = run._replace(
                        content=ids[len(context) :] if is_apart else self.tokenizer.encode_all([run.content])[0]
                    )
                yield run


def _batched(runs: Iterable[Run]) -> Iterator[list[Run]]:
    batch, size = [], 0
    for run in runs:
        batch.append(run)
        size += len(run.content) + 16
        if size > _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch


def _in_pieces(blocks: Iterable[str]) -> Iterator[Run]:
    """A text cut where that does not change its tokens. One that is all blank gives nothing."""
    held, context = "", ""
    for block in (text[start : start + _PIECE] for text in blocks for start in range(0, len(text), _PIECE)):
        held += block
        if len(held) >= 2 * _PIECE:
            cut = next((match.end() for boundary in _BOUNDARIES if (match := boundary.match(held, _PIECE))), len(held))
            yield Run(held[:cut], context=context)
            held, context = held[cut:], held[cut - 1]
    if context or held.strip():
        yield Run(held, context=context)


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
