"""Saving and loading against bare Orbax, on the same arrays and the same disk.

    python benchmarks/checkpoint.py [--megabytes 100 1000] [--directory .]

`blocked` is how long `save` keeps the caller, `save` is until the checkpoint is complete, and `load` is until the
arrays are on the devices, from the page cache. Orbax runs as it comes, and also without compression as zerojax does.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import zerojax

TARGET = 1.2
ROUNDS = 9


def trained_engine(megabytes):
    width = int((megabytes * 1e6 / 12 / 16) ** 0.5) // 8 * 8  # 16 matrices, with AdamW's 12 bytes an element

    def build():
        return {f"w{index}": jax.random.normal(jax.random.key(index), (width, width)) for index in range(16)}

    def loss_fn(model, x, key):
        return sum(jnp.sum(jnp.sin(weight)) for weight in model.values()) * x.mean()

    engine = zerojax.initialize(build, loss_fn, {"optimizer": {"name": "adamw"}})
    engine.step(np.ones(jax.device_count()))
    engine.wait()
    return engine


def timed(save, wait, load):
    start = time.perf_counter()
    save()
    blocked = time.perf_counter()
    wait()
    saved = time.perf_counter()
    loaded = jax.block_until_ready(load())
    return {"blocked": blocked - start, "save": saved - start, "load": time.perf_counter() - saved}, loaded


def with_zerojax(engine, folder):
    def load():
        engine.load(folder)
        return jax.tree.leaves(engine.state)

    return timed(lambda: engine.save(folder), engine.wait, load)


def with_orbax(engine, folder, **options):
    arrays = jax.tree.leaves(engine.state)
    wanted = ocp.args.PyTreeRestore(arrays, restore_args=ocp.checkpoint_utils.construct_restore_args(arrays))
    with ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**options)) as orbax:
        return timed(
            lambda: orbax.save(folder, arrays), orbax.wait_until_finished, lambda: orbax.restore(folder, wanted)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--directory", default=".", help="on the disk to measure")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    sides = {
        "zerojax": with_zerojax,
        "Orbax": with_orbax,
        "Orbax, uncompressed": lambda *arguments: with_orbax(*arguments, use_compression=False),
    }
    for megabytes in options.megabytes:
        engine, samples = trained_engine(megabytes), {name: [] for name in sides}
        expected = [np.array(leaf) for leaf in jax.tree.leaves(engine.state)]
        with tempfile.TemporaryDirectory(dir=options.directory) as scratch:
            for _ in range(ROUNDS + 1):
                for name, side in sides.items():
                    seconds, loaded = side(engine, folder := Path(scratch).resolve() / "checkpoint")
                    assert all(map(np.array_equal, loaded, expected)), name
                    samples[name].append(seconds)
                    shutil.rmtree(folder)
        print(f"JAX {jax.__version__}, Orbax {ocp.__version__}, {sum(x.nbytes for x in expected) / 1e6:.0f} MB")
        for phase in ("blocked", "save", "load"):
            medians = {
                name: statistics.median(sample[phase] for sample in rounds[1:]) for name, rounds in samples.items()
            }
            ours, *theirs = medians.values()
            ratio = ours / min(theirs)
            verdict = f"{ratio:.2f}x the faster, {'within' if ratio <= TARGET else 'OVER'} the target"
            print(f"  {phase:8}", *(f"{name} {seconds * 1e3:6.0f} ms  " for name, seconds in medians.items()), verdict)


if __name__ == "__main__":
    main()
