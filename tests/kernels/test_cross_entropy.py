"""The loss and its gradients in `hidden`, `head` and `weights`, against NumPy.

| choice | branches |
|---|---|
| chunks | one for each position below length 8; 8 up to length 8192; then one for each 1024; even or padded |
| layout | one device; rows split; rows that do not divide; positions split; the vocabulary split too; each padded |
| head | whole; in teams from 2²⁸ elements, if a ZeRO group divides the vocabulary and no positions are split |
| teams | one; several, from nine devices on; replicas; an expert axis |
| dtype | float32; bfloat16; float16, which rescales the weights |
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import ROOT, finish, normal, start_python
from zerojax.config.schema import MeshConfig
from zerojax.kernels.cross_entropy import _in_teams, cross_entropy
from zerojax.sharding.mesh import make_mesh

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def on_devices(count, **axes):
    return jax.set_mesh(make_mesh(MeshConfig(**axes), jax.devices()[:count]))


def inputs(rows, length, width=8, vocab=11, dtype=np.float32):
    """The first targets are the ends of the vocabulary, and a sixth of the weights are zero."""
    hidden, weights = normal(0, hidden=(rows, length, width), weights=(rows, length)).values()
    # Drawing a large head would take longer than its test. With a prime period, no two shards are alike.
    head = np.resize((normal(1, head=100_003)["head"] / width**0.5).astype(dtype), (width, vocab))
    targets = np.random.default_rng(0).integers(vocab, size=(rows, length))
    targets.flat[:2] = vocab - 1, 0
    return hidden.astype(dtype), head, targets, np.maximum(weights + 1, 0)


def numpy_results(hidden, head, targets, weights, scale):
    """The scaled total, and its gradients in `hidden`, `head` and `weights`."""
    is_large = max(targets.size, len(head)) * head.shape[1] > 2**26
    x, head, factors = (
        np.asarray(array, np.float32 if is_large else np.float64)
        for array in (hidden.reshape(-1, len(head)), head, scale * weights.reshape(-1, 1))
    )
    chosen = np.arange(targets.size), targets.ravel()
    d_logits = np.exp(x @ head)
    d_logits /= d_logits.sum(-1, keepdims=True)
    losses = -np.log(d_logits[chosen]).reshape(targets.shape)
    d_logits[chosen] -= 1
    d_logits *= factors
    return scale * np.sum(weights * losses), (d_logits @ head.T).reshape(hidden.shape), x.T @ d_logits, scale * losses


def check(function, hidden, head, targets, weights, scale=0.3):
    """Compares the value and every gradient with NumPy's, and returns the lowered program."""
    arguments = hidden, head, targets, weights
    lowered = jax.jit(jax.value_and_grad(lambda *each: scale * function(*each), argnums=(0, 1, 3))).lower(*arguments)
    total, grads = jax.block_until_ready(lowered.compile()(*arguments))
    assert [x.dtype for x in (total, *grads)] == [np.float32, hidden.dtype, head.dtype, weights.dtype]
    names, expected_results = ("total", "hidden", "head", "weights"), numpy_results(*arguments, scale)
    for name, actual, expected in zip(names, (total, *grads), expected_results, strict=True):
        # In 16 bits, the logits' gradient is rounded, and then its product.
        tolerance = 2 * float(jnp.finfo(hidden.dtype).eps) if name in ("hidden", "head") else 0
        actual, expected = np.atleast_2d(np.asarray(actual), expected)
        bound = max(tolerance, 1e-5) * max(expected.max(), -expected.min())
        errors = [np.abs(a.astype(b.dtype) - b).max() for a, b in zip(actual, expected, strict=True)]
        assert np.max(errors) <= bound, name
    return lowered


