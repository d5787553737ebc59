"""Matches the columns of a table, or the keys of a JSON object, to the fields of a record."""

import functools
from collections.abc import Sequence
from typing import Any

from zerojax.data import conversations
from zerojax.errors import ConfigError, format_list


class Fields:
    """The fields that are read, given `data.text_field` and `data.ignore_fields`. Names match in any letter case.

    Attributes:
        forms: each set of fields that is enough for a record.
        known: the fields that may be part of a record.
    """

    def __init__(self, text: str = "text", ignored: Sequence[str] = ()) -> None:
        self.text, self.ignored = text, frozenset(map(_folded, ignored))
        forms = [(text,), *(conversations.FORMS if text == "text" else ())]
        self.forms = [form for form in forms if self.ignored.isdisjoint(map(_folded, form))]
        optional = conversations.FIELDS if text == "text" else ()
        self.known = [field for field in dict.fromkeys([text, *optional]) if _folded(field) not in self.ignored]
        self._match = functools.lru_cache(1024)(self._match_names)

    def has_form(self, names: Sequence[str]) -> bool:
        folded = set(map(_folded, names))
        return any(folded.issuperset(map(_folded, form)) for form in self.forms)

    def match_columns(self, names: Sequence[str], table: object) -> dict[str, int]:
        """Returns the column of each field. Without a `data.text_field`, the other columns keep their own names."""
        if not self.has_form(names):
            others = ", nor those of a chat or of a prompt and its completion" if self.text == "text" else ""
            raise ConfigError(
                f"{table} has no column '{self.text}'{others}; its columns are "
                f"{format_list((repr(name[:40]) for name in names), 30) or 'none'}; set data.text_field to the one "
                "with the text"
            )
        try:
            columns = self._match(tuple(names))
        except ConfigError as error:
            raise ConfigError(f"{table}: {error}") from None
        return columns if self.text == "text" else {self.text: columns[self.text]}

    def select(self, record: dict[str, Any]) -> dict[str, Any]:
        """Returns the record without its ignored fields, and with the usual spelling of the known ones."""
        values = list(record.values())
        return {field: values[index] for field, index in self._match(tuple(record)).items()}

    def _match_names(self, names: tuple[str, ...]) -> dict[str, int]:
        """An exact match comes first."""
        folded, columns = list(map(_folded, names)), {}
        for field in self.known:
            found = [index for index, name in enumerate(names) if name == field]
            found = found or [index for index, name in enumerate(folded) if name == _folded(field)]
            if len(found) > 1:
                listed = format_list(repr(names[index]) for index in found)
                raise ConfigError(f"it has several columns for '{field}': {listed}; rename all but one")
            if found:
                columns[field] = found[0]
        taken = set(columns.values())
        return columns | {name: i for i, name in enumerate(names) if i not in taken and folded[i] not in self.ignored}


def _folded(name: str) -> str:
    return name.strip().casefold()
