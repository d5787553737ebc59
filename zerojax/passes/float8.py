"""Puts the layers' large products with their weights into float8."""

import collections
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from zerojax.engine.spec import StepSpec
from zerojax.errors import format_list
from zerojax.graph.builder import Builder, bodies, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.graph.products import PRODUCTS, RANKINGS, Product, asks_for_precision, product_of
from zerojax.kernels.float8 import NARROWEST, Float8Trial, float8_dot
from zerojax.kernels.selection import kernel_platform, permits
from zerojax.params.layer_paths import by_pattern
from zerojax.passes.stacks import model_path
from zerojax.sharding.axes import Dim
from zerojax.sharding.mesh import platform_of

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def use_float8(graph: Graph, spec: StepSpec) -> Graph:
    if not spec.precision.float8:
        return graph
    flow, weights = Dataflow(graph), list[Value]()
    in_layers, scores = _weights_of_layers(graph.layers), _scores(flow)

    def rule(op: Op, build: Builder) -> list[Value] | None:
        product = product_of(op)
        if not (product and product.weight.sources <= in_layers and _is_large(product)) or product.result in scores:
            return None
        weights.append(product.weight)
        return build.copy(op, name="float8_dot", function=functools.partial(_multiply, op))

    graph = replace(graph, rule)
    if paths := {path for value in flow.upstream(weights) if (path := model_path(value, spec))}:
        share = sum(math.prod(spec.infos[path].shape) for path in paths) / spec.size
        names = format_list(by_pattern(paths, spec.infos), 24)
        return graph.with_note(describe_float8(spec, f"the products with {names}; {share:.1%} of the parameters"))
    if _has_large_experts(spec):
        return graph.with_note(describe_float8(spec, "no dense product"))
    reason = (
        f"no layer multiplies by a matrix of at least {NARROWEST} x {NARROWEST}, other than routers "
        "and the rest that docs/layers.md leaves out"
        if graph.layers
        else "it applies only to layers, and none were found; set layers.path to a pattern that matches them"
    )
    return graph.with_note(
        f"float8: no product, since {reason}", f"precision.float8 has no effect on this loss: {reason}"
    )


def describe_float8(spec: StepSpec, products: str) -> str:
    line = f"float8{', emulated on CPUs' if platform_of(spec.mesh) == 'cpu' else ''}: {products}"
    return f"{line}; also the routed experts' products" if _has_large_experts(spec) else line


def _has_large_experts(spec: StepSpec) -> bool:
    return any(Dim.EXPERTS in info.dims and min(info.shape[-2:]) >= NARROWEST for info in spec.infos.values())


def _multiply(dot: Op, left: jax.Array, right: jax.Array) -> Sequence[jax.Array]:
    dtype = dot.outputs[0].dtype
    if kernel_platform() != "cpu" and not permits(Float8Trial(dtype=dtype)):
        return dot.apply(left, right)
    return [float8_dot(left, right, dot.params["dimension_numbers"][0], dtype)]


def _weights_of_layers(layers: list[Layer]) -> frozenset[str]:
    """Their names. A lone matrix at either end, unlike its neighbour, is an embedding or a head with a number."""
    repeats = collections.Counter(layer.repeat for layer in layers)

    def is_hidden(layer: Layer) -> bool:
        matrices = [weight for weight in layer.weights if weight.ndim > 1]
        return layer not in (layers[0], layers[-1]) or repeats[layer.repeat] > 1 or len(matrices) > 1

    return frozenset().union(*(weight.sources for layer in filter(is_hidden, layers) for weight in layer.weights))


def _is_large(product: Product) -> bool:
    params, operands = product.op.params, product.op.inputs
    sizes = (math.prod(product.weight.shape[dim] for dim in dims) for dims in (product.summed, product.columns))
    is_plain = not params["dimension_numbers"][1][0] and not asks_for_precision(params)
    return is_plain and min(sizes) >= NARROWEST and all(value.dtype in _DTYPES for value in operands)


def _scores(flow: Dataflow) -> set[Value]:
    """The values that decide a choice, such as that of a token's experts, with no further product on the way."""
    ranked = (value for op in flow.ops if op.name in RANKINGS for value in op.inputs)
    return flow.upstream(ranked, lambda op: op.name not in PRODUCTS and not bodies(op))
