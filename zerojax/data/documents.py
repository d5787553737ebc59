"""Turns text and records into spans of tokens, in bounded memory."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerojax.config.schema import DataConfig
from zerojax.data import files
from zerojax.data.chat import ChatTemplate
from zerojax.data.columns import Fields
from zerojax.data.conversations import Conversation
from zerojax.data.delimited import read_delimited
from zerojax.data.forms import Completion, Pair, is_pair, read_record
from zerojax.data.records import first_keys, read_records
from zerojax.data.remote import DataFile
from zerojax.data.tables import read_table
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError

_BATCH_CHARACTERS = 2**20
_BATCHES_AT_ONCE = 3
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
        starts_file: whether it is the empty span that comes before each file's.
        stop_tokens: in a chat, the tokens with which the model ends its turn.
        starts_rejected: whether it begins the second half of a preference pair, which is one document.
        example: if it is part of a chat, or of a prompt and its completion, that record's place in its file.
    """

    content: Any
    starts_document: bool = False
    loss_mask: Any = True
    context: str = ""
    starts_file: bool = False
    stop_tokens: frozenset[int] = frozenset()
    starts_rejected: bool = False
    example: str = ""


class Notes:
    """Counts what is left out or doubtful as the data is read, so that each kind of fault takes one warning."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._first_places: dict[tuple[str, str], str] = {}

    def add(self, unit: str, place: str, fault: str) -> None:
        """Counts one `unit`, such as a record, that has this fault."""
        self._counts[unit, fault] += 1
        self._first_places.setdefault((unit, fault), place)

    def messages(self) -> list[str]:
        return [
            f"in {count:,} {unit}{'s' if count > 1 else ''} (first: {self._first_places[unit, fault]}), {fault}"
            for (unit, fault), count in self._counts.items()
        ]


def _records(path: DataFile, fields: Fields, advance: Callable[[int], None], notes: Notes) -> Iterator[Any] | None:
    """Each record after its place, or None if the file is not made of records."""
    if (suffix := files.suffix(path)) in files.RECORD_SUFFIXES:
        return read_records(path, advance)
    if suffix in files.CSV_SUFFIXES:
        return read_delimited(path, fields, advance, functools.partial(notes.add, "file", str(path)))
    return read_table(path, fields, advance) if suffix in files.TABLE_SUFFIXES else None


def starts_with_pair(paths: Iterable[DataFile], config: DataConfig) -> bool:
    """Whether the first record of these files is a preference pair."""
    fields = Fields(config.text_field, config.ignore_fields)
    for path in paths:
        if (records := _records(path, fields, lambda _: None, Notes())) is None:
            return False
        for _, record in records:
            return is_pair(record, fields)
    return False


class DocumentReader:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._fields = tokenizer, Fields(config.text_field, config.ignore_fields)
        self.template = tokenizer.chat_template
        self.tool_template = None if config.chat_template else tokenizer.templates.get("tool_use")
        self._first_text = tokenizer.decode(tokenizer.first)
        if config.chat_template:
            self.template = "".join(files.read_blocks(Path(config.chat_template).expanduser(), lambda _: None))

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        if self.template is None:
            raise ConfigError(
                f"chat messages need a template, and the tokenizer {self.tokenizer.name} has none; set "
                "data.chat_template to a Jinja file, or data.tokenizer to an instruction-tuned model"
            )
        return ChatTemplate(self.template, self.tokenizer, self.tool_template)

    def read_files(self, paths: Iterable[DataFile], advance: Callable[[int], None], notes: Notes) -> Iterator[Span]:
        return self._tokenize(span for path in paths for span in self._read_file(path, advance, notes))

    def read_text(self, text: str) -> Iterator[Span]:
        return self._tokenize(self._with_special_tokens(_split_text([text])))

    def _read_file(self, path: DataFile, advance: Callable[[int], None], notes: Notes) -> Iterator[Span]:
        yield Span([], starts_file=True)
        if (records := _records(path, self._fields, advance, notes)) is None:
            blocks = files.read_blocks(path, advance)
            if self._fields.has_form(first_keys(first := next(blocks, ""))):
                raise ConfigError(f"{path} holds JSON records, but is named like plain text; end its name in .jsonl")
            yield from self._with_special_tokens(_split_text(itertools.chain([first], blocks)))
            return
        for place, record in records:
            try:
                yield from self._read_record(record, place, functools.partial(notes.add, "record", place))
            except ConfigError as error:
                raise ConfigError(f"{place}: {error}") from None
            except RecursionError:
                raise ConfigError(f"{place}: it is nested too deeply; remove it") from None

    def _read_record(self, record: dict[str, Any], place: str, note: Callable[[str], None]) -> Iterable[Span]:
        content = read_record(record, self._fields, bool(self.template), note)
        if isinstance(content, str):
            if len(content) < _SPAN_CHARACTERS:  # most records, for which splitting would only cost time
                return self._with_special_tokens([Span(content)] if content.strip() else [])
            return self._with_special_tokens(_split_text([content]))
        if isinstance(content, Conversation):
            return self._read_chat(content, place, note)
        if isinstance(content, Pair):
            return self._read_pair(content, place, note)
        prompt, completion = content
        if not prompt:
            return self._with_special_tokens([Span(completion)], start_in_loss=False)
        spans = [Span(prompt, loss_mask=False), Span(completion, context="\n")]
        return (span._replace(example=place) for span in self._with_special_tokens(spans, start_in_loss=False))

    def _read_pair(self, pair: Pair, place: str, note: Callable[[str], None]) -> Iterator[Span]:
        """As in TRL, an answer is all the tokens from the first that is not the prompt's."""

        def encode(side: Completion | Conversation) -> tuple[np.ndarray, np.ndarray, frozenset[int]]:
            if isinstance(side, Completion):
                prompt, whole = (
                    self._encode([*self._with_special_tokens([Span(x)])]) for x in (side[0], "".join(side))
                )
                return (
                    np.concatenate([x.content for x in prompt[:2]]),
                    np.concatenate([x.content for x in whole]),
                    frozenset(),
                )
            ids, _, stop_tokens = self.chat.encode(side, note)
            return self.tokenizer.encode_all([self.chat.render_prompt(side)])[0], ids, stop_tokens

        sides = [*map(encode, pair)]
        if min(len(ids) for _, ids, _ in sides) < 2:
            raise ConfigError("'chosen' or 'rejected' has no token to predict; give the pair a 'prompt', or remove it")
        size = min(len(sides[0][0]), *(len(ids) - 1 for _, ids, _ in sides))
        differs = np.any([ids[:size] != prompt[:size] for prompt, ids, _ in sides], axis=0)
        start = max(1, int(np.append(differs, True).argmax()))
        for is_rejected, (_, ids, stop_tokens) in enumerate(sides):
            yield Span(ids[:start], not is_rejected, False, starts_rejected=bool(is_rejected), example=place)
            mask = True if isinstance(pair.chosen, Completion) else np.ones(len(ids) - start, bool)
            yield Span(ids[start:], loss_mask=mask, stop_tokens=stop_tokens, example=place)

    def _read_chat(self, conversation: Conversation, place: str, note: Callable[[str], None]) -> Iterator[Span]:
        roles = {message["role"] for message in conversation.messages}
        if "assistant" in roles:
            ids, loss_mask, stop_tokens = self.chat.encode(conversation, note)
            yield Span(ids, True, loss_mask, stop_tokens=stop_tokens, example=place)
        elif unknown := roles - {"system", "developer", "user", "tool"}:
            raise ConfigError(f"no message has the role 'assistant'; if {min(unknown)!r} gives the replies, rename it")
        else:
            note("there is no reply, and so nothing to learn")

    def _with_special_tokens(self, spans: Iterable[Span], start_in_loss: bool = True) -> Iterator[Span]:
        """Puts the tokenizer's start and end tokens around a document's text, unless the text has them already."""
        ending = None
        for span in spans:
            if ending is None:
                has_first = span.content.lstrip().startswith(self._first_text)
                yield Span([] if has_first else self.tokenizer.first, True, start_in_loss)
            ending = (ending or "")[-256:] + span.content
            yield span
        eos = self.tokenizer.eos
        if ending is not None and eos is not None:
            end_text = self.tokenizer.special["eos_token"]
            if not (ending.endswith(end_text) or ending.rstrip().endswith(end_text)):
                yield Span([eos])

    def _tokenize(self, spans: Iterable[Span]) -> Iterator[Span]:
        """Replaces each span's text by token ids.

        The tokenizer spreads a batch over every core, without the GIL. Several batches are under way at once, so that
        the cores stay busy while this thread reads and writes, and while a batch waits for its longest text.
        """
        pending: collections.deque[Future[list[Span]]] = collections.deque()
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            for batch in _batched(spans):
                pending.append(pool.submit(self._encode, batch))
                if len(pending) == _BATCHES_AT_ONCE:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()

    def _encode(self, batch: list[Span]) -> list[Span]:
        texts = {index: span for index, span in enumerate(batch) if isinstance(span.content, str)}
        contexts = list({span.context for span in texts.values()})
        encoded = self.tokenizer.encode_all([*contexts, *(span.context + span.content for span in texts.values())])
        context_ids = dict(zip(contexts, encoded, strict=False))
        for (index, span), ids in zip(texts.items(), encoded[len(contexts) :], strict=True):
            if len(context := context_ids[span.context]):
                splits_cleanly = np.array_equal(ids[: len(context)], context)
                ids = ids[len(context) :] if splits_cleanly else self.tokenizer.encode_all([span.content])[0]
            batch[index] = Span(ids, *span[1:])
        return batch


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
    for text in blocks:
        for start in range(0, len(text), _SPAN_CHARACTERS):
            pending += text[start : start + _SPAN_CHARACTERS]
            if len(pending) >= 2 * _SPAN_CHARACTERS:
                matches = (boundary.match(pending, _SPAN_CHARACTERS) for boundary in _BOUNDARIES)
                cut = next((match.end() for match in matches if match), len(pending))
                yield Span(pending[:cut], context=context)
                pending, context = pending[cut:], pending[cut - 1]
    if context or pending.strip():
        yield Span(pending, context=context)
