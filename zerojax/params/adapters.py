"""Takes a model apart into arrays by path, and puts it together again.

Past this module, an NNX module, Linen's variables, an Equinox model and a plain pytree all look alike: `params`,
which are floating-point and may be trained, and `state`, which is every other array.
"""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.core import meta

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError, format_list
from zerojax.params import equinox
from zerojax.params.annotations import annotated_dims
from zerojax.params.declarations import describe
from zerojax.params.spec import ParamInfo, split_dims
from zerojax.params.trees import Arrays, PyTree, is_linen, leaf_paths
from zerojax.sharding.transfer import Streamed

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, Streamed)


class ModelArrays(NamedTuple):
    params: Arrays
    state: Arrays  # random keys are here as their bits, so that every array is a plain one


class _LeafRecord(NamedTuple):
    """One leaf of the model's pytree."""

    path: str
    kind: str  # params, state, or static for what is not an array
    dtype: Any = None  # as it came in
    static: Any = None  # the value of a static leaf
    key_impl: Any = None  # the implementation of a random key


@dataclasses.dataclass(frozen=True)
class ModelAdapter:
    """Everything about a model but its arrays, from which it can rebuild the model around other arrays."""

    parameters: dict[str, ParamInfo]
    records: tuple[_LeafRecord, ...]
    structure: jax.tree_util.PyTreeDef
    graph: nnx.GraphDef | None  # of an NNX module, whose `nnx.State` the structure then describes
    equinox_states: dict[jax.tree_util.PyTreeDef, str]  # the path of each, by its structure
    # Equinox's settings and running statistics. Version 0.1.0 trained them, so its checkpoints have them as weights.
    former_parameters: frozenset[str]
    architecture: ModelConfig | None  # a built-in model's `config`

    def join(self, arrays: ModelArrays) -> Any:
        """The model, in the form it came in, around `arrays`."""

        def leaf(record: _LeafRecord) -> Any:
            if record.kind == "static":
                return record.static
            array = getattr(arrays, record.kind)[record.path]
            return jax.random.wrap_key_data(array, impl=record.key_impl) if record.key_impl else array

        tree = self.structure.unflatten(map(leaf, self.records))
        return tree if self.graph is None else nnx.merge(self.graph, tree)

    def abstract(self, shapes: ModelArrays) -> Any:
        """The model around `shapes`. Its random keys are left as the shapes of their bits."""
        return dataclasses.replace(self, records=tuple(x._replace(key_impl=None) for x in self.records)).join(shapes)

    def for_loss(self, arrays: ModelArrays, *, evaluating: bool = False) -> Any:
        """The model as a loss function gets it."""
        model = self.join(arrays)
        if self.graph is None:
            return _without_boxes(equinox.for_inference(model) if evaluating else model)
        if evaluating:
            model.eval()
        return model

    def reseeded(self, state: Arrays, salt: jax.Array) -> Arrays:
        """`state` with `salt` folded into each of its random keys."""

        def fold(bits: jax.Array, impl: Any) -> jax.Array:
            return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(bits, impl=impl), salt))

        return state | {
            record.path: jnp.vectorize(functools.partial(fold, impl=record.key_impl), signature="(n)->(n)")(
                state[record.path]
            )
            for record in self.records
            if record.key_impl
        }

    def in_given_dtypes(self, params: Arrays) -> Arrays:
        return {
            record.path: params[record.path].astype(record.dtype) for record in self.records if record.kind == "params"
        }

    def param_tree(self, params: Arrays) -> PyTree:
        """`params` in the tree that Optax would be given in a plain loop, with other leaves masked out.

        If there are others than the model's own, as LoRA's are, they stay a dict by path.
        """
        if not params.keys() <= self.parameters.keys():
            return dict(params)
        tree = self.structure.unflatten(
            params.get(record.path, optax.MaskedNode()) if record.kind == "params" else optax.MaskedNode()
            for record in self.records
        )
        if self.graph is not None:
            return nnx.as_pure(nnx.filter_state(tree, nnx.Param))
        return tree["params"] if is_linen(tree) else tree


