"""Compiled bytes per TPU chip, against MaxText's and against the same model without offload. It needs no TPU.

    python benchmarks/memory.py [ROW...]

MaxText's figures are those of version 0.2.7 for the same model, slice, batch and float32 state.
"""

import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

STAGES = ["llama3-8b", "pipeline.stages=4"]
BILLION = ["llama3-8b", "model.layers=16", "model.width=2048", "model.mlp_width=8192", "model.tie_embeddings=true"]
BILLION += ["batch.size=1", "data.sequence_length=2048"]
ROWS = {
    "adamw": ("v6e-16", ["llama3-8b"], "MaxText 14.04 GiB, or 11.96 with vocabulary tiling; target 11.0"),
    "muon": ("v6e-16", ["llama3-8b", "optimizer.name=muon"], "MaxText 12.42 GiB; target 10.0"),
    "stages-8": ("v6e-16", [*STAGES, "batch.size=32", "batch.microbatches=8"], "MaxText over 36 GiB"),
    "stages-32": ("v6e-16", [*STAGES, "batch.size=128", "batch.microbatches=32"], "target 20, within 2% of stages-8"),
    "70b": ("v6e-128", ["llama3-70b"], "should fit"),
    "resident": ("v6e-1", BILLION, "the base of the next rows, which should fall by 80% of what they offload"),
    "offload-optimizer": ("v6e-1", [*BILLION, "zero.offload_optimizer=true"], ""),
    "offload-params": ("v6e-1", [*BILLION, "zero.offload_params=true"], ""),
    "offload-both": ("v6e-1", [*BILLION, "zero.offload_optimizer=true", "zero.offload_params=true"], ""),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or ROWS:
        target, sources, peer = ROWS[name]
        print(
            f"== {name}: {peer}\n{plan_training(trainer_config([*sources, 'layers.remat=full']), target)}", flush=True
        )