def trips(lowered):
    """How often the program's loops run."""
    return set(map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', lowered.compile().as_text())))


def in_teams(hidden, head, targets, weights):
    return _in_teams(head, hidden, targets, weights)


@pytest.mark.parametrize(
    ("rows", "length", "loops"),
    [(1, 1, set()), (2, 7, {7}), (3, 13, {8}), (1, 8192, {8}), (1, 8193, {9})],
    ids=["one position", "short", "padded", "longest in eight", "long and padded"],
)
def test_any_number_of_chunks_gives_numpys_value_and_gradients(rows, length, loops):
    assert trips(check(cross_entropy, *inputs(rows, length))) == loops


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_dtypes_give_numpys_value_and_gradients(dtype):
    check(cross_entropy, *inputs(3, 13, dtype=dtype))


def test_a_float32_head_is_multiplied_in_the_hidden_states_dtype():
    hidden, head, *rest = inputs(3, 13, dtype=jnp.bfloat16)
    check(cross_entropy, hidden, np.float32(head), *rest)


def test_a_loss_scale_saves_float16_gradients_whatever_the_size_of_the_weights():
    *arrays, weights = inputs(3, 13, dtype=jnp.float16)
    for size in (2.0**-24, 0, 2.0**20):
        check(cross_entropy, *arrays, size * weights, scale=1 / (size or 1))


@pytest.mark.parametrize(
    ("devices", "axes", "sizes"),
    [
        pytest.param(4, {"replicas": 2}, {"rows": 4}, id="rows"),
        pytest.param(2, {}, {"rows": 3}, id="rows that do not divide"),
        pytest.param(2, {"context": 2}, {}, id="padded positions"),
        pytest.param(8, {"context": 2, "tensor": 2}, {}, id="rows, padded positions and a padded vocabulary"),
        slow(2, {"tensor": 2}, {"length": 16, "vocab": 12}, id="a vocabulary that divides"),
        slow(4, {"tensor": 4}, {"vocab": 5}, id="a shard that is all padding"),
        slow(2, {"tensor": 2}, {"length": 8194}, id="a split vocabulary in nine chunks"),
        slow(4, {"context": 2, "tensor": 2}, {"dtype": jnp.bfloat16}, id="split in bfloat16"),
        slow(4, {"context": 2, "tensor": 2}, {"dtype": jnp.float16}, id="split in float16"),
    ],
)
def test_each_layout_gives_numpys_value_and_gradients(devices, axes, sizes):
    with on_devices(devices, **axes):
        check(cross_entropy, *inputs(**{"rows": 2, "length": 13} | sizes))


@pytest.mark.parametrize(
    ("devices", "axes", "vocab", "is_shared_out"),
    [
        pytest.param(2, {}, 2**16, True, id="at the threshold"),
        pytest.param(2, {}, 2**16 - 2, False, id="below it"),
        pytest.param(2, {}, 2**16 + 1, False, id="a vocabulary that does not divide"),
        pytest.param(2, {"replicas": 2}, 2**16, False, id="no ZeRO group"),
        pytest.param(4, {"context": 2}, 2**16, False, id="split positions"),
    ],
)
def test_only_a_large_head_that_a_zero_group_divides_is_shared_out(devices, axes, vocab, is_shared_out):
    shapes = [((2, 2, 4096), np.float32), ((4096, vocab), np.float32), ((2, 2), np.int32), ((2, 2), np.float32)]
    with on_devices(devices, **axes):
        program = jax.make_jaxpr(cross_entropy)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert ("pmax" in str(program)) == is_shared_out


@pytest.mark.parametrize(
    ("devices", "axes", "dtype"),
    [
        pytest.param(8, {"replicas": 2, "expert": 2}, jnp.float32, id="replicas and an expert axis"),
        pytest.param(2, {}, jnp.bfloat16, id="bfloat16"),
        slow(2, {}, jnp.float16, id="float16"),
    ],
)
def test_one_team_gives_numpys_value_and_gradients(devices, axes, dtype):
    with on_devices(devices, **axes):
        check(in_teams, *inputs(8, 3, vocab=20, dtype=dtype))


@pytest.mark.slow
def test_the_smallest_head_that_is_shared_out_gives_numpys_value_and_gradients():
    with on_devices(2):
        check(cross_entropy, *inputs(2, 4, width=4096, vocab=2**16))


@pytest.mark.slow
def test_two_teams_give_numpys_value_and_gradients_also_in_lock_step():
    code = """
import jax; jax.config.update("jax_num_cpu_devices", 12)
from tests.kernels.test_cross_entropy import check, in_teams, inputs, on_devices
with on_devices(12):
    check(in_teams, *inputs(12, 11, vocab=36))
    check(lambda x, *rest: jax.vmap(lambda x: in_teams(x, *rest))(x[None])[0], *inputs(12, 11, vocab=36))
"""
    status, output = finish(start_python("-c", code, cwd=ROOT))
    assert status == 0, output


def test_the_gradient_in_the_weights_is_computed_only_if_it_is_asked_for():
    arguments = inputs(3, 13)
    programs = (jax.jit(jax.grad(cross_entropy, argnums)).lower(*arguments) for argnums in ((0, 1), (0, 1, 3)))
    assert ["f32[8,5]{1,0} dynamic-update-slice" in x.compile().as_text() for x in programs] == [False, True]


def test_the_logits_are_never_all_held():
    rows, length, vocab = 2, 8192, 32000
    shapes = [
        ((rows, length, 64), jnp.float32),
        ((64, vocab), jnp.float32),
        ((rows, length), jnp.int32),
        ((rows, length), bool),
    ]
    compiled = jax.jit(jax.grad(cross_entropy, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * rows * length * vocab * 4
