"""Keeps a save from replacing the work of another run, and from leaving `load` to choose a stale step."""

import logging

from etils import epath

from zerojax.checkpoint import directory
from zerojax.checkpoint.lineage import are_in_line, is_same_run, lineage_of
from zerojax.checkpoint.manifest import WEIGHTS, Manifest, differences
from zerojax.checkpoint.retention import readable_manifest, readable_manifests
from zerojax.config.differences import changed_keys
from zerojax.errors import CheckpointError, format_list

_EXPERIMENT = ("seed", "optimizer", "schedule", "model")  # the sections of the config that tell two branches apart
_log = logging.getLogger("zerojax")


def possible_repeat(root: epath.Path, manifest: Manifest) -> Manifest | None:
    """The newest checkpoint, if it has the step and the settings of `manifest`, as when a script is run twice."""
    folders = directory.complete_folders(root)
    if max(folders, default=None) != manifest.step:
        return None
    other = readable_manifest(folders[manifest.step])
    return other if other and other.lineage and not _changed_sections(other, manifest) else None


def replaces_best(root: epath.Path, manifest: Manifest) -> bool:
    """Whether this very point of the run is already saved as the best."""
    folder = directory.complete_folders(root).get(manifest.step)
    other = folder and readable_manifest(folder)
    return bool(other and other.is_best and lineage_of(other, root) == manifest.lineage)


def check_target(root: epath.Path, manifest: Manifest) -> None:
    """Raises if the newest checkpoint, or one from this step on, is of another run or of another experiment."""
    folders = directory.complete_folders(root)
    fix = "choose another directory, or pass overwrite=True"
    rivals = {step: folder for step, folder in folders.items() if step >= min(manifest.step, max(folders))}
    saved = {step: other for step, folder in rivals.items() if (other := readable_manifest(folder))}
    if manifest.step in rivals.keys() - saved.keys():
        raise CheckpointError(f"{folders[manifest.step]} exists and is not a readable checkpoint; {fix}")
    if rivals and not saved:  # the newest is damaged, and an earlier one shows whose folder this is
        saved = dict(list(readable_manifests(root).items())[-1:])
    for step, other in reversed(saved.items()):
        lineage, changed = lineage_of(other, root), _changed_sections(other, manifest)
        is_own = is_same_run(lineage, manifest.lineage)
        if is_own and (step < manifest.step or not changed or are_in_line(lineage, manifest.lineage)):
            continue
        if changes := differences(other.arrays[WEIGHTS], manifest.arrays[WEIGHTS], WEIGHTS):
            raise CheckpointError(f"{root} holds checkpoints of another model ({'; '.join(changes)}); {fix}")
        whose = f"a run that differs in {format_list(changed)}" if changed else "another run"
        raise CheckpointError(
            f"{root} holds step {step} of {whose}; to continue that run, load it first, or else {fix}"
        )


def set_rivals_aside(folder: epath.Path, manifest: Manifest, overwrite: bool) -> None:
    """Marks as abandoned what `load` would prefer to the new checkpoint in `folder`, unless it continues that one.

    Another branch's save of the same step is set aside too, unless it may be overwritten.
    """
    root, names = folder.parent, []
    for step, _, name in directory.committed_folders(root):
        if step < manifest.step + overwrite or name == folder.name:
            continue
        other = readable_manifest(root / name)
        if other and not are_in_line(lineage_of(other, root), manifest.lineage):
            directory.abandon(root / name, f"Step {manifest.step} was saved after this one, and did not lead to it.")
            names.append(name)
    if names:
        _log.warning(
            "step %d begins another line of training, so the checkpoints %s in %s are marked as abandoned and can be "
            "deleted",
            *(manifest.step, format_list(names, 12), root),
        )


def _changed_sections(one: Manifest, other: Manifest) -> list[str]:
    changes = changed_keys(one.config, other.config)
    return [section for section in _EXPERIMENT if any(change.is_in(section) for change in changes)]
