"""Muon's step against `optax.contrib.muon`, on the sharded matrices of a transformer.

    python benchmarks/muon.py [--width 1024] [--layers 4] [--devices 4] [--target 2.5] [--rounds 3] [--layout first]

Both sides get the same weights, gradients and shardings, and must give the same update. On CPUs the
measure is processor time, since the virtual devices share the cores; on accelerators it is wall time.
Each layout is marked as above or below the target; only updates that differ make it exit with 1.
"""

import argparse
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch may share the GPU

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from timing import compare, record

import zerojax


def transformer(width, layers, seed):
    shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    shapes |= {"gate": (width, 4 * width), "up": (width, 4 * width), "down": (4 * width, width)}
    random = np.random.default_rng(seed)
    return {
        f"layer_{index}": {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for index in range(layers)
    }


def with_pytorch(grads, expected):
    """Its step also applies the update, and iterates in bfloat16."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    weights = [torch.zeros(grad.shape[::-1], device=device) for grad in jax.tree.leaves(grads)]
    for weight, grad in zip(weights, jax.tree.leaves(grads), strict=True):
        weight.grad = torch.tensor(np.asarray(grad).T.copy(), device=device)
    optimizer = torch.optim.Muon(weights, lr=0.02, weight_decay=0)

    def step():
        optimizer.step()
        return weights[-1][0, 0].item()  # which waits for the device

    step()
    update = np.concatenate([weight.T.cpu().numpy().ravel() for weight in weights])
    assert np.linalg.norm(update - expected) < 0.1 * np.linalg.norm(expected)
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--devices", type=int, default=4, help="virtual CPU devices")
    parser.add_argument("--target", type=float, default=2.5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layout", default="", help="a word of the only layout to run")
    parser.add_argument("--torch", action="store_true", help="also time torch.optim.Muon, on one device")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    on_cpu = jax.default_backend() == "cpu"
    mesh = Mesh(np.array(jax.devices()), ("data",))
    print(f"JAX {jax.__version__}, {mesh.size} x {jax.devices()[0].device_kind}, width {options.width}")

    layouts = {
        "sharded on the first dim": lambda x: PartitionSpec("data"),
        "sharded on the longer dim": lambda x: PartitionSpec(*[None] * np.argmax(x.shape), "data"),
        "replicated": lambda x: PartitionSpec(),
    }
    for layout, spec in layouts.items():
        if options.layout not in layout:
            continue
        params, grads = (
            jax.tree.map(lambda x, spec=spec: jax.device_put(x, NamedSharding(mesh, spec(x))), tree)
            for tree in (transformer(options.width, options.layers, seed) for seed in (0, 1))
        )
        # Optax's coefficients and scale. Its bias correction only rescales a constant gradient.
        config = {"optimizer": {"lr": 0.02, "clip_norm": 0, "muon": {"coefficients": "jordan", "scale": "aspect"}}}
        optimizers = {"zerojax": zerojax.make_optimizer(params, config), "optax": optax.contrib.muon(0.02)}
        calls = {}
        for name, optimizer in optimizers.items():
            update, state = jax.jit(optimizer.update), optimizer.init(params)
            calls[name] = lambda update=update, arguments=(grads, state, params): update(*arguments)

        ours, theirs = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(call()[0])]) for call in calls.values())
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not error < (1e-3 if on_cpu else 5e-2):  # accelerators iterate in 16 bits
            sys.exit(f"the updates differ by {error:.1e}")
        if options.torch:
            calls["torch"] = with_pytorch(grads, theirs)
        times = compare(calls, processor_time=on_cpu, rounds=options.rounds)
        speedup = min(seconds for name, seconds in times.items() if name != "zerojax") / times["zerojax"]
        peers = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items() if name != "zerojax")
        record(
            f"Muon's step, width {options.width}", f"{times['zerojax'] * 1e3:.1f} ms", peers, speedup, options.target
        )
        print(
            f"{layout:26} {'   '.join(f'{name} {seconds * 1e3:7.1f} ms' for name, seconds in times.items())}   "
            f"{speedup:.2f}x, {'above' if speedup >= options.target else 'BELOW'} the target   "
            f"updates differ by {error:.0e}"
        )


if __name__ == "__main__":
    main()
