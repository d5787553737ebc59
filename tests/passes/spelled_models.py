"""Tiny models in the styles of public ones, with their own spellings of heads and channels or their own sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding

import zerojax
from tests.passes.models import (
    CLASSES,
    IMAGE,
    LAYERS,
    TOKENS,
    VOCAB,
    Case,
    cross_entropy,
    initialized,
    next_token_loss,
    pictures,
    texts,
)

P = jax.P
WIDTH, HEADS, HEAD_WIDTH, HIDDEN, STATE, RANK = 16, 4, 8, 32, 4, 2


def weight(rngs, *shape):
    return nnx.Param(0.2 * jax.random.normal(rngs(), shape))


def rotate(x):
    """Rotary positions for [rows, length, heads, head_width]."""
    angles = jnp.arange(x.shape[1])[:, None, None] / 100 ** jnp.linspace(0, 1, HEAD_WIDTH // 2)
    first, second = jnp.split(x, 2, axis=-1)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class GemmaBlock(nnx.Module):
    """Its einsums call the heads N and their width H. Keys and values share a kernel, as the MLP's halves do."""

    def __init__(self, rngs, key_heads):
        self.q, self.o = weight(rngs, HEADS, WIDTH, HEAD_WIDTH), weight(rngs, HEADS, HEAD_WIDTH, WIDTH)
        self.kv = weight(rngs, 2, key_heads, WIDTH, HEAD_WIDTH)
        self.gating, self.down = weight(rngs, 2, HIDDEN, WIDTH), weight(rngs, HIDDEN, WIDTH)
        self.norm, self.query_norm = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.RMSNorm(HEAD_WIDTH, rngs=rngs)

    def __call__(self, x):
        h, (rows, length, _) = self.norm(x), x.shape
        q = rotate(self.query_norm(jnp.einsum("BTD,NDH->BTNH", h, self.q[...])))
        k, v = jnp.einsum("BSD,CKDH->CBSKH", h, self.kv[...])
        grouped = q.reshape(rows, length, k.shape[2], -1, HEAD_WIDTH)
        scores = jnp.einsum("BTKGH,BSKH->BTKGS", grouped, rotate(k)).reshape(rows, length, HEADS, length)
        scores = jnp.where(jnp.tri(length, dtype=bool)[:, None], 5 * jnp.tanh(scores / 5), -1e4)
        mixed = jnp.einsum("BTKGS,BSKH->BTKGH", jax.nn.softmax(scores).reshape(*grouped.shape[:-1], length), v)
        x += jnp.einsum("BTNH,NHD->BTD", mixed.reshape(q.shape), self.o[...])
        both = jnp.einsum("...F,NHF->...NH", jax.nn.standardize(x), self.gating[...])
        return x + (jax.nn.gelu(both[..., 0, :]) * both[..., 1, :]) @ self.down[...]


class MambaBlock(nnx.Module):
    def __init__(self, rngs, is_associative):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.into, self.out = linear(WIDTH, 2 * HIDDEN), linear(HIDDEN, WIDTH)
        self.conv = nnx.Conv(HIDDEN, HIDDEN, 3, feature_group_count=HIDDEN, padding="CAUSAL", rngs=rngs)
        self.select, self.rate = linear(HIDDEN, RANK + 2 * STATE), nnx.Linear(RANK, HIDDEN, rngs=rngs)
        self.decay, self.skip = weight(rngs, HIDDEN, STATE), weight(rngs, HIDDEN)
        self.norm, self.is_associative = nnx.RMSNorm(WIDTH, rngs=rngs), is_associative

    def __call__(self, x):
        u, gate = jnp.split(self.into(self.norm(x)), 2, axis=-1)
        u = jax.nn.silu(self.conv(u))
        rate, write, read = jnp.split(self.select(u), [RANK, RANK + STATE], axis=-1)
        rate = jax.nn.softplus(self.rate(rate))
        kept = jnp.exp(jnp.einsum("bld,dn->bldn", rate, -jnp.exp(self.decay[...])))
        added = jnp.einsum("bld,bln,bld->bldn", rate, write, u)
        if self.is_associative:
            states = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (kept, added), axis=1)[1]
        else:
            steps = kept.swapaxes(0, 1), added.swapaxes(0, 1)
            states = jax.lax.scan(lambda state, now: (state * now[0] + now[1],) * 2, 0 * added[:, 0], steps)[1]
            states = states.swapaxes(0, 1)
        y = jnp.einsum("bldn,bln->bld", states, read) + u * self.skip[...]
        return x + self.out(y * jax.nn.silu(gate))


class ExplicitBlock(nnx.Module):
    """For a mesh with the explicit axes `fsdp` and `tp`."""

    def __init__(self, rngs):
        init = nnx.initializers.lecun_normal()
        self.up = nnx.Linear(WIDTH, HIDDEN, kernel_init=nnx.with_partitioning(init, ("fsdp", "tp")), rngs=rngs)
        self.down = nnx.Param(init(rngs(), (HIDDEN, WIDTH), out_sharding=P("tp", "fsdp")))

    def __call__(self, x):
        h = jax.nn.gelu(self.up(jax.nn.standardize(x), out_sharding=P("fsdp", None, "tp")))
        down = jax.sharding.reshard(self.down[...], P("tp", None))
        h = jnp.einsum("btf,fd->btd", h, down, out_sharding=P("fsdp"))
        return jax.sharding.reshard(x, P("fsdp")) + h


