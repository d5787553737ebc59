"""Gives a checkpoint's arrays the names that they have in the model that loads them."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from zerojax.checkpoint.arrays import MODEL_STATE
from zerojax.checkpoint.manifest import STATE, WEIGHTS, Manifest
from zerojax.errors import CheckpointError, format_list, nearest

Key = tuple[str, str]
"""An array's item and name."""


class Selection(NamedTuple):
    """What a load takes of a checkpoint. `Engine.load` describes the first three."""

    weights_only: bool
    strict: bool
    rename: Mapping[str, str]
    former_parameters: frozenset[str]  # what an older checkpoint has as weights, and is now state or no array at all

    def check(self) -> None:
        pairs = self.rename.items() if isinstance(self.rename, Mapping) else [(None, None)]
        if not all(isinstance(prefix, str) for pair in pairs for prefix in pair):
            raise CheckpointError(f"rename should map prefixes of paths, as in {{'old/': 'new/'}}; got {self.rename!r}")
        if (self.rename or not self.strict) and not self.weights_only:
            raise CheckpointError("rename and strict=False load weights without a run's state; pass weights_only=True")


def saved_keys(manifest: Manifest, wanted: Collection[Key], selection: Selection) -> tuple[dict[Key, Key], list[str]]:
    """For each array under the model's name for it, where it is saved. Also gives a note on what is passed over."""
    keys: dict[Key, Key] = {}
    settings, used = [], set()
    for item, name in ((each, saved) for each in (WEIGHTS, STATE) for saved in manifest.arrays[each]):
        prefix, new_name = _renamed(item, name, selection.rename)
        key = (item, new_name)
        used.add(prefix)
        if item == WEIGHTS and new_name in selection.former_parameters:
            key = (STATE, MODEL_STATE + new_name)
            if key not in wanted:
                settings.append(new_name)
                continue
        if key in keys:
            raise CheckpointError(f"rename gives both {keys[key][1]} and {name} the path {new_name}; rename one apart")
        keys[key] = (item, name)
    for prefix in selection.rename.keys() - used:
        example = nearest(prefix, manifest.arrays[WEIGHTS])[0]
        raise CheckpointError(f"rename has '{prefix}', and no saved path is left that starts so; one path is {example}")
    note = f"settings that were saved as weights keep the model's own values: {format_list(settings, 12)}"
    return keys, [note] if settings else []


def _renamed(item: str, name: str, rename: Mapping[str, str]) -> tuple[str | None, str]:
    """The longest prefix that applies, and the new name. In Linen's statistics, a path follows `batch_stats/`."""
    head = re.match(f"{MODEL_STATE}(batch_stats/)?" if item == STATE else "", name)
    for old in sorted(rename, key=len, reverse=True):
        if head and name.startswith(old, head.end()):
            return old, head[0] + rename[old] + name[head.end() + len(old) :]
    return None, name
