import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from tests.common import SGD, Net, assert_close, make, net_batch, net_loss, normal
from zerojax import ConfigError, Loss
from zerojax.params.trees import by_path


def shifted_batch(seed):
    batch = net_batch(seed)
    return batch | {"x": batch["x"] + np.arange(24, dtype=np.float32)[:, None] // 6}  # each device has another mean


def test_an_nnx_module_trains_as_in_flaxs_own_loop_with_statistics_over_all_devices():
    model = Net(nnx.Rngs(0))
    engine = make(model, net_loss, SGD, "optimizer.lr=0.1", devices=4)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, batch: optimizer.update(model, nnx.grad(net_loss)(model, batch, None)))
    for seed in range(3):
        step(model, optimizer, shifted_batch(seed))
        engine.step(shifted_batch(seed))
    ours, theirs = (by_path(nnx.state(m, nnx.Not(nnx.RngKey))) for m in (engine.model, model))
    assert_close(ours, theirs)

    model.eval()
    batch = net_batch(9, rows=7)  # evaluation takes any number of rows
    assert_close(engine.evaluate(batch), {"loss": net_loss(model, batch, None), "count": 7})
    assert not engine.model.dropout.deterministic


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(14, use_bias=False, kernel_init=init)(x))
        return linen.Dense(3)(x)


def test_linen_variables_train_and_carry_their_collections():
    def build():
        return LinenNet().init(jax.random.key(0), jnp.ones((1, 6)), train=False)

    def mean_loss(params, variables, batch):
        out, state = LinenNet().apply({**variables, "params": params}, batch["x"], train=True, mutable=["batch_stats"])
        return jnp.mean((out - batch["y"]) ** 2), state

    def loss_fn(variables, batch, key):
        mean, state = mean_loss(variables["params"], variables, batch)
        return Loss(total=mean * len(batch["x"]), count=len(batch["x"]), state=state)

    def eval_fn(variables, batch, key):
        return 0.0, {"out": LinenNet().apply(variables, batch["x"], train=False).mean()}

    engine, variables = make(build, loss_fn, SGD, devices=4, eval_fn=eval_fn), jax.jit(build)()
    engine.step(batch := shifted_batch(0))
    grads, state = jax.jit(jax.grad(mean_loss, has_aux=True))(variables["params"], variables, batch)
    variables = {"params": jax.tree.map(jnp.subtract, variables["params"], grads), **state}
    assert list(engine.params) == [
        "BatchNorm_0/bias",
        "BatchNorm_0/scale",
        "Dense_0/kernel",
        "Dense_1/bias",
        "Dense_1/kernel",
    ]
    assert jax.tree.structure(engine.model) == jax.tree.structure(variables)
    assert_close(by_path(engine.model), by_path(variables))
    assert engine.evaluate(batch)["out"] == pytest.approx(float(eval_fn(variables, batch, None)[1]["out"]), abs=1e-5)


class Normed(linen.Module):
    """Its kinds keep statistics of the activations, of a weight, and inside one of Linen's transformations."""

    kind: str

    @linen.compact
    def __call__(self, x, train):
        if self.kind == "spectral":
            return linen.SpectralNorm(linen.Dense(3))(x, update_stats=train)
        norm = linen.remat(linen.BatchNorm) if self.kind == "remat" else linen.BatchNorm
        return linen.BatchNorm(use_running_average=not train, name="last")(norm(use_running_average=not train)(x))


def linen_engine(kind, *, train, state=lambda updates: None):
    apply = jax.jit(lambda variables, x: Normed(kind).apply(variables, x, train, mutable=["batch_stats"]))

    def loss_fn(variables, x, key):
        out, updates = apply(variables, x)
        return Loss(total=out.sum(), state=state(updates))

    shapes = jax.eval_shape(lambda: Normed(kind).init(jax.random.key(0), X, False))
    return make(jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes), loss_fn, SGD)


X = net_batch(0)["x"]


@pytest.mark.parametrize("kind", ["batch", "spectral", "remat"])
def test_linen_statistics_that_are_dropped_are_refused(kind):
    engine = linen_engine(kind, train=True)
    for _ in range(2):  # the second time, JAX has a trace of `apply`
        with pytest.raises(ConfigError, match="the loss drops its new values of batch_stats/"):
            engine.step(X)
    assert "layers" in linen_engine(kind, train=False).summary(X)


