"""Attention is split by heads and a mixer by channels, however they are spelled. Only the loss is traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from tests.analysis.test_splits import chosen, in_each
from tests.passes.models import next_token_loss, texts
from tests.passes.spelled_models import SPELLED_CASES, GemmaBlock, LanguageModel, MambaBlock

ROWS, LENGTH, WIDTH, HEADS, SIZE, INNER, STATE = 2, 6, 16, 4, 8, 32, 4


def splits(function, devices=2, **shapes):
    """The dim at which each weight of a residual block is split."""
    model = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}

    def loss_fn(model, x, key):
        return jnp.mean((x + function(x, **model)) ** 2)

    return chosen(model, loss_fn, np.ones((ROWS, LENGTH, WIDTH), np.float32), devices=devices)[0]


@pytest.mark.parametrize(
    ("key_heads", "devices", "of_keys"), [(4, 2, {"kv": 1}), (2, 2, {"kv": 1}), (2, 4, {}), (1, 2, {})]
)
def test_gemma_is_split_by_heads_and_its_keys_too_if_there_are_enough(key_heads, devices, of_keys):
    build = functools.partial(LanguageModel, GemmaBlock, layers=1, key_heads=key_heads)
    dims, summary = chosen(build, next_token_loss, texts(0, 4), devices=devices)
    assert dims == in_each("blocks/", 1, q=0, o=0, gating=1, down=0, **of_keys) | {"embed/embedding": 0}
    assert "does not divide" not in summary


def test_too_few_heads_are_not_split_by_their_width():
    build = functools.partial(LanguageModel, GemmaBlock, layers=1, key_heads=2)
    dims, summary = chosen(build, next_token_loss, texts(0, 4), devices=8)
    assert dims == in_each("blocks/", 1, gating=1, down=0) | {"embed/embedding": 0}
    assert "before blocks/0/o, so those layers are not split" in summary


def attend(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(-1, -2)) @ v


def width_first(x, q, k, v, o):
    heads = (jnp.einsum("btd,dan->bnta", x, each) for each in (q, k, v))
    return jnp.einsum("bnta,and->btd", attend(*heads), o)


def mapped_heads(x, q, k, v, o):
    return jax.vmap(lambda q, k, v, o: attend(x @ q, x @ k, x @ v) @ o)(q, k, v, o).sum(0)


def fused(x, qkv, o):
    return jnp.einsum("BNTH,NHD->BTD", attend(*jnp.einsum("BTD,SNDH->SBNTH", x, qkv)), o)


def one_key_head(x, q, kv, o):
    k, v = jnp.split(x @ kv, 2, axis=-1)
    weights = jax.nn.softmax(jnp.einsum("BTNH,BSH->BNTS", jnp.einsum("BTD,NDH->BTNH", x, q), k))
    return jnp.einsum("BTNH,NHD->BTD", jnp.einsum("BNTS,BSH->BTNH", weights, v), o)


def flat_and_grouped(x, q, k, v, o, *, repeats=False):
    q, k, v = ((x @ each).reshape(ROWS, LENGTH, -1, SIZE) for each in (q, k, v))
    k, v = (jnp.repeat(each, 2, axis=2) if repeats else each for each in (k, v))
    return jax.nn.dot_product_attention(q, k, v).reshape(ROWS, LENGTH, -1) @ o


def grouped_by_hand(x, q, k, v, o):
    q, k, v = (x @ q).reshape(ROWS, LENGTH, 2, 2, SIZE), *((x @ each).reshape(ROWS, LENGTH, 2, SIZE) for each in (k, v))
    weights = jax.nn.softmax(jnp.einsum("btkgh,bskh->bkgts", q, k))
    return jnp.einsum("bkgts,bskh->btkgh", weights, v).reshape(ROWS, LENGTH, -1) @ o


BY_HEAD, OUT, FLAT, HALF = (HEADS, WIDTH, SIZE), (HEADS, SIZE, WIDTH), (WIDTH, HEADS * SIZE), (WIDTH, 2 * SIZE)
GROUPED = {"q": FLAT, "k": HALF, "v": HALF, "o": FLAT[::-1]}


@pytest.mark.parametrize(
    ("function", "devices", "shapes", "expected"),
    [
        (
            width_first,
            2,
            dict.fromkeys("qkv", (WIDTH, SIZE, HEADS)) | {"o": (SIZE, HEADS, WIDTH)},
            {"q": 2, "k": 2, "v": 2, "o": 1},
        ),
        (mapped_heads, 2, dict.fromkeys("qkv", BY_HEAD) | {"o": OUT}, dict.fromkeys("qkvo", 0)),
        (fused, 2, {"qkv": (3, *BY_HEAD), "o": OUT}, {"qkv": 1, "o": 0}),
        (one_key_head, 2, {"q": BY_HEAD, "kv": HALF, "o": OUT}, {"q": 0, "o": 0}),
        (flat_and_grouped, 2, GROUPED, {"q": 1, "k": 1, "v": 1, "o": 0}),
        (flat_and_grouped, 4, GROUPED, {"q": 1, "o": 0}),
        (flat_and_grouped, 8, GROUPED, {}),
        (grouped_by_hand, 4, GROUPED, {"q": 1, "o": 0}),
        (grouped_by_hand, 8, GROUPED, {}),
        (functools.partial(flat_and_grouped, repeats=True), 4, GROUPED, {"q": 1, "o": 0}),
    ],
)
def test_other_spellings_of_attention(function, devices, shapes, expected):
    assert splits(function, devices, **shapes) == expected


def test_annotations_that_leave_attention_whole_do_not_keep_it_so():
    case = SPELLED_CASES["lm1b"]
    dims, _ = chosen(case.build, case.loss_fn, case.batch(0, 4))
    expected = in_each("block_", 4, a__query__kernel=1, a__key__kernel=1, a__value__kernel=1, a__out__kernel=0)
    assert dims.items() >= expected.items()


def test_names_for_a_flat_kernel_do_not_split_the_width_of_the_heads():
    def build():
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        return nnx.MultiHeadAttention(HEADS, WIDTH, kernel_init=init, use_bias=False, decode=False, rngs=nnx.Rngs(0))

    dims, _ = chosen(build, lambda model, x, key: jnp.mean(x + model(x)), np.ones((ROWS, LENGTH, WIDTH), np.float32))
    assert dims == {"query/kernel": 1, "key/kernel": 1, "value/kernel": 1, "out/kernel": 0}


@pytest.mark.parametrize("is_associative", [False, True])
def test_a_mamba_is_split_by_channels_throughout(is_associative):
    build = functools.partial(LanguageModel, MambaBlock, layers=1, is_associative=is_associative)
    dims, _ = chosen(build, next_token_loss, texts(0, 4))
    kernels = {"into__kernel": 1, "conv__kernel": 2, "select__kernel": 0, "rate__kernel": 1, "out__kernel": 0}
    assert dims == in_each("blocks/", 1, conv__bias=0, rate__bias=0, decay=0, skip=0, **kernels) | {
        "embed/embedding": 0
    }


def recur(kept, added):
    return jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (kept, added), axis=1)[1]


def shifted_sum(u, taps):
    padded = jnp.pad(u, [(0, 0), (len(taps) - 1, 0), (0, 0)])
    return sum(padded[:, index : index + LENGTH] * tap for index, tap in enumerate(taps))


def with_separate_projections(x, into, gate, taps, write, read, rate, out):
    u = jax.nn.silu(shifted_sum(x @ into, taps))
    kept = jax.nn.sigmoid(u @ rate)[..., None] * jnp.ones((INNER, STATE))
    states = recur(kept, u[..., None] * (u @ write)[:, :, None])
    return ((states * (u @ read)[:, :, None]).sum(-1) * jax.nn.silu(x @ gate)) @ out


def with_heads(x, into, taps, out):
    """Like Mamba-2, with one projection for the gate, the input, what is written and read, and a rate for each head."""
    gate, rest, rate = jnp.split(x @ into, [INNER, 2 * INNER + 2 * STATE], axis=-1)
    u, write, read = jnp.split(jax.nn.silu(shifted_sum(rest, taps)), [INNER, INNER + STATE], axis=-1)
    added = jnp.einsum("bthp,btn->bthpn", u.reshape(ROWS, LENGTH, HEADS, -1), write)
    states = recur(jnp.broadcast_to(jax.nn.sigmoid(rate)[..., None, None], added.shape), added)
    return (jnp.einsum("bthpn,btn->bthp", states, read).reshape(gate.shape) * jax.nn.silu(gate)) @ out


def with_block_diagonal_gates(x, into, gate, forget, out):
    """Like Griffin."""
    u = x @ into
    kept = jax.nn.sigmoid(jnp.einsum("bthi,hij->bthj", u.reshape(ROWS, LENGTH, HEADS, -1), forget).reshape(u.shape))
    return (recur(kept, (1 - kept) * u) * jax.nn.gelu(x @ gate)) @ out


UP, DOWN, NARROW = (WIDTH, INNER), (INNER, WIDTH), (INNER, STATE)


@pytest.mark.parametrize(
    ("function", "weights"),
    [
        (
            with_separate_projections,
            {"into": (UP, 1), "gate": (UP, 1), "taps": ((3, INNER), 1), "out": (DOWN, 0)}
            | {"write": (NARROW, 0), "read": (NARROW, 0), "rate": ((INNER, 1), 0)},
        ),
        (
            with_heads,
            {
                "into": ((WIDTH, 2 * INNER + 2 * STATE + HEADS), 1),
                "taps": ((3, INNER + 2 * STATE), 1),
                "out": (DOWN, 0),
            },
        ),
        (with_block_diagonal_gates, {"into": (UP, 1), "gate": (UP, 1), "forget": ((HEADS, 8, 8), 0), "out": (DOWN, 0)}),
    ],
)
def test_other_mixers(function, weights):
    shapes, expected = ({name: pair[side] for name, pair in weights.items()} for side in (0, 1))
    assert splits(function, **shapes) == expected


def test_experts_that_all_see_every_token_are_split_by_their_width():
    def experts(x, up, down):
        return jnp.einsum("btef,efd->bted", jnp.tanh(jnp.einsum("btd,edf->btef", x, up)), down).mean(2)

    assert splits(experts, up=(4, *UP), down=(4, *DOWN)) == {"up": 2, "down": 1}


def test_a_stream_between_two_projections_is_not_taken_for_channels():
    def nested(x, into, up, down, out):
        h = x @ into
        return (h + jnp.tanh(h @ up) @ down) @ out

    assert splits(nested, into=UP, up=(INNER, 64), down=(64, INNER), out=DOWN) == {"up": 1, "down": 0}


@pytest.mark.parametrize(("spec", "expected"), [(("data", None, "model"), {"a": 2, "b": 1}), (("data", "model"), {})])
def test_a_constraint_on_the_tensor_axis_splits_what_the_trace_would_leave_whole(spec, expected):
    def convolutions(x, a, b):
        conv = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NWC", "WIO", "NWC"))
        h = jax.lax.with_sharding_constraint(linen.relu(conv(x, a, (1,), "SAME")), jax.P(*spec))
        return conv(h, b, (1,), "SAME")

    assert splits(convolutions, a=(3, *UP), b=(3, *DOWN)) == expected
