import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

from tests import reference
from tests.common import ONES, Net, assert_close, make, muon_on, net_batch, net_loss, normal, with_gradients
from zerojax import ConfigError, load_config, make_optimizer
from zerojax.optim.schedules import make_schedule
from zerojax.params.trees import by_path


def squares(model, x, key=None):
    return jnp.mean(jnp.tanh(x @ model["w"] + model["b"]) ** 2) * 9


def plain_loop(transformation, params, batches):
    @jax.jit
    def step(params, state, x):
        updates, state = transformation.update(jax.grad(squares)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    state = transformation.init(params)
    for x in batches:
        params, state = step(params, state, x)
    return params


PARAMS = normal(0, w=(130, 131), b=131)
PARAMS["w"] /= 12
BATCHES = list(normal(1, a=(6, 130), b=(6, 130), c=(6, 130)).values())


@pytest.mark.parametrize(
    ("settings", "peer"),
    [
        ({"name": "adamw", "weight_decay": 0.1}, optax.adamw(0.01, 0.9, 0.95, 1e-4, weight_decay=0.1)),
        ({"name": "sgd"}, optax.sgd(0.01)),
        ({"name": "sgd", "momentum": 0.9}, optax.sgd(0.01, 0.9)),
        ({"name": "lion", "weight_decay": 0.1}, optax.lion(0.01, 0.9, 0.95, weight_decay=0.1)),
        ({"name": "lamb", "weight_decay": 0.1}, optax.lamb(0.01, 0.9, 0.95, 1e-4, weight_decay=0.1)),
    ],
    ids=["adamw", "sgd", "momentum", "lion", "lamb"],
)
def test_each_rule_alone_is_optaxs(settings, peer):
    engine = make(PARAMS, squares, {"optimizer": {"lr": 0.01, "eps": 1e-4, **settings}}, devices=3)
    for x in BATCHES:
        engine.step(x)
    assert_close(engine.params, plain_loop(optax.chain(optax.clip_by_global_norm(1), peer), PARAMS, BATCHES))


@pytest.mark.parametrize(
    "transformation",
    [optax.adafactor(0.01), optax.adamw(0.01, eps=1e-4, weight_decay=0.5, mask={"w": True, "b": False})],
    ids=["means over padded dims", "a mask in the model's tree"],
)
def test_a_users_transformation_sees_what_it_would_in_a_plain_loop(transformation):
    engine = make(PARAMS, squares, "optimizer.rules=[{match: b, lr_scale: 0.5}]", devices=3, optimizer=transformation)
    for x in BATCHES:
        engine.step(x)
    halve = optax.masked(optax.scale(0.5), {"w": False, "b": True})
    assert_close(engine.params, plain_loop(optax.chain(transformation, halve), PARAMS, BATCHES))


@pytest.mark.parametrize(("config", "norm"), [(None, 5), ("optimizer.clip_norm=1", 1), ({"gradient_clipping": 2}, 2)])
def test_a_users_transformation_is_clipped_only_if_the_config_asks(config, norm):
    engine = make({"w": np.zeros(2)}, with_gradients([np.float32([3, 4])]), config, optimizer=optax.sgd(1.0))
    engine.step(ONES)
    assert np.linalg.norm(engine.params["w"]) == pytest.approx(norm)
    assert engine.config.optimizer.clip_norm == (norm if config else 0)
    assert load_config(engine.config).optimizer.clip_norm == (norm if config else 1)


def test_a_users_transformation_leaves_frozen_parts_of_a_module_alone_and_reports_an_injected_rate():
    transformation = optax.inject_hyperparams(optax.adamw)(learning_rate=0.25)
    engine = make(Net(nnx.Rngs(0)), net_loss, "optimizer.rules=[{match: up/*, lr_scale: 0}]", optimizer=transformation)
    before = engine.params
    assert engine.step(net_batch(0))["lr"] == 0.25
    assert [path for path in before if (before[path] == engine.params[path]).all()] == ["up/kernel"]
    assert (6, 14) not in [leaf.shape for leaf in jax.tree.leaves(engine.state.optimizer)]


def test_a_gradient_within_the_limit_is_not_clipped_and_neither_is_its_update():
    grads = normal(0, w=(8, 8))
    grads["w"] *= 0.5 / np.linalg.norm(grads["w"])
    engine = make(grads, with_gradients(grads), muon_on("w"), "optimizer.lr=10", "optimizer.clip_norm=1")
    assert engine.step(ONES)["grad_norm"] == pytest.approx(0.5)
    assert_close(engine.params, {"w": grads["w"] - 10 * reference.muon_direction(grads["w"])}, 1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "constant"}, [0, 0.5, 1, 1, 1, 1, 1, 1]),
        ({"name": "linear", "final_scale": 0.2}, [0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ({"name": "cosine"}, [0, 0.5, 1, 0.853553, 0.5, 0.146447, 0, 0]),
        ({"name": "wsd", "decay_fraction": 0.3}, [0, 0.5, 1, 1, 1, 0.5, 0, 0]),
        ({"name": "cosine", "warmup_steps": 10}, np.arange(8) / 10),
        ({"name": "linear", "warmup_steps": 0, "total_steps": 4}, [1, 0.75, 0.5, 0.25, 0, 0, 0, 0]),
    ],
)
def test_schedules_have_their_shapes(settings, expected):
    schedule = make_schedule(load_config({"schedule": {"warmup_steps": 2, **settings}}).schedule, run_steps=6)
    np.testing.assert_allclose(schedule(np.arange(8)), expected, atol=1e-6)


