"""Reads the rows of a CSV or TSV file as records, one at a time. Every cell is text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from zerojax.data import files
from zerojax.data.columns import Fields
from zerojax.data.header import NO_SEPARATOR, NUMBER, Header, find_header
from zerojax.data.remote import DataFile
from zerojax.errors import ConfigError

_QUOTING = 'put double quotes around a cell that has a separator, a quote or a line break, and write its quotes as ""'
_CELL = re.compile(r'\t( *"(?:[^"]|"")*+"|[^"\t]*+)')
_WELL_QUOTED = re.compile(rf"(?:{_CELL.pattern})+\n?")


class _Row(NamedTuple):
    line: int
    source: list[str]  # its lines
    cells: list[str]
    error: str | None = None


def read_delimited(
    path: DataFile, fields: Fields, advance: Callable[[int], None], note: Callable[[str], None]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record, after its place in the file as a message would give it."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_LINE))
    header = find_header(files.read_lines(path, lambda _: None, or_windows=True), fields, path)
    if header is None:
        return
    columns = fields.match_columns(header.names, path)
    usable = [form for form in fields.forms if columns.keys() >= set(form)]
    if header.has_notes:
        note(f"line {header.line} is the header, and the text above it is not read")
    # Files with tabs or one column are often written without any quoting, so that their quotes are text.
    has_quoting = header.is_quoted or header.separator not in ("\t", NO_SEPARATOR) or _has_quoting(path, header)
    for row in _rows(files.read_lines(path, advance, or_windows=True), header, has_quoting):
        if row.error is None and (not any(map(str.strip, row.cells)) or _repeats_header(row, header)):
            continue
        if row.error or not header.fits(row.cells):
            cause = row.error or f"the header has {len(header.names)} cells, and this row has {len(row.cells)}"
            raise ConfigError(f"{path}, line {row.line}: not a valid row ({cause}); {_QUOTING}")
        if _may_be_several_rows(row, header):
            raise _unclear_quote(path, row)
        yield f"{path}, line {row.line}", _record({field: row.cells[i] for field, i in columns.items()}, usable)


def _rows(lines: Iterable[str], header: Header, has_quoting: bool) -> Iterator[_Row]:
    """Yields the rows below the header, including those that cannot be parsed."""
    source: list[str] = []
    # `skipinitialspace` would also take a cell's own spaces, so the first of those is hidden from it as NUL.
    space_in_cell = re.compile(rf'(?:^|(?<={re.escape(header.separator)} )) (?! *")')

    def body() -> Iterator[str]:
        for line in itertools.islice(lines, header.line, None):
            source.append(line)
            yield space_in_cell.sub("\0", line) if header.padding == 1 else line

    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    reader = csv.reader(
        body(), delimiter=header.separator, quoting=quoting, skipinitialspace=header.padding > 0, strict=True
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells, error = [cell.replace("\0", " ") for cell in next(reader)], None
        except StopIteration:
            return
        except csv.Error as cause:
            cells, error = [], str(cause)
        yield _Row(line, source.copy(), cells, error)
        source.clear()


def _has_quoting(path: DataFile, header: Header) -> bool:
    """Whether a file with tabs or one column follows CSV's rules for quotes. Refuses one that may or may not."""
    is_one_column = header.separator == NO_SEPARATOR
    is_csv = is_one_column and files.suffix(path) == ".csv"
    has_escapes = has_bare_quotes = is_unclosed = False  # what only a CSV writer gives, and what it never does
    needs_quotes = {'"', "\t"} | ({",", ";"} if is_csv else set()) | (set() if is_one_column else {"\n"})
    spanning = None
    needlessly_quoted: set[int] = set()
    unquoted: set[int] = set()
    for row in _rows(files.read_lines(path, lambda _: None, or_windows=True), header, has_quoting=True):
        if row.error == "unexpected end of data":
            is_unclosed = True
        elif row.error or not _WELL_QUOTED.fullmatch("\t" + "".join(row.source)):
            has_bare_quotes = True
        elif not _may_be_several_rows(row, header):
            as_written = _CELL.findall("\t" + "".join(row.source))
            for column, (written, text) in enumerate(zip(as_written, row.cells, strict=False)):
                if not written.lstrip().startswith('"'):
                    unquoted.update([column] if text else [])
                elif not needs_quotes.isdisjoint(text):
                    has_escapes = True
                elif re.fullmatch(r"[^\s,;]([^\n,;]*[^\s,;])?", text):
                    needlessly_quoted.add(column)
        if is_one_column and len(row.source) > 1 and not row.error:
            spanning = spanning or row
    if not is_csv:  # a writer that quotes without need does so in the whole column
        has_bare_quotes |= is_unclosed or bool(needlessly_quoted & unquoted)
    if spanning and (has_bare_quotes or not (is_csv or has_escapes)):
        raise _unclear_quote(path, spanning)
    return has_escapes or not has_bare_quotes


def _may_be_several_rows(row: _Row, header: Header) -> bool:
    """Whether each of its lines looks like a row, as when one cell starts with a quote and a later one ends with one.

    Prose is full of commas, so unless the separator is a tab, the lines must also have numbers in the same columns.
    """
    if len(row.source) == 1 or header.is_quoted or header.separator == NO_SEPARATOR:
        return False
    lines = [line.rstrip("\n").split(header.separator) for line in row.source if line.strip()]
    if not all(map(header.fits, lines)):
        return False
    has_numbers = any(all(map(NUMBER.fullmatch, cells)) for cells in zip(*lines, strict=False))
    return header.separator == "\t" or (has_numbers and not any('""' in line for line in row.source))


def _unclear_quote(path: DataFile, row: _Row) -> ConfigError:
    return ConfigError(
        f"{path}, line {row.line}: the quotes here and on line {row.line + len(row.source) - 1} may enclose one cell, "
        "or be text in separate rows; if it is one cell, put double quotes around the names in the header, and "
        f"otherwise {_QUOTING}"
    )


def _repeats_header(row: _Row, header: Header) -> bool:
    """As where several files were joined."""
    return len(header.names) > 1 and row.source[0].lstrip("\ufeff") == header.source


def _record(cells: dict[str, str], usable: list[tuple[str, ...]]) -> dict[str, Any]:
    """An empty cell is null, unless it belongs to the form of record that the row comes nearest to filling."""
    nearest = max(usable, key=lambda form: sum(bool(cells[field]) for field in form) / len(form))
    return {field: cell if cell or field in nearest else None for field, cell in cells.items()}
