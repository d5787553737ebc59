"""Matches the columns of a table to the fields of a record."""

from collections.abc import Sequence

from zerojax.data import conversations
from zerojax.errors import ConfigError, format_list


def forms(text_field: str) -> list[tuple[str, ...]]:
    """Each set of fields that is enough for a record."""
    return [(text_field,), *(conversations.FORMS if text_field == "text" else ())]


def has_text(names: Sequence[str], text_field: str) -> bool:
    folded = set(map(_folded, names))
    return any(folded.issuperset(map(_folded, form)) for form in forms(text_field))


def match_columns(names: Sequence[str], text_field: str, table: object) -> dict[str, int]:
    """Returns the column of each field that is read. Its name may be in any case, and an exact match comes first."""
    if not has_text(names, text_field):
        others = ", nor those of a chat or of a prompt and its completion" * (text_field == "text")
        raise ConfigError(
            f"{table} has no column '{text_field}'{others}; its columns are "
            f"{format_list((repr(name[:40]) for name in names), 30) or 'none'}; set data.text_field to the one with "
            "the text"
        )
    fields = [field for form in forms(text_field) for field in form]
    columns = {}
    for field in dict.fromkeys([*fields, *(conversations.OPTIONAL_FIELDS if text_field == "text" else ())]):
        found = [index for index, name in enumerate(names) if name == field]
        found = found or [index for index, name in enumerate(names) if _folded(name) == _folded(field)]
        if len(found) > 1:
            listed = format_list(repr(names[index]) for index in found)
            raise ConfigError(f"{table} has several columns for '{field}': {listed}; rename all but one")
        if found:
            columns[field] = found[0]
    return columns


def _folded(name: str) -> str:
    return name.strip().casefold()