def test_settings_that_a_users_transformation_replaces_are_pointed_out():
    settings = ["optimizer.lr=1", "optimizer.clip_norm=2"]
    with pytest.warns(UserWarning, match="the place of the config's optimizer.lr$"):
        engine = make(normal(0, w=3), with_gradients([1.0]), *settings, optimizer=optax.sgd(1.0))
    assert "clipped to norm 2" in engine.summary()


@pytest.mark.parametrize("name", ["cosine", "linear", "wsd"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "set schedule.total_steps"),
        (["run.epochs=2"], "set schedule.total_steps"),
        (["schedule.total_steps=200", "schedule.warmup_steps=1000"], "200 includes the warm-up"),
    ],
)
def test_a_decay_with_no_length_is_refused(name, settings, message):
    config = [f"schedule.name={name}", *settings]
    with pytest.raises(ConfigError, match=message):
        make_optimizer(PARAMS, config)
    with pytest.raises(ConfigError, match=message):
        make(PARAMS, squares, config)


def test_make_optimizer_drives_an_nnx_optimizer_as_the_engine_does():
    rules = [{"match": "norm/*", "lr_scale": 0}, {"match": "down/*", "use": "adamw"}]  # it cannot see the head
    config = {"optimizer": {"lr": 0.02, "weight_decay": 0.1, "rules": rules}}
    model = Net(nnx.Rngs(0))
    engine = make(model, net_loss, config, devices=2)
    optimizer = nnx.Optimizer(model, make_optimizer(nnx.state(model, nnx.Param), config), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, batch: optimizer.update(model, nnx.grad(net_loss)(model, batch, None)))
    for seed in range(3):
        step(model, optimizer, net_batch(seed))
        engine.step(net_batch(seed))
    assert_close(by_path(nnx.state(model, nnx.Param)), engine.params)


def test_make_optimizer_drives_a_sharded_train_state_with_one_compilation(compilations):
    module, mesh = linen.Dense(16), jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    start = normal(0, kernel=(8, 16), bias=16)
    params = jax.device_put(
        start,
        {
            "kernel": NamedSharding(mesh, PartitionSpec(None, "x")),
            "bias": NamedSharding(mesh, PartitionSpec()),
        },
    )
    state = TrainState.create(apply_fn=module.apply, params=params, tx=make_optimizer(params, "optimizer.lr=0.02"))
    state = state.replace(step=jax.device_put(np.int32(0), params["bias"].sharding))
    momentum = state.opt_state.groups.inner_states["muon"].inner_state["kernel"]["momentum"]
    assert momentum.sharding.shard_shape(momentum.shape) == (8, 4)

    def loss(params, x):
        return jnp.mean(module.apply({"params": params}, x) ** 2)

    @jax.jit
    def own_step(state, x):
        return state.apply_gradients(grads=jax.grad(loss)(state.params, x))

    batches = list(normal(1, a=(16, 8), b=(16, 8), c=(16, 8)).values())
    for x in batches:
        state = own_step(state, x)
    assert compilations.count("jit(own_step)") == 1
    assert_close(state.params, reference.train(start, loss, batches, lr=0.02, muon=["kernel"])[0])


def test_make_optimizer_refuses_another_tree():
    with pytest.raises(ConfigError, match=r"made for another tree.*differ in b, c"):
        make_optimizer(PARAMS).init({"w": PARAMS["w"], "c": PARAMS["b"]})


@pytest.mark.parametrize("name", ["constant", "cosine", "linear", "wsd"])
def test_lengths_may_be_beyond_32_bits(name):
    config = load_config({"schedule": {"name": name, "warmup_steps": 4e9}, "run": {"steps": 8e9}})
    assert jax.jit(make_schedule(config.schedule, config.run.steps))(10**9) == pytest.approx(0.25)
