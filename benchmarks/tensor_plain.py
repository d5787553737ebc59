"""The memory of models that were written without tensor parallelism in mind, split over four H100s and on one.

    python benchmarks/tensor_plain.py [gpt] [dit] [context] [SETTING=VALUE ...]

Each step is compiled for the same rows at ZeRO stage 0, which needs the gpu-compiler extra and no GPU. The exit status
is 1 if a model takes 0.6 of the memory or more under tensor parallelism.
"""

import functools
import os
import sys

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import zerojax
from zerojax.plan import plan

LAYERS, WIDTH, HEAD_WIDTH, LENGTH, ROWS = 12, 2048, 128, 1024, 8


class GPTBlock(nnx.Module):
    def __init__(self, rngs):
        self.ln_1, self.ln_2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv, self.proj = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        q, k, v = (y.reshape(*x.shape[:2], -1, HEAD_WIDTH) for y in jnp.split(self.qkv(self.ln_1(x)), 3, axis=-1))
        x = x + self.proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT(nnx.Module):
    """GPT-2's design and vocabulary, with a fused QKV and a tied head."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.wte, self.wpe = nnx.Embed(50257, WIDTH, rngs=rngs), nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.h = nnx.List([GPTBlock(rngs) for _ in range(LAYERS)])
        self.ln_f = nnx.LayerNorm(WIDTH, rngs=rngs)

    def loss(self, batch, key):
        x = self.wte(batch["tokens"]) + self.wpe(jnp.arange(LENGTH))
        for block in self.h:
            x = block(x)
        logits = self.wte.attend(self.ln_f(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def modulated(x, shift, scale):
    return linen.LayerNorm(use_scale=False, use_bias=False)(x) * (1 + scale) + shift


class DiTBlock(linen.Module):
    @linen.compact
    def __call__(self, x, condition):
        mods = jnp.split(linen.Dense(6 * WIDTH, name="adaln")(linen.silu(condition))[:, None], 6, axis=-1)
        x = x + mods[2] * linen.MultiHeadAttention(WIDTH // HEAD_WIDTH, name="attention")(modulated(x, *mods[:2]))
        hidden = linen.gelu(linen.Dense(4 * WIDTH, name="up")(modulated(x, *mods[3:5])))
        return x + mods[5] * linen.Dense(WIDTH, name="down")(hidden)


class DiT(linen.Module):
    """A diffusion transformer with adaLN and Flax's own attention, on latents of 64 x 64 x 4."""

    @linen.compact
    def __call__(self, latents, time, label):
        x = linen.Conv(WIDTH, (2, 2), strides=2, name="patches")(latents).reshape(len(latents), LENGTH, WIDTH)
        x = x + self.param("positions", linen.initializers.normal(0.02), (LENGTH, WIDTH))
        angles = time[:, None] * 1e4 ** -(jnp.arange(128) / 128)
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        condition = linen.Dense(WIDTH, name="time_out")(linen.silu(linen.Dense(WIDTH, name="time_in")(waves)))
        condition += linen.Embed(1000, WIDTH, name="labels")(label)
        for _ in range(LAYERS):
            x = DiTBlock()(x, condition)
        mods = jnp.split(linen.Dense(2 * WIDTH, name="adaln")(linen.silu(condition))[:, None], 2, axis=-1)
        patches = linen.Dense(16, name="final")(modulated(x, *mods))
        return patches.reshape(-1, 32, 32, 2, 2, 4).swapaxes(2, 3).reshape(latents.shape)


def flow_loss(variables, batch, key):
    latents, (time_key, noise_key) = batch["latents"], jax.random.split(key)
    time, noise = jax.random.uniform(time_key, (len(latents),)), jax.random.normal(noise_key, latents.shape)
    noisy = latents + time[:, None, None, None] * (noise - latents)
    return jnp.mean((DiT().apply(variables, noisy, time, batch["label"]) - (noise - latents)) ** 2)


TEXTS = dict.fromkeys(["tokens", "targets"], np.zeros((ROWS, LENGTH), np.int32))
IMAGES = {"latents": np.zeros((ROWS, 64, 64, 4), np.float32), "label": np.zeros(ROWS, np.int32)}


def build_dit():
    return DiT().init(jax.random.key(0), IMAGES["latents"], np.zeros(ROWS), IMAGES["label"])


MODELS = {"gpt": (GPT, GPT.loss, TEXTS), "dit": (build_dit, flow_loss, IMAGES)}
CASES = {"gpt": ("gpt", "tensor"), "dit": ("dit", "tensor"), "context": ("gpt", "context")}


@functools.cache
def compiled(name, axis, *settings):
    """The model's plan for four devices along `axis`, or without an axis for one."""
    build, loss_fn, batch = MODELS[name]
    layout = [f"mesh.{axis}=4"] if axis else []
    config = zerojax.load_config("zero.stage=0", "optimizer.name=adamw", *layout, *settings)
    result = plan(build, loss_fn, config, batch=batch, target="h100-4" if axis else "h100-1")
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    sent = ", ".join(f"{kind} {each.bytes / 1e9:.2f} GB" for kind, each in result.collectives.items()) or "nothing"
    print(
        f"{name}, {result.parameters / 1e6:.0f}M parameters, {layout[0] if axis else 'one device'}: "
        f"{result.bytes_per_device / 2**30:.2f} GiB, of which {result.bytes_by_kind['temporaries'] / 2**30:.2f} are "
        f"temporaries; each device sends {sent}",
        flush=True,
    )
    return result


if __name__ == "__main__":
    overrides, names = [x for x in sys.argv[1:] if "=" in x], [x for x in sys.argv[1:] if "=" not in x]
    if unknown := set(names) - set(CASES):
        sys.exit(f"error: there is no row {', '.join(unknown)}; choose from {', '.join(CASES)}")
    misses = []
    for name in names or CASES:
        model, axis = CASES[name]
        alone, split = (compiled(model, each, *overrides).bytes_per_device for each in (None, axis))
        print(f"{name}: {split / alone:.2f} of the memory")
        misses += [f"the split {name} takes 0.6 of the memory or more"] * (split >= 0.6 * alone and axis == "tensor")
    sys.exit("\n".join(misses) or 0)
