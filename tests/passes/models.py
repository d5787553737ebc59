"""Tiny models of different kinds, written as their authors would write them, with no hint for zerojax."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from jax.experimental import pallas as pl

import zerojax

VOCAB, LENGTH, WIDTH, HIDDEN, LAYERS, CLASSES = 24, 6, 8, 16, 4, 5


class Case(NamedTuple):
    build: Callable  # () -> model
    loss_fn: Callable  # (model, batch, key) -> loss
    batch: Callable  # (seed, rows) -> NumPy arrays


def texts(seed, rows):
    text = np.random.default_rng(seed).integers(VOCAB, size=(rows, LENGTH + 1), dtype=np.int32)
    return {"tokens": text[:, :-1], "targets": text[:, 1:]}


def translations(seed, rows):
    """The sources are a token shorter than the targets, and padded with zeros."""
    random = np.random.default_rng([seed, 1])
    source = random.integers(1, VOCAB, size=(rows, LENGTH - 1), dtype=np.int32)
    lengths = random.integers(2, LENGTH, size=(rows, 1))
    return {"source": source * (np.arange(LENGTH - 1) < lengths), **texts(seed, rows)}


def pictures(seed, rows):
    random = np.random.default_rng(seed)
    return {
        "image": random.standard_normal((rows, 4, 4, 3), np.float32),
        "label": random.integers(CLASSES, size=rows, dtype=np.int32),
    }


def sequences(seed, rows):
    random = np.random.default_rng(seed)
    return {
        "x": random.standard_normal((rows, LENGTH, 3), np.float32),
        "label": random.integers(CLASSES, size=rows, dtype=np.int32),
    }


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def next_token_loss(model, batch, key):
    return cross_entropy(model(batch["tokens"]), batch["targets"]).mean()


def attend(q, k, v, mask=True, scale=1.0):
    """Attention with two heads."""
    q, k, v = (x.reshape(*x.shape[:2], 2, -1) for x in (q, k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (scale * q.shape[-1] ** -0.5)
    out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, scores, -1e4)), v)
    return out.reshape(*out.shape[:2], -1)


def matrix(key, inputs, outputs):
    return jax.random.normal(key, (inputs, outputs)) * inputs**-0.5


# A GPT in NNX, whose blocks differ in code.


class GPTBlock(nnx.Module):
    def __init__(self, index, rngs):
        self.index = index
        self.ln_1 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.proj = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, use_bias=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask):
        if self.index % 2:
            mask = jnp.triu(mask, -2)  # a window of three tokens
        q, k, v = jnp.split(self.qkv(self.ln_1(x)), 3, axis=-1)
        x = x + self.proj(attend(q, k, v, mask, scale=1 / (self.index + 1)))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.ln_2(x)))))


class GPT(nnx.Module):
    def __init__(self, rngs):
        self.wte = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.h = nnx.List([GPTBlock(index, rngs) for index in range(LAYERS)])
        self.ln_f = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        length = tokens.shape[1]
        mask = jnp.tril(jnp.ones((length, length), bool))
        x = self.wte(tokens) + self.wpe(jnp.arange(length))
        for block in self.h:
            x = block(x, mask)
        return self.wte.attend(self.ln_f(x))


# A vision transformer in Linen, whose modules are numbered `Block_0`, `Block_1` and so on.


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadDotProductAttention(2, use_bias=False)(nn.LayerNorm()(x))
        y = nn.gelu(nn.Dense(HIDDEN)(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(WIDTH)(y))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(WIDTH, (2, 2), strides=2, name="patches")(images).reshape(len(images), -1, WIDTH)
        token = self.param("cls", nn.initializers.normal(1.0), (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("positions", nn.initializers.normal(0.1), (1, *x.shape[1:]))
        for _ in range(LAYERS):
            x = Block()(x)
        return nn.Dense(CLASSES, name="head")(nn.LayerNorm()(x[:, 0]))


def vit_loss(variables, batch, key):
    logits = ViT().apply(variables, batch["image"], rngs={"dropout": key})
    return cross_entropy(logits, batch["label"]).mean(), {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}


# A diffusion transformer as a plain pytree, whose blocks all read one conditioning vector.


def build_dit():
    keys = iter(jax.random.split(jax.random.key(0), 4 + 5 * LAYERS))
    block = {
        "modulation": (WIDTH, 3 * WIDTH),
        "qkv": (WIDTH, 3 * WIDTH),
        "proj": (WIDTH, WIDTH),
        "up": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
    }
    return {
        "patches": matrix(next(keys), 3, WIDTH),
        "time": matrix(next(keys), WIDTH, WIDTH),
        "classes": matrix(next(keys), CLASSES, WIDTH),
        "blocks": [{name: matrix(next(keys), *shape) for name, shape in block.items()} for _ in range(LAYERS)],
        "final": matrix(next(keys), WIDTH, 3),
    }


def dit(params, x, time, label):
    angles = time[:, None] * 2.0 ** jnp.arange(WIDTH // 2)
    waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    condition = jax.nn.silu(waves @ params["time"] + params["classes"][label])
    x = x @ params["patches"]
    for block in params["blocks"]:
        shift, scale, gate = jnp.split((condition @ block["modulation"])[:, None], 3, axis=-1)
        y = jax.nn.standardize(x) * (1 + scale) + shift
        x = x + gate * (attend(*jnp.split(y @ block["qkv"], 3, axis=-1)) @ block["proj"])
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    return jax.nn.standardize(x) @ params["final"]


def dit_loss(params, batch, key):
    time_key, noise_key = jax.random.split(key)
    time = jax.random.uniform(time_key, batch["label"].shape)
    noise = jax.random.normal(noise_key, batch["x"].shape)
    noisy = batch["x"] + time[:, None, None] * (noise - batch["x"])
    return jnp.mean((dit(params, noisy, time, batch["label"]) - (noise - batch["x"])) ** 2)


# An encoder-decoder in NNX, with a list of layers for each half.


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.q = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.kv = nnx.Linear(WIDTH, 2 * WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x, mask, memory=None):
        y = self.norm(x)
        k, v = jnp.split(self.kv(y if memory is None else memory), 2, axis=-1)
        return x + attend(self.q(y), k, v, mask)


class EncoderLayer(nnx.Module):
    def __init__(self, rngs):
        self.attention = Attention(rngs)
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, padding):
        x = self.attention(x, padding)
        return x + jnp.tanh(self.dense(x))


class DecoderLayer(nnx.Module):
    def __init__(self, rngs):
        self.attention = Attention(rngs)
        self.cross_attention = Attention(rngs)
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, causal, memory, padding):
        x = self.cross_attention(self.attention(x, causal), padding, memory)
        return x + jnp.tanh(self.dense(x))


class EncoderDecoder(nnx.Module):
    def __init__(self, rngs):
        self.shared = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.encoder = nnx.List([EncoderLayer(rngs) for _ in range(3)])
        self.encoder_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.decoder = nnx.List([DecoderLayer(rngs) for _ in range(LAYERS)])
        self.head = nnx.Linear(WIDTH, VOCAB, use_bias=False, rngs=rngs)

    def __call__(self, source, tokens):
        padding = (source > 0)[:, None, None]
        memory = self.shared(source)
        for layer in self.encoder:
            memory = layer(memory, padding)
        memory = self.encoder_norm(memory)
        x, causal = self.shared(tokens), nnx.make_causal_mask(tokens, dtype=bool)
        for layer in self.decoder:
            x = layer(x, causal, memory, padding)
        return self.head(x)


def translation_loss(model, batch, key):
    return cross_entropy(model(batch["source"], batch["tokens"]), batch["targets"]).mean()


# A ResNet in Linen, with batch statistics and blocks of different shapes.


class ResNetBlock(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x):
        strides = 1 if x.shape[-1] == self.features else 2
        y = nn.Conv(self.features, (3, 3), strides, use_bias=False)(x)
        y = nn.BatchNorm(use_running_average=False, momentum=0.9)(y)
        if strides > 1:
            x = nn.Conv(self.features, (1, 1), strides, use_bias=False, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(WIDTH, (3, 3), name="stem")(images)
        for features in (WIDTH, WIDTH, 2 * WIDTH, 2 * WIDTH):
            x = ResNetBlock(features)(x)
        return nn.Dense(CLASSES, name="head")(x.mean((1, 2)))


def resnet_loss(variables, batch, key):
    logits, updated = ResNet().apply(variables, batch["image"], mutable=["batch_stats"])
    return zerojax.Loss(total=cross_entropy(logits, batch["label"]).sum(), count=len(logits), state=updated)


# A U-Net in NNX, with skips between distant layers.


class ConvBlock(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.conv = nnx.Conv(inputs, outputs, (3, 3), rngs=rngs)
        self.norm = nnx.GroupNorm(outputs, num_groups=2, rngs=rngs)

    def __call__(self, x):
        return nnx.silu(self.norm(self.conv(x)))


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, WIDTH, (1, 1), rngs=rngs)
        self.down = nnx.List([ConvBlock(WIDTH, WIDTH, rngs) for _ in range(3)])
        self.up = nnx.List([ConvBlock(2 * WIDTH, WIDTH, rngs) for _ in range(3)])
        self.out = nnx.Conv(WIDTH, 3, (1, 1), rngs=rngs)

    def __call__(self, images):
        x, skips = self.stem(images), []
        for block in self.down:
            skips.append(block(x))
            x = nnx.avg_pool(skips[-1], (2, 2), (2, 2))
        for block in self.up:
            x = block(jnp.concatenate([x.repeat(2, axis=1).repeat(2, axis=2), skips.pop()], axis=-1))
        return self.out(x)


def unet_loss(model, batch, key):
    return jnp.mean((model(batch["image"] + batch["noise"]) - batch["noise"]) ** 2)


def noisy_pictures(seed, rows):
    image, noise = np.random.default_rng(seed).standard_normal((2, rows, 8, 8, 3), np.float32)
    return {"image": image, "noise": noise}


# Stacks that the model scans itself, in Linen and in NNX.


class ScannedBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = nn.gelu(nn.Dense(HIDDEN)(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(WIDTH)(y)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        stack = nn.scan(
            ScannedBlock, variable_axes={"params": 0}, split_rngs={"params": True, "dropout": True}, length=LAYERS
        )
        x, _ = stack(name="layers")(nn.Embed(VOCAB, WIDTH)(tokens), None)
        return nn.Dense(VOCAB, name="head")(x)


def scanned_loss(variables, batch, key):
    return cross_entropy(Scanned().apply(variables, batch["tokens"], rngs={"dropout": key}), batch["targets"]).mean()


class MLPBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))


class NNXScanned(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: MLPBlock(nnx.Rngs(key)))(jax.random.split(rngs(), LAYERS))
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def forward(x, block):
            return block(x)

        return self.head(forward(self.embed(tokens), self.blocks))


# An MLP-Mixer in Equinox, written for one row. Each `eqx.nn.MLP` has its activation functions among its leaves.


def build_mixer():
    return mixer_class()(jax.random.key(0))


@functools.cache
def mixer_class():
    """Equinox is imported only when it is needed, and once, so that all mixers have the same tree structure."""
    import equinox as eqx

    class MixerBlock(eqx.Module):
        norm: eqx.nn.LayerNorm
        tokens: eqx.nn.Linear
        channels: eqx.nn.MLP

        def __init__(self, key):
            first, second = jax.random.split(key)
            self.norm = eqx.nn.LayerNorm(WIDTH)
            self.tokens = eqx.nn.Linear(LENGTH, LENGTH, use_bias=False, key=first)
            self.channels = eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, depth=1, activation=jax.nn.gelu, key=second)

        def __call__(self, x):
            x = x + jax.vmap(self.tokens, in_axes=1, out_axes=1)(x)
            return x + jax.vmap(self.channels)(jax.vmap(self.norm)(x))

    class Mixer(eqx.Module):
        patches: eqx.nn.Linear
        blocks: list
        head: eqx.nn.Linear

        def __init__(self, key):
            first, *keys, last = jax.random.split(key, LAYERS + 2)
            self.patches = eqx.nn.Linear(3, WIDTH, key=first)
            self.blocks = [MixerBlock(key) for key in keys]
            self.head = eqx.nn.Linear(WIDTH, CLASSES, key=last)

        def __call__(self, x):
            x = jax.vmap(self.patches)(x)
            for block in self.blocks:
                x = block(x)
            return self.head(x.mean(0))

    return Mixer


def mixer_loss(model, batch, key):
    return cross_entropy(jax.vmap(model)(batch["x"]), batch["label"]).mean()


# A plain pytree whose layers are inside `jit` and `checkpoint`, and call functions with their own gradients.


@jax.custom_vjp
def project(x, weight):
    return x @ weight


def project_backward(saved, grad):
    x, weight = saved
    return (grad @ weight.T).astype(x.dtype), jnp.einsum("bti,bto->io", x, grad).astype(weight.dtype)


project.defvjp(lambda x, weight: (x @ weight, (x, weight)), project_backward)


def tanh_kernel(x_ref, out_ref):
    out_ref[...] = jnp.tanh(x_ref[...])


def tanh_backward_kernel(y_ref, grad_ref, out_ref):
    out_ref[...] = grad_ref[...] * (1 - y_ref[...] ** 2)


def elementwise(kernel, *arrays):
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype), interpret=True)(*arrays)


@jax.custom_vjp
def fused_tanh(x):
    return elementwise(tanh_kernel, x)


fused_tanh.defvjp(
    lambda x: (elementwise(tanh_kernel, x),) * 2, lambda y, grad: (elementwise(tanh_backward_kernel, y, grad),)
)


def build_wrapped():
    keys = iter(jax.random.split(jax.random.key(0), 2 + 2 * LAYERS))
    return {
        "first": matrix(next(keys), 3, WIDTH),
        "layers": [
            {"up": matrix(next(keys), WIDTH, HIDDEN), "down": matrix(next(keys), HIDDEN, WIDTH)} for _ in range(LAYERS)
        ],
        "last": matrix(next(keys), WIDTH, CLASSES),
    }


@jax.checkpoint
def wrapped_block(layer, x):
    return x + fused_tanh(project(x, layer["up"])) @ layer["down"]


@jax.jit
def wrapped(params, x):
    x = x @ params["first"]
    for layer in params["layers"]:
        x = wrapped_block(layer, x)
    return x.mean(1) @ params["last"]


def wrapped_loss(params, batch, key):
    return cross_entropy(wrapped(params, batch["x"]), batch["label"]).mean()


def initialized(module, example):
    return lambda: module.init(jax.random.key(0), example)


IMAGE, TOKENS = pictures(0, 1)["image"], texts(0, 1)["tokens"]
CASES = {
    "gpt": Case(lambda: GPT(nnx.Rngs(0)), next_token_loss, texts),
    "vit": Case(initialized(ViT(), IMAGE), vit_loss, pictures),
    "dit": Case(build_dit, dit_loss, sequences),
    "encoder_decoder": Case(lambda: EncoderDecoder(nnx.Rngs(0)), translation_loss, translations),
    "resnet": Case(initialized(ResNet(), IMAGE), resnet_loss, pictures),
    "unet": Case(lambda: UNet(nnx.Rngs(0)), unet_loss, noisy_pictures),
    "scanned": Case(initialized(Scanned(), TOKENS), scanned_loss, texts),
    "nnx_scanned": Case(lambda: NNXScanned(nnx.Rngs(0)), next_token_loss, texts),
    "equinox": Case(build_mixer, mixer_loss, sequences),
    "wrapped": Case(build_wrapped, wrapped_loss, sequences),
}
