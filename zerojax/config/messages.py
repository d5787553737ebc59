"""Rewrites Pydantic's validation errors to name the source, the key and the fix."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import ErrorDetails

from zerojax.config.schema import Config
from zerojax.config.schema.fields import all_keys
from zerojax.errors import close_match

_MESSAGES = {
    "missing": "is missing",
    "model_type": "should be a section of keys and values",
    "tuple_type": "should be a list, such as [a, b]",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
}


def explain(error: ErrorDetails, layers: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Describes `error` in one line, naming the last of the `(origin, mapping)` layers that set its key."""
    keys = [key for key in error["loc"] if str(key).strip()]  # the tags of unions are blank
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
    value = error["input"]
    if error["type"] == "extra_forbidden":
        message = f"unknown key '{name}'; {_hint(keys)}"
    else:
        cause = _MESSAGES.get(error["type"]) or error["msg"].removeprefix("Input ")
        message = f"{name}: {cause.removeprefix('Value error, ')}"
        if isinstance(value, Mapping):
            if error["type"] == "value_error":  # it concerns a whole section, which may have several sources
                return message
        else:
            message += f"; got {value!r}"
    origins = [origin for origin, layer in layers if _has_key(layer, keys)]
    return f"{origins[-1]}: {message}" if origins else message


def _has_key(node: Any, keys: Sequence[str | int]) -> bool:
    if not keys or not isinstance(node, Mapping):
        return True
    return keys[0] in node and _has_key(node[keys[0]], keys[1:])


def _hint(keys: Sequence[str | int]) -> str:
    """The key that was likely meant, or else the keys that there are."""
    *parents, word = (key for key in keys if isinstance(key, str))
    known = [key for key, _ in all_keys(Config)]
    siblings = {key[-1]: key for key in known if list(key[:-1]) == parents}
    best = close_match(word, siblings)
    # A real key in the wrong section, or with _ for its dot, is likelier than a loose likeness in this section.
    elsewhere = [key for key in known if word in (key[-1], "_".join(key))]
    if elsewhere and not (best and best.startswith(word.removesuffix("s"))):
        return f"did you mean '{'.'.join(elsewhere[0])}'?"
    if best:
        return f"did you mean '{'.'.join(siblings[best])}'?"
    return f"the keys of {'.'.join(parents) or 'a config'} are {', '.join(siblings)}"
