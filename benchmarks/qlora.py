"""LoRA on 4-bit weights: python benchmarks/qlora.py memory | loading | quality

memory:  Llama 3.1 8B with rank 32, compiled for a T4 and an L4, beside 16-bit weights. It needs the gpu-compiler extra.
loading: the host memory that loading that model takes, from a sparse file of zeros.
quality: SmolLM2-135M fine-tuned with NF4 and with 16-bit weights. It downloads the model.

The exit status is 1 if a figure misses its target.
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np

import zerojax
from zerojax.models import language_model_loss, load_pretrained, resolve
from zerojax.models.conventions import to_hugging_face
from zerojax.models.llama import parameter_shapes
from zerojax.models.tensor_names import locate
from zerojax.plan.__main__ import plan_training
from zerojax.train import train
from zerojax.train.settings import trainer_config

GIB = 2**30


def memory():
    met = True
    for target, length, offload, most in ("t4-1", 4096, False, 10), ("l4-1", 98304, True, 20):
        settings = ["llama3-8b", "batch.size=1", "model.lora=32", f"data.sequence_length={length}"]
        for frozen in ("nf4", "bfloat16"):
            config = trainer_config([*settings, f"precision.frozen={frozen}", f"layers.offload={offload}"])
            config = config if frozen == "nf4" else zerojax.load_config(config, "layers.remat=full")
            result = plan_training(config, target)
            if not result.compiled:
                sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
            gib, host = result.bytes_per_device / GIB, result.host_temporary_bytes / GIB
            print(f"{target}, {length:,} tokens, {frozen}: {gib:.2f} GiB, and {host:.0f} GiB on the host")
            met &= frozen != "nf4" or gib <= most
    return met


def write_zeros(folder, model):
    header, size = {}, 0
    for path, shape in parameter_shapes(model).items():
        location = locate(path, model)
        one = shape[len(location.stack) :][:: -1 if location.is_transposed else 1]
        for name in location.names:
            start, size = size, size + 2 * int(np.prod(one))
            header[name] = {"dtype": "BF16", "shape": one, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
    (folder / "config.json").write_text(json.dumps(to_hugging_face(model, 8192)))


def loading():
    """On a CPU the state is in host memory too, so the peak is more than a GPU's host would see."""
    with tempfile.TemporaryDirectory() as folder:
        write_zeros(Path(folder), trainer_config(["llama3-8b"]).model)
        settings = {"model": {"pretrained": folder, "lora": 32}, "optimizer": {"name": "adamw"}}
        config, start = resolve([settings, "precision.frozen=nf4"]), time.perf_counter()
        engine = zerojax.initialize(lambda: load_pretrained(folder, config), language_model_loss, config)
    peak, sizes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, engine.summary().bytes_per_device
    state = sizes["weights"] + sizes["optimizer"]
    print(
        f"{time.perf_counter() - start:.0f} s; a peak of {peak / GIB:.1f} GiB, of which the state is {state / GIB:.1f}"
    )
    return peak < 12e9


def quality():
    for frozen in ("bfloat16", "int8", "nf4"):
        with tempfile.TemporaryDirectory() as folder:
            settings = ["run={steps: 40, export: null}", f"run.dir={folder}", "eval={every: 40, max_rows: 32}"]
            train("smollm2-lora", *settings, f"precision.frozen={frozen}", "sample.tokens=0", "checkpoint.every=0")
            losses = [json.loads(line)["loss"] for line in Path(folder, "eval.jsonl").read_text().splitlines()]
        print(f"{frozen}: the held-out loss goes from {losses[0]:.4f} to {losses[-1]:.4f}")
    return True


if __name__ == "__main__":
    parts = {"memory": memory, "loading": loading, "quality": quality}
    sys.exit(not parts[sys.argv[1]]() if sys.argv[1:] in ([name] for name in parts) else __doc__)
