"""Decides the program that a checkpoint, or a file of adapters, is loaded into, and loads a checkpoint."""

import dataclasses
import functools
from collections.abc import Mapping

import jax

from zerojax.checkpoint import restore
from zerojax.checkpoint.adapters_file import SavedAdapters
from zerojax.checkpoint.forms import saved_adapters
from zerojax.checkpoint.names import Selection
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.checkpoint.roles import saved_roles
from zerojax.engine.program import Program
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State
from zerojax.errors import CheckpointError, format_list
from zerojax.params.additions import Adapter


def load_checkpoint(
    reader: CheckpointReader, old: Program, state: State, selection: Selection
) -> tuple[Program, State]:
    """The arrays of `state` are deleted, unless this raises."""
    manifest, spec, adapters = reader.manifest, old.spec, saved_adapters(reader.manifest)
    lora, saved_lora = spec.targets.lora, manifest.config.get("model", {}).get("lora") or {}
    if lora and (others := [x for x in adapters.values() if x.rank == lora.rank and x.scale != lora.scale]):
        raise CheckpointError(
            f"the adapters in {reader.folder} have the scale {others[0].scale:g}, and this engine's have "
            f"{lora.scale:g}; give it the model.lora.alpha and rank_stabilised that they were trained with"
        )
    if lora and manifest.roles is not None and list(saved_lora.get("targets") or ()) == list(lora.targets or ()):
        spec = _with_saved_matrices(spec, adapters)
    if not selection.weights_only:
        # A run keeps the groups of its first step. Until it has taken one, the loss decides them.
        found = old.findings.roles if old.findings else None
        spec = spec.with_roles(saved_roles(manifest, spec.parameters) if manifest.step else found)
    program = old if (spec.updates, spec.additions) == (old.spec.updates, old.spec.additions) else old.with_spec(spec)
    # A model's own weights go into an engine with LoRA as they are, and leave it its adapters.
    kept = spec.additions.origins if selection.weights_only and not adapters else {}
    records = [array for array in jax.tree.leaves(program.arrays) if array.parts[0].owner not in kept]
    present = functools.partial(program.take_over, old, jax.block_until_ready(state))
    arrays, since = restore.restore(reader, records, present, spec.by_path, program.first_values, selection)
    # When each parameter's moments began is a constant of the step, which compiles again if that has changed.
    program = program.with_spec(spec if selection.weights_only else spec.trained_since(since))
    return program, program.from_records(arrays)


def spec_for_adapters(spec: StepSpec, saved: SavedAdapters, place: object) -> StepSpec:
    """Raises unless the step can have these very adapters."""
    spec = _with_saved_matrices(spec, saved.adapters)
    own = spec.additions.adapters
    if others := [path for path in {**own, **saved.adapters} if own.get(path) != saved.adapters.get(path)]:
        rank, scale = next((adapter.rank, adapter.scale) for adapter in saved.adapters.values())
        raise CheckpointError(
            f"{place} and this engine differ in the adapters of {format_list(sorted(others))}; give it the model.lora "
            f"that they were trained with, which has rank {rank} and the scale {scale:g}"
        )
    if unknown := [x for x, array in saved.arrays.items() if x not in spec.infos or spec.infos[x].shape != array.shape]:
        raise CheckpointError(f"{place} is for another model: this one has no {format_list(unknown)} of that shape")
    return spec


def _with_saved_matrices(spec: StepSpec, saved: Mapping[str, Adapter]) -> StepSpec:
    """Adapters that are only guesses give way to those that an earlier run found by reading its loss."""
    own, lora = spec.adapter.parameters, spec.targets.lora
    fits = all(path in own and max(x.matrix.dims) < len(own[path].shape) for path, x in saved.items())
    if not (spec.additions.is_guess and lora and saved and fits and spec.targets.could_choose(saved)):
        return spec
    adapters = {path: Adapter(adapter.matrix, lora.rank, lora.scale) for path, adapter in saved.items()}
    return spec.with_additions(dataclasses.replace(spec.additions, adapters=adapters, is_guess=False))
