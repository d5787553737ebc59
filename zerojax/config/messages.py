"""Pydantic's complaints, rewritten to name the source, the key and the fix."""

import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import ErrorDetails

from zerojax.config.schema import Config, Section
from zerojax.errors import nearest

_PLAIN_WORDS = {
    "missing": "is missing",
    "model_type": "should be a section of keys and values",
    "tuple_type": "should be a list, such as [a, b]",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
}


def explain(error: ErrorDetails, layers: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """One line for `error`, found in the merge of the `(origin, mapping)` layers."""
    keys = [key for key in error["loc"] if str(key).strip()]  # the tags of unions are blank
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
    value = error["input"]
    if error["type"] == "extra_forbidden":
        message = f"unknown key '{name}'; did you mean '{_nearest_key(keys)}'?"
    else:
        cause = _PLAIN_WORDS.get(error["type"]) or error["msg"].removeprefix("Input ")
        message = f"{name}: {cause.removeprefix('Value error, ')}"
        if isinstance(value, Mapping):
            if error["type"] == "value_error":  # about a whole section, which several sources may have set
                return message
        else:
            message += f"; got {value!r}"
    origins = [origin for origin, layer in layers if _has(layer, keys)]
    return f"{origins[-1]}: {message}" if origins else message


def _has(node: Any, keys: Sequence[str | int]) -> bool:
    if not keys or not isinstance(node, Mapping):
        return True
    return keys[0] in node and _has(node[keys[0]], keys[1:])


def _nearest_key(keys: Sequence[str | int]) -> str:
    *parents, word = (key for key in keys if isinstance(key, str))
    known = list(_known_keys(Config))
    siblings = {key[-1]: key for key in known if list(key[:-1]) == parents}
    best = nearest(word.lower(), siblings)[0]
    # A real key in the wrong section is likelier than a wild misspelling of one in this section.
    elsewhere = [key for key in known if key[-1] == word]
    is_typo = best.startswith(word) or word.startswith(best)
    return ".".join(elsewhere[0] if elsewhere and not is_typo else siblings[best])


def _known_keys(annotation: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            key = field.alias or name
            yield (key,)
            yield from ((key, *inner) for inner in _known_keys(field.annotation))
    for argument in typing.get_args(annotation):
        yield from _known_keys(argument)
