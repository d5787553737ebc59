"""What a step has to do whatever its layout, read from one trace of the loss."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from zerojax.analysis.work import Tally, Work, attention_stand_in
from zerojax.engine.additions import with_traced_adapters
from zerojax.engine.inspection import read_roles
from zerojax.engine.losses import CompiledLoss
from zerojax.engine.program import Program
from zerojax.graph.graph import Graph, Layer, LossInputs
from zerojax.kernels import attention_xla
from zerojax.kernels.attention_kernels import lack_on_gpus, lack_on_tpus
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.selection import stand_in
from zerojax.params.spec import ParamSpec
from zerojax.params.trees import PyTree
from zerojax.plan.layouts import Layout
from zerojax.plan.targets import Target
from zerojax.runtime.compat import as_if_local
from zerojax.sharding.axes import Dim
from zerojax.shared import over_rows, rows_of


class Weights(NamedTuple):
    """Totals over some of the parameters."""

    count: float  # type: ignore[assignment]
    trained: float
    master_bytes: float
    cast: float  # the elements that a step needs in another dtype than they are stored in
    optimizer_bytes: float  # with the moving average

    def plus(self, other: "Weights", share: float) -> "Weights":
        return Weights(*(held + share * added for held, added in zip(self, other, strict=True)))


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int  # of the global batch
    length: int | None  # the tokens in a row, if the batch shows any
    layer_count: int
    layers: Work  # of all the layers together, for one row
    outer: Work  # of the rest of the loss, for one row
    layer_weights: Weights  # without the experts'
    expert_weights: Weights
    outer_weights: Weights
    experts: int  # the largest number of devices that can share out the experts of each layer
    largest_outer: int  # the elements of the largest outer weight
    muon_flops: float
    itemsize: int  # of the compute dtype
    accumulator_itemsize: int
    is_float8: bool
    is_random: bool  # whether the loss draws random numbers

    def on_a_device(self, layout: Layout, *, is_sharded: bool) -> Weights:
        """The fullest device's share of the parameters, with or without ZeRO's sharding."""
        layers = self.layer_weights.plus(self.expert_weights, 1 if is_sharded else 1 / layout.expert)
        share = math.ceil(self.layer_count / layout.stages) / max(self.layer_count, 1)
        total = Weights(0, 0, 0, 0, 0).plus(layers, share).plus(self.outer_weights, 1 / layout.stages)
        return Weights(0, 0, 0, 0, 0).plus(total, 1 / (layout.tensor * (layout.zero_group if is_sharded else 1)))


class Trace(NamedTuple):
    """The loss as one device would run it."""

    traced: Graph
    as_written: Graph  # with its adapters
    graph: Graph  # after the passes
    rows: int


@contextlib.contextmanager
def _on_one_device(program: Program) -> Iterator[AbstractMesh]:
    whole = program.spec.mesh
    mesh = whole.abstract_mesh.update(axis_sizes=(1,) * len(whole.axis_names))
    if isinstance(whole, Mesh):  # a loss may ask what the devices can do
        first = whole.devices[(slice(1),) * whole.devices.ndim]
        with jax.set_mesh(Mesh(first, whole.axis_names)), as_if_local(first.item()):
            yield mesh
    else:
        with jax.sharding.use_abstract_mesh(mesh):
            yield mesh


def trace_loss(program: Program, batch: PyTree, rows: int, target: Target) -> Trace:
    """Traces the loss on so many `rows` of a `marked` batch."""
    spec = program.spec

    def shape(leaf: Any, dtype: Any = None) -> Any:
        usual: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype if dtype and jnp.issubdtype(usual, jnp.floating) else usual)

    def some_rows(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = shape(leaf, spec.compute_dtype if spec.precision.cast_inputs else None).dtype
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), dtype)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
        lack = lack_on_gpus(queries, keys, mask, target.capability) if target.card else lack_on_tpus(queries, keys)
        has_kernel = not lack and spec.compiler.kernels != "xla"
        return (attention_stand_in if has_kernel else attention_xla.attend)(queries, keys, values, mask)

    params = {name: jax.ShapeDtypeStruct(x.logical.shape, spec.compute_dtype) for name, x in spec.params.items()}
    with _on_one_device(program) as mesh, program.tracing(), stand_in(attend):
        state = jax.tree.map(shape, program.model_shapes.state)
        microbatch = over_rows(some_rows, jax.tree.map(shape, batch))
        inputs = LossInputs(params, state, microbatch, jax.eval_shape(jax.random.key, 0))
        loss = CompiledLoss(program.loss.front_end, dataclasses.replace(spec, mesh=mesh), expands=False)  # type: ignore[arg-type]
        traced, adapted, graph = (read(inputs, in_chunks=False) for read in (loss.traced, loss.as_written, loss.graph))
        return Trace(traced, adapted, graph, rows)


def with_true_groups(program: Program, batch: PyTree, rows: int, target: Target) -> Program:
    """The program with the adapters and groups that its first step would find, which are the same in every layout."""
    if program.spec.additions.is_guess:
        program = program.with_spec(with_traced_adapters(program.spec, trace_loss(program, batch, rows, target).traced))
    if not (spec := program.spec).has_guessed_groups:
        return program
    return program.with_spec(spec.with_roles(read_roles(trace_loss(program, batch, rows, target).as_written, spec)))


def read_workload(program: Program, trace: Trace, rows: int) -> Workload:
    """For a global batch of `rows`."""
    spec = program.spec
    layers, outer, is_random = _count(trace, program)
    in_layers = {name for layer in trace.graph.layers for weight in layer.weights for name in weight.sources}
    experts = {path for path in in_layers if Dim.EXPERTS in spec.params[path].dims}
    others = spec.params.keys() - in_layers
    integers = [x for x in jax.tree.leaves(rows_of(trace.graph.inputs.batch)) if jnp.issubdtype(x.dtype, jnp.integer)]
    held = jax.tree.leaves((program.arrays.optimizer, program.arrays.ema))

    def total(paths: Any) -> Weights:
        sizes = {path: math.prod(spec.params[path].logical.shape) for path in paths}
        return Weights(
            sum(sizes.values()),
            sum(size for path, size in sizes.items() if path in spec.trained),
            sum(math.prod(spec.params[path].shape) * spec.params[path].dtype.itemsize for path in sizes),
            sum(size for path, size in sizes.items() if spec.params[path].dtype not in (spec.compute_dtype, "uint8")),
            sum(math.prod(x.placement.shape) * x.dtype.itemsize for x in held if x.owner in sizes),
        )

    return Workload(
        rows=rows,
        length=max((leaf.shape[1] for leaf in integers if leaf.ndim == 2), default=None),
        layer_count=len(trace.graph.layers),
        layers=layers,
        outer=outer,
        layer_weights=total(in_layers - experts),
        expert_weights=total(experts),
        outer_weights=total(others),
        experts=math.gcd(*(x.shape[x.dims.index(Dim.EXPERTS)] for x in map(spec.params.__getitem__, experts))) or 1,
        largest_outer=max((math.prod(spec.params[path].shape) for path in others), default=0),
        muon_flops=sum(map(_muon_flops, spec.trained.values())),
        itemsize=spec.compute_dtype.itemsize,
        accumulator_itemsize=jnp.dtype(spec.precision.accumulate).itemsize,
        is_float8=spec.precision.float8,
        is_random=is_random,
    )


def _count(trace: Trace, program: Program) -> tuple[Work, Work, bool]:
    """A row's work in the layers and outside them, and whether any of it is random."""
    outer = Tally(value for name, value in trace.graph.inputs.params.items() if name in program.spec.trained)
    layers = Work()
    for op in trace.graph.ops:
        if isinstance(op, Layer):
            work = outer.inside(op, op.body).close_layer()
            work.inputs = sum(value.nbytes for value in op.inputs if value.uses_batch and value.uses_weights)
            layers.add(work)
        else:
            outer.visit(op)
    layers, rest = (Work(**{k: v / trace.rows for k, v in vars(x).items()}) for x in (layers, outer.work))
    layers.kernels, rest.kernels = layers.kernels * trace.rows, rest.kernels * trace.rows
    return layers, rest, outer.is_random


def _muon_flops(param: ParamSpec) -> float:
    """Five steps of Newton-Schulz iteration, in the cheaper of its two forms."""
    if param.update.group != "muon" or not param.update.matrix:
        return 0
    short, long = sorted(param.update.matrix.sizes(param.shape))
    return 2 * math.prod(param.shape) * short * min(10 + 5 * short / long, 4 + 14 * short / long)
