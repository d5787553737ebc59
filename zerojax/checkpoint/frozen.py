"""The frozen weights, which are written once, into a folder that the checkpoints beside it share."""

import logging
import re
import uuid

from etils import epath

from zerojax.checkpoint import directory
from zerojax.checkpoint.manifest import FROZEN_FOLDER, FrozenRecord
from zerojax.checkpoint.retention import readable_manifest

_log = logging.getLogger("zerojax")


def new_name() -> str:
    return f"frozen-{uuid.uuid4().hex[:16]}"


def is_whole(root: epath.Path, record: FrozenRecord) -> bool:
    return directory.first_fault(root / record.folder, record.files) is None


def remove_unused(root: epath.Path) -> None:
    """Any folder with a manifest counts as a user, even an abandoned, a renamed or a damaged one."""
    names = directory.list_names(root)
    if not (unused := {name for name in names if re.fullmatch(FROZEN_FOLDER, name)}):
        return
    for folder in (root / name for name in names - unused if (root / name / directory.MANIFEST).exists()):
        if (manifest := readable_manifest(folder)) is None:
            return
        unused -= {manifest.frozen.folder} if manifest.frozen else set()
    for name in unused:
        try:
            (root / name).rmtree()
        except Exception as error:  # which harms no checkpoint
            _log.warning("could not remove %s: %s", root / name, error)
