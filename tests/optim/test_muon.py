import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tests import reference
from tests.common import ONES, assert_close, collectives, make, normal, with_gradients
from zerojax import make_optimizer
from zerojax.optim import exchange
from zerojax.optim.newton_schulz import orthogonalize
from zerojax.plan import plan


def first_update(grads, *config):
    optimizer = make_optimizer(grads, ["optimizer.lr=1", "optimizer.clip_norm=0", *config])
    return jax.tree.map(np.negative, optimizer.update(grads, optimizer.init(grads))[0])


@pytest.mark.parametrize("coefficients", ["polar_express", "jordan"])
def test_both_forms_of_the_iteration_apply_the_polynomials_to_the_singular_values(coefficients):
    grads = normal(0, square=(24, 24), near=(16, 24), wide=(16, 25), tall=(63, 17), row=(1, 9))
    expected = {name: 0.2 * max(g.shape) ** 0.5 * reference.orthogonalize(g, coefficients) for name, g in grads.items()}
    assert_close(first_update(grads, f"optimizer.muon.coefficients={coefficients}"), expected, 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.1)])
def test_half_dtypes_stay_near_float64_at_any_scale(monkeypatch, dtype, tolerance):
    monkeypatch.setattr("zerojax.kernels.symmetric._SMALLEST_BLOCK", {"cpu": 24})
    grads = normal(0, square=(64, 64), wide=(32, 128), banded=(48, 100))
    grads |= {"square": grads["square"] * 1e6, "wide": grads["wide"] * 1e-9}
    for name, update in first_update(grads, f"optimizer.muon.dtype={dtype}").items():
        expected = reference.muon_direction(grads[name])
        assert np.linalg.norm(update - expected) < tolerance * np.linalg.norm(expected)


def test_one_matrix_is_updated_as_by_optax():
    grads = normal(0, w=(16, 40))
    theirs = optax.contrib.muon(1.0)
    expected = jax.tree.map(np.negative, theirs.update(grads, theirs.init(grads), grads)[0])
    assert_close(first_update(grads, "optimizer.muon={coefficients: jordan, scale: aspect}"), expected, 1e-4)


def test_the_aspect_scale_reads_kernels_as_in_by_out():
    grads = normal(0, up=(16, 64), down=(64, 16))
    expected = {
        "up": 2 * reference.orthogonalize(grads["up"]),
        "down": reference.orthogonalize(grads["down"]),
    }
    assert_close(first_update(grads, "optimizer.muon.scale=aspect"), expected, 1e-4)


def test_a_small_gradient_beside_a_huge_one_still_gets_a_full_update():
    grads = normal(0, huge=(16, 16), small=(16, 32))
    grads = {
        name: grads[name] * np.float32(norm / np.linalg.norm(grads[name]))
        for name, norm in (("huge", 5e7), ("small", 0.01))
    }
    expected = {name: reference.muon_direction(grad) for name, grad in grads.items()}
    assert_close(first_update(grads, "optimizer.clip_norm=1"), expected, 1e-4)


def test_a_momentum_that_decays_to_nothing_never_blows_up():
    base = normal(0, w=(32, 32))["w"] + 3
    updates = first_update({str(power): base * np.float32(10.0**-power) for power in (17, 18, 19, 20, 30, 50)})
    assert all(np.linalg.norm(update, 2) < 1.2 * 0.2 * 32**0.5 for update in updates.values())


@pytest.mark.parametrize("seed", range(6))
def test_any_sharding_of_any_stack_gives_the_whole_matrices_update(monkeypatch, seed):
    monkeypatch.setattr(exchange, "_ROUND_ELEMENTS_ON_CPU", 300)  # several rounds
    random = np.random.default_rng(seed)
    axis_types = [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Auto, AxisType.Explicit)][seed % 3]
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("a", "b"), axis_types=axis_types)
    grads, placed = normal(seed, x=(18, 6, 12), y=(6, 12, 6), z=(6, 12, 12)), {}
    for name, grad in grads.items():
        dims = dict(zip("ab", random.integers(-1, 3, size=2), strict=True))  # -1: replicated along that axis
        spec = PartitionSpec(*(tuple(axis for axis in dims if dims[axis] == dim) or None for dim in range(3)))
        placed[name] = jax.device_put(grad, NamedSharding(mesh, spec))
    expected = {name: np.stack([reference.muon_direction(matrix) for matrix in grad]) for name, grad in grads.items()}
    assert_close(first_update(placed, "optimizer.rules=[{match: '*', matrix: {in: 1, out: 2}}]"), expected, 1e-4)


@pytest.mark.parametrize("stage", [0, 3])
def test_each_matrix_is_orthogonalised_once_in_its_group_with_one_exchange(stage):
    grads = normal(0, **{f"up{i}": (32, 256) for i in range(4)}, **{f"down{i}": (256, 32) for i in range(4)})
    engine = make(grads, with_gradients(grads), f"zero.stage={stage}", "mesh.replicas=2", devices=8)
    lowered = engine.lower(ONES)
    # Eight matrices among the four devices of a group: every product is of a device's two.
    batches = re.findall(r"dot_general.*-> tensor<(\d+)x", lowered.as_text())
    assert batches == ["2"] * 18
    kinds = [kind for kind, _ in collectives(lowered.compile().as_text()) if kind != "all-reduce"]
    assert kinds == (["all-to-all"] * 2 if stage else ["all-gather"])


def test_the_gram_form_takes_fewer_operations_on_wide_matrices():
    def flops(aspect):
        lowered = jax.jit(lambda x: orthogonalize(x, "jordan", aspect)).lower(jnp.zeros((1, 128, 512)))
        return lowered.cost_analysis()["flops"]

    assert flops(4) < 0.7 * flops(1)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "replicas", "stage"), [(8, 1, 3), (6, 1, 0), (8, 2, 1)])
def test_devices_that_outnumber_the_matrices_share_them(devices, replicas, stage):
    shapes = {"a": (256, 256), "b": (256, 256), "tall": (2600, 257), "banded": (515, 600)}
    grads, weights = normal(0, **shapes), {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    config = ["optimizer.lr=1", f"zero.stage={stage}", f"mesh.replicas={replicas}"]
    engine, alone = (make(weights, with_gradients(grads), c, devices=n) for c, n in ((config, devices), ([], 1)))
    ours, whole = (each.lower(ONES).compile().cost_analysis()["flops"] for each in (engine, alone))
    assert ours < 2.2 * whole * replicas / devices
    engine.step(ONES)
    assert_close(engine.params, {name: -reference.muon_direction(grad) for name, grad in grads.items()}, 2e-3)


@pytest.mark.tpu_compiler
def test_on_tpus_the_exchange_holds_a_few_whole_matrices_however_many_there_are(tpus):
    def loss_fn(model, batch, key):
        return jnp.sum(model["w"] ** 2) * batch.mean()

    rules = {"optimizer": {"rules": [{"match": "w", "matrix": {"in": 1, "out": 2}}]}}
    result = plan(lambda: {"w": jnp.zeros((1024, 1024, 1024))}, loss_fn, rules, batch=ONES, target="v5e-4")
    shard = 2**30 // 4
    assert result.collectives["all-to-all"] == (2 * 16, 2 * 2 * shard * 3 // 4)  # there and back, in bfloat16
    assert result.bytes_by_kind["temporaries"] < 3 * 2 * shard + 16 * 2**24
