"""`compiler.kernels`, and the trial that a kernel passes before a step uses it, on a model as a user writes one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import ROOT, SGD, assert_close, finish, make, start_python
from tests.train.runs import free_port
from zerojax.kernels import attention_tpu, grouped, norm_tpu, symmetric, symmetric_gpu
from zerojax.kernels.selection import KernelSelection
from zerojax.kernels.trials import relative_error
from zerojax.plan import plan

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
INTERPRET = "compiler.kernels=interpret"


class Block(nnx.Module):
    def __init__(self, rngs):
        self.qkv, self.out = nnx.LinearGeneral(16, (3, 2, 8), rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x, segments):
        attended = zerojax.attention(*jnp.unstack(self.qkv(x), axis=2), segments=segments)
        return x + self.out(attended.reshape(x.shape))


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.blocks = nnx.Embed(4096, 16, rngs=rngs), nnx.List([Block(rngs), Block(rngs)])


def loss_fn(model, batch, key):
    x = 4 * model.embed(batch["tokens"])
    for block in model.blocks:
        x = block(x, batch["segments"])
    return jnp.mean(jnp.sin(x))


def batch_of(length):
    random = np.random.default_rng(0)
    return {
        "tokens": random.integers(4096, size=(4, length)),
        "segments": np.cumsum(random.random((4, length)) < 0.005, 1),
    }


def stepped(length, *settings, devices=1):
    engine = make(Model, loss_fn, SGD, *settings, devices=devices)
    engine.step(batch_of(length))
    return engine


@functools.cache
def expected(length):
    return dict(stepped(length, "compiler.kernels=xla").params)


def break_splash(setattr=setattr):
    """The gradient of the queries becomes 30% too small, and all else stays right."""
    attend = attention_tpu.attend

    def broken(queries, *arguments, **settings):
        return attend(0.7 * queries + jax.lax.stop_gradient(0.3 * queries), *arguments, **settings)

    setattr(attention_tpu, "attend", broken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "settings", "devices"),
    [
        (128, [INTERPRET], 1),
        slow(1024, [INTERPRET, "zero.stage=3", "layers.remat=full"], 2),
        slow(1024, [INTERPRET, "mesh.context=2", "mesh.tensor=2"], 4),
        slow(1024, [INTERPRET, "pipeline.stages=2", "batch.microbatches=2"], 4),
        slow(1024, ["zero.stage=3", "mesh.tensor=2", "layers.remat=full"], 4),
        slow(1024, ["pipeline.stages=2", "batch.microbatches=2"], 4),
    ],
    ids=str,
)
def test_no_kernel_and_no_layout_changes_the_step(length, settings, devices):
    engine = stepped(length, *settings, devices=devices)
    assert_close(engine.params, expected(length), 1e-6)
    (line,) = engine.summary().kernels
    assert line.startswith("kernels: splash attention" if INTERPRET in settings else "kernels: none")


def test_a_kernel_with_a_wrong_gradient_is_turned_off_and_the_step_is_right(monkeypatch):
    break_splash(monkeypatch.setattr)
    said = "splash attention is turned off, since on .* its gradient of the queries is off by 30%.* which is slower"
    with pytest.warns(UserWarning, match=said):
        engine = stepped(128, INTERPRET)
    assert_close(engine.params, expected(128), 1e-6)
    used, rejected = engine.summary().kernels
    assert used.startswith("kernels: Pallas norm, interpreted; each agreed")
    assert "off by 30%" in rejected
    assert rejected in engine.summary()


def test_a_summary_with_a_batch_tells_of_kernels_that_do_not_compile_or_apply(monkeypatch):
    monkeypatch.setattr(norm_tpu, "total", lambda *_, **__: 1 / 0)
    engine = make(Model, loss_fn, SGD, INTERPRET)
    assert "the first step chooses them" in engine.summary()
    with pytest.warns(UserWarning, match="Pallas norm is turned off, since it does not compile or run .ZeroDivision"):
        none, _, note = engine.summary(batch_of(100)).kernels
    assert none == "kernels: none"
    assert note.endswith(
        "attention takes the plain path, since splash takes lengths that are multiples of 128, not 100"
    )


@pytest.mark.parametrize(("mode", "has_kernel"), [("auto", True), ("xla", False)])
def test_xla_turns_off_a_kernel_that_the_config_names(mode, has_kernel):
    config = [SGD, "optimizer.clip_norm=1", "optimizer.norm_backend=pallas", f"compiler.kernels={mode}"]
    params = {"w": jnp.ones((4, 4))}
    engine = make(params, lambda model, batch, key: jnp.mean(batch @ model["w"]), *config)
    assert ("Pallas norm" in engine.summary(np.ones((2, 4), np.float32))) == has_kernel
    optimizer = zerojax.make_optimizer(params, config)
    assert (
        "pallas_call" in str(jax.make_jaxpr(optimizer.update)(params, optimizer.init(params), params))
    ) == has_kernel


def test_wrong_products_give_way_to_their_plain_paths(monkeypatch):
    monkeypatch.setattr(symmetric_gpu, "in_tiles", lambda left, right: jnp.triu(symmetric.in_blocks(left, right)))
    outer_of_nans = grouped.KERNELS["loop"]._replace(outer=lambda *x: grouped._loop_outer(*x).at[1, 0, 0].set(np.nan))
    monkeypatch.setitem(grouped.KERNELS, "mosaic", outer_of_nans)
    x, sizes = jnp.ones((4, 4), jnp.bfloat16), np.array([1, 3])
    with KernelSelection().in_force():
        with pytest.warns(UserWarning, match="symmetric product is turned off.* its result is off by"):
            assert (symmetric.by_kernel(x, x) == 4).all()
        with pytest.warns(UserWarning, match="grouped product is turned off.* gradient of the matrices is not finite"):
            gradient = jax.grad(lambda w: grouped.proven_product("mosaic", x, w, sizes).sum())(jnp.stack([x, x]))
    assert (gradient == sizes[:, None, None]).all()


@pytest.mark.slow
def test_float8_products_that_are_wrong_give_way_to_ordinary_ones(monkeypatch):
    def through_layers(model, x, key):
        return jnp.mean(functools.reduce(lambda x, layer: jnp.sin(x @ layer["w"]), model["layers"], x))

    def step(*settings):
        random = np.random.default_rng(0)
        weights = [{"w": random.standard_normal((256, 256), np.float32) / 16} for _ in range(2)]
        engine = make({"layers": weights}, through_layers, SGD, *settings)
        engine.step(random.standard_normal((8, 256), np.float32))
        return engine

    assert "float8 product" in step("precision.float8=true", INTERPRET).summary().kernels[0]
    monkeypatch.setattr("zerojax.kernels.float8.float8_dot", lambda left, right, **_: 2 * left @ right)
    with pytest.warns(UserWarning, match="float8 product is turned off"):
        assert_close(step("precision.float8=true", INTERPRET).params, step().params, 1e-7)


def test_one_wrong_block_is_not_lost_among_right_ones():
    exact = np.ones(1600)
    assert relative_error(np.where(np.arange(1600) < 100, 1.1, exact), exact) == pytest.approx(0.1)


def test_interpret_is_refused_for_accelerators():
    with pytest.raises(
        zerojax.ConfigError, match=r"compiler.kernels interpret .* the devices are TPUs; set it to auto"
    ):
        plan(Model, loss_fn, INTERPRET, batch=batch_of(128), target="v5e-4")


@pytest.mark.slow
def test_a_kernel_that_fails_on_one_host_is_turned_off_on_both():
    code = f"""if True:
        import sys
        from zerojax.train import cluster
        cluster.join("127.0.0.1:{free_port()}", 2, int(sys.argv[1]), 60)
        from tests.kernels.test_selection import *
        if jax.process_index() == 1:
            break_splash()
        engine = make(Model, loss_fn, SGD, INTERPRET, devices=2)
        engine.step({{name: x[engine.local_rows(4)] for name, x in batch_of(128).items()}})
        print(*engine.summary().kernels, "norm", np.linalg.norm(engine.params["blocks/0/qkv/kernel"]))
    """
    processes = [start_python("-W", "ignore", "-c", code, index, cwd=ROOT) for index in range(2)]
    for status, output in map(finish, processes):
        assert status == 0, output
        assert "splash attention is turned off" in output
        assert float(output.split()[-1]) == pytest.approx(np.linalg.norm(expected(128)["blocks/0/qkv/kernel"]), 1e-6)
