"""A whole step on one GPU with `precision.float8`, against the same step in bfloat16.

    python benchmarks/float8.py [key=value...]

The model is four layers of Llama 3.1 8B with a smaller vocabulary, on four microbatches of 8192 tokens. The target on
an H100 is 1.25x. Without a GPU it takes a toy size and emulates float8, which only shows that it runs.
"""

import sys

import jax
import numpy as np
from flax import nnx
from timing import compare, record

import zerojax
from zerojax.errors import ConfigError
from zerojax.models import Llama, language_model_loss

LAYERS = {"layers": 4, "width": 4096, "heads": 32, "kv_heads": 8, "mlp_width": 14336, "vocab_size": 16384}
ON_A_GPU = {"model": LAYERS, "data.sequence_length": 2048, "batch": {"size": 16, "microbatches": 4}}
TOY = {"model.layers": 2, "data.sequence_length": 16, "batch.size": 4}


def measure(name, config):
    """Tokens a second, and the first losses."""
    shape = config.batch.size, config.data.sequence_length + 1
    text = np.random.default_rng(0).integers(config.model.vocab_size, size=shape)
    batch, devices = {"tokens": text[:, :-1], "targets": text[:, 1:]}, jax.devices()[:1]
    engine = zerojax.initialize(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, devices=devices)

    def step():
        return float(engine.step(batch)["loss"])

    losses = [step() for _ in range(2)]
    speed = batch["tokens"].size / compare({name: step}, rounds=10)[name]
    print(f"{name:8} {speed:9,.0f} tokens/s", flush=True)
    for array in jax.tree.leaves(engine.state):
        array.delete()
    return speed, losses


def main():
    size, row = ON_A_GPU if jax.default_backend() == "gpu" else TOY, "a step in float8"
    config = zerojax.load_config(size, "optimizer.name=adamw", "precision.compute=bfloat16", sys.argv[1:])
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    try:
        ours, our_losses = measure("float8", zerojax.load_config(config, "precision.float8=true"))
    except ConfigError as error:
        if "precision.float8 needs hardware" not in str(error):
            raise
        print(f"skipped: {error}")
        return record(row, "skipped, since this GPU has no float8", "", None)
    theirs, their_losses = measure("bfloat16", config)
    np.testing.assert_allclose(our_losses, their_losses, rtol=0.02)
    print(f"{ours / theirs:.2f}x")
    return record(row, f"{ours:,.0f} tokens/s", f"bfloat16, {theirs:,.0f} tokens/s", ours / theirs, 1.25)


if __name__ == "__main__":
    try:
        main()
    except ConfigError as error:
        sys.exit(f"error: {error}")
