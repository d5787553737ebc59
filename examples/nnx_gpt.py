"""An ordinary NNX GPT under ZeRO-3, in a pipeline of two stages. Only the config says so.

JAX_NUM_CPU_DEVICES=4 python examples/nnx_gpt.py

Arguments override the config, and each of these layouts gives the same losses:

JAX_NUM_CPU_DEVICES=4 python examples/nnx_gpt.py pipeline.stages=1 layers.remat=full
JAX_NUM_CPU_DEVICES=1 python examples/nnx_gpt.py pipeline.stages=1 zero.stage=0
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import zerojax

VOCAB, LENGTH, WIDTH, HEADS, LAYERS = 16, 12, 32, 2, 2
DS_CONFIG = {  # or the path of a ds_config.json
    "train_batch_size": 16,
    "gradient_accumulation_steps": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "weight_decay": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 3}},
    "zero_optimization": {"stage": 3},
}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.ln_1 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, decode=False, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.ln_1(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT(nnx.Module):
    def __init__(self, rngs):
        self.wte = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.ln_f = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        mask = nnx.make_causal_mask(tokens)
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, mask)
        return self.wte.attend(self.ln_f(x))


def loss_fn(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["tokens"]), batch["targets"]).mean()


def counting(seed):
    """Rows that count upwards from a random start."""
    text = (np.random.default_rng(seed).integers(VOCAB, size=(16, 1)) + np.arange(LENGTH + 1)) % VOCAB
    return {"tokens": text[:, :-1], "targets": text[:, 1:]}


def main(*overrides):
    # By default, weights as small as these would stay replicated.
    config = [DS_CONFIG, "zero.min_shard_size=1024", "pipeline.stages=2", "report.draw_schedule=true", *overrides]
    engine = zerojax.initialize(lambda: GPT(nnx.Rngs(0)), loss_fn, config, devices=jax.devices()[:4])
    losses = [float(engine.step(counting(step))["loss"]) for step in range(20)]
    print(engine.summary())  # after the first step, which finds the layers
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
