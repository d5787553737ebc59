"""A stack of MLPs and a task for it, written as a user would."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import zerojax

LAYERS = 4


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.up = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Stack(nnx.Module):
    def __init__(self, width, rngs):
        self.blocks = nnx.List([Block(width, rngs) for _ in range(LAYERS)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def builder(width):
    return lambda: Stack(width, nnx.Rngs(0))


def loss_fn(model, batch, key):
    return jnp.mean(model(batch) ** 2)


def task(width: int = 8192, length: int = 2048):
    records = np.broadcast_to(np.float32(1), (64, length, width))
    return zerojax.Task(builder(width), loss_fn, records, tokens_per_row=length)
