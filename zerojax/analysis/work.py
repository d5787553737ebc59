"""Counts the arithmetic of a traced loss and the bytes of its activations, for one device that runs all of it."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from zerojax.backends.remat import is_costly
from zerojax.compiler.loops import labelled_trips
from zerojax.graph.builder import bodies, carried_inputs
from zerojax.graph.dims import CUDNN_ATTENTION
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.operations import ATTENTION, as_operation
from zerojax.graph.products import DOTS, PRODUCTS
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.sharding.axes import axes_by_dim, axis_size


@dataclasses.dataclass
class Work:
    """The work of a part of the loss. Arithmetic is in FLOPs, and sizes are in bytes."""

    products: float = 0  # with weights, in the forward pass
    gradients: float = 0  # of those products
    last_product: float = 0  # among them. No gradient needs a layer's last result, so remat leaves it out
    grouped: float = 0  # the experts' products, which are not among those, in the forward pass
    grouped_gradients: float = 0
    routed: float = 0  # a copy of each token for each of its experts, which every tensor shard holds whole
    mixing: float = 0  # products of two activations in the forward pass, as in attention that is written out
    fused: float = 0  # in attention's kernel, in the forward pass
    other_gradients: float = 0  # of `mixing`
    fused_gradients: float = 0
    recomputed: float = 0  # products under the model's own `jax.checkpoint`
    kernels: float = 0  # the number of results that go to memory, in the forward pass
    written: float = 0  # their size
    kept: float = 0  # of those, what the backward pass keeps without remat
    kept_dots: float = 0  # and under `dots`
    inputs: float = 0  # of layers, which is all that `full` keeps
    peak: float = 0  # what is written while one layer, or one trip of a loop, runs
    attended: float = 0  # the queries, keys, values and results of attention's kernel

    @property
    def forward(self) -> float:
        return self.products + self.grouped + self.mixing + self.fused

    @property
    def backward(self) -> float:
        return self.gradients + self.grouped_gradients + self.other_gradients + self.fused_gradients

    def add(self, other: "Work", times: float = 1) -> None:
        for name, value in vars(other).items():
            setattr(self, name, max(self.peak, value) if name == "peak" else getattr(self, name) + times * value)


def attention_stand_in(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    """Has the arithmetic of a kernel that skips masked scores, if a row is one document."""
    length = keys.shape[1]
    reach = min(length, mask.window or length)
    within, whole = (reach - reach**2 / (2 * length), length / 2)
    windowed = float(mask.is_windowed) if isinstance(mask.is_windowed, bool) else 0.5
    seen = math.ceil((windowed * within + (1 - windowed) * whole) * (1 if mask.is_causal else 2))

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        grouped = queries.reshape(*queries.shape[:2], keys.shape[2], -1, queries.shape[3])
        scores = jnp.einsum("bqhgd,bkhd->bqhgk", grouped, keys[:, :seen])
        return jnp.einsum("bqhgk,bkhd->bqhgd", scores, values[:, :seen]).reshape(queries.shape)

    return as_operation(ATTENTION, attend)(queries, keys, values)


class Tally:
    """Adds up the operations that it is shown, in order.

    Attributes:
        trained: the values that have a gradient, to which it adds as it goes.
    """

    def __init__(self, trained: Iterable[Value] = ()) -> None:
        self.work, self.is_random, self.trained = Work(), False, set(trained)
        self._last_result = 0.0

    def close_layer(self) -> Work:
        """The work so far, as that of a layer, whose last result is kept only as the next one's input."""
        work = self.work
        return dataclasses.replace(
            work, kept=max(0, work.kept - self._last_result), kept_dots=max(0, work.kept_dots - self._last_result)
        )

    def inside(self, call: Op, body: Graph) -> "Tally":
        """The tally of one run of a call's `body`, on a later trip if it is a loop's."""
        inputs, has_gradient = jax.tree.leaves(body.inputs), not self.trained.isdisjoint(call.inputs)
        inner = Tally(
            value
            for position, value in enumerate(inputs, len(call.inputs) - len(inputs))
            if call.inputs[position] in self.trained
            or (position in carried_inputs(call) and has_gradient and value.is_float)
        )
        for op in body.ops:
            inner.visit(op)
        results = zip(call.outputs, jax.tree.leaves(body.outputs), strict=True)
        self.trained.update(outer for outer, value in results if value in inner.trained)
        self.is_random |= inner.is_random
        return inner

    def visit(self, op: Op) -> None:
        work, size = self.work, sum(value.nbytes for value in op.outputs)
        is_trained = not self.trained.isdisjoint(op.inputs) and op.name != "stop_gradient"
        self.is_random |= op.name in ("random_bits", "threefry2x32", "random_gamma", "rng_bit_generator")
        if flops := _attention_flops(op):
            work.fused += flops
            work.fused_gradients += 2.5 * flops * is_trained  # which computes the scores again
            work.attended += size + sum(value.nbytes for value in op.inputs[:3])
        elif op.name in PRODUCTS:
            self._count_product(op, size)
        elif bodies(op):
            return self._count_call(op, size)
        elif not (any(x.uses_batch for x in op.inputs) and is_costly(op.name)) or op.name in ("stop_gradient", "name"):
            size = 0  # XLA fuses it into whatever reads it
        work.kernels += size > 0
        work.written += size
        work.peak += size
        work.kept += size * is_trained
        return self.trained.update(value for value in op.outputs if is_trained and value.is_float)

    def _count_product(self, op: Op, size: float) -> None:
        work, flops, gradients = self.work, _product_flops(op), sum(value in self.trained for value in op.inputs[:2])
        if op.name == "ragged_dot_general":
            work.grouped += flops
            work.routed = size  # of a layer's three products, the last gives this
            work.grouped_gradients += gradients * flops
            work.last_product, self._last_result = 0, 0
        elif all(value.uses_batch for value in op.inputs):
            work.mixing += flops
            work.other_gradients += gradients * flops
        else:
            work.products += flops
            work.gradients += gradients * flops
            work.last_product, self._last_result = flops, size
            work.kept_dots += size * (gradients > 0 and op.name in DOTS)

    def _count_call(self, op: Op, size: float) -> None:
        """A loop's body counts once for each trip, and a conditional as the mean of its branches."""
        trips = op.params["length"] if op.name == "scan" else labelled_trips(op.scope) if op.name == "while" else 1
        if op.name == "shard_map":  # whose body is one shard's work
            split = {axis for spec in op.params["in_specs"] for axes in axes_by_dim(spec, 0) for axis in axes}
            trips = axis_size(op.params["mesh"], *split)
        for body in bodies(op):
            inner = self.inside(op, body)
            work, peak = inner.work, self.work.peak + inner.work.peak
            if op.name == "custom_vjp_call" or (op.name == "remat2" and op.params["policy"] is None):
                work.kept = work.kept_dots = size
                work.recomputed += (work.products - work.last_product) * (op.name == "remat2" and work.gradients > 0)
            if work.products:
                self.work.last_product, self._last_result = 0, inner._last_result
            if work.routed:  # a later product's takes the place of an earlier one's
                self.work.routed = 0
            self.work.add(work, trips / len(bodies(op)))
            self.work.peak = peak


def _product_flops(op: Op) -> float:
    (left, right, *_), (result,) = op.inputs, op.outputs
    if op.name == "conv_general_dilated":
        return 2 * result.size * right.size / right.shape[op.params["dimension_numbers"].rhs_spec[0]]
    if op.name == "ragged_dot_general":
        return 2 * left.size * result.shape[-1]
    return 2 * result.size * math.prod(left.shape[dim] for dim in op.params["dimension_numbers"][0][0])


def _attention_flops(op: Op) -> float:
    """Those of the stand-in, or of a model's own call of cuDNN. For any other operation, 0."""
    if op.name == ATTENTION:
        return sum(_product_flops(inner) for inner in bodies(op)[0].ops if inner.name in PRODUCTS)
    if op.name in CUDNN_ATTENTION:
        queries, keys = op.inputs[:2]
        return (2 if "CAUSAL" in op.params["mask_type"].name else 4) * queries.size * keys.shape[1]
    return 0
