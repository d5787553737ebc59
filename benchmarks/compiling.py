"""Seconds from `initialize` to a compiled step: by depth, and again from JAX's persistent cache.

    python benchmarks/compiling.py

Each figure is the median of three new processes with four CPU devices. 32 layers should be within 1.3x of 8.
"""

import os
import statistics
import subprocess
import sys
import tempfile

CHILD = """
import sys, time, jax, numpy as np, zerojax
from flax import nnx
from zerojax.models import Llama, language_model_loss
config, tokens = zerojax.load_config(f"model.layers={sys.argv[1]}"), np.zeros((4, 128), np.int32)
start = time.perf_counter()
engine = zerojax.initialize(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config)
engine.lower({"tokens": tokens, "targets": tokens}).compile()
print(time.perf_counter() - start)
"""


def seconds(layers, cache):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_COMPILATION_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", CHILD, str(layers)], env=environment))


def main():
    samples = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            samples.append([seconds(layers, cache) for layers in (8, 32, 32)])
    shallow, deep, again = map(statistics.median, zip(*samples, strict=True))
    print(f"8 layers {shallow:.1f} s; 32 layers {deep:.1f} s, {deep / shallow:.2f}x; 32 from the cache {again:.1f} s")


if __name__ == "__main__":
    main()
