"""The identity of a run, which tells its own checkpoints and exports from those of others.

A *session* is the training that one engine does from its start, or from a load. It has a random id. A *lineage* lists
the sessions that led to a state, each with the last step that it contributed. The first id names the run.
"""

import hashlib
import os

from etils import epath

from zerojax.checkpoint.manifest import Lineage, Manifest
from zerojax.files.paths import is_remote

_DERIVED = "folder-"


def lineage_of(manifest: Manifest, root: epath.Path) -> Lineage:
    """Format version 1 has none, so its checkpoints in one folder `root` count as one session."""
    if manifest.lineage:
        return manifest.lineage
    place = str(root) if is_remote(root) else os.path.realpath(root)
    return ((_DERIVED + hashlib.sha256(os.fsencode(place)).hexdigest()[:16], manifest.step),)


def began_in_version_1(lineage: Lineage) -> bool:
    return lineage[0][0].startswith(_DERIVED)


def continued(past: Lineage, session: str, step: int) -> Lineage:
    """The lineage at `step`, for a state that `session` has trained since `past`."""
    if past and past[-1][1] == step:
        return past
    return (*(entry for entry in past if entry[0] != session), (session, step))


def is_same_run(one: Lineage, other: Lineage) -> bool:
    return one[0][0] == other[0][0]


def led_to(earlier: Lineage, later: Lineage) -> bool:
    """Whether training passed through the state `earlier` to reach `later`, or they are the same."""
    session, step = earlier[-1]
    return dict(later).get(session, -1) >= step


def are_in_line(one: Lineage, other: Lineage) -> bool:
    return led_to(one, other) or led_to(other, one)
