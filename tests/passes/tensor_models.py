"""A small decoder as a user would write it, once in NNX with a list of layers and once as a `Pipeline`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import zerojax

VOCAB, LENGTH, WIDTH, HEAD_WIDTH, HIDDEN = 19, 8, 16, 4, 24


def texts(seed=0, rows=4):
    text = np.random.default_rng(seed).integers(VOCAB, size=(rows, LENGTH + 1), dtype=np.int32)
    return {"tokens": text[:, :-1], "targets": text[:, 1:]}


def attention(qkv):
    """Four query heads and two key heads, from one fused projection."""
    parts = jnp.split(qkv, [WIDTH, WIDTH + WIDTH // 2], axis=-1)
    q, k, v = (x.reshape(*x.shape[:2], -1, HEAD_WIDTH) for x in parts)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], WIDTH)


def gated(hidden):
    gate, up = jnp.split(hidden, 2, axis=-1)
    return jax.nn.silu(gate) * up


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets).mean()


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LoRALinear(WIDTH, 2 * WIDTH, lora_rank=2, b_initializer=nnx.initializers.normal(0.3), rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * HIDDEN, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = x + self.out(attention(self.qkv(self.norm(x))))
        return x + self.down(gated(self.up(jax.nn.standardize(x))))


class Decoder(nnx.Module):
    def __init__(self, layers=2):
        rngs = nnx.Rngs(0)
        self.embed, self.positions = nnx.Embed(VOCAB, WIDTH, rngs=rngs), nnx.Embed(3 * LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(layers)])

    def loss(self, batch, key):
        x = self.embed(batch["tokens"]) + self.positions.embedding[:LENGTH]
        for block in self.blocks:
            x = block(x)
        return cross_entropy(self.embed.attend(x), batch["targets"])


def stacked_weights():
    random = np.random.default_rng(0)

    def matrix(*shape):
        return random.standard_normal(shape, np.float32) * shape[-2] ** -0.5

    sizes = {"qkv": (WIDTH, 2 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 2 * HIDDEN), "down": (HIDDEN, WIDTH)}
    stack = {name: matrix(2, *shape) for name, shape in sizes.items()}
    return {"embed": matrix(VOCAB, WIDTH), "stack": stack, "head": matrix(WIDTH, VOCAB)}


def _block(layer, x, unit):
    x = x + attention(x @ layer["qkv"]) @ layer["out"]
    return x + gated(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]


IN_PARTS = zerojax.Pipeline(
    layers="stack",
    before=lambda model, unit: model["embed"][unit.batch["tokens"]],
    block=_block,
    after=lambda model, x, unit: cross_entropy(x @ model["head"], unit.batch["targets"]),
)
