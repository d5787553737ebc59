"""A Llama 8B with attention and the loss spelled out, compiled for eight H100s beside the built-in one.

    python benchmarks/textbook.py [einsums] [jax] [flax] [narrow] [unfused] [tensor] [long] [--hlo FOLDER]

It needs the gpu-compiler extra. The exit status is 1 if a row misses a target.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from zerojax.models import Llama, language_model_loss
from zerojax.plan import plan
from zerojax.train.settings import trainer_config

MOST_GIB = 19


def with_einsums(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    is_earlier = jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    scores = jnp.where(is_earlier, jnp.einsum("nthw,nshw->nhts", q, k) * q.shape[3] ** -0.5, -1e30)
    return jnp.einsum("nhts,nshw->nthw", nnx.softmax(scores.astype(jnp.float32)).astype(v.dtype), v)


def with_jax(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def with_flax(q, k, v):
    return nnx.dot_product_attention(q, k, v, mask=nnx.make_causal_mask(jnp.ones(q.shape[:2])))


def rotated(x, theta):
    first, second = jnp.split(x, 2, axis=-1)
    angles = jnp.outer(jnp.arange(x.shape[1]), theta ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False))[:, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([cos * first - sin * second, cos * second + sin * first], axis=-1)


class Block(nnx.Module):
    def __init__(self, config, attend, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        self.config, self.attend = config, attend
        width, narrow = config.width, config.kv_heads * config.head_width
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.q, self.k, self.v, self.out = (linear(width, outputs) for outputs in (width, narrow, narrow, width))
        self.gate, self.up = linear(width, config.mlp_width), linear(width, config.mlp_width)
        self.down = linear(config.mlp_width, width)

    def __call__(self, x):
        y, theta = self.attention_norm(x), self.config.rope_theta
        q, k, v = (project(y).reshape(*x.shape[:2], -1, self.config.head_width) for project in (self.q, self.k, self.v))
        x = x + self.out(self.attend(rotated(q, theta), rotated(k, theta), v).reshape(x.shape))
        y = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y))


class PlainLlama(nnx.Module):
    """Nothing in it comes from zerojax. Unless the embedding has a `dtype`, Flax makes the residual stream float32."""

    def __init__(self, config, attend, dtype):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(config.vocab_size, config.width, dtype=dtype, rngs=rngs)
        self.layers = nnx.List([Block(config, attend, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.lm_head = nnx.Linear(config.width, config.vocab_size, use_bias=False, rngs=rngs)

    def loss(self, batch, key):
        x = self.embed(batch["tokens"])
        for layer in self.layers:
            x = layer(x)
        logits = self.lm_head(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


ROWS = {  # the attention, the embedding's dtype, the batch's shape, the most GiB, and settings
    "einsums": (with_einsums, None, (8, 8192), MOST_GIB, []),
    "jax": (with_jax, None, (8, 8192), MOST_GIB, []),
    "flax": (with_flax, None, (8, 8192), MOST_GIB, []),
    "narrow": (with_einsums, jnp.bfloat16, (8, 8192), MOST_GIB, []),
    "unfused": (with_einsums, None, (8, 8192), None, ["compiler.fuse=false"]),
    "tensor": (with_einsums, None, (8, 8192), None, ["mesh.tensor=4"]),
    "long": (with_einsums, None, (1, 262144), 76, ["mesh.context=8"]),
}


def compiled(name, folder, attend=None, dtype=None, shape=(8, 8192), most=None, settings=()):
    """Prints a row, and returns whether it is within `most` GiB. Without `attend`, it is the built-in model's."""
    settings = [f"batch.size={shape[0]}", "optimizer.name=adamw", "layers.remat=full", *settings]
    config = trainer_config(["llama3-8b", *settings])
    sizes, batch = (
        config.model.spelled_out(),
        dict.fromkeys(["tokens", "targets"], jax.ShapeDtypeStruct(shape, "int32")),
    )

    def build():
        return PlainLlama(sizes, attend, dtype) if attend else Llama(sizes, nnx.Rngs(0))

    result = plan(build, PlainLlama.loss if attend else language_model_loss, config, batch=batch, target="h100-8")
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    gib, sent = result.bytes_per_device / 2**30, sum(each.bytes for each in result.collectives.values()) / 1e9
    print(f"{name}: {gib:.2f} GiB, {sent:.1f} GB sent, a modelled {result.seconds * 1e3:.0f} ms", flush=True)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.hlo").write_text(result.hlo, "utf-8")
    return most is None or gib <= most


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--hlo", type=Path, metavar="FOLDER", help="keep each compiled program's text")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    compiled("built-in", arguments.hlo)
    misses = [name for name in arguments.rows or ROWS if not compiled(name, arguments.hlo, *ROWS[name])]
    sys.exit(f"over their memory: {', '.join(misses)}" if misses else 0)
