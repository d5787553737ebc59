"""An NNX transformer with a DeepSpeed config, moved onto a pipeline of two stages.

JAX_NUM_CPU_DEVICES=4 python examples/transformer_pipeline.py

The model changes in two ways: `nnx.vmap` stacks its blocks, and its forward pass is given in three parts.
"""

import jax
import numpy as np
import optax
from flax import nnx

import zerojax

VOCAB, LENGTH, WIDTH = 16, 12, 32
DS_CONFIG = {  # or the path of a ds_config.json
    "train_batch_size": 16,
    "gradient_accumulation_steps": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "weight_decay": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 3}},
    "zero_optimization": {"stage": 2},
}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.mlp = nnx.Sequential(nnx.Linear(WIDTH, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, WIDTH, rngs=rngs))

    def __call__(self, x):
        x = x + self.attention(self.norms[0](x), mask=np.tri(LENGTH, dtype=bool)[None, None])
        return x + self.mlp(self.norms[1](x))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 4))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)


def head(model, x, unit):
    logits = model.embed.attend(model.norm(x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, unit.batch["targets"]).mean()


loss_fn = zerojax.Pipeline(
    layers="blocks",
    before=lambda model, unit: model.embed(unit.batch["tokens"]),
    block=lambda block, x, unit: block(x),
    after=head,
)


def counting(seed):
    text = (np.random.default_rng(seed).integers(VOCAB, size=(16, 1)) + np.arange(LENGTH + 1)) % VOCAB
    return {"tokens": text[:, :-1], "targets": text[:, 1:]}


def main():
    config = [DS_CONFIG, "pipeline.stages=2", "report.draw_schedule=true"]
    engine = zerojax.initialize(lambda: Transformer(nnx.Rngs(0)), loss_fn, config, devices=jax.devices()[:4])
    print(engine.summary())
    losses = [float(engine.step(counting(step))["loss"]) for step in range(20)]
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
