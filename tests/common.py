"""Small models, and ways to look into engines and compiled programs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import zerojax

ROOT = Path(__file__).parent.parent
SGD = {"optimizer": {"name": "sgd", "lr": 1.0, "clip_norm": 0}}
"""With this, a step subtracts exactly the gradient."""


def normal(seed, **shapes):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def make(model, loss_fn, *config, devices=1, **options):
    """An engine on the first few devices that shards every leaf, however small."""
    config = ["zero.min_shard_size=0", *config]
    return zerojax.initialize(model, loss_fn, config, devices=jax.devices()[:devices], **options)


def with_gradients(grads):
    """A loss whose gradient is `grads` times the batch's mean."""

    def loss_fn(model, batch, key):
        leaves = zip(jax.tree.leaves(model), jax.tree.leaves(grads), strict=True)
        return sum(jnp.sum(leaf * grad) for leaf, grad in leaves) * batch.mean()

    return loss_fn


def muon_on(pattern):
    """The config that gives Muon parameters which are no hidden matrices, as none is for `with_gradients`."""
    return {"optimizer": {"rules": [{"match": pattern, "use": "muon"}]}}


ONES = np.ones(120, np.float32)
"""A batch for `with_gradients` that divides among any number of devices up to 6, and 8."""


class Net(nnx.Module):
    """Batch statistics, dropout and two matrices."""

    def __init__(self, rngs, dropout=0.5):
        self.up = nnx.Linear(6, 14, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(14, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.down = nnx.Linear(self.up.kernel.shape[1], 3, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.norm(self.up(x)))))


def net_loss(model, batch, key):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def net_batch(seed, rows=24):
    return normal(seed, x=(rows, 6), y=(rows, 3))


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = ({name: np.asarray(value) for name, value in each.items()} for each in (actual, expected))
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    """Unlike equality, this tells 0.0 from -0.0, and takes a NaN for itself."""
    actual, expected = snapshot(actual), snapshot(expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_equal(*jax.tree.map(lambda leaf: np.frombuffer(leaf.tobytes(), np.uint8), (actual, expected)))


def saved_count(engine, folder, path):
    """Adam's count for a parameter, as plain Orbax reads it from a checkpoint."""
    import orbax.checkpoint as ocp

    engine.save(folder)
    engine.wait()
    return ocp.StandardCheckpointer().restore(max(folder.iterdir()) / "state")[f"optimizer/{path}/count"].tolist()


def snapshot(tree):
    return jax.tree.map(np.array, tree)


def bytes_on_fullest_device(tree):
    held = {}
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values())


def collectives(hlo):
    """`(kind, result type)` of each collective in a compiled program's text."""
    pattern = r"= (.+?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    return [(kind, result) for result, kind in re.findall(pattern, hlo)]


def start_python(*arguments, cwd, devices=1, environment=None):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)} | (environment or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, seconds=240):
    """The exit status and output of a process from `start_python`."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    return process.returncode, output
