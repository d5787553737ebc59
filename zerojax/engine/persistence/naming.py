"""The names under which a checkpoint holds the state's arrays. None depends on layout or grouping."""

from typing import NamedTuple

import jax

from zerojax.checkpoint.manifest import STATE, WEIGHTS, Training
from zerojax.engine.program import Program
from zerojax.engine.state import State
from zerojax.optim.treatment import CUSTOM, Treatment
from zerojax.trees import leaf_paths

APPLIED = "applied_updates"


class Name(NamedTuple):
    item: str  # `weights` or `state`; empty for a working copy, which is made again from the weights
    name: str
    owner: str | None = None  # the parameter that this is optimizer state of, if that is known

    @property
    def is_model(self) -> bool:
        return self.item == WEIGHTS or self.name.startswith("model/")


def names(program: Program) -> list[Name]:
    """The name of each array of the state, in the order of `jax.tree.leaves`."""
    state = program.abstract_state
    if any(treatment.group == CUSTOM for treatment in program.plan.treatments.values()):
        moments = [Name(STATE, f"transformation/{path}") for path in leaf_paths(state.optimizer.groups)]
    else:
        leaves = jax.tree.leaves_with_path(state.optimizer.groups)  # each group ends in {path: {slot: array}}
        moments = [Name(STATE, f"optimizer/{path.key}/{slot.key}", path.key) for (*_, path, slot), _ in leaves]
    named = State(
        params={path: Name(WEIGHTS, path) for path in state.params},  # type: ignore[misc]
        working={path: Name("", path) for path in state.working},  # type: ignore[misc]
        optimizer=[Name(STATE, APPLIED), moments],  # type: ignore[arg-type]
        model={path: Name(STATE, f"model/{path}") for path in state.model},  # type: ignore[misc]
        loss_scale={key: Name(STATE, f"loss_scale/{key}") for key in state.loss_scale},  # type: ignore[misc]
        **{field: Name(STATE, field) for field in ("key", "step", "skipped_in_a_row")},  # type: ignore[arg-type]
    )
    return jax.tree.leaves(named, is_leaf=lambda node: isinstance(node, Name))


def training(treatment: Treatment) -> Training:
    scales = treatment.lr_scale if isinstance(treatment.lr_scale, tuple) else ()
    return Training(
        group=treatment.group, frozen_layers=tuple(layer for layer, scale in enumerate(scales) if not scale)
    )
