"""Gets a model's arrays into their shards, without any device holding more than its own."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.typing import DTypeLike

from zerojax.config.schema import MeshConfig, ZeroConfig
from zerojax.errors import ConfigError
from zerojax.params.adapters import ModelAdapter, ModelArrays, refuse_pytorch, split
from zerojax.params.additions import Seed, with_seeds, without_seeds
from zerojax.params.quantised import Quantised
from zerojax.params.trees import Arrays
from zerojax.sharding.mesh import make_mesh
from zerojax.sharding.other_meshes import overriding_other_meshes
from zerojax.sharding.placement import Placement
from zerojax.sharding.stored import make_stored, pack
from zerojax.sharding.transfer import Streamed, spans_hosts, to_devices
from zerojax.sharding.zero import zero_placements

Forms = Mapping[str, DTypeLike | Quantised]
"""How each parameter is stored, by path."""

_building = contextvars.ContextVar("building", default=False)


class ModelSource(NamedTuple):
    """A model whose arrays are known by shape and not yet placed."""

    adapter: ModelAdapter
    shapes: ModelArrays  # with parameters in float32
    materialize: Callable[[ModelArrays, Forms], ModelArrays]  # from placements to stored arrays
    seeds: Mapping[str, Seed]  # of the adapters that it asks for
    seed_keys: Callable[[], Arrays]


def open_model(model: Any) -> ModelSource:
    """Reads the shapes of a model, or of the model that a builder returns, without allocating anything."""
    refuse_pytorch(model)
    is_builder = callable(model) and not isinstance(model, nnx.Module | linen.Module)
    # Equinox's modules, for one, are callable too, but are pytrees of their arrays.
    if is_builder and (isinstance(model, jax.tree_util.Partial) or jax.tree.leaves(model) == [model]):
        return _from_builder(model)
    return _from_arrays(model)


def sharded_model(builder: Callable[[], Any], dtype: DTypeLike, devices: Sequence[jax.Device] | None) -> Any:
    """The builder's model with its parameters in `dtype`, spread over `devices` as at stage 3, for use as it is."""
    mesh, source = make_mesh(MeshConfig(), devices), _from_builder(builder)
    placements = jax.tree.map(
        lambda leaf: zero_placements(leaf.shape, mesh, ZeroConfig()).master.unpadded(), source.shapes
    )
    model = source.adapter.join(source.materialize(placements, dict.fromkeys(source.shapes.params, dtype)))
    return with_seeds(model, source.seeds, source.seed_keys())


def to_stored(logical: Any, placement: Placement, form: DTypeLike | Quantised) -> jax.Array:
    """As `to_devices`, but it may quantise."""
    if not isinstance(form, Quantised):
        return to_devices(logical, placement, form)
    if spans_hosts(logical):
        return to_devices(jax.jit(form.pack)(logical), placement, jnp.uint8)
    return to_devices(form.streamed(logical), placement, jnp.uint8)


def in_builder() -> bool:
    """Whether the caller is running inside a model's builder, whose parameters may then be `Streamed`."""
    return _building.get()


