"""Decides which checkpoints to remove, sparing the best and those that a diverged run would have to go back to."""

import contextlib
from collections.abc import Mapping

import numpy as np
from etils import epath

from zerojax.checkpoint import directory
from zerojax.checkpoint import manifest as manifests
from zerojax.checkpoint.lineage import led_to, lineage_of
from zerojax.checkpoint.manifest import Manifest
from zerojax.errors import CheckpointError

_HUGE = 1024  # for a weight. A model that works with larger ones costs at most one more checkpoint

Trials = Mapping[int, bool]
"""For each step whose weights were tried on a batch, whether they gave a finite loss and gradient."""


def prune(root: epath.Path, newest: Manifest, keep: int | None, trials: Trials, *, overwrite: bool) -> None:
    """Removes the replaced and the surplus checkpoints among those that led to `newest`, which has just been saved.

    Args:
        overwrite: whether the checkpoints of other runs up to its step may go too.
    """
    current, saved = directory.complete_folders(root), {}
    for step, _, name in directory.committed_folders(root):
        is_replaced = name != current[step].name
        if step > newest.step or not (keep or is_replaced):
            continue
        manifest = readable_manifest(root / name)
        if manifest and (overwrite or led_to(lineage_of(manifest, root), newest.lineage)):
            if is_replaced:
                directory.discard(root / name)
            else:
                saved[step] = manifest
    if keep and saved:
        for step in sorted(saved.keys() - steps_to_keep(saved, keep, trials)):
            directory.discard(current[step])


def steps_to_keep(saved: Mapping[int, Manifest], keep: int, trials: Trials) -> set[int]:
    """The newest `keep`, the best, and one with working weights if none of those is known to have them."""
    newest, uncounted = saved[max(saved)], {step for step in saved if saved[step].is_interim}
    spared = set(before_skips(saved, newest.step, newest.updates))
    if spared and len(saved) > keep:
        # Saves during skipped steps all hold the same weights, so each replaces the last and not an older one.
        uncounted |= {step for step in saved if saved[step].updates == newest.updates} - {newest.step} - spared
    counted = [step for step in saved if step not in uncounted]
    kept = {*counted[-keep:], *spared, newest.step, *best_by_data(saved).values()}
    # The update that ruins the weights is itself applied. Only a trial, or another update, shows that they work.
    working = [step for step in saved if trials.get(step, saved[step].updates < newest.updates)]
    moderate = [step for step in saved if not saved[step].has_blown_up]
    for choice in ([step for step in working if step in moderate] or moderate, working):
        if choice and kept.isdisjoint(choice):
            kept.add(choice[-1])
    return kept


def has_blown_up(weights: np.ndarray) -> bool:
    """A normalised model can go on giving finite losses and gradients from weights that are far beyond repair."""
    values = np.abs(weights) if np.iscomplexobj(weights) else weights
    return not (values.min() >= -_HUGE and values.max() <= _HUGE)


def best_step(checkpoints: directory.PathLike) -> int | None:
    """The step of the newest checkpoint that was saved with `best=True`, as the trainer saves its best, or None."""
    return max(best_by_data(readable_manifests(checkpoints)).values(), default=None)


def best_by_data(saved: Mapping[int, Manifest]) -> dict[str, int]:
    """The best step for each fingerprint of held-out data, since losses on different data cannot be compared."""
    return {str(manifest.held_out.get("data")): step for step, manifest in saved.items() if manifest.is_best}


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


def readable_manifests(checkpoints: directory.PathLike) -> dict[int, Manifest]:
    with directory.as_checkpoint_error(f"cannot list {checkpoints}"):
        folders = directory.complete_folders(directory.resolve(checkpoints))
    return {step: manifest for step, folder in folders.items() if (manifest := readable_manifest(folder))}


def readable_manifest(folder: epath.Path) -> Manifest | None:
    with contextlib.suppress(CheckpointError, OSError):
        return manifests.parse((folder / directory.MANIFEST).read_bytes(), folder)
    return None
