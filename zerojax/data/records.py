"""Reads the records of a JSON Lines file or a JSON array, one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from zerojax.data import files
from zerojax.data.remote import DataFile
from zerojax.errors import ConfigError

_FORM = 'the file should hold one JSON object on each line, such as {"text": "..."}, or an array of such objects'
_SPACE = re.compile(r"(?:[\s\ufeff]+|(?:#|//)[^\n]*)*+")  # with comments, and the marks inside concatenated files
_SURROGATE = re.compile(r"(?i)\\ud[89a-f]")
_KINDS = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's own decoder would keep only the last value of a repeated key."""
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] is not item and value[key] != item:
                raise ValueError(f"the key {key[:40]!r} has two values")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def read_records(path: DataFile, advance: Callable[[int], None]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record, after its place in the file as a message would give it."""
    start = _Cursor(path, lambda _: None)
    is_lines = start.peek() != "[" and not start.starts_with("{\n")
    del start  # which closes the file
    for place, value, source in (_lines if is_lines else _values)(path, advance):
        if not isinstance(value, dict):
            raise ConfigError(f"{place}: it holds {_KINDS.get(type(value), 'a number')}; {_FORM}")
        try:
            check_characters(value, source)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        yield place, value


def first_keys(text: str) -> list[str]:
    """The keys of the JSON object that the start of a file begins with, if it does."""
    if not (opening := re.match(r'\s*(\[\s*)?(?=\{\s*")', text)):
        return []
    try:
        return list(json.JSONDecoder().raw_decode(text, opening.end())[0])
    except (ValueError, RecursionError):  # the object may go on beyond `text`
        return re.findall(r'"(\w+)"\s*:', text.partition("\n")[0])


def check_characters(value: Any, source: str) -> None:
    """Refuses a value that no tokenizer can take, given the JSON that it was parsed from."""
    try:
        if _SURROGATE.search(source):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ConfigError("it has half of a surrogate pair, which is no character; remove it") from None


def _lines(path: DataFile, advance: Callable[[int], None]) -> Iterator[tuple[str, Any, str]]:
    for number, line in enumerate(files.read_lines(path, advance), start=1):
        line = line.lstrip("\ufeff").strip()
        if line and not line.startswith(("#", "//")):
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(path, number, getattr(error, "msg", error)) from None
            yield f"{path}, line {number}", value, line


def _values(path: DataFile, advance: Callable[[int], None]) -> Iterator[tuple[str, Any, str]]:
    """Yields the objects of a file in which they may span lines, and may be the items of arrays."""
    cursor, count = _Cursor(path, advance), 0
    while cursor.peek():
        in_array = cursor.take("[")
        while not (in_array and cursor.take("]")):
            count += 1
            cursor.peek()
            yield f"{path}, line {cursor.line}, record {count}", *cursor.value()
            if not in_array:
                break
            if not cursor.take(",") and cursor.peek() != "]":
                raise _invalid(
                    path, cursor.line, "Expecting ',' or ']'" if cursor.peek() else "the array is not closed"
                )


def _invalid(path: DataFile, line: int, cause: object) -> ConfigError:
    return ConfigError(f"{path}, line {line}: not valid JSON ({cause}); {_FORM}")


class _Cursor:
    """A position in a file of JSON, which holds little more than one value in memory."""

    def __init__(self, path: DataFile, advance: Callable[[int], None]) -> None:
        self._path, self._blocks = path, files.read_blocks(path, advance)
        self._text, self._position, self.line = "", 0, 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            if space.end() + 2 < len(self._text) or not self._read_more():
                self._move_to(space.end())
                return self._text[self._position : self._position + 1]

    def starts_with(self, text: str) -> bool:
        return self._text.startswith(text, self._position)

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def value(self) -> tuple[Any, str]:
        """Returns the next value, and its source."""
        while True:
            try:
                value, stop = _DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                position, cause = getattr(error, "pos", self._position), getattr(error, "msg", str(error))
                may_be_cut = position > len(self._text) - 16 or cause.startswith("Unterminated string")
                if not (may_be_cut and self._read_more()):
                    self._move_to(position)
                    raise _invalid(self._path, self.line, cause) from None
            else:
                source = self._text[self._position : stop]
                self._move_to(stop)
                return value, source

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is parsed only a few times."""
        unread, added, size = self._text[self._position :], [], 0
        if len(unread) > files.LONGEST_LINE:
            raise ConfigError(
                f"{self._path}, line {self.line}: longer than {files.LONGEST_LINE:,} characters; split the record"
            )
        while size <= len(unread) and (block := next(self._blocks, "")):
            added.append(block)
            size += len(block)
        if added:
            self._text, self._position = "".join([unread, *added]), 0
        return bool(added)
