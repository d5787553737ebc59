"""Muon's symmetric kernel against XLA on one Hopper GPU: each product alone, and then Muon's whole step.

    python benchmarks/symmetric.py [--width 4096] [--toy]

Set `optimizer.muon.backend: pallas` only if it wins the whole step at your model's width. The exit status is 1 if
the two disagree. `--toy` runs the products alone in the interpreter, which only shows that this runs.
"""

import argparse
import functools
import sys

import jax
import numpy as np
from muon import transformer
from timing import compare, record

import zerojax
from zerojax.kernels.gpus import own_compute_capability
from zerojax.kernels.symmetric import in_blocks
from zerojax.kernels.symmetric_gpu import in_tiles


def contest(name, calls, tolerance, rounds):
    ours, theirs = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(calls[key]())]) for key in ("pallas", "xla"))
    if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) < tolerance:
        sys.exit(f"{name}: the kernel's result differs from XLA's by {error:.1e}")
    times = compare(calls, rounds=rounds)
    kernel, xla = (f"{times[key] * 1e3:.2f} ms" for key in ("pallas", "xla"))
    speedup = times["xla"] / times["pallas"]
    record(name, kernel, f"XLA {xla}", speedup)
    print(f"{name}: {kernel} against XLA's {xla}, {speedup:.2f}x, so {min(times, key=times.get)} wins")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    width, rounds, kernel = options.width, 20, in_tiles
    if options.toy and jax.__version_info__ < (0, 12):
        record("the symmetric kernel", "skipped", "its interpreter needs JAX 0.12", None)
        return
    if options.toy:
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        width, rounds, kernel = 64, 1, functools.partial(in_tiles, interpret=InterpretGPUParams())
    elif own_compute_capability() != 9.0:
        record("the symmetric kernel", "skipped", "it needs a Hopper GPU", None)
        print("skipped: the symmetric kernel needs a Hopper GPU, such as an H100")
        return

    for count, rows, columns in ((4, width // 4, width), (1, width, width), (1, width, 4 * width)):
        x = jax.random.normal(jax.random.key(0), (count, rows, columns), np.float16)
        calls = {"pallas": functools.partial(kernel, x, x), "xla": functools.partial(jax.jit(in_blocks), x, x)}
        contest(f"the symmetric kernel, {count} x {rows} x {columns}", calls, 1e-4, rounds)
    if options.toy:
        return

    grads, calls = jax.device_put(transformer(width, 1, 0)), {}
    for backend in ("pallas", "xla"):
        optimizer = zerojax.make_optimizer(grads, ["optimizer.lr=1", f"optimizer.muon.backend={backend}"])
        update = jax.jit(lambda grads, state, optimizer=optimizer: optimizer.update(grads, state)[0])
        calls[backend] = functools.partial(update, grads, optimizer.init(grads))
    contest(f"Muon's step with the symmetric kernel, width {width}", calls, 0.02, rounds)


if __name__ == "__main__":
    main()
