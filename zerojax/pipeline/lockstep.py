"""Keeps a pipeline from deadlocking on communication that XLA adds inside a stage.

An idle stage skips its work. That is safe for gathers and reductions, which wait only for the devices of their own
group. A collective-permute waits for every device, so one inside work that only some stages run would never end.
The partitioner makes one when a block shifts or regroups a sharded dim, as `jnp.roll(x, 1, axis=0)` does. Only the
compiled program shows this. If it has such a permute, the step is compiled again in lock-step, where every stage runs
every instruction.
"""

import re
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from zerojax.compiler.builds import Build
from zerojax.compiler.hlo import Instruction, instructions
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph
from zerojax.sharding.axes import CONTEXT, PIPELINE, TENSOR, axis_size

STAGES_SCOPE = "pipeline_stages"
"""The `jax.named_scope` around the stages' work, by which its loops are known in a compiled program."""

LOCKSTEP_NOTE = (
    "the loss shifts, slices or regroups a sharded dim within a pipeline stage, so the stages run in lock-step: the "
    "result is the same, but idle stages compute too, and layers.offload has no effect; docs/pipelines.md says how to "
    "avoid that"
)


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


def build_safely(build: Callable[[bool], Build], mesh: Mesh) -> Build:
    """`build(lockstep)`, in lock-step only if the program needs that."""
    built = build(False)
    if not can_deadlock(mesh) or isinstance(built.compiled, Exception):
        return built
    return build(True)._replace(lockstep=True) if not (hlo := built.text) or needs_lockstep(hlo, mesh) else built
