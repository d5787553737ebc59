import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tests import reference
from tests.common import ONES, assert_close, collectives, make, muon_on, normal, with_gradients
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
def test_half_dtypes_stay_near_float64_at_any_scale(dtype, tolerance):
    """From 256 rows, the symmetric products are taken in blocks."""
    grads = normal(0, square=(64, 64), wide=(32, 128), banded=(256, 400))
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
    engine = make(grads, with_gradients(grads), muon_on("*"), f"zero.stage={stage}", "mesh.replicas=2", devices=8)
    lowered = engine.lower(ONES)
    # Eight matrices among the four devices of a group: every product is of a device's two.
    batches = re.findall(r"dot_general.*-> tensor<(\d+)x", lowered.as_text())
    assert batches == ["2"] * 6  # the Gram form's products, each of which stands once in its loop
    kinds = [kind for kind, _ in collectives(lowered.compile().as_text()) if kind != "all-reduce"]
    assert kinds == (["all-to-all"] * 2 if stage else ["all-gather"])


def operations(jaxpr):
    """Of the products that run. A loop of unknown length says its mean length in its name."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (dim,), _ = equation.params["dimension_numbers"][0]
            total += 2 * equation.outvars[0].aval.size * equation.invars[0].aval.shape[dim]
        trips = equation.params.get("length", 1)
        if equation.primitive.name == "while":
            trips = float(re.findall(r"trips_([\d.]+)", str(equation.source_info.name_stack))[-1])
        total += trips * sum(map(operations, jaxprs_in_params(equation.params)))
    return total


def operations_on_a_device(grads):
    optimizer = make_optimizer(grads, "optimizer.clip_norm=0")
    return operations(jax.make_jaxpr(lambda grads: optimizer.update(grads, optimizer.init(grads)))(grads).jaxpr)


def test_the_gram_form_takes_fewer_operations_on_wide_matrices():
    def count(aspect):
        return operations(jax.make_jaxpr(lambda x: orthogonalize(x, "jordan", aspect))(jnp.zeros((1, 128, 512))).jaxpr)

    assert (count(4), count(1)) == (2 * (4 * 4 + 14) * 128**3, 2 * (10 * 4 + 5) * 128**3)


def test_near_shapes_share_a_program_and_each_keeps_its_own_update():
    # The last two are near in size, but on either side of the aspect at which the polynomials change.
    grads = normal(0, a=(20, 20), b=(21, 23), c=(26, 22), d=(18, 27), e=(18, 28))
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    placed = jax.device_put(grads, NamedSharding(mesh, PartitionSpec()))
    optimizer = make_optimizer(placed, ["optimizer.lr=1", "optimizer.clip_norm=0"])
    lowered = jax.jit(lambda grads: optimizer.update(grads, optimizer.init(grads))[0]).lower(placed)
    assert lowered.as_text().count("dot_general") == 3 + 6  # one plain iteration, and one in the Gram form
    assert_close(lowered.compile()(placed), {name: -reference.muon_direction(g) for name, g in grads.items()}, 1e-4)


def test_shapes_that_are_far_apart_are_not_padded():
    large, small = normal(0, large=(512, 512)), normal(0, small=(384, 384))
    assert operations_on_a_device(large | small) == operations_on_a_device(large) + operations_on_a_device(small)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "replicas", "stage"), [(8, 1, 3), (6, 1, 0), (8, 2, 1)])
def test_devices_that_outnumber_the_matrices_share_them(devices, replicas, stage):
    shapes = {"a": (256, 256), "b": (256, 256), "tall": (2600, 257), "banded": (515, 600)}
    grads, weights = normal(0, **shapes), {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    config = [muon_on("*"), "optimizer.lr=1", f"zero.stage={stage}", f"mesh.replicas={replicas}"]
    engine = make(weights, with_gradients(grads), config, devices=devices)
    mesh = Mesh(np.array(jax.devices()[: devices // replicas]), ("data",))
    shared = jax.device_put(grads, NamedSharding(mesh, PartitionSpec()))
    assert operations_on_a_device(shared) < 2.2 * operations_on_a_device(grads) * replicas / devices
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
