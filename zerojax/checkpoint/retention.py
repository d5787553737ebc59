"""Decides which checkpoints to remove, sparing the best and those that a diverged run would have to go back to."""

import contextlib
from collections.abc import Mapping

from etils import epath

from zerojax.checkpoint import directory
from zerojax.checkpoint import manifest as manifests
from zerojax.checkpoint.manifest import Manifest
from zerojax.errors import CheckpointError


def prune(root: epath.Path, step: int, keep: int | None) -> None:
    """Removes overwritten checkpoints, and all but the newest `keep` of the steps up to and including `step`."""
    current = directory.complete_folders(root)
    so_far = {other: folder for other, folder in current.items() if other <= step}
    saved = readable_manifests(so_far) if keep else {}
    old: set[int] = set()
    if keep and saved:
        newest, uncounted = saved[max(saved)], {other for other in saved if saved[other].is_interim}
        spared = set(before_skips(saved, newest.step, newest.updates))
        if spared and len(so_far) > keep:
            # Saves during skipped steps all hold the same weights, so each replaces the last and not an older one.
            uncounted |= {other for other in saved if saved[other].updates == newest.updates} - {newest.step} - spared
        counted = [other for other in so_far if other not in uncounted]
        old = so_far.keys() - {*counted[-keep:], *spared, newest.step, best_of(saved)}
    for other, _, name in directory.committed_folders(root):
        if (other in old or name != current[other].name) and readable_manifests({other: root / name}):
            directory.discard(root / name)


def best_step(checkpoints: directory.PathLike) -> int | None:
    """The step of the newest checkpoint that was saved with `best=True`, as the trainer saves its best, or None."""
    with directory.as_checkpoint_error(f"cannot list {checkpoints}"):
        return best_of(readable_manifests(directory.complete_folders(directory.resolve(checkpoints))))


def best_of(saved: Mapping[int, Manifest]) -> int | None:
    return max((step for step, manifest in saved.items() if manifest.is_best), default=None)


def before_skips(saved: Mapping[int, Manifest], step: int, updates: int) -> list[int]:
    """The checkpoints to go back to, oldest first, for a run that has applied `updates` in `step` steps.

    The update that ruins the weights is itself applied, and only the steps after it are skipped. So there can be
    two: the last one whose weights went on to give an update, and one that was saved after the last update but
    before the skips. There are none if no step has been skipped since.
    """
    proven = max((other for other, manifest in saved.items() if manifest.updates < updates), default=0)
    skips = proven - saved[proven].updates if proven in saved else 0
    if step - updates <= skips:
        return []
    unproven = [other for other, manifest in saved.items() if other > proven and other - manifest.updates == skips]
    return [proven] * (proven in saved) + unproven


def readable_manifests(folders: Mapping[int, epath.Path]) -> dict[int, Manifest]:
    found = {}
    for step, folder in folders.items():
        with contextlib.suppress(CheckpointError, OSError):
            found[step] = manifests.parse((folder / directory.MANIFEST).read_bytes(), folder)
    return found
