"""Llama 3.1 8B as transformers writes it, compiled for eight H100s beside the built-in one.

    python benchmarks/translated.py [SETTING ...]

It needs the extras gpu-compiler and transformers. The exit status is 1 if a ratio misses its target.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}

from zerojax.models.conventions import to_hugging_face
from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

MOST = 1.1
SETTINGS = ["batch.size=8", "data.sequence_length=8192", "optimizer.name=adamw", "layers.remat=full", "zero.stage=3"]


def compiled(folder, architecture):
    model = {"model": {"pretrained": folder, "architecture": architecture}}
    result = plan_training(trainer_config([model, *SETTINGS, *sys.argv[1:]]), "h100-8")
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    gib, sent = result.bytes_per_device / 2**30, sum(each.bytes for each in result.collectives.values()) / 1e9
    print(f"{architecture}: {gib:.2f} GiB, {sent:.1f} GB sent, a modelled {result.seconds * 1e3:.0f} ms", flush=True)
    return gib, result.seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(to_hugging_face(trainer_config(["llama3-8b"]).model, 8192)))
        translated, built_in = compiled(folder, "transformers"), compiled(folder, "llama")
    memory, time = (one / other for one, other in zip(translated, built_in, strict=True))
    print(f"{memory:.2f} times the memory, and {time:.2f} times the modelled time")
    sys.exit(max(memory, time) > MOST)
