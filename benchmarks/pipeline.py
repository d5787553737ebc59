"""The pipeline's memory, compile time, bubble and share of the embedding and head.

    python benchmarks/pipeline.py [--tpu | --gpu]

A Llama in four stages of two shards. `--tpu` compiles for eight v5e chips, which needs the tpu extra but no TPU.
`--gpu` compiles the interleaved schedule and 1F1B for eight H100s, which needs the GPU compiler but no GPU.
"""

import argparse
import math
import os
import time

os.environ.update(
    JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v5litepod-8"
)

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies
from timing import compare

import zerojax
from zerojax.engine.initialize import prepare
from zerojax.models import Llama, language_model_loss
from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

STAGES, SHARDS = 4, 2
GPU_CASES = [
    "zero.stage=3 batch.microbatches=8",
    "zero.stage=3 batch.microbatches=32",
    "zero.stage=1 batch.microbatches=8",
    "zero.stage=3 batch.microbatches=8 model.lora=8 precision.frozen=bfloat16",
]


def arguments(*settings):
    config = zerojax.load_config("optimizer.name=adamw", *settings)
    return lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config


def compiled_figures(devices):
    """Against GPipe's table on the same executor."""
    model = {"model": {"layers": 8, "width": 512, "heads": 4, "vocab_size": 8192}}
    for schedule, chunks in (("1f1b", 1), ("1f1b", 4), ("gpipe", 1)):
        held = []
        for microbatches in (8, 32):
            pipeline = {"stages": STAGES, "schedule": schedule, "sequence_chunks": chunks}
            program, _ = prepare(
                *arguments(model, {"pipeline": pipeline}, f"batch.microbatches={microbatches}"), devices=devices
            )
            rows = jax.NamedSharding(program.spec.mesh, jax.P("data"))
            tokens = jax.ShapeDtypeStruct((microbatches * SHARDS, 1024), np.int32, sharding=rows)
            start = time.perf_counter()
            with jax.set_mesh(program.spec.mesh):
                step = program.jit_step().lower(program.abstract_state, {"tokens": tokens, "targets": tokens}).compile()
            seconds, m = time.perf_counter() - start, step.memory_analysis()
            held.append(
                m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes
            )
            bubble = program.spec.schedule.bubble
            assert bubble * (microbatches * chunks + STAGES - 1) == STAGES - 1
            print(
                f"{schedule:5} C={chunks} M={microbatches:2}  {held[-1] / 2**20:6.1f} MiB  "
                f"{seconds:4.1f} s to compile  bubble {bubble}"
            )
        print(f"      memory grows {held[1] / held[0] - 1:+.2%}")


def interleaved_on_gpus(cases):
    """Against 1F1B's table on the same executor."""
    model = {"model": {"layers": 16, "width": 2048, "heads": 16, "vocab_size": 4096}}
    shared = [model, "optimizer.name=adamw", "optimizer.norm_backend=xla", f"pipeline.stages={STAGES}"]
    shared += ["data.sequence_length=2048", "batch.rows_per_device=1"]
    for case in cases:
        for schedule in ("1f1b", "interleaved"):
            plan = plan_training(trainer_config([*shared, f"pipeline.schedule={schedule}", *case.split()]), "h100-8")
            if not plan.compiled:
                raise SystemExit(f"--gpu needs {'; '.join(plan.missing)}")
            print(
                f"{schedule:11} {plan.bytes_per_device / 2**20:7.1f} MiB  bubble {plan.bubble:5.1%}  "
                f"{plan.collectives['collective-permute'].bytes / 2**20:5.0f} MiB between stages  {case}"
            )


def embedding_and_head():
    """Against no stages, on a model that is nearly all embedding and head: P times over would show as 4x."""
    model = {"model": {"layers": STAGES, "width": 64, "vocab_size": 32768}}
    batch = dict.fromkeys(("tokens", "targets"), np.zeros((4 * SHARDS, 512), np.int32))
    engines = {
        stages: zerojax.initialize(
            *arguments(model, f"pipeline.stages={stages}", "batch.microbatches=4"),
            devices=jax.devices()[: stages * SHARDS],
        )
        for stages in (1, STAGES)
    }
    seconds = compare(
        {stages: lambda e=e: e.step(batch) for stages, e in engines.items()}, processor_time=True, rounds=7
    )
    for stages, engine in engines.items():
        outer = [engine.state.params[path] for path in ("embed/embedding", "lm_head/kernel")]
        copies = sum(shard.data.size for x in outer for shard in x.addressable_shards) / sum(
            math.prod(x.shape) for x in outer
        )
        print(
            f"{stages} stages: {copies:g} copies of the embedding and head, "
            f"{seconds[stages]:.2f} s of processor time a step"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--tpu", action="store_true")
    target.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    if options.gpu:
        print(f"JAX {jax.__version__}, compiled for h100-8")
        interleaved_on_gpus(GPU_CASES)
        return
    on_tpus = options.tpu
    jax.config.update("jax_num_cpu_devices", STAGES * SHARDS)
    print(f"JAX {jax.__version__}, compiled for {'v5e-8' if on_tpus else 'CPU devices'}")
    compiled_figures(topologies.get_topology_desc("v5e:2x4", "tpu").devices if on_tpus else jax.devices())
    if not on_tpus:
        embedding_and_head()


if __name__ == "__main__":
    main()
