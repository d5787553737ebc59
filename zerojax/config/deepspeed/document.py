"""All of a config's DeepSpeed sources as one document, and the native keys that are made from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zerojax.errors import ConfigError

Layer = tuple[str, Mapping[str, Any]]
"""A source's name for messages, and its keys."""

UNSET = object()
"""As a value, takes back what earlier sources gave the key."""

_DEFAULTS = -1  # the rank below every source's


class Document:
    """Keys have dots. A native key takes the rank of the source that its value came from.

    A value of `"auto"` or null counts as absent, and lets another source's show through.
    """

    def __init__(self, layers: Sequence[Layer], ranks: Sequence[int]) -> None:
        """The `layers` at `ranks` are in the dialect."""
        self._layers = layers
        self._native = {k: v for rank, (_, layer) in enumerate(layers) if rank not in ranks for k, v in _flat(layer)}
        self._values: dict[str, tuple[int, Any]] = {}
        self._unread: dict[str, None] = {}
        self._made: list[tuple[int, str, str, Any]] = []
        self.auto: list[str] = []
        self.asked: list[str] = []
        for rank in ranks:
            for key, value in _flat(layers[rank][1]):
                if isinstance(value, str) and value.lower() == "auto":
                    self.auto.append(key)
                elif value is not None:
                    self._values[key], self._unread[key] = (rank, value), None

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.pop(key, None)
        self.asked.append(key)
        return self.peek(key) if key in self else default

    def peek(self, key: str) -> Any:
        return self._values[key][1]

    def first(self, *keys: str) -> str:
        """The first of `keys` that is written, else the last. The others count as read."""
        for key in keys:
            self.get(key)
        return next((key for key in keys if key in self), keys[-1])

    def number(self, key: str, default: Any = None) -> Any:
        return default if self.get(key) is None else self.as_number(key, self.peek(key))

    def as_number(self, key: str, value: Any) -> float:
        try:
            if not isinstance(value, bool) and math.isfinite(float(value)):
                return float(value)
        except (TypeError, ValueError):
            pass
        raise self.error(key, f"should be a number; got {value!r}")

    def flag(self, key: str) -> bool | None:
        value = self.get(key)
        if value is not None and str(value).lower() not in ("true", "false", "0", "1"):
            raise self.error(key, f"should be true or false; got {value!r}")
        return None if value is None else str(value).lower() in ("true", "1")

    def choice(self, key: str, options: Mapping[str, Any], default: Any = None) -> Any:
        """What `options` gives for the name at `key`, in any letter case."""
        if (name := self.get(key)) is None:
            return default
        if found := [option for option in options if option.lower() == str(name).strip().lower()]:
            return options[found[0]]
        raise self.error(key, f"zerojax does not have {name!r}; use one of {', '.join(options)}")

    def native(self, key: str, default: Any = None) -> Any:
        """What the other sources give a native key."""
        return self._native.get(key, default)

    def unread(self, prefix: str = "") -> list[str]:
        return [key for key in self._unread if not prefix or f"{key}.".startswith(f"{prefix}.")]

    def set(self, key: str, native_key: str, value: Any) -> None:
        """Gives `native_key` a value at the rank of `key`, if that is written."""
        if self.get(key) is not None:
            self._made.append((self._values[key][0], f"{self.origin(key)} ({key})", native_key, value))

    def copy(self, key: str, native_key: str) -> None:
        self.set(key, native_key, self.get(key))

    def defaults(self, values: Mapping[str, Any]) -> None:
        self._made += [(_DEFAULTS, "DeepSpeed's defaults", key, value) for key, value in values.items()]

    def rank(self, key: str) -> int:
        return self._values[key][0] if key in self else _DEFAULTS

    def origin(self, key: str) -> str:
        return self._layers[self.rank(key)][0]

    def error(self, key: str, message: str) -> ConfigError:
        return ConfigError(f"{self.origin(key)}: {key}: {message}")

    def layers_at(self, rank: int) -> list[Layer]:
        return [(origin, {key: value}) for own, origin, key, value in self._made if own == rank]


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