def split(model: Any) -> tuple[ModelAdapter, ModelArrays]:
    """Takes `model` apart without copying an array."""
    refuse_pytorch(model)
    graph, tree = nnx.split(model) if isinstance(model, nnx.Module) else (None, model)
    leaves, structure = jax.tree.flatten(tree)
    if graph is None and jax.tree_util.treedef_is_leaf(structure) and leaves and not isinstance(tree, _ARRAYS):
        raise ConfigError(
            "the model should be an NNX module, Linen's variables, a pytree of arrays, or a function that "
            f"builds one; got a {type(model).__name__}. For a Linen module, pass lambda: module.init(key, x)"
        )
    records, arrays, former = [], ModelArrays({}, {}), frozenset[str]()
    in_modules, in_states = equinox.module_paths(tree), equinox.state_paths(tree)
    for path, leaf, may_train in zip(leaf_paths(tree), leaves, _declared_parameters(tree, graph), strict=True):
        # NNX keeps what is static in its graph. In a plain pytree only a float is taken for an array.
        is_setting = type(leaf) is float and path in in_modules
        if (isinstance(leaf, float) and not is_setting) or (graph is not None and isinstance(leaf, int)):
            leaf = np.asarray(leaf)
        if is_setting or path in in_states:
            may_train, former = False, former | {path}
        if not isinstance(leaf, _ARRAYS):
            records.append(_LeafRecord(path, "static", static=leaf))
        elif may_train and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise ConfigError(f"{path} is complex; keep its real and imaginary parts as two real parameters")
        elif may_train and jnp.issubdtype(leaf.dtype, jnp.floating):
            path = path.removeprefix("params/") if graph is None and is_linen(tree) else path
            records.append(_LeafRecord(path, "params", jax.dtypes.canonicalize_dtype(leaf.dtype)))
            arrays.params[path] = leaf  # type: ignore[assignment]
        else:
            records.append(_LeafRecord(path, "state", key_impl=jax.random.key_impl(leaf) if _is_key(leaf) else None))  # type: ignore[arg-type]
            arrays.state[path] = as_bits(leaf)
    if clashes := [
        path for (path, _), count in collections.Counter(record[:2] for record in records).items() if count > 1
    ]:
        raise ConfigError(f"two leaves of the model have the path {format_list(clashes)}; rename one")
    _check_roles(records)
    shapes = {path: tuple(leaf.shape) for path, leaf in arrays.params.items()}
    parameters = describe(model, shapes)
    for path, dim in annotated_dims(tree, parameters).items():
        dims = split_dims(len(shapes[path]), dim)
        parameters[path] = dataclasses.replace(parameters[path], dims=dims, split_by="annotation")
    config = getattr(model, "config", None)
    built_in = config if isinstance(config, ModelConfig) else None
    return ModelAdapter(parameters, tuple(records), structure, graph, equinox.states(tree), former, built_in), arrays


def refuse_pytorch(model: Any) -> None:
    if any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
        raise ConfigError("the model is a PyTorch module; pass zerojax.models.from_torch(module) in its place")


def _declared_parameters(tree: PyTree, graph: nnx.GraphDef | None) -> list[bool]:
    """For each leaf, whether the model's framework calls it a parameter."""
    if graph is not None:
        variables = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
        return [isinstance(variable, nnx.Param) for variable in variables for _ in jax.tree.leaves(variable)]
    if modules := [
        m for m in jax.tree.leaves(tree, is_leaf=lambda n: isinstance(n, nnx.Module)) if isinstance(m, nnx.Module)
    ]:
        raise ConfigError(
            f"the model is a {type(tree).__name__} with an NNX {type(modules[0]).__name__} in it, whose state could "
            "not be told from its parameters; make the container a module too, such as nnx.Dict or nnx.List"
        )
    return [not is_linen(tree) or path.startswith("params/") for path in leaf_paths(tree)]


def _without_boxes(tree: PyTree) -> PyTree:
    """Linen would apply the partitioning names in its boxes to the engine's mesh, which does not have them."""

    def is_box(node: Any) -> bool:
        return isinstance(node, meta.Partitioned)

    return jax.tree.map(lambda node: node.value if is_box(node) else node, tree, is_leaf=is_box)


def _check_roles(records: list[_LeafRecord]) -> None:
    """Catches the pytrees in which what is trained would not be what the user means."""
    for record in records:
        if record.kind == "params" and (found := {"batch_stats", "opt_state"} & set(record.path.split("/"))):
            raise ConfigError(
                f"{record.path} would be trained, though it is under {found.pop()}; pass Linen's variables with the "
                "collections at the top, as in {'params': ..., 'batch_stats': ...}, and not a TrainState"
            )


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
