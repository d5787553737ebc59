"""Reads the rows of a CSV or TSV file as records, one at a time. Every cell is text."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from zerojax.data import files
from zerojax.data.columns import forms, has_text, match_columns
from zerojax.data.remote import DataFile
from zerojax.decoding import WINDOWS
from zerojax.errors import ConfigError

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\0"  # which no text contains
_QUOTING = 'put double quotes around a cell that has a separator, a quote or a line break, and write its quotes as ""'


def read_delimited(
    path: DataFile, text_field: str, advance: Callable[[int], None], note: Callable[[str], None]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record, after its place in the file as a message would give it."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_LINE))
    encoding = files.encoding_of(path, or_windows=True)
    if encoding == WINDOWS:
        note(f"the text is not Unicode, and is read as {WINDOWS}; if it is in another encoding, save it as UTF-8")

    def lines(advance: Callable[[int], None] = lambda _: None) -> Iterator[str]:
        return files.read_lines(path, advance, encoding)

    # Excel takes a first line such as `sep=;` as a hint.
    preamble, header = next(((n, s) for n, s in enumerate(lines()) if not re.fullmatch(r"(sep=.)?\s*", s)), (0, ""))
    if not header:
        return
    separator, names = _split_header(header, text_field)
    columns = match_columns(names, text_field, path)
    quoting: Any = csv.QUOTE_MINIMAL
    usable = [form for form in forms(text_field) if columns.keys() >= set(form)]
    # Such files are often written without any quoting, so that a quote which starts a cell is part of its text.
    if separator in ("\t", _NO_SEPARATOR) and not header.startswith('"') and not _is_quoted(lines(), separator):
        note("the quotes do not follow CSV's rules, so they are read as text, and each line is one row")
        quoting = csv.QUOTE_NONE
    body = itertools.islice(lines(advance), preamble + 1, None)
    rows, line = csv.reader(body, delimiter=separator, quoting=quoting, strict=True), preamble + 2
    try:
        for cells in rows:
            if any(map(str.strip, cells)):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise csv.Error(f"the header has {len(names)} cells, and this row has {len(cells)}")
                yield f"{path}, line {line}", _record({field: cells[i] for field, i in columns.items()}, usable)
            line = preamble + 2 + rows.line_num
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: not a valid row ({error}); {_QUOTING}") from None


def _split_header(header: str, text_field: str) -> tuple[str, list[str]]:
    """Returns the separator and the columns' names. Only the header is looked at, since prose is full of commas."""
    split = {mark: next(csv.reader([header], delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS}
    separator = max(split, key=lambda mark: (has_text(split[mark], text_field), len(split[mark])))
    return separator if len(split[separator]) > 1 else _NO_SEPARATOR, split[separator]


def _is_quoted(lines: Iterator[str], separator: str) -> bool:
    try:
        collections.deque(csv.reader(lines, delimiter=separator, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _record(cells: dict[str, str], usable: list[tuple[str, ...]]) -> dict[str, Any]:
    """An empty cell is null, unless it belongs to the form of record that the row comes nearest to filling."""
    nearest = max(usable, key=lambda form: sum(bool(cells[field]) for field in form) / len(form))
    return {field: cell if cell or field in nearest else None for field, cell in cells.items()}