def test_linen_statistics_are_all_returned_or_kept_on_purpose():
    def only_the_last(updates):
        return {"batch_stats": {"last": updates["batch_stats"]["last"]}}

    with pytest.raises(ConfigError, match="values of batch_stats/BatchNorm_0/mean, batch_stats/BatchNorm_0/var;"):
        linen_engine("batch", train=True, state=only_the_last).step(X)
    with pytest.raises(ConfigError, match="for evaluation runs the model in training mode"):
        linen_engine("batch", train=True, state=lambda updates: updates).evaluate(X)
    assert linen_engine("batch", train=True, state=lambda updates: {}).evaluate(X)["loss"] == pytest.approx(X.size)


@pytest.mark.parametrize("transform", [lambda apply, **_: apply, jax.jit], ids=["plain", "jit"])
def test_a_linen_teacher_of_the_same_class_needs_no_returned_statistics(transform):
    apply = transform(lambda own, x, train: Normed("batch").apply(own, x, train, mutable=True), static_argnums=2)

    def loss_fn(variables, x, key):
        student, teacher = ({name: variables[name][part] for name in variables} for part in ("student", "teacher"))
        out, updates = apply(student, apply(teacher, x, False)[0], True)
        return Loss(total=out.sum(), state={"batch_stats": {"student": updates["batch_stats"]}})

    one = Normed("batch").init(jax.random.key(0), X, False)
    assert "layers" in make({name: {"student": x, "teacher": x} for name, x in one.items()}, loss_fn, SGD).summary(X)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.a = nnx.Linear(6, 6, use_bias=False, rngs=rngs)
        self.lm_head = nnx.Linear(6, 6, use_bias=False, rngs=rngs)
        self.lm_head.kernel = self.a.kernel
        self.b = nnx.Linear(6, 6, use_bias=False, rngs=rngs)
        self.again = nnx.List([self.b])


def tied_loss(model, x, key):
    return jnp.mean(model.lm_head(model.b(model.again[0](model.a(x)))) ** 2)


def test_a_shared_weight_is_one_parameter_with_the_sum_of_its_gradients():
    model, x = Tied(nnx.Rngs(0)), net_batch(0)["x"]
    engine = make(model, tied_loss, SGD, devices=2)
    grads = by_path(nnx.grad(tied_loss)(model, x, None))
    before = engine.params
    assert engine.step(x)["grad_norm"] == pytest.approx(float(optax.tree.norm(grads)), rel=1e-5)
    assert_close({path: before[path] - after for path, after in engine.params.items()}, grads)
    copy = engine.model
    assert copy.lm_head.kernel is copy.a.kernel


def test_rules_and_routing_see_every_path_of_a_shared_weight():
    engine = make(lambda: Tied(nnx.Rngs(0)), tied_loss, "optimizer.rules=[{match: b/kernel, lr_scale: 0}]")
    assert engine.summary().groups == {"adamw": 36, "frozen": 36}


def test_a_plain_pytree_keeps_its_form_and_is_never_tied():
    shared = jnp.ones(3)
    model = {
        "layers": [shared, (shared, None)],
        "order": np.array([2, 0, 1]),
        "activation": jnp.tanh,
        "gain": 2.0,
    }

    def loss_fn(model, x, key):
        return model["activation"](0.0) + model["gain"] * jnp.sum(model["layers"][0][model["order"]] * x.mean(0))

    engine = make(model, loss_fn, SGD)
    engine.step(np.float32([[1, 2, 3]]))
    assert_close(engine.params, {"gain": -4, "layers/0": [-3, -5, -1], "layers/1/0": [1, 1, 1]})
    assert jax.tree.structure(engine.model) == jax.tree.structure(model)
    assert engine.model["order"].tolist() == [2, 0, 1]


def test_only_parameters_are_cast_to_bfloat16():
    class Rotary(Net):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.frequencies = jnp.float32([1.001])
            self.table = nnx.Variable(jnp.float32([1.001]))

    def loss_fn(model, batch, key):
        assert model.up.kernel.dtype == model.norm.scale.dtype == jnp.bfloat16
        assert model.frequencies.dtype == model.table.dtype == model.norm.mean.dtype == batch["x"].dtype == jnp.float32
        model.sow(nnx.Intermediate, "seen", batch["x"])
        return net_loss(model, batch, key)

    engine = make(lambda: Rotary(nnx.Rngs(0)), loss_fn, "precision.compute=bfloat16")
    engine.step(net_batch(0))
    model = engine.model
    assert model.frequencies == model.table[...] == np.float32(1.001)
    assert model.norm.mean.dtype == model.up.kernel.dtype == jnp.float32


