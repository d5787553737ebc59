"""Takes the like parameters of a list of layers out of the stacks in which they are stored."""

import jax

from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, as_input
from zerojax.graph.graph import Graph, Value, sliced_from


def read_from_stacks(graph: Graph, spec: StepSpec) -> Graph:
    if not any(param.members for param in spec.params.values()):
        return graph
    build, stored, by_path = Builder(), {}, dict[str, Value]()
    for name, param in spec.params.items():
        dtype = graph.inputs.params[param.model_paths[0]].dtype
        stored[name] = Value(param.logical.shape, dtype, uses_weights=True, sources=frozenset([name]), param=name)
        by_path.update(
            zip(param.model_paths, build.unstack(stored[name]) if param.members else [stored[name]], strict=True)
        )
    inputs = jax.tree.map(as_input, graph.inputs)
    outputs = build.inline(graph, inputs._replace(params=by_path))
    after = by_path | outputs.params
    written = {
        name: build.stack([after[path] for path in param.members]) if param.members else after[name]
        for name, param in spec.params.items()
        if not outputs.params.keys().isdisjoint(param.model_paths)
    }
    return build.finish(inputs._replace(params=stored), outputs._replace(params=written))


def model_path(value: Value, spec: StepSpec) -> str | None:
    """The path of the model's parameter that `value` is, whether that is stored by itself or in a stack."""
    if (whole := sliced_from([value])) and whole[0].param and (members := spec.params[whole[0].param].members):
        return members[whole[1]]
    return value.param if value.param in spec.infos else None
