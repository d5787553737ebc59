"""Says how two configs differ."""

from collections.abc import Mapping
from typing import Any


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> list[str]:
    """`"a.b 1 -> 2"` for each key that both have with different values. A key that a later version added is none."""
    changes = []
    for key in after:
        if key in before and isinstance(before[key], Mapping) and isinstance(after[key], Mapping):
            changes += changed_keys(before[key], after[key], f"{prefix}{key}.")
        elif key in before and before[key] != after[key]:
            changes.append(f"{prefix}{key} {before[key]} -> {after[key]}")
    return changes
