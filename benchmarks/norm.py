"""`global_norm`'s backends against `optax.tree.norm` and `torch._foreach_norm`, on gradients shaped like a Llama's.

    python benchmarks/norm.py [--width 2048] [--layers 16]

The defaults are about a billion parameters, for an accelerator. On a CPU, try `--width 256`. `auto` should be
no slower than either peer, and read at 90% of the rate at which a copy reads and writes.
"""

import argparse
import functools
import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import numpy as np
import optax
from timing import compare, record

import zerojax


def with_pytorch(grads):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tensors = [torch.tensor(np.asarray(grad), device=device) for grad in grads]
    return lambda: torch.stack(torch._foreach_norm(tensors)).norm().item()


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
        except Exception as error:  # a kernel that this GPU cannot run should not cost the others' figures
            if backend == "auto":
                raise
            print(f"{backend:7} left out: {error}")
    if importlib.util.find_spec("torch"):
        calls["torch"] = with_pytorch(grads)
        np.testing.assert_allclose(calls["torch"](), calls["optax"](), rtol=1e-2)
    times = compare(calls | {"copy": functools.partial(jax.jit(lambda leaves: [-leaf for leaf in leaves]), grads)})
    bandwidth = 2 * size / times.pop("copy")
    for name, seconds in times.items():
        rate = size / seconds
        print(f"{name:7} {seconds * 1e3:8.3f} ms  {rate / 1e9:7.1f} GB/s, {rate / bandwidth:.0%} of a copy's")
        theirs = f"a copy, {bandwidth / 1e9:,.0f} GB/s"
        record(f"the norm, `{name}`", f"{rate / 1e9:,.0f} GB/s", theirs, rate / bandwidth, 0.9 * (name == "auto"))


if __name__ == "__main__":
    main()