def _from_builder(builder: Callable[[], Any]) -> ModelSource:
    """The builder is traced once, on whole shapes. XLA then has each device compute only its shards."""
    if mismatch := signature_mismatch(builder, 0):
        raise ConfigError(
            f"a model's builder is called with no arguments ({mismatch}); wrap it, as in lambda: Net(nnx.Rngs(0))"
        )
    adapters: list[ModelAdapter] = []
    streamed: dict[str, Any] = {}
    seeds: dict[str, Seed] = {}

    @jax.jit
    def build() -> tuple[ModelArrays, Arrays]:
        with overriding_other_meshes(None):
            model, found, keys = without_seeds(_keep_traced_attributes(builder()))
            adapter, arrays = split(model)
        adapters.append(adapter)
        seeds.update(found)
        streamed.update({path: leaf for path, leaf in arrays.params.items() if isinstance(leaf, Streamed)})
        return _in_master_precision(_without(streamed, arrays)), keys

    try:
        with _builder_context():
            shapes = jax.eval_shape(build)[0]
    except flax.errors.TraceContextError as error:
        raise ConfigError(
            "the builder changes an NNX object that was made outside it, which it cannot do under jit; "
            "create the nnx.Rngs inside, as in lambda: Net(nnx.Rngs(0))"
        ) from error

    def materialize(placements: ModelArrays, forms: Forms) -> ModelArrays:
        built = _without(streamed, placements)

        def stored() -> ModelArrays:
            params, state = build()[0]
            return pack(built, ModelArrays({path: _in_form(leaf, forms[path]) for path, leaf in params.items()}, state))

        with _builder_context():
            params, state = make_stored(stored, built)
        read = {path: to_stored(leaf, placements.params[path], forms[path]) for path, leaf in streamed.items()}  # type: ignore[arg-type]
        return ModelArrays(params | read, state)

    def seed_keys() -> Arrays:
        with _builder_context():
            return jax.device_get(jax.jit(lambda: build()[1])()) if seeds else {}

    shapes.params.update({path: jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for path, leaf in streamed.items()})
    return ModelSource(adapters[0], shapes, materialize, seeds, seed_keys)


def _in_form(leaf: jax.Array, form: DTypeLike | Quantised) -> jax.Array:
    """Fused with the initialiser, the quantiser could round otherwise than it does on the host."""
    return form.pack(jax.lax.optimization_barrier(leaf)) if isinstance(form, Quantised) else leaf.astype(form)


def _without(paths: Mapping[str, Any], arrays: ModelArrays) -> ModelArrays:
    return arrays._replace(params={path: leaf for path, leaf in arrays.params.items() if path not in paths})


@contextlib.contextmanager
def _builder_context() -> Iterator[None]:
    """ZeRO places the weights. Under a mesh, Flax would apply a model's own partitioning names to it."""
    token = _building.set(True)
    try:
        with jax.set_mesh(None):
            yield
    finally:
        _building.reset(token)


def _keep_traced_attributes(model: Any) -> Any:
    """Flax takes `self.table = jnp.arange(8)` for data, but under `jit` for a static value, which would leak."""
    for _, node in list(nnx.iter_graph(model)) if isinstance(model, nnx.Module) else ():
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            if isinstance(value, jax.core.Tracer) and not nnx.is_data(value) and node._pytree__is_pytree:
                setattr(node, name, nnx.data(value))
    return model


def _from_arrays(model: Any) -> ModelSource:
    model, seeds, keys = without_seeds(model)
    adapter, arrays = split(model)
    for path, leaf in (arrays.params | arrays.state).items():
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise ConfigError(f"the model's {path} is a shape without values; pass the function that builds the model")
    described = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), arrays
    )
    shapes = jax.eval_shape(_in_master_precision, described)

    def materialize(placements: ModelArrays, forms: Forms) -> ModelArrays:
        all_forms = ModelArrays(dict(forms), {path: like.dtype for path, like in shapes.state.items()})  # type: ignore[arg-type]
        return jax.tree.map(to_stored, arrays, placements, all_forms)

    return ModelSource(adapter, shapes, materialize, seeds, lambda: jax.device_get(keys))


def _in_master_precision(arrays: ModelArrays) -> ModelArrays:
    # Naming each dtype also drops weak types, which the first step would change, compiling it twice.
    return ModelArrays(
        {path: jnp.asarray(leaf, jnp.float32) for path, leaf in arrays.params.items()},
        {path: jnp.asarray(leaf, jnp.result_type(leaf)) for path, leaf in arrays.state.items()},
    )


def signature_mismatch(function: Callable[..., Any], arguments: int) -> str | None:
    """Why `function` cannot be called with so many positional arguments; None if it can."""
    if isinstance(function, type):  # NNX's metaclass hides a module's signature
        function, arguments = function.__init__, arguments + 1  # type: ignore[misc]
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # it has no signature to check
    return None
