"""`global_norm`'s backends against `optax.tree.norm`, on gradients shaped like a Llama's.

    python benchmarks/norm.py [--width 2048] [--layers 16]

The defaults are about a billion parameters, for an accelerator. On a CPU, try `--width 256`.
"""

import argparse
import functools

import jax
import numpy as np
import optax
from timing import compare

import zerojax


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    width, layers = options.width, options.layers
    shapes = [(layers, width, width)] * 4 + [(layers, width, 4 * width)] * 3 + [(layers, width)] * 2
    grads = [jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes)]
    size = sum(grad.nbytes for grad in grads)
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {size / 1e9:.2f} GB of float32")

    calls = {"optax": functools.partial(jax.jit(optax.tree.norm), grads)}
    for backend in ("auto", "xla") if jax.default_backend() == "cpu" else ("auto", "xla", "pallas", "triton"):
        call = functools.partial(jax.jit(functools.partial(zerojax.global_norm, backend=backend)), grads)
        try:
            np.testing.assert_allclose(call(), calls["optax"](), rtol=1e-4)
            calls[backend] = call
        except zerojax.ConfigError as error:
            print(f"{backend:7} left out: {error}")
    for name, seconds in compare(calls).items():
        print(f"{name:7} {seconds * 1e3:8.3f} ms  {size / seconds / 1e9:7.1f} GB/s")


if __name__ == "__main__":
    main()
