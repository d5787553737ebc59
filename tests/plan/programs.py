"""A small Llama's step for accelerators that are not here, and searches of its text."""

import re

from zerojax.compiler.hlo import instructions
from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

LAYERS, WIDTH, LENGTH = 6, 512, 1280  # no other dim has that length
MODEL = {"model": {"layers": LAYERS, "width": WIDTH, "heads": 4, "remat": "full"}, "optimizer": {"name": "adamw"}}
EXPERTS = ["model.architecture=mixtral", "model.experts=6", "model.mlp_width=384", "mesh.expert=2"]
CHUNKS = ["pipeline.stages=2", "pipeline.sequence_chunks=2", "batch.microbatches=2"]


def config_of(*settings):
    """With packed rows, four to a batch."""
    return trainer_config(
        [MODEL, "data.path=packed.jsonl", f"data.sequence_length={LENGTH}", "batch.size=4", *settings]
    )


def compiled(target, *settings):
    result = plan_training(config_of(*settings), target)
    assert result.compiled, result.missing
    return result, list(instructions(result.hlo))


def matching(program, pattern):
    return [instruction for instruction in program if re.search(pattern, instruction.text)]