class LanguageModel(nnx.Module):
    def __init__(self, block, layers=LAYERS, **options):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([block(rngs, **options) for _ in range(layers)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(jax.nn.standardize(x))


def logical(*names):
    return nn.with_logical_partitioning(nn.initializers.lecun_normal(), names)


class Lm1b(nn.Module):
    """Its attention has two logical names for kernels of three dims, and neither is on the tensor axis."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCAB, WIDTH, embedding_init=logical("vocab", "embed"))(tokens)
        for index in range(LAYERS):
            x = nn.with_logical_constraint(Lm1bBlock(name=f"block_{index}")(x), ("batch", "length", "embed"))
        return nn.Dense(VOCAB, kernel_init=logical("embed", "vocab"))(nn.LayerNorm()(x))


class Lm1bBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(HEADS, kernel_init=logical("embed", "kv"), use_bias=False, name="a")
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        h = nn.Dense(HIDDEN, kernel_init=logical("embed", "mlp"), name="up")(nn.LayerNorm()(x))
        h = nn.with_logical_constraint(nn.gelu(h), ("batch", "length", "mlp"))
        return x + nn.Dense(WIDTH, kernel_init=logical("mlp", "embed"), name="down")(h)


def lm1b_loss(variables, batch, key):
    with nn.logical_axis_rules([("batch", "data"), ("embed", "fsdp"), ("mlp", "tensor"), ("vocab", "tensor")]):
        return cross_entropy(Lm1b().apply(variables, batch["tokens"]), batch["targets"]).mean()


def own_mesh(*names, kind=AxisType.Auto):
    return Mesh(np.array(jax.devices()[:1]).reshape([1] * len(names)), names, (kind,) * len(names))


def partitioned(*names):
    return nn.with_partitioning(nn.initializers.lecun_normal(), names)


class ShardedBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        project = functools.partial(nn.DenseGeneral, (HEADS, HEAD_WIDTH), kernel_init=partitioned("fsdp", "model"))
        h = jax.lax.with_sharding_constraint(nn.LayerNorm()(x), P("data", None, None))
        qkv = [project(use_bias=False, name=name)(h) for name in "qkv"]
        mixed = jax.nn.dot_product_attention(
            *jax.lax.with_sharding_constraint(qkv, P(("data", "fsdp"), None, "model")), is_causal=True
        )
        x += nn.DenseGeneral(WIDTH, axis=(-2, -1), kernel_init=partitioned("model", "fsdp"), name="o")(mixed)
        return jax.lax.with_sharding_constraint(x, NamedSharding(SHARDED_MESH(), P("data", None, "model")))


SHARDED_MESH = functools.partial(own_mesh, "data", "fsdp", "model")


class Sharded(nn.Module):
    """With constraints of every kind, for a mesh of `data`, `fsdp` and `model`."""

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCAB, WIDTH, embedding_init=partitioned(None, "fsdp"))
        x = embed(jax.lax.with_sharding_constraint(tokens, P("data")))
        for index in range(LAYERS):
            x = nn.remat(ShardedBlock)(name=f"block_{index}")(x)
        return jax.lax.with_sharding_constraint(embed.attend(x), P())


def sharded_loss(variables, batch, key):
    return cross_entropy(Sharded().apply(variables, batch["tokens"]), batch["targets"]).mean()


class ForPmap(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(False, axis_name="batch")(nn.Conv(4, (3, 3), use_bias=False)(x)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def pmap_loss(variables, batch, key):
    logits, updates = ForPmap().apply(variables, batch["image"], mutable="batch_stats")
    total, count = jax.lax.psum((cross_entropy(logits, batch["label"]).sum(), len(logits)), "batch")
    return zerojax.Loss(total=total, count=count, state=updates)


def language_model(block, **options):
    return Case(functools.partial(LanguageModel, block, **options), next_token_loss, texts)


SPELLED_CASES = {
    "gemma": language_model(GemmaBlock, key_heads=2),
    "gemma_one_key_head": language_model(GemmaBlock, key_heads=1),
    "mamba": language_model(MambaBlock, is_associative=False),
    "mamba_associative": language_model(MambaBlock, is_associative=True),
    "lm1b": Case(initialized(Lm1b(), TOKENS), lm1b_loss, texts),
    "sharded": Case(initialized(Sharded(), TOKENS), sharded_loss, texts),
    "explicit": language_model(ExplicitBlock),
    "for_pmap": Case(initialized(ForPmap(), IMAGE), pmap_loss, pictures),
}
"""All but `for_pmap`, which has batch statistics and no layers, can run in up to four stages."""

OWN_MESHES = {"sharded": SHARDED_MESH, "explicit": functools.partial(own_mesh, "fsdp", "tp", kind=AxisType.Explicit)}
"""The meshes of one device that these need in plain JAX. The engine needs none."""
