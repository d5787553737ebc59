"""Counts the arithmetic of a traced loss and the bytes of its activations, for one device that runs all of it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from zerojax.compat import live_part
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.loops import labelled_trips
from zerojax.pipeline.remat import POLICIES
from zerojax.tracing.autocast import PRODUCTS


class Flow(NamedTuple):
    """What a value depends on."""

    batch: bool = False
    trained: bool = False  # a trained weight, so that the value has a gradient


@dataclasses.dataclass
class Work:
    """The work of a part of the loss. Arithmetic is in FLOPs, and sizes are in bytes."""

    products: float = 0  # with weights, in the forward pass
    gradients: float = 0  # of those products
    last_product: float = 0  # among them. No gradient needs a layer's last result, so remat leaves it out
    grouped: float = 0  # the experts' products, which are not among those, in the forward pass
    grouped_gradients: float = 0
    grouped_results: float = 0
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

    @functools.partial(jax.checkpoint, policy=_is_fused)
    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        grouped = queries.reshape(*queries.shape[:2], keys.shape[2], -1, queries.shape[3])
        scores = jnp.einsum("bqhgd,bkhd->bqhgk", grouped, keys[:, :seen])
        return jnp.einsum("bqhgk,bkhd->bqhgd", scores, values[:, :seen]).reshape(queries.shape)

    return attend(queries, keys, values)


def _is_fused(*_: Any, **__: Any) -> bool:
    """The policy by which the stand-in is recognised."""
    return False


class Tally:
    """Adds up the equations that it is shown, in order."""

    def __init__(self) -> None:
        self.work, self.is_random = Work(), False
        self._last_result = 0.0

    def close_layer(self) -> Work:
        """The work so far, as that of a layer, whose last result is kept only as the next one's input."""
        work = self.work
        return dataclasses.replace(
            work, kept=max(0, work.kept - self._last_result), kept_dots=max(0, work.kept_dots - self._last_result)
        )

    def run(self, jaxpr: Any, flows: Sequence[Flow]) -> list[Flow]:
        jaxpr = live_part(jaxpr)
        known = dict(zip(jaxpr.invars, flows, strict=True))

        def read(atoms: Sequence[Any]) -> list[Flow]:
            return [Flow() if isinstance(atom, core.Literal) else known.get(atom, Flow()) for atom in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self.visit(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def visit(self, eqn: Any, flows: Sequence[Flow]) -> list[Flow]:
        """Counts one equation, and returns the flows of its results."""
        name, work = eqn.primitive.name, self.work
        joined = Flow(any(x.batch for x in flows), any(x.trained for x in flows) and name != "stop_gradient")
        size = sum(size_of(variable.aval) for variable in eqn.outvars)
        self.is_random |= name in ("random_bits", "threefry2x32", "random_gamma", "rng_bit_generator")
        if flops := _attention_flops(eqn):
            work.fused += flops
            work.fused_gradients += 2.5 * flops * joined.trained  # which computes the scores again
            work.attended += size + sum(size_of(variable.aval) for variable in eqn.invars[:3])
        elif name in PRODUCTS:
            self._count_product(eqn, flows, size)
        elif name != "pallas_call" and any(True for _ in core.jaxprs_in_params(eqn.params)) and "scatter" not in name:
            return self._count_call(eqn, flows) or [joined] * len(eqn.outvars)
        elif not (joined.batch and POLICIES["none"](eqn.primitive)) or name in ("stop_gradient", "name"):
            size = 0  # XLA fuses it into whatever reads it
        work.kernels += size > 0
        work.written += size
        work.peak += size
        work.kept += size * joined.trained
        return [joined._replace(trained=joined.trained and _is_float(variable.aval)) for variable in eqn.outvars]

    def _count_product(self, eqn: Any, flows: Sequence[Flow], size: float) -> None:
        work, flops, gradients = self.work, _product_flops(eqn), flows[0].trained + flows[1].trained
        if eqn.primitive.name == "ragged_dot_general":
            work.grouped += flops
            work.grouped_results += size
            work.routed = size  # of a layer's three products, the last gives this
            work.grouped_gradients += gradients * flops
            work.last_product, self._last_result = 0, 0
            return
        if flows[0].batch and flows[1].batch:
            work.mixing += flops
            work.other_gradients += gradients * flops
            return
        work.products += flops
        work.gradients += gradients * flops
        work.last_product, self._last_result = flops, size
        work.kept_dots += size * (gradients > 0 and eqn.primitive.name == "dot_general")

    def _count_call(self, eqn: Any, flows: Sequence[Flow]) -> list[Flow] | None:
        """A loop's body counts once for each trip, and a conditional as the mean of its branches."""
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            bodies, flows, times = params["branches"], flows[1:], 1 / len(params["branches"])
        elif name == "while":
            bodies, flows = [params["body_jaxpr"]], flows[params["cond_nconsts"] :]
            times = labelled_trips(str(eqn.source_info.name_stack))
        else:
            bodies, times = list(core.jaxprs_in_params(params))[:1], params["length"] if name == "scan" else 1
        results = None
        for body in bodies:
            if len(getattr(body, "jaxpr", body).invars) != len(flows):
                return None
            inner = Tally()
            results = inner.run(body, loop_flows(body, flows) if name in ("scan", "while") else flows)
            work, peak = inner.work, self.work.peak + inner.work.peak
            if name == "custom_vjp_call" or (name == "remat2" and params["policy"] is None):
                work.kept = work.kept_dots = sum(size_of(variable.aval) for variable in eqn.outvars)
                work.recomputed += (work.products - work.last_product) * (name == "remat2" and work.gradients > 0)
            if work.products:
                self.work.last_product, self._last_result = 0, inner._last_result
            if work.routed:  # a later product's takes the place of an earlier one's
                self.work.routed = 0
            self.work.add(work, times)
            self.work.peak, self.is_random = peak, self.is_random or inner.is_random
        return results if results and len(results) == len(eqn.outvars) else None


def loop_flows(body: Any, flows: Sequence[Flow]) -> list[Flow]:
    """The flows of a later trip, where what the loop carries has met the trained weights."""
    inner = getattr(body, "jaxpr", body)
    made = {(x.aval.shape, x.aval.dtype) for x in inner.outvars if _is_float(x.aval)}
    is_trained = any(flow.trained for flow in flows)
    return [
        Flow(True, is_trained) if flow.batch and (x.aval.shape, x.aval.dtype) in made else flow
        for x, flow in zip(inner.invars, flows, strict=True)
    ]


def size_of(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _product_flops(eqn: Any) -> float:
    left, right, result = (variable.aval for variable in (*eqn.invars[:2], eqn.outvars[0]))
    if eqn.primitive.name == "conv_general_dilated":
        return 2 * result.size * right.size / right.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    if eqn.primitive.name == "ragged_dot_general":
        return 2 * left.size * result.shape[-1]
    return 2 * result.size * math.prod(left.shape[dim] for dim in eqn.params["dimension_numbers"][0][0])


def _attention_flops(eqn: Any) -> float:
    """Those of the stand-in, or of a model's own call of cuDNN. For any other equation, 0."""
    if eqn.params.get("policy") is _is_fused:
        return sum(_product_flops(inner) for inner in eqn.params["jaxpr"].eqns if inner.primitive.name in PRODUCTS)
    if eqn.primitive.name.startswith("dot_product_attention_fwd"):
        queries, keys = (variable.aval for variable in eqn.invars[:2])
        return (2 if "CAUSAL" in eqn.params["mask_type"].name else 4) * queries.size * keys.shape[1]
    return 0
