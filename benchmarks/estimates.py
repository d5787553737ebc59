"""The plan's estimate of speed against runs that others have published. It needs no accelerator and no compiler.

The runs used other frameworks, so each is given the nearest zerojax settings. Selective remat is `dots`, and remat
that offloads a layer's input is `full` with `layers.offload`.

    python benchmarks/estimates.py [part of a name or target ...]
"""

import statistics
import sys
from typing import NamedTuple

import jax

from zerojax import load_config
from zerojax.plan.planner import estimates, prepare_for
from zerojax.plan.targets import parse_target
from zerojax.tasks import resolve_task


def shape(layers, width, heads, kv_heads, mlp_width, vocab_size, **others):
    sizes = {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "mlp_width": mlp_width}
    return sizes | {"vocab_size": vocab_size} | others


def mpt(layers, width, heads):
    return shape(
        layers, width, heads, heads, 4 * width, 50368, architecture="gpt2", max_positions=8192, tie_embeddings=True
    )


MODELS = {
    "Llama 2 7B": shape(32, 4096, 32, 32, 11008, 32000),
    "Llama 2 13B": shape(40, 5120, 40, 40, 13824, 32000),
    "Llama 2 70B": shape(80, 8192, 64, 8, 28672, 32000),
    "Llama 3 8B": shape(32, 4096, 32, 8, 14336, 128256),
    "Llama 3 70B": shape(80, 8192, 64, 8, 28672, 128256),
    "Llama 3 405B": shape(126, 16384, 128, 8, 53248, 128256),
    "Mixtral 8x7B": shape(32, 4096, 32, 8, 14336, 32000, architecture="mixtral", experts=8, active_experts=2),
    "Qwen3 30B-A3B": shape(
        48, 2048, 32, 4, 768, 151936, architecture="qwen3_moe", head_width=128, experts=128, active_experts=8
    ),
    "MaxText 16B": shape(32, 4096, 64, 64, 28672, 32000, head_width=128),
    "MaxText 32B": shape(32, 8192, 64, 64, 28672, 32000),
    "MPT 125M": mpt(12, 768, 12),
    "MPT 760M": mpt(24, 1536, 12),
    "MPT 1B": mpt(24, 2048, 16),
    "MPT 3B": mpt(32, 2560, 20),
    "MPT 7B": mpt(32, 4096, 32),
    "MPT 13B": mpt(40, 5120, 40),
    "MPT 30B": mpt(48, 7168, 56),
    "MPT 70B": mpt(80, 8192, 64),
}


class Run(NamedTuple):
    source: str
    model: str
    target: str
    rows: int
    length: int
    settings: str
    published: float  # tokens a second for each device


