"""The expert layer, forward and backward, beside a dense MLP with as many hidden features as a token's experts have.

    python benchmarks/experts.py [--width 2048] [--hidden 768] [--experts 128] [--active 8] [--tokens 16384]

The defaults are Qwen3-30B-A3B's, for a GPU. With `auto`, the layer should reach 70% of the dense MLP's speed. Its time
includes the router and the sorting, and the routing is that of random weights, which is about even.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from timing import compare, record

from zerojax.models import MixtureOfExperts


def timed_call(forward, weights, x):
    gradients = jax.jit(jax.grad(lambda weights, x: jnp.sum(forward(weights, x).astype(jnp.float32) ** 2), (0, 1)))
    return functools.partial(gradients, jax.tree.map(lambda weight: weight.astype(x.dtype), weights), x)


def dense(weights, x):
    gate, up, down = weights
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down.T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"width": 2048, "hidden": 768, "experts": 128, "active": 8, "tokens": 16384}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    x = jax.random.normal(jax.random.key(0), (1, sizes.tokens, sizes.width), jnp.bfloat16)
    matrices = list(0.02 * jax.random.normal(jax.random.key(1), (3, sizes.width, sizes.active * sizes.hidden)))
    calls = {"dense": timed_call(dense, matrices, x)}
    for kernel in ("auto", "loop"):
        options = {"experts": sizes.experts, "active": sizes.active, "kernel": kernel, "rngs": nnx.Rngs(0)}
        calls[kernel] = timed_call(
            lambda layer, x: layer(x)[0], MixtureOfExperts(sizes.width, sizes.hidden, **options), x
        )
    for ours, plain in zip(*(jax.tree.leaves(calls[kernel]()) for kernel in ("auto", "loop")), strict=True):
        ours, plain = np.asarray(ours, np.float32), np.asarray(plain, np.float32)
        assert np.linalg.norm(ours - plain) <= 0.02 * np.linalg.norm(plain), "the kernels' gradients differ"
    times = compare(calls, rounds=20)
    theirs = times.pop("dense")
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}: the dense MLP takes {theirs * 1e3:.2f} ms")
    for kernel, seconds in times.items():
        print(f"{kernel:5} {seconds * 1e3:8.2f} ms, {theirs / seconds:.0%} of its speed")
        peer = f"a dense MLP of the active size, {theirs * 1e3:.2f} ms"
        record(
            f"the expert layer, `{kernel}`", f"{seconds * 1e3:.2f} ms", peer, theirs / seconds, 0.7 * (kernel == "auto")
        )


if __name__ == "__main__":
    main()
