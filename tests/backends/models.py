"""Tiny models whose main run of layers is not one plain list of like blocks. Each can be cut into four stages."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

from tests.passes.models import (
    CLASSES,
    HIDDEN,
    LAYERS,
    LENGTH,
    VOCAB,
    WIDTH,
    Case,
    attend,
    cross_entropy,
    matrix,
    next_token_loss,
    sequences,
    texts,
    translation_loss,
    translations,
)

# A T5 in NNX. Each block is a list of sublayers, and the first of each half makes a position bias and hands it on.


def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


class T5Attention(nnx.Module):
    def __init__(self, rngs, has_bias=False):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.q, self.k, self.v, self.o = (linear(WIDTH, WIDTH, rngs) for _ in range(4))
        self.relative_bias = nnx.Embed(5, 2, rngs=rngs) if has_bias else None

    def __call__(self, x, mask, bias=None, memory=None):
        y = self.norm(x)
        source = y if memory is None else memory
        if bias is None:
            bias = jnp.where(mask, 0.0, -1e4)
            if self.relative_bias is not None:
                distances = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
                bias += self.relative_bias(distances.clip(-2, 2) + 2).transpose(2, 0, 1)
        q, k, v = (each.reshape(*each.shape[:2], 2, -1) for each in (self.q(y), self.k(source), self.v(source)))
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias)
        return x + self.o(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)), bias


class T5FeedForward(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.wi, self.wo = linear(WIDTH, HIDDEN, rngs), linear(HIDDEN, WIDTH, rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.wo(nnx.gelu(self.wi(self.norm(x)))))


class T5Stack(nnx.Module):
    def __init__(self, layers, is_decoder, rngs):
        def block(index):
            attentions = [T5Attention(rngs, has_bias=index == 0), *([T5Attention(rngs)] if is_decoder else [])]
            return nnx.Dict(layer=nnx.List([*attentions, T5FeedForward(rngs)]))

        self.block = nnx.List(block(index) for index in range(layers))
        self.final_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask, memory=None, padding=None):
        bias = cross_bias = None
        for block in self.block:
            x, bias = block["layer"][0](x, mask, bias)
            if memory is not None:
                x, cross_bias = block["layer"][1](x, padding, cross_bias, memory)
            x = block["layer"][-1](x)
        return self.dropout(self.final_norm(x))


class T5(nnx.Module):
    def __init__(self, rngs, layers=(3, 3)):
        self.shared = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.encoder, self.decoder = T5Stack(layers[0], False, rngs), T5Stack(layers[1], True, rngs)

    def __call__(self, source, tokens):
        padding, causal = (source > 0)[:, None, None], jnp.tril(jnp.ones((tokens.shape[1],) * 2, bool))
        memory = self.encoder(self.shared(source), padding)
        return self.shared.attend(self.decoder(self.shared(tokens), causal, memory, padding))


# A diffusion transformer in Linen. Its two numbered embedders have more weights than its blocks, and far less to do.


class Embedder(nn.Module):
    @nn.compact
    def __call__(self, numbers):
        angles = numbers[:, None] * jnp.linspace(0.1, 3, 32)
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        return nn.Dense(WIDTH)(nn.silu(nn.Dense(2 * HIDDEN)(waves)))


class DiTBlock(nn.Module):
    @nn.compact
    def __call__(self, x, condition):
        shift, scale, gate = jnp.split(nn.Dense(3 * WIDTH)(nn.silu(condition))[:, None], 3, axis=-1)
        y = jax.nn.standardize(x) * (1 + scale) + shift
        x = x + gate * nn.MultiHeadDotProductAttention(2, use_bias=False)(y)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(HIDDEN)(jax.nn.standardize(x))))


class DiT(nn.Module):
    @nn.compact
    def __call__(self, x, time, label):
        x, condition = nn.Dense(WIDTH)(x), Embedder()(time) + Embedder()(label / CLASSES)
        for _ in range(LAYERS):
            x = DiTBlock()(x, condition)
        return nn.Dense(3)(jax.nn.standardize(x) * (1 + nn.Dense(WIDTH)(condition)[:, None]))


def build_dit():
    batch = sequences(0, 1)
    return DiT().init(jax.random.key(0), batch["x"], np.zeros(1, np.float32), batch["label"])


def dit_loss(variables, batch, key):
    time_key, noise_key = jax.random.split(key)
    time, noise = jax.random.uniform(time_key, batch["label"].shape), jax.random.normal(noise_key, batch["x"].shape)
    velocity = noise - batch["x"]
    predicted = DiT().apply(variables, batch["x"] + time[:, None, None] * velocity, time, batch["label"])
    return jnp.mean((predicted - velocity) ** 2)


# A decoder in NNX with adapters on only some layers, and with local and global attention in turn.


class AdaptedBlock(nnx.Module):
    def __init__(self, is_adapted, window, rngs):
        self.window, self.norm = window, nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv, self.proj = linear(WIDTH, 3 * WIDTH, rngs), linear(WIDTH, WIDTH, rngs)
        self.up, self.down = linear(WIDTH, HIDDEN, rngs), linear(HIDDEN, WIDTH, rngs)
        initializer = nnx.initializers.normal(0.3)
        self.lora = nnx.LoRA(WIDTH, 2, HIDDEN, b_initializer=initializer, rngs=rngs) if is_adapted else None
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.proj(attend(*jnp.split(self.qkv(self.norm(x)), 3, axis=-1), jnp.triu(mask, -self.window)))
        hidden = self.up(x) if self.lora is None else self.up(x) + self.lora(x)
        return x + self.dropout(self.down(nnx.gelu(hidden)))


class Adapted(nnx.Module):
    def __init__(self, rngs, adapted=(1, 2, 3), layers=LAYERS):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.h = nnx.List(AdaptedBlock(i in adapted, LENGTH if i % 2 else 2, rngs) for i in range(layers))

    def __call__(self, tokens):
        x, mask = self.embed(tokens), jnp.tril(jnp.ones((tokens.shape[1],) * 2, bool))
        for block in self.h:
            x = block(x, mask)
        return self.embed.attend(x)


# A plain pytree whose first layer is dense, and whose others have experts and add to the loss.


def build_experts():
    keys = iter(jax.random.split(jax.random.key(0), 64))

    def mlp(hidden):
        return {"up": matrix(next(keys), WIDTH, hidden), "down": matrix(next(keys), hidden, WIDTH)}

    def layer(index):
        experts = jax.tree.map(lambda *each: jnp.stack(each), *(mlp(WIDTH) for _ in range(3)))
        rest = {"gate": matrix(next(keys), WIDTH, 3), "pool": experts} if index else {"mlp": mlp(HIDDEN)}
        return {"qkv": matrix(next(keys), WIDTH, 3 * WIDTH), **rest}

    return {"embed": matrix(next(keys), VOCAB, WIDTH), "layers": [layer(index) for index in range(LAYERS)]}


def experts_loss(params, batch, key):
    x, penalty = params["embed"][batch["tokens"]], 0.0
    for layer in params["layers"]:
        x = x + attend(*jnp.split(jax.nn.standardize(x) @ layer["qkv"], 3, axis=-1))
        if "mlp" in layer:
            x = x + jax.nn.gelu(x @ layer["mlp"]["up"]) @ layer["mlp"]["down"]
            continue
        scores = x @ layer["gate"]
        penalty += 0.01 * jnp.mean(jax.nn.logsumexp(scores, axis=-1) ** 2)
        hidden = jax.nn.gelu(jnp.einsum("btd,edh->bteh", x, layer["pool"]["up"])) * jax.nn.softmax(scores)[..., None]
        x = x + jnp.einsum("bteh,ehd->btd", hidden, layer["pool"]["down"])
    return cross_entropy(x @ params["embed"].T, batch["targets"]).mean() + penalty


# A plain pytree of stacks that a Python loop indexes. Some of their names end in numbers.


def build_indexed():
    keys = iter(jax.random.split(jax.random.key(0), 8))

    def stack(*shape):
        return jax.random.normal(next(keys), (LAYERS, *shape)) * shape[0] ** -0.5

    blocks = {"qkv": stack(3, WIDTH, WIDTH) / 2, "w1": stack(WIDTH, HIDDEN), "b1": stack(HIDDEN)}
    blocks |= {"w2": stack(HIDDEN, WIDTH), "gain": jnp.linspace(0.5, 1, LAYERS)}
    return {"embed": matrix(next(keys), VOCAB, WIDTH), "blocks": blocks, "head": matrix(next(keys), WIDTH, VOCAB)}


def indexed_loss(params, batch, key):
    x = params["embed"][batch["tokens"]]
    for index in range(LAYERS):
        block = jax.tree.map(lambda stack, index=index: stack[index], params["blocks"])
        x = x + attend(*(jax.nn.standardize(x) @ block["qkv"][part] for part in range(3)))
        hidden = jax.nn.gelu(x @ block["w1"] + block["b1"])
        kept = jax.random.bernoulli(jax.random.fold_in(key, index), 0.9, hidden.shape)
        x = x + block["gain"] * (jnp.where(kept, hidden, 0) @ block["w2"])
    return cross_entropy(x @ params["head"], batch["targets"]).mean()


UNEVEN_CASES = {
    "t5": Case(lambda: T5(nnx.Rngs(0)), translation_loss, translations),
    "linen_dit": Case(build_dit, dit_loss, sequences),
    "adapted": Case(lambda: Adapted(nnx.Rngs(0)), next_token_loss, texts),
    "dense_among_experts": Case(build_experts, experts_loss, texts),
    "indexed": Case(build_indexed, indexed_loss, texts),
}
