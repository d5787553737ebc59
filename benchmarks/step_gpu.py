"""A whole step of a 1B Llama on one GPU, against PyTorch with `torch.compile` and fused AdamW.

    python benchmarks/step_gpu.py [key=value...]

Both sides keep float32 weights and moments, compute in bfloat16 and clip, from the same weights and batch. The
target on an H100 is 1.1x, and 50% MFU. Without a GPU it takes a toy size, which only shows that it runs.
"""

import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.48")  # JAX keeps its pool, and PyTorch needs as much

import jax
import numpy as np
from flax import nnx
from timing import compare, record

import zerojax
from zerojax.models import Llama, language_model_loss
from zerojax.models.flops import flops_per_token
from zerojax.runtime.machines import peak_flops

BILLION = {"layers": 16, "width": 2048, "heads": 16, "kv_heads": 4, "mlp_width": 8192, "vocab_size": 32768}


def with_pytorch(config, weights, text):
    import torch
    import torch_llama

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model, rows = torch_llama.Llama(config.model, weights).to(device), torch.tensor(text, device=device)
    settings = config.optimizer
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, settings.betas, settings.eps, 0.0, fused=True)
    compiled = torch.compile(model, disable=device == "cpu")

    def step():
        with torch.autocast(device, torch.bfloat16):
            loss = compiled(rows[:, :-1], rows[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(name, step, tokens, peak_tokens):
    losses = [step() for _ in range(3)]
    speed = tokens / compare({name: step}, rounds=20)[name]
    print(f"{name:8} {speed:9,.0f} tokens/s" + (f"  {speed / peak_tokens:.1%} MFU" if peak_tokens else ""), flush=True)
    return speed, losses


def main():
    size = {"model": BILLION, "data.sequence_length": 2048} if jax.default_backend() == "gpu" else {"model.layers": 2}
    config = zerojax.load_config(
        size, "batch.size=4", "optimizer.name=adamw", "precision.compute=bfloat16", sys.argv[1:]
    )
    length, device = config.data.sequence_length, jax.devices()[0]
    text = np.random.default_rng(0).integers(config.model.vocab_size, size=(config.batch.size, length + 1))
    engine = zerojax.initialize(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, devices=[device])
    weights, batch, peak = (
        dict(engine.params),
        {"tokens": text[:, :-1], "targets": text[:, 1:]},
        peak_flops(device.device_kind),
    )
    scale = text[:, 1:].size, peak and peak / flops_per_token(config.model, engine.update_specs, length)
    print(f"JAX {jax.__version__}, {device.device_kind}, {sum(engine.summary().groups.values()):,} parameters")
    ours, our_losses = measure("zerojax", lambda: float(engine.step(batch)["loss"]), *scale)
    if scale[1]:
        record(
            "MFU of a 1B Llama", f"{ours:,.0f} tokens/s", f"the peak, {scale[1]:,.0f} tokens/s", ours / scale[1], 0.5
        )
    for array in jax.tree.leaves(engine.state):
        array.delete()
    theirs, their_losses = measure("pytorch", with_pytorch(config, weights, text), *scale)
    np.testing.assert_allclose(our_losses, their_losses, rtol=1e-2)
    print(f"{ours / theirs:.2f}x")
    record("a step of a 1B Llama", f"{ours:,.0f} tokens/s", f"PyTorch, {theirs:,.0f} tokens/s", ours / theirs, 1.1)


if __name__ == "__main__":
    main()
