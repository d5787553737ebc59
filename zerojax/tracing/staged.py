"""Runs a plain loss across pipeline stages, and hands back gradients by the model's own paths.

Each step stacks the layers' weights and sends each layer to its stage. The parameters, the optimizer's state and
checkpoints keep the form that they have without stages.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zerojax.config.schema import ZeroConfig
from zerojax.loss import LossSums
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.params.spec import CUSTOM, FROZEN, ParamSpec, ParamSpecs, UpdateSpec, trained
from zerojax.pipeline.stack import LayerStack
from zerojax.sharding.axes import PIPELINE, Dim
from zerojax.sharding.zero import ZeroPlacements, zero_placements
from zerojax.shared import rows_of, with_rows
from zerojax.tracing.cutting import StageCut
from zerojax.tracing.graph import Evaluator, Value, sliced_from
from zerojax.tracing.parts import TracedParts
from zerojax.tracing.rewriting import is_trained
from zerojax.trees import Arrays, PyTree


def run_plain_loss(
    make_cut: Callable[[], StageCut],
    run_stages: Callable[[TracedParts, ParamSpecs, Arrays, PyTree], tuple[LossSums, Arrays]],
    adapter: ModelAdapter,
    params: ParamSpecs,
    mesh: Mesh,
    zero: ZeroConfig,
    arrays: ModelArrays,
    microbatches: PyTree,
    keys: jax.Array,
) -> tuple[LossSums, Arrays, Arrays]:
    """The sums, the gradients if `run_stages` gives any, and the model's state after the batch."""
    cut_for = functools.cache(lambda mesh_in_context: make_cut())

    def cut_here() -> StageCut:
        return cut_for(jax.sharding.get_abstract_mesh())

    cut = cut_here()
    state_after, changing = _states(cut, arrays.state, microbatches, keys)
    values = {name: (value,) for name, value in cut.outer.items()} | cut.stacked

    def weights_for_stages(weights: Arrays, names: Any) -> Arrays:
        evaluator = Evaluator({cut.graph.inputs[0].params[path]: weight for path, weight in weights.items()})
        return {
            name: evaluator.stack(values[name]) if name in cut.stacked else evaluator(*values[name]) for name in names
        }

    weights = weights_for_stages(arrays.params, values)
    # Each stack is first sharded as its layers are. One all-to-all then takes it to the stages, and one brings it back.
    spread = {name: _as_its_layers(values[name][0], weights[name].shape, params, mesh, zero) for name in cut.stacked}
    weights |= {name: (each.working or each.master).constrain(weights[name]) for name, each in spread.items()}
    specs = {
        name: params.get(name) or _spec(name, weight, values[name], spread.get(name), params, mesh, zero)
        for name, weight in weights.items()
    }
    stack = LayerStack(adapter, "", len(cut.layers), frozenset(cut.stacked))
    parts = TracedParts(cut_here, stack, arrays.state, jax.tree.leaves(rows_of(microbatches))[0].shape[1], params)
    sums, grads = run_stages(parts, specs, weights, (microbatches, changing))
    if not grads:
        return sums, {}, state_after

    # Most weights are parameters as they are, and their gradients keep the accumulator's dtype.
    by_param: dict[str, list[jax.Array]] = {path: [] for path in params}
    derived = {}
    for name, grad in grads.items():
        whole = None
        if name in cut.stacked:
            whole, grad = sliced_from(values[name]), spread[name].accumulator.constrain(grad)
        if whole and whole[0].param and whole[0].aval.shape == grad.shape:
            by_param[whole[0].param].append(grad)
        elif all(value.param for value in values[name]):
            for index, value in enumerate(values[name]):
                by_param[str(value.param)].append(grad[index] if name in cut.stacked else grad)
        else:
            derived[name] = grad.astype(weights[name].dtype)
    if derived:
        paths = {source.path for name in derived for value in values[name] for source in value.sources}
        read = {path: arrays.params[path] for path in sorted(paths)}
        for path, grad in jax.vjp(lambda read: weights_for_stages(read, derived), read)[1](derived)[0].items():
            by_param[path].append(grad)
    dtype = next(iter(grads.values())).dtype
    totals = {path: sum(by_param[path], jnp.zeros(param.shape, dtype)) for path, param in trained(params).items()}
    return sums, totals, state_after


def _states(cut: StageCut, state: Arrays, microbatches: PyTree, keys: jax.Array) -> tuple[Arrays, Arrays]:
    """The state after the batch, and the part of it that changes as each microbatch finds it.

    Only state that depends on no weight, such as a random stream's count, can change, so it is known in advance.
    """
    graph = cut.graph
    given, after = graph.inputs[0].state, graph.outputs[1].state
    changing = {path: value for path, value in after.items() if value is not given[path]}

    def advance(before: Arrays, inputs: tuple[PyTree, jax.Array]) -> tuple[Arrays, Arrays]:
        known = graph.bind(ModelArrays({}, state | before), with_rows(microbatches, inputs[0]), inputs[1])
        return Evaluator(known)(changing), before

    last, by_microbatch = jax.lax.scan(advance, {path: state[path] for path in changing}, (rows_of(microbatches), keys))
    return state | last, by_microbatch


def _spec(
    name: str,
    weight: jax.Array,
    values: tuple[Value, ...],
    spread: ZeroPlacements | None,
    params: ParamSpecs,
    mesh: Mesh,
    zero: ZeroConfig,
) -> ParamSpec:
    """The record of a weight that exists only during the step. A stack of layers comes with its `spread` placements."""
    dims = (Dim.LAYERS, *[None] * (weight.ndim - 1)) if spread else (None,) * weight.ndim
    update = UpdateSpec(weight.shape, CUSTOM if any(is_trained(value, params) for value in values) else FROZEN)
    if spread:
        placements = spread.map(lambda each: each.without(PIPELINE).stacked(weight.shape, PIPELINE))
    else:
        placements = zero_placements(weight.shape, mesh, zero)
    return ParamSpec((name,), weight.shape, dims, "unknown", weight.dtype, update, placements)


def _as_its_layers(
    layer: Value, shape: tuple[int, ...], params: ParamSpecs, mesh: Mesh, zero: ZeroConfig
) -> ZeroPlacements:
    """The placements of a stack of `shape` that is sharded as the parameter from which `layer` is made."""
    alike = (params[source.path] for source in sorted(layer.sources, key=str))
    param = next((param for param in alike if shape[1:] in (param.shape, param.shape[1:])), None)
    return (param.placements if param else zero_placements(shape[1:], mesh, zero)).map(lambda x: x.stacked(shape))
