"""Says how two configs differ."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zerojax.config.schema.model import PROJECTIONS

_RENAMED = ("model.lora.targets", list(PROJECTIONS), None)  # a run of format version 1 spells this default out


class Change(NamedTuple):
    key: str  # dotted, such as `optimizer.lr`
    before: Any
    after: Any

    def is_in(self, *sections: str) -> bool:
        """Whether the key is one of `sections`, or lies within one."""
        return any(f"{self.key}.".startswith(f"{section}.") for section in sections)

    def __str__(self) -> str:
        return f"{self.key} {self.before} -> {self.after}"


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> list[Change]:
    """The keys that both have with different values. A key that a later version added is not a change."""
    changes = []
    for key in after:
        if key in before and isinstance(before[key], Mapping) and isinstance(after[key], Mapping):
            changes += changed_keys(before[key], after[key], f"{prefix}{key}.")
        elif key in before and _differ(before[key], after[key]) and (prefix + key, before[key], after[key]) != _RENAMED:
            changes.append(Change(prefix + key, before[key], after[key]))
    return changes


def _differ(before: Any, after: Any) -> bool:
    """Sections within lists, as rules are, may have gained keys too. Such a key is a change only if it is set."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return any(map(_differ, before, after))
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        return any(before.get(key) != after.get(key) for key in before.keys() | after.keys())
    return bool(before != after)