RECIPES = "AI-Hypercomputer/tpu-recipes"
TOOLBOX = "NVIDIA/JAX-Toolbox"
TITAN = "pytorch/torchtitan"
TITAN_500W = "pytorch/torchtitan, at 500 W with HBM2e"
BRIDGE = "NVIDIA-NeMo/Megatron-Bridge"
FOUNDRY = "mosaicml/llm-foundry"
MAXTEXT = "AI-Hypercomputer/maxtext, from TFLOP/s"
FULL, DOTS, FLOAT8 = "model.remat=full", "model.remat=dots", "precision.float8=true"
INTERLEAVED = "zero.stage=2 pipeline.schedule=interleaved pipeline.virtual_stages"
STAGES = f"{FLOAT8} mesh.tensor=4 pipeline.stages=8 {INTERLEAVED}=5"
EXPERTS = f"{FLOAT8} mesh.expert=8 pipeline.stages=2 {INTERLEAVED}=24"
RUNS = [
    Run(RECIPES, "Llama 3 8B", "v6e-16", 48, 8192, f"{FULL} layers.offload=true", 7243),
    Run(RECIPES, "Mixtral 8x7B", "v6e-256", 3072, 4096, f"{FULL} layers.offload=true", 3645),
    Run(RECIPES, "Llama 3 70B", "v6e-256", 1024, 8192, f"{FULL} layers.offload=true", 948),
    Run(RECIPES, "Llama 2 70B", "v6e-256", 1024, 4096, FULL, 943),
    Run(MAXTEXT, "MaxText 16B", "v5e-256", 1536, 2048, FULL, 120e12 / 100.7e9),
    Run(MAXTEXT, "MaxText 32B", "v5p-128", 448, 2048, f"{DOTS} mesh.tensor=4", 328e12 / 194.9e9),
    Run(TOOLBOX, "Llama 2 7B", "h100-8", 16, 4096, "", 11361),
    Run(TITAN_500W, "Llama 3 8B", "h100-64", 96, 8192, f"{DOTS} mesh.tensor=8", 4378),
    Run(TITAN_500W, "Llama 3 70B", "h100-256", 512, 8192, f"{FULL} mesh.tensor=8", 597),
    Run(TITAN_500W, "Llama 3 8B", "h100-8", 16, 8192, DOTS, 6667),
    Run(TITAN_500W, "Llama 3 8B", "h100-8", 16, 8192, f"{FLOAT8} {DOTS}", 8532),
    Run(TITAN_500W, "Llama 3 8B", "h100-64", 96, 8192, f"{FLOAT8} {DOTS} mesh.tensor=8", 5078),
    Run(TITAN_500W, "Llama 3 70B", "h100-256", 512, 8192, f"{FLOAT8} {FULL} mesh.tensor=8", 810),
    Run(TITAN_500W, "Llama 3 8B", "h100-8", 1, 262144, f"{FLOAT8} {FULL} mesh.context=8", 548),
    Run(TITAN, "Llama 3 8B", "h200-32", 64, 8192, f"{FLOAT8} {DOTS}", 10938),
    Run(BRIDGE, "Llama 3 8B", "h100-8", 128, 8192, f"{FLOAT8} batch.microbatches=16", 14451),
    Run(BRIDGE, "Llama 3 8B", "b200-8", 128, 8192, f"{FLOAT8} zero.stage=2 batch.microbatches=8", 30624),
    Run(BRIDGE, "Llama 3 70B", "h100-64", 256, 8192, f"{STAGES} batch.microbatches=128", 1664),
    Run(BRIDGE, "Qwen3 30B-A3B", "h100-16", 512, 4096, f"{EXPERTS} batch.microbatches=32", 5275),
    Run(FOUNDRY, "MPT 1B", "h100-8", 1792, 512, f"{FLOAT8} batch.microbatches=4", 70315),
    Run(FOUNDRY, "MPT 1B", "h100-8", 112, 2048, "", 45455),
    Run(FOUNDRY, "MPT 7B", "h100-8", 48, 2048, "", 10643),
    Run(FOUNDRY, "MPT 7B", "h100-8", 128, 8192, f"{FULL} batch.microbatches=2", 6935),
    Run(FOUNDRY, "MPT 13B", "h100-64", 128, 2048, "", 4800),
    Run(FOUNDRY, "MPT 30B", "h100-32", 1344, 2048, f"{FULL} batch.microbatches=3", 2308),
    Run(FOUNDRY, "MPT 70B", "h100-64", 2048, 2048, f"{FULL} batch.microbatches=4", 1039),
    Run(TITAN, "Llama 3 8B", "a100-64", 64, 8192, DOTS, 2973),
    Run(TITAN, "Llama 3 70B", "a100-64", 64, 8192, FULL, 323),
    Run(FOUNDRY, "MPT 125M", "a100-8", 512, 2048, "batch.microbatches=2", 141737),
    Run(FOUNDRY, "MPT 7B", "a100-8", 96, 2048, "batch.microbatches=2", 4641),
    Run(FOUNDRY, "MPT 70B", "a100-64", 2048, 2048, f"{FULL} batch.microbatches=4", 410),
    Run(FOUNDRY, "MPT 70B", "a100-40gb-64", 128, 2048, FULL, 276),
    Run(FOUNDRY, "MPT 13B", "a100-40gb-128", 2048, 2048, FULL, 1972),
]
HELD_OUT = [  # which had no part in choosing the efficiencies, and must not get one
    Run(TITAN, "Llama 2 13B", "a100-64", 128, 4096, "", 2162),
    Run(TITAN, "Llama 2 13B", "a100-64", 128, 4096, DOTS, 1904),
    Run(TITAN, "Llama 2 70B", "a100-64", 64, 4096, DOTS, 355),
    Run(TITAN, "Llama 2 70B", "a100-64", 128, 4096, FULL, 353),
    Run(TITAN, "Llama 3 405B", "h100-128", 32, 8192, f"{FULL} mesh.tensor=8", 109),
    Run(TITAN, "Llama 3 405B", "h100-128", 32, 8192, f"{FLOAT8} {FULL} mesh.tensor=8", 177),
    Run(FOUNDRY, "MPT 760M", "h100-32", 768, 2048, "", 67971),
    Run(FOUNDRY, "MPT 3B", "h100-64", 1152, 2048, "batch.microbatches=3", 22525),
    Run(FOUNDRY, "MPT 3B", "h100-8", 480, 2048, f"{FLOAT8} batch.microbatches=6", 30586),
    Run(FOUNDRY, "MPT 13B", "h100-8", 24, 32768, f"{FULL} batch.microbatches=3 model.max_positions=32768", 1976),
    Run(FOUNDRY, "MPT 30B", "h100-8", 168, 4096, f"{FULL} batch.microbatches=21", 1802),
    Run(FOUNDRY, "MPT 70B", "h100-32", 1024, 2048, f"{FULL} batch.microbatches=16", 882),
]


