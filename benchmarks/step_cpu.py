"""A whole step on two CPU cores, against DeepSpeed on two Gloo ranks.

    pip install torch deepspeed && python benchmarks/step_cpu.py [--steps 2] [--turns 8] [--alone]

A Llama of width 256, 4 layers and MLP 1024, on 8 rows of 256 in float32. Both sides take the same DeepSpeed config,
weights and batch, and their losses must agree. They run in turn, and each figure is the median step.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import numpy as np

MODEL = {"model": {"width": 256, "layers": 4, "mlp_width": 1024}}
TEXT = np.random.default_rng(0).integers(256, size=(8, 257))


def ds_config(optimizer, stage):
    params = {"lr": 1e-3, "torch_adam": True}
    zero = {"stage": stage} | ({"reduce_scatter": False} if optimizer == "Muon" else {})  # which its Muon needs
    keys = {"optimizer": {"type": optimizer, "params": params}, "zero_optimization": zero}
    return keys | {"train_batch_size": len(TEXT), "gradient_clipping": float(optimizer != "Muon")}


def timed(step, count):
    results = []
    for _ in range(count):
        start = time.perf_counter()
        results.append((step(), time.perf_counter() - start))
    return results


def deepspeed_rank(rank, store, config, model, weights, pipe):
    """Runs as many steps as it is told, and is idle in between."""
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    import deepspeed
    import torch
    import torch_llama

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    engine = deepspeed.initialize(model=torch_llama.Llama(model, weights), config=config)[0]
    rows = torch.tensor(np.split(TEXT, 2)[rank])

    def step():
        engine.backward(loss := engine(rows[:, :-1], rows[:, 1:]))
        engine.step()
        return loss.item()

    while count := pipe.recv():
        pipe.send(timed(step, count))


def race(optimizer, stage, options):
    from flax import nnx

    import zerojax
    from zerojax.models import Llama, language_model_loss

    config = zerojax.load_config(ds_config(optimizer, stage), MODEL)
    engine = zerojax.initialize(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config)
    context, ours, theirs = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory() as folder:
        pipes = []
        for rank in range(0 if options.alone else 2):
            near, far = context.Pipe()
            arguments = rank, f"{folder}/store", ds_config(optimizer, stage), config.model, dict(engine.params), far
            context.Process(target=deepspeed_rank, args=arguments, daemon=True).start()
            far.close()
            pipes.append(near)
        for count in [2, *[options.steps] * options.turns]:
            for pipe in pipes:
                pipe.send(count)
            theirs += np.mean([pipe.recv() for pipe in pipes], axis=0).tolist() if pipes else []
            batch = {"tokens": TEXT[:, :-1], "targets": TEXT[:, 1:]}
            ours += timed(lambda batch=batch: float(engine.step(batch)["loss"]), count)
        for pipe in pipes:
            pipe.send(0)
    speeds = [TEXT[:, 1:].size / statistics.median(s for _, s in side[2:]) for side in (ours, theirs) if side]
    line = f"{optimizer:5} stage {stage}: zerojax {speeds[0]:,.0f} tokens/s"
    if theirs:
        if (error := max(abs(a[0] - b[0]) for a, b in zip(ours[:4], theirs, strict=False))) > 1e-2:
            sys.exit(f"{line}: the losses differ by {error:.1e}")
        line += f", DeepSpeed {speeds[1]:,.0f}: {speeds[0] / speeds[1]:.2f}x; the losses differ by {error:.0e}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--alone", action="store_true", help="without DeepSpeed")
    options = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    for optimizer, stage in itertools.product(("AdamW", "Muon"), (1, 3)):
        race(optimizer, stage, options)


if __name__ == "__main__":
    main()
