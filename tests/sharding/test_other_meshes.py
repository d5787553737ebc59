"""Each way of naming another mesh, or an axis that nothing binds, against the same function without it."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, Mesh, NamedSharding

from tests.common import SGD, assert_close, make, normal
from tests.passes.spelled_models import own_mesh
from zerojax import ConfigError
from zerojax.engine.initialize import prepare
from zerojax.sharding.other_meshes import overriding_other_meshes

P = jax.P
AUTO, EXPLICIT = own_mesh("data", "model"), own_mesh("data", "model", kind=AxisType.Explicit)
WIDE = Mesh(np.array(jax.devices()[4:]).reshape(2, 2), ("a", "b"))
ONES = jax.device_put(np.ones(8, np.float32), NamedSharding(EXPLICIT, P("model")))


@jax.custom_vjp
def constrained_both_ways(x):
    return with_sharding_constraint(x, P("fsdp", None, "tp"))


constrained_both_ways.defvjp(
    lambda x: (constrained_both_ways(x), None),
    lambda _, grad: (lax.pmean(with_sharding_constraint(grad, P("fsdp", None, "tp")), "batch"),),
)


def under(manager, function):
    def inside(x):
        with manager():
            return function(x)

    return inside


def by_shards(x):
    """Each of four shards gets a quarter of the last dim. It rebuilds `x` only if they have the right quarters."""

    def on_a_shard(own, scale):
        place = lax.axis_index("b") * WIDE.shape["a"] + lax.axis_index("a")
        placed = lax.dynamic_update_slice_in_dim(jnp.zeros((*own.shape[:2], 8)), own, 2 * place, 2)
        return lax.psum(placed, ("a", "b")) * scale, own

    spec = P(None, None, ("b", "a"))
    return sum(
        jax.shard_map(on_a_shard, mesh=WIDE, in_specs=(spec, None), out_specs=(P(), spec))(x, 0.5)[i] / (1 + i)
        for i in (0, 1)
    )


# Each of these is the identity on [rows, length, 8].
IDENTITIES = {
    "a spec": lambda x: with_sharding_constraint(x, P("fsdp", "sequence", ("model", "x"))),
    "nothing sharded": lambda x: with_sharding_constraint(with_sharding_constraint(x, P()), None),
    "the engine's names": lambda x: with_sharding_constraint(x, P("pipeline", "tensor", "data")),
    "a tree of specs": lambda x: with_sharding_constraint({"x": x, "y": x[0]}, {"x": P("dp"), "y": P("mp")})["x"],
    "its own mesh": lambda x: with_sharding_constraint(x, NamedSharding(WIDE, P("a", None, "b"))),
    "the mesh in context": lambda x: with_sharding_constraint(
        x, NamedSharding(jax.sharding.get_abstract_mesh(), P("z"))
    ),
    "logical names": lambda x: linen.with_logical_constraint(x, ("batch", "length", "embed")),
    "logical rules": lambda x: linen.with_logical_constraint(x, ("b", "l", "e"), (("b", "fsdp"), ("e", "tp"))),
    "rules and a mesh": lambda x: linen.with_logical_constraint(x, ("b", "l", "e"), (("b", "data"),), AUTO),
    "reshard": lambda x: jax.sharding.reshard(jax.sharding.reshard(x, P()), NamedSharding(EXPLICIT, P("data"))),
    "out_sharding": lambda x: jnp.matmul(x, jnp.eye(8), out_sharding=P("data", None, "model")),
    "a reshape": lambda x: x.reshape(-1, 8, out_sharding=P("data")).reshape(x.shape, out_sharding=P("data")),
    "a gather": lambda x: x.at[..., jnp.arange(8)].get(out_sharding=NamedSharding(EXPLICIT, P("data"))),
    "new arrays": lambda x: (
        x + jnp.zeros(8, out_sharding=P("tp")) + jnp.zeros(8, device=NamedSharding(AUTO, P("model")))
    ),
    "random numbers": lambda x: x + 0 * jax.random.normal(jax.random.key(0), x.shape, out_sharding=P("fsdp")),
    "unreduced": lambda x: jax.sharding.reshard(jnp.dot(x, jnp.eye(8), out_sharding=P(unreduced={"tp"})), P()),
    "its type": lambda x: jnp.dot(x, jnp.eye(8), out_sharding=jax.typeof(x).sharding),
    "device_put": lambda x: jax.device_put(jax.device_put(x, P("fsdp")), NamedSharding(WIDE, P("a"))),
    "jit": jax.jit(lambda x: x * 1, in_shardings=P("fsdp"), out_shardings=NamedSharding(WIDE, P("a"))),
    "auto_axes": jax.sharding.auto_axes(lambda x: x * 1, axes="model", out_sharding=P("data")),
    "explicit_axes": jax.sharding.explicit_axes(lambda x: x * 1, in_sharding=P("fsdp")),
    "an abstract mesh": under(lambda: jax.sharding.use_abstract_mesh(WIDE.abstract_mesh), jnp.positive),
    "set_mesh": under(lambda: jax.set_mesh(AUTO), lambda x: with_sharding_constraint(x, P("data", None, "model"))),
    "a constant on its mesh": lambda x: x * ONES,
    "spmd_axis_name": jax.vmap(lambda row: with_sharding_constraint(row, P(None, "model")), spmd_axis_name="fsdp"),
    "a new variable": lambda x: nnx.Variable(x, out_sharding=("fsdp", None, "model"))[...],
    "a custom derivative": constrained_both_ways,
    "a branch": lambda x: lax.cond(x.sum() < 1e9, lambda: with_sharding_constraint(x, P("dp", None, "mp")), lambda: x),
    "reductions": lambda x: lax.psum(lax.pmean(x, "data"), ("i", "j")) + 0 * lax.pmax(lax.stop_gradient(x), "i"),
    "sizes": lambda x: x[:, :, : 8 * lax.psum(1, "batch") * lax.axis_size("batch")] + lax.axis_index("batch"),
    "all_gather": lambda x: lax.all_gather(lax.all_gather(x, "batch", tiled=True), "batch")[0],
    "exchanges": lambda x: lax.psum_scatter(
        lax.ppermute(lax.all_to_all(x, "i", 0, 1, tiled=True), "i", [(0, 0)]), "i", tiled=True
    ),
    "shard_map": lambda x: jax.shard_map(
        lambda x: lax.psum(lax.pcast(x, "tp", to="varying"), "tp"), in_specs=P("fsdp"), out_specs=P("fsdp")
    )(x),
    "shard_map on its own mesh": by_shards,
}
MODEL = {"layers": [{name: x / 3 for name, x in normal(i, up=(8, 8), down=(8, 8)).items()} for i in range(2)]}
BATCH = normal(2, x=(8, 4, 8))["x"]


def loss_with(*functions):
    def loss_fn(model, x, key):
        for layer in model["layers"]:
            x += functools.reduce(lambda h, f: f(h), functions, jnp.tanh(x @ layer["up"])) @ layer["down"]
        return jnp.mean(x**2)

    return loss_fn


@pytest.mark.parametrize(
    ("devices", "config"),
    [
        (2, ["mesh.tensor=2"]),
        pytest.param(1, [], marks=pytest.mark.slow),
        pytest.param(8, ["mesh.tensor=2", "mesh.replicas=2", "layers.remat=full"], marks=pytest.mark.slow),
        pytest.param(8, ["mesh.tensor=2", "pipeline.stages=2", "batch.microbatches=2"], marks=pytest.mark.slow),
    ],
)
def test_none_of_them_changes_the_loss_or_the_gradient(devices, config):
    loss, grads = jax.value_and_grad(loss_with())(MODEL, BATCH, None)
    engine = make(MODEL, loss_with(*IDENTITIES.values()), SGD, config, devices=devices)
    assert engine.step(BATCH)["loss"] == pytest.approx(float(loss), 1e-5)
    after = jax.tree.map(np.subtract, MODEL, grads)["layers"]
    assert_close(engine.params, {f"layers/{i}/{name}": x for i, layer in enumerate(after) for name, x in layer.items()})


def graph_of(loss_fn, *config, devices=4):
    program, _ = prepare(MODEL, loss_fn, [SGD, "layers.path=null", *config], devices=jax.devices()[:devices])
    with jax.set_mesh(program.spec.mesh):
        return program.graph(BATCH)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (P("fsdp", None, "model"), [P(("replica", "data"))] * 2),
        (P("data", None, None), [P(("replica", "data"))] * 2),
        (P(None, "data"), []),
        (P(), []),
        (P(None, ("replica", "data")), [P(None, ("replica", "data"))] * 2),  # which was written for the engine
    ],
)
def test_a_constraint_is_kept_only_for_the_rows_and_then_over_all_their_axes(spec, expected):
    graph = graph_of(loss_with(lambda x: with_sharding_constraint(x, spec)), "mesh.replicas=2")
    assert [op.params["sharding"].spec for op in graph.ops if op.name == "sharding_constraint"] == expected


def test_a_builder_may_set_its_own_mesh_and_shard_its_weights():
    key = jax.device_put(jax.random.key(0), NamedSharding(EXPLICIT, P()))

    def build():
        with jax.set_mesh(AUTO):
            init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
            model = nnx.Linear(8, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(key))
            state = nnx.state(model)
            nnx.update(model, with_sharding_constraint(state, nnx.get_partition_spec(state)))
            return model

    engine = make(build, lambda model, x, key: model(x).mean(), SGD, devices=2)
    assert_close(
        engine.params, {"kernel": nnx.Linear(8, 8, kernel_init=nnx.initializers.normal(), rngs=nnx.Rngs(0)).kernel[...]}
    )


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT])
def test_a_model_with_state_on_its_own_mesh_trains_and_comes_back_while_that_is_set(mesh, tmp_path):
    def build(names, axis_name):
        rngs, init = nnx.Rngs(0), nnx.initializers.normal(0.3)
        linear = nnx.Linear(8, 8, kernel_init=nnx.with_partitioning(init, names) if names else init, rngs=rngs)
        return nnx.Sequential(linear, nnx.BatchNorm(8, axis_name=axis_name, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def trained(model, *config, devices):
        engine = make(model, lambda model, x, key: jnp.mean(jnp.sin(model(x))), SGD, *config, devices=devices)
        engine.step(BATCH)
        engine.save(tmp_path / str(devices))
        engine.wait()
        engine.load(tmp_path / str(devices))
        return {**engine.params, "mean": engine.model.layers[1].mean[...], "loss": engine.evaluate(BATCH)["loss"]}

    with jax.set_mesh(mesh):
        actual = trained(build((None, "model"), "batch"), "mesh.tensor=2", devices=4)
    assert_close(actual, trained(build(None, None), devices=1))


def test_jax_is_itself_again_afterwards_and_in_other_threads():
    constrained = jax.jit(lambda x: with_sharding_constraint(x, P("model")))
    code, mesh = with_sharding_constraint.__code__, own_mesh("replica", "data")

    def fails():
        with jax.set_mesh(mesh), pytest.raises(ValueError, match="model"):
            constrained.trace(BATCH)

    with jax.set_mesh(mesh), overriding_other_meshes(mesh), concurrent.futures.ThreadPoolExecutor(1) as pool:
        constrained.trace(BATCH)
        pool.submit(fails).result()
        NamedSharding(mesh, P("model"))
    fails()
    with pytest.raises(ValueError, match="model"):
        NamedSharding(mesh, P("model"))
    assert with_sharding_constraint.__code__ is code


def test_a_shard_map_for_the_engines_axes_stays_one_even_if_the_builder_made_it():
    rows = P(("replica", "data"))
    with overriding_other_meshes(None):
        kernel = jax.shard_map(jnp.sin, in_specs=rows, out_specs=rows)
    assert [op.name for op in graph_of(loss_with(kernel)).ops].count("shard_map") == 2


def test_a_mean_over_a_vmap_that_lacks_the_name_gets_a_warning():
    with pytest.warns(UserWarning, match="give that axis_name='batch'"):
        graph_of(loss_with(jax.vmap(lambda row: row - lax.pmean(row, "batch"))))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.shard_map(jnp.sin, mesh=AUTO, in_specs=P("data"), out_specs=P("data")), "make it where it is used"),
        (lambda x: jax.shard_map(jnp.sin, mesh=WIDE, out_specs=P("a"))(x), "give it in_specs"),
        (
            lambda x: jax.shard_map(jnp.sin, mesh=WIDE, in_specs=P("a"), out_specs=P("a"))(x[:3]),
            "of size 2, which does",
        ),
    ],
)
def test_a_shard_map_that_cannot_run_is_refused_with_the_way_out(function, message):
    with pytest.raises(ConfigError, match=message):
        graph_of(loss_with(function))