@pytest.mark.parametrize("remat", [False, True])
def test_dropout_masks_differ_by_row_layer_and_step_and_repeat_in_the_backward_pass(remat):
    class Masks(nnx.Module):
        def __init__(self, rngs):
            self.w = nnx.Param(jnp.zeros((3, 32, 64)))
            self.first, self.second = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def forward(model, rows, key):
        ones = jnp.ones((len(rows), 64))
        masks = jnp.stack([model.first(ones), model.second(ones), 2.0 * jax.random.bernoulli(key, 0.5, ones.shape)])
        return Loss(
            total=jnp.sum(masks * model.w[...][:, rows]),
            count=0.25,
            metrics={"seen": jnp.zeros((3, 32, 64)).at[:, rows].set(4 * masks)},
        )

    engine = make(
        lambda: Masks(nnx.Rngs(0)),
        nnx.remat(forward) if remat else forward,
        SGD,
        "batch.microbatches=4",
        devices=8,
    )
    masks = []
    for _ in range(2):
        before = engine.params["w"]
        masks.append(np.asarray(engine.step(np.arange(32))["seen"]))
        np.testing.assert_array_equal(before - engine.params["w"], masks[-1])
    assert len(np.unique(np.reshape(masks, (-1, 64)), axis=0)) == 2 * 3 * 32


def test_an_nnx_models_own_partitioning_names_need_no_mesh_axis():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    engine = make(lambda: nnx.Linear(6, 3, kernel_init=init, rngs=nnx.Rngs(0)), net_loss, devices=2)
    batch = net_batch(0)
    assert engine.step(batch)["loss"] == pytest.approx(np.mean((batch["x"].sum(1, keepdims=True) - batch["y"]) ** 2))
    assert engine.model.kernel.shape == (6, 3)


def test_what_would_silently_go_untrained_or_stale_is_refused():
    engine = make({"params": normal(0, w=2), "temperature": np.ones(())}, lambda v, x, key: v["params"]["w"].sum())
    with pytest.raises(ConfigError, match=r"beside 'params' \(temperature\) would never change"):
        engine.step(np.ones(2))
    variables = {"params": normal(0, w=2), "batch_stats": normal(0, mean=2)}
    engine = make(variables, lambda v, x, key: (v["params"]["w"].sum(), {"batch_stats": {"mean": x}}))
    with pytest.raises(ConfigError, match="collection 'batch_stats' as a metric"):
        engine.step(np.ones(2))


OUTSIDE = nnx.Rngs(0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LinenNet(), r"For a Linen module, pass lambda: module.init"),
        (Net, "called with no arguments.*rngs"),
        (lambda: Net(OUTSIDE), "create the nnx.Rngs inside"),
        (lambda: None, "no floating-point parameters"),
        ({"count": np.arange(3)}, "no floating-point parameters"),
        ({"a/b": np.ones(2), "a": {"b": np.ones(2)}}, "two leaves of the model have the path a/b"),
        ({"w": jax.ShapeDtypeStruct((2,), np.float32)}, "w is a shape without values"),
        ({"w": np.ones(2, np.complex64)}, "w is complex"),
        ({"encoder": {"batch_stats": np.ones(2)}}, "encoder/batch_stats would be trained"),
        (lambda: [Net(nnx.Rngs(0))], "nnx.Dict or nnx.List"),
    ],
)
def test_what_is_not_a_model_is_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        make(model, net_loss)


def test_returned_state_must_belong_to_the_model():
    variables = {"params": normal(0, w=2), "batch_stats": normal(0, mean=2)}
    engine = make(variables, lambda v, x, key: Loss(total=v["params"]["w"].sum(), count=1, state={"mean": x}))
    with pytest.raises(
        ConfigError, match=r"has mean, which is not in the model's state \(the nearest is batch_stats/mean"
    ):
        engine.step(np.ones(2))