def estimate(run):
    """The tokens a second for each device, and the parts of the step's time."""
    given = {"model": MODELS[run.model], "batch.size": run.rows, "data.sequence_length": run.length}
    config = load_config(given, "optimizer.name=adamw", "model.remat=none", run.settings.split())
    config, task = resolve_task(config, for_shapes_only=True)
    target = parse_target(run.target)
    program = prepare_for(target, task.builder(needs_values=False), task.loss_fn, config, None)
    found = estimates(program, task.batch_shapes(run.rows), target, run.length)
    return found["estimated_tokens_per_second"] / target.devices, found["estimated_seconds"]


def compare(title, runs, *, shows_parts):
    print(f"\n{title}\n")
    print("| Model | Target | Rows x length | Settings | Published | Estimate | Error | Source |\n" + "|---" * 8 + "|")
    errors = []
    for run in runs:
        speed, seconds = estimate(run)
        error = speed / run.published - 1
        errors.append(abs(error))
        settings = f"`{run.settings}`" if run.settings else ""
        print(
            f"| {run.model} | {run.target} | {run.rows} x {run.length} | {settings} | {run.published:,.0f} | "
            f"{speed:,.0f} | {error:+.0%} | {run.source} |",
            flush=True,
        )
        if shows_parts:
            print({name: round(time / sum(seconds.values()), 3) for name, time in seconds.items()})
    near = sum(error <= 0.2 for error in errors)
    print(f"\n{near} of {len(errors)} within 20%; median error {statistics.median(errors):.0%}")


def main(names):
    groups = {"Runs that the efficiencies were chosen on": RUNS, "Held-out runs": HELD_OUT}
    chosen = {
        title: [run for run in runs if not names or any(name in f"{run.model} {run.target}" for name in names)]
        for title, runs in groups.items()
    }
    if not any(chosen.values()):
        sys.exit(f"error: no run's model or target has {' or '.join(names)} in it")
    for title, runs in chosen.items():
        if runs:
            compare(title, runs, shows_parts=bool(names))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main(sys.argv[1:])
