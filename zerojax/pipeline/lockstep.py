"""Keeps a pipeline from deadlocking on communication that XLA adds inside a stage.

An idle stage skips its work. That is safe for gathers and reductions, which wait only for the devices of their own
group. A collective-permute waits for every device, so one inside work that only some stages run would never end.
The partitioner makes one when a block shifts or regroups a sharded dim, as `jnp.roll(x, 1, axis=0)` does. Only the
compiled program shows this. If it has such a permute, the step is compiled again in lock-step, where every stage runs
every instruction.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from zerojax.compiler.hlo import Instruction, instructions
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph
from zerojax.params.trees import PyTree
from zerojax.sharding.axes import CONTEXT, PIPELINE, TENSOR, axis_size

STAGES_SCOPE = "pipeline_stages"
"""The `jax.named_scope` around the stages' work, by which its loops are known in a compiled program."""

LOCKSTEP_NOTE = (
    "the loss shifts, slices or regroups a sharded dim within a pipeline stage, so the stages run in lock-step: the "
    "result is the same, but idle stages compute too, and layers.offload has no effect; docs/pipelines.md says how to "
    "avoid that"
)

_log = logging.getLogger("zerojax")


def can_deadlock(mesh: Mesh | AbstractMesh) -> bool:
    """Whether there are several stages, each of several devices."""
    return 1 < mesh.shape[PIPELINE] < mesh.size


def may_abort_partitioner(graph: Graph) -> bool:
    """Whether the loss indexes an array with an array, on a mesh with a tensor or context axis.

    Under a manual pipeline axis, XLA's partitioner can fail a check on such a gather or scatter if its operands are
    sharded over different axes, which ends the process. In lock-step no axis is manual.
    """
    mesh = jax.sharding.get_abstract_mesh()
    inner_axes = [axis for axis, size in mesh.shape.items() if size > 1 and axis != PIPELINE]
    if mesh.shape[PIPELINE] == 1 or axis_size(mesh, CONTEXT, TENSOR) == 1 or len(inner_axes) == 1:
        return False
    return any(op.name.startswith(("gather", "scatter")) and op.inputs[1].ndim > 1 for op in Dataflow(graph).ops)


def needs_lockstep(hlo: str, mesh: Mesh | AbstractMesh) -> bool:
    """Whether the compiled program permutes within a stage, inside a loop that not all stages may enter."""
    stage_of = np.unravel_index(np.arange(mesh.size), mesh.axis_sizes)[mesh.axis_names.index(PIPELINE)]

    def is_unsafe(instruction: Instruction) -> bool:
        listed = re.search(r"source_target_pairs=\{(.*?)\}\}", instruction.text)
        pairs = re.findall(r"(\d+),(\d+)", listed[1]) if listed else []
        # A loop that has lost its name may be one of the stages' too.
        may_be_skipped = any(STAGES_SCOPE in loop or "op_name=" not in loop for loop in instruction.enclosing_loops)
        return may_be_skipped and any(stage_of[int(source)] == stage_of[int(target)] for source, target in pairs)

    return can_deadlock(mesh) and any(map(is_unsafe, instructions(hlo)))


class GuardedJit:
    """Stands in for a jitted function of `(state, batch)`, and compiles it in lock-step where it needs that."""

    def __init__(self, jit: Callable[[bool], jax.stages.Wrapped], mesh: Mesh) -> None:
        """`jit` makes the jitted function, given whether its stages run in lock-step."""
        self._jit, self._mesh = functools.cache(jit), mesh
        self._programs: dict[Any, tuple[jax.stages.Lowered, jax.stages.Compiled]] = {}

    def __call__(self, state: PyTree, batch: PyTree) -> Any:
        return self._program(state, batch)[1](state, batch)

    def trace(self, state: PyTree, batch: PyTree) -> jax.stages.Traced:
        return self._jit(False).trace(state, batch)

    def lower(self, state: PyTree, batch: PyTree) -> jax.stages.Lowered:
        return self._program(state, batch)[0]

    def _program(self, state: PyTree, batch: PyTree) -> tuple[jax.stages.Lowered, jax.stages.Compiled]:
        leaves, structure = jax.tree.flatten(batch)
        signature = structure, *((leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves)
        if signature not in self._programs:
            compiled = (lowered := self._jit(False).lower(state, batch)).compile()
            hlo = compiled.as_text()
            if not hlo or needs_lockstep(hlo, self._mesh):
                if jax.process_index() == 0:
                    _log.warning("%s", LOCKSTEP_NOTE)
                compiled = (lowered := self._jit(True).lower(state, batch)).compile()
            self._programs[signature] = lowered, compiled
        return self._programs[signature]
