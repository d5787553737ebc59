"""Finds the header of a CSV or TSV file, below any title or notes, and from it how the cells are separated."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zerojax.data.columns import Fields
from zerojax.errors import ConfigError

NO_SEPARATOR = "\0"  # which no text contains
_SEPARATORS = "\t,;|"
_SAMPLE_LINES = 100
_BLANK = re.compile(r'("?sep=.+)?[\s,;|]*')  # Excel takes a first line such as `sep=;` as a hint
_PROSE = re.compile(r"#.|.*:\s|(\S+\s+){3}\S")  # a comment, a label or a sentence, and so no column's name
_WORD = re.compile(r"([^\W\d][\w.-]*)?")
NUMBER = re.compile(r"\s*-?\d[\d.:/ -]*")


class Header(NamedTuple):
    line: int  # counted from 1
    source: str
    separator: str
    names: list[str]
    padding: int = 0  # spaces that follow each separator, and are not part of a cell
    has_notes: bool = False  # whether there is text above it

    @property
    def is_quoted(self) -> bool:
        return self.source.lstrip().startswith('"')

    def fits(self, cells: Sequence[str]) -> bool:
        """Whether a row has a cell for each column. Spreadsheets add empty cells after the last."""
        return len(cells) >= len(self.names) and not any(map(str.strip, cells[len(self.names) :]))


def find_header(lines: Iterable[str], fields: Fields, table: object) -> Header | None:
    """Returns the line that names the columns of a record, or else the likeliest header. A blank file has none."""
    numbered = itertools.dropwhile(lambda item: _BLANK.fullmatch(item[1]), enumerate(lines, start=1))
    sample = dict(itertools.islice(numbered, _SAMPLE_LINES))
    if not sample:
        return None
    splits = [_split(number, line, fields) for number, line in sample.items() if len(line) < 2**20]
    candidates = [header for header in splits if fields.has_form(header.names)]
    if not candidates:
        return max(splits[:10], key=lambda header: len(header.names), default=Header(1, "", NO_SEPARATOR, []))

    def rank(header: Header) -> int:
        """A title such as `Text`, or a note that lists the columns, gives way to a real header below it."""
        rows = _rows_below(header, sample, skip_spaces=True)
        if header is not candidates[0] and not (rows and all(map(header.fits, rows))):
            return -1
        if rows and not header.fits(rows[0]):
            return 0
        if len(header.names) == 1:
            return 3 if header.names[0] in fields.known else 1
        return 2 if any(map(_PROSE.match, header.names)) else 3

    header = max(candidates, key=rank)
    _check_is_no_row(header, sample, table)
    return header._replace(padding=_padding(header, sample), has_notes=header.line > min(sample))


def _split(number: int, line: str, fields: Fields) -> Header:
    """Only this line is looked at, since the prose below it is full of commas."""
    split = {mark: _cells(line, mark) for mark in _SEPARATORS}
    separator = max(split, key=lambda mark: (fields.has_form(split[mark]), len(split[mark])))
    names = split[separator]
    if len(names) == 1:
        separator = NO_SEPARATOR
    while names and not names[-1]:
        names.pop()
    return Header(number, line, separator, names)


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _rows_below(header: Header, sample: dict[int, str], *, skip_spaces: bool) -> list[list[str]]:
    below = (line for number, line in sample.items() if number > header.line)
    rows = list(csv.reader(below, delimiter=header.separator, skipinitialspace=skip_spaces))
    whole = rows[:-1] if len(sample) == _SAMPLE_LINES else rows
    return [cells for cells in whole if any(map(str.strip, cells))]


def _padding(header: Header, sample: dict[int, str]) -> int:
    """A space that only the rows have is text, as at the start of a completion."""
    unquoted = re.sub(r'"[^"]*"', "_", header.source).rstrip(header.separator + " \n")
    spaces = [len(cell) - len(cell.lstrip(" ")) for cell in unquoted.split(header.separator)[1:]]
    if not spaces or not all(spaces):
        return 0
    seconds = [cells[1] for cells in _rows_below(header, sample, skip_spaces=False) if cells[1:] and cells[1]]
    return max(spaces) if 2 * sum(cell.startswith(" ") for cell in seconds) >= len(seconds) else 0


def _check_is_no_row(header: Header, sample: dict[int, str], table: object) -> None:
    """Refuses what may be a row that has a word such as `text` in it, below a header with other names."""
    above: list[list[str]] = []
    for number in range(header.line - 1, min(sample) - 1, -1):
        cells = _cells(sample[number], header.separator)
        if not header.fits(cells) or not cells[len(header.names) - 1]:
            break
        above.append(cells)
    if len(header.names) == 1:  # where a title of one word looks like a header
        is_unclear = len(above) > 1 and all(map(_WORD.fullmatch, above[-1]))
    else:
        is_unclear = bool(above) and (all(map(_WORD.fullmatch, above[-1])) or any(map(NUMBER.fullmatch, header.names)))
    if is_unclear:
        first = header.line - len(above)
        raise ConfigError(
            f"{table}: either line {first} or line {header.line} may be the header; if it is line {first}, set "
            f"data.text_field to its column with the text, and otherwise leave a blank line above line {header.line}"
        )
