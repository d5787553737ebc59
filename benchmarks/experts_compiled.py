"""Memory of Qwen3-30B-A3B as compiled for 16 H100s. It needs the gpu-compiler extra and libcuda, but no GPU.

    python benchmarks/experts_compiled.py [KEY=VALUE...]

Each GPU has one packed row of 4096 tokens. The exit status is 1 unless the step fits, every product with the experts'
matrices is one of JAX's grouped kernels, and no device ever holds more experts than its own.
"""

import collections
import os
import re
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

from zerojax.compiler.hlo import instructions
from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config


def main(settings):
    config = trainer_config(["qwen3-30b-a3b", "model.remat=full", "data.path=packed.jsonl", *settings])
    result, model = plan_training(config, "h100-16"), config.model
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    print(result)
    held = model.experts // config.mesh.expert
    hidden = f"(?:{model.mlp_width}|{2 * model.mlp_width})"
    matrices = rf"\[(\d+),(?:{model.width},{hidden}|{model.mlp_width},{model.width})\]"
    products, most = collections.Counter(), 0
    for instruction in instructions(result.hlo):
        if "optimizer" not in instruction.text and (counts := re.findall(f"bf16{matrices}", instruction.text)):
            most = max(most, *map(int, counts))
        # A dense product over the experts would have the hidden features of each expert for each row.
        if kind := re.search(r'custom_call_target="(mosaic_gpu|__cublas)| (dot)\(', instruction.text):
            shapes = [list(map(int, dims.split(","))) for dims in re.findall(r"bf16\[([\d,]+)\]", instruction.text)]
            if any(count * model.mlp_width in shape for shape in shapes for count in (1, 2, held, 2 * held)):
                products["grouped" if kind[1] == "mosaic_gpu" else "dense"] += 1
    print(f"products with experts: {dict(products)}; a device holds at most {most} of {model.experts} experts")
    sys.exit(not result.fits or set(products) != {"grouped"} or most > held)


if __name__ == "__main__":
    main(sys.argv[1:])
