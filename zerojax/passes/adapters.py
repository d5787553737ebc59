"""Gives each product with an adapted weight its adapter, and gives a reference model the weights that it began with."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from zerojax.engine.spec import StepSpec
from zerojax.errors import ConfigError, format_list
from zerojax.graph.builder import Builder, as_input
from zerojax.graph.deferred import Deferred, defer, whole
from zerojax.graph.graph import Graph, LossInputs, Op, Value
from zerojax.graph.low_rank import BITS, RANK, LowRank
from zerojax.graph.operations import REFERENCE
from zerojax.kernels.experts import EXPERT_LAYER, WEIGHTS, read_options, routed_experts
from zerojax.params.additions import factor_paths, reference_path
from zerojax.params.layer_paths import by_pattern

_STREAM = 0x6C6F7261  # keeps the adapters' keys apart from those that the loss folds


def add_adapters(graph: Graph, spec: StepSpec, *, has_reference: bool, has_dropout: bool) -> Graph:
    """The graph has the added parameters among its inputs afterwards."""
    additions, build, merged = spec.additions, Builder(), set[str]()
    if not (additions.adapters or has_reference):
        return graph
    if written := sorted(additions.adapters.keys() & graph.outputs.params.keys()):
        raise ConfigError(f"the loss writes to {format_list(written)}, which has an adapter; narrow model.lora.targets")
    inputs: LossInputs = jax.tree.map(lambda x: dataclasses.replace(as_input(x), param=x.param), graph.inputs)
    weights: dict[str, Any] = dict(inputs.params)
    for name, path in additions.origins.items():
        facts: dict[str, Any] = {"uses_weights": True, "sources": frozenset([name]), "param": name}
        inputs.params[name] = Value(spec.infos[name].shape, weights[path].dtype, **facts)
    rate = additions.dropout * has_dropout
    for path, adapter in additions.adapters.items():
        base, parts = weights[path], [inputs.params[name] for name in factor_paths(path)]
        labels = [tuple(RANK if dim == base.ndim else dim for dim in dims) for dims in adapter.factor_dims(base.ndim)]
        if rate:
            stack = labels[1][: labels[1].index(RANK)]
            draw = functools.partial(_keys, path, tuple(base.shape[dim] for dim in stack))
            parts, labels = [*parts, build.call(draw, inputs.key, inputs.chunk)], [*labels, (*stack, BITS)]
        weights[path] = LowRank(base, parts, tuple(labels), adapter.scale, rate, functools.partial(merged.add, path))
    weights |= {path: _Trained(weights[path], inputs.params[reference_path(path)]) for path in additions.references}
    given = [*(weights[path] for path in sorted(weights)), *jax.tree.leaves(inputs[1:])]
    adapted = build.finish(inputs, defer(graph, build, given, {REFERENCE: _reference, EXPERT_LAYER: _experts}))
    if not merged:
        return adapted
    names = format_list(by_pattern(merged, spec.infos), 12)
    return adapted.with_note(f"lora: the step forms the merged {names}, which the loss uses outside a plain product")


def _keys(path: str, shape: tuple[int, ...], key: jax.Array, chunk: Any) -> jax.Array:
    for salt in (_STREAM, jnp.uint32(zlib.crc32(path.encode())), 0 if chunk is None else chunk):
        key = jax.random.fold_in(key, salt)
    return jax.random.key_data(jax.random.split(key, shape) if shape else key)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weight", "first"], meta_fields=[])
@dataclasses.dataclass(frozen=True)
class _Trained(Deferred):
    """A weight, and the value that it began with."""

    weight: Any
    first: Any

    def whole(self) -> Any:
        return self.weight

    def through(self, op: Op, position: int, operands: Sequence[Any]) -> None:
        return None

    def as_layers(self) -> Self | None:
        weight = self.weight.as_layers() if isinstance(self.weight, Deferred) else self.weight
        return None if weight is None else dataclasses.replace(self, weight=weight)


def _reference(op: Op, weight: Any) -> list[Any]:
    return [weight.first if isinstance(weight, _Trained) else weight.base if isinstance(weight, LowRank) else weight]


def _experts(op: Op, *operands: Any) -> list[Any]:
    """The experts' layer multiplies by its adapters itself, in its grouped products."""
    options, (x, mask, router, *rest) = read_options(op), [x.weight if isinstance(x, _Trained) else x for x in operands]
    *bias, down, gate, up = rest
    weights: dict[str, Any] = {}
    for path, weight in zip(WEIGHTS, (down, gate, up), strict=True):
        if isinstance(weight, LowRank) and weight.labels[:2] == ((0, 1, RANK), (0, RANK, 2)):
            weights |= dict(zip((path, *factor_paths(path)), (weight.base, *weight.parts), strict=False))
            options = options._replace(lora_scale=weight.scale)
        else:
            weights[path] = whole(weight)
    return jax.tree.leaves(routed_experts(options, x, mask, whole(router), whole(bias[0]) if bias else None, weights))
