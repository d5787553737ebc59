"""The engine's own cost: its step against a hand-written jitted loop, at about 10 ms a step.

    python benchmarks/overhead.py [--devices 1]

The loop is as fast as one can be written: flat state, donated buffers, each step queued behind the last, and Optax's
clipping and AdamW. It does not skip non-finite steps. Both sides must reach the same loss. The target is within 3%.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from timing import compare

import zerojax

STEPS = 10  # in a timed run


def loss_fn(model, batch, key=None):
    return jnp.mean((functools.reduce(lambda x, layer: x + 0.1 * jnp.tanh(layer(x)), model, batch["x"]) - 1) ** 2)


def by_hand(model, mesh):
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, b2=0.95, weight_decay=0))
    carry = jax.device_put((weights, optimizer.init(weights)), jax.NamedSharding(mesh, jax.P()), may_alias=False)
    rows, last = jax.NamedSharding(mesh, jax.P("data")), None

    @functools.partial(jax.jit, donate_argnums=0)
    def update(carry, batch):
        weights, moments = carry
        loss, grads = jax.value_and_grad(lambda w: loss_fn(nnx.merge(graph, structure.unflatten(w)), batch))(weights)
        updates, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    def step(batch):
        nonlocal carry, last
        before, (carry, last) = last, update(carry, jax.device_put(batch, rows))
        jax.block_until_ready(before)
        return last

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, default=1, help="virtual CPU devices")
    jax.config.update("jax_num_cpu_devices", parser.parse_args().devices)
    for layers, width, rows in ((4, 256, 320), (100, 48, 128)):
        rngs = nnx.Rngs(0)
        model = nnx.List(nnx.Linear(width, width, rngs=rngs) for _ in range(layers))
        engine = zerojax.initialize(model, loss_fn, {"optimizer": {"name": "adamw"}, "zero": {"stage": 0}})
        batch = {"x": np.random.default_rng(0).standard_normal((rows, width), np.float32)}
        steps = {
            "engine": lambda batch, engine=engine: engine.step(batch)["loss"],
            "by hand": by_hand(model, engine.mesh),
        }
        runs = {
            name: lambda step=step, batch=batch: [step(batch) for _ in range(STEPS)] for name, step in steps.items()
        }
        np.testing.assert_allclose(*(run() for run in runs.values()), rtol=1e-4)
        ours, theirs = (1e3 * seconds / STEPS for seconds in compare(runs).values())
        print(f"{2 * layers:3} leaves: engine {ours:.2f} ms, by hand {theirs:.2f} ms, {ours / theirs - 1:+.1%}")


if __name__ == "__main__":
    main()
