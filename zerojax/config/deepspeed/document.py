"""Merges a config's DeepSpeed sources into one document, and collects the native keys translated from it."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zerojax.errors import ConfigError, format_problems

Layer = tuple[str, Mapping[str, Any]]
"""One config source: the name that messages call it by, and its keys."""

UNSET = object()
"""A value that resets a key to its default, whatever earlier sources set it to."""

_DEFAULTS = -1  # the priority of DeepSpeed's defaults, which is below that of every source


class Document:
    """The merged DeepSpeed keys, addressed by dotted paths such as `fp16.enabled`.

    A source's priority is its index among all the sources. A translated key has the priority of the source that its
    value came from. A value of `"auto"` or null counts as absent, so it overrides no other source.

    The document tracks which keys have been read, so that the unread ones can be reported.
    """

    def __init__(self, layers: Sequence[Layer], priorities: Sequence[int]) -> None:
        """`priorities` lists the index of each layer that is in DeepSpeed's format."""
        self._layers = layers
        self._native = {
            k: v for priority, (_, layer) in enumerate(layers) if priority not in priorities for k, v in _flatten(layer)
        }
        self._values: dict[str, tuple[int, Any]] = {}
        self._unread: dict[str, None] = {}
        self.translated: dict[int, list[Layer]] = collections.defaultdict(list)  # native keys, by priority
        self.auto: list[str] = []
        self.known_keys: list[str] = []
        for priority in priorities:
            for key, value in _flatten(layers[priority][1]):
                if isinstance(value, str) and value.lower() == "auto":
                    self.auto.append(key)
                elif value is not None:
                    self._values[key], self._unread[key] = (priority, value), None

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.pop(key, None)
        self.known_keys.append(key)
        return self.peek(key) if key in self else default

    def peek(self, key: str) -> Any:
        return self._values[key][1]

    def first_present(self, *keys: str) -> str:
        """Returns the first of `keys` that is present, or the last if none is. All of them are marked as read."""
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
        """Looks up the value of `key` in `options`, ignoring letter case."""
        if (name := self.get(key)) is None:
            return default
        if found := [option for option in options if option.lower() == str(name).strip().lower()]:
            return options[found[0]]
        raise self.error(key, f"zerojax does not have {name!r}; use one of {', '.join(options)}")

    def native(self, key: str, default: Any = None) -> Any:
        """Returns the value of `key` in the sources that are not in DeepSpeed's format."""
        return self._native.get(key, default)

    def unread(self, prefix: str = "") -> list[str]:
        inside = prefix and f"{prefix}."
        return [key for key in self._unread if key.startswith(inside) or key == prefix]

    def set(self, key: str, native_key: str, value: Any) -> None:
        """If `key` is present, sets `native_key` to `value` with the priority of `key`."""
        if self.get(key) is not None:
            self.translated[self.priority(key)].append((f"{self.origin(key)} ({key})", {native_key: value}))

    def copy(self, key: str, native_key: str) -> None:
        self.set(key, native_key, self.get(key))

    def defaults(self, values: Mapping[str, Any]) -> None:
        self.translated[_DEFAULTS] += [("DeepSpeed's defaults", {key: value}) for key, value in values.items()]

    def priority(self, key: str) -> int:
        return self._values[key][0] if key in self else _DEFAULTS

    def origin(self, key: str) -> str:
        return self._layers[self.priority(key)][0]

    def error(self, key: str, message: str) -> ConfigError:
        return ConfigError(format_problems([f"{self.origin(key)}: {key}: {message}"]))


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
