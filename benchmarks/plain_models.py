"""What models that were written without zerojax in mind need, with their layers found and as they are written.

    python benchmarks/plain_models.py [gpt] [cpu] [compile]

`cpu` uses eight CPU devices. The other rows compile for eight H100s, and need the gpu-compiler extra.
The exit status is 1 if a row misses a target.
"""

import os
import re
import sys
import time

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import zerojax
from zerojax.plan import plan

AS_WRITTEN = ["layers.path=null", "precision.autocast=false", "compiler.fuse=false"]


class GPTBlock(nnx.Module):
    def __init__(self, width, rngs):
        self.ln_1, self.ln_2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.q, self.k, self.v, self.proj = (nnx.Linear(width, width, rngs=rngs) for _ in range(4))
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        y = self.ln_1(x)
        q, k, v = (project(y).reshape(*x.shape[:2], -1, 128) for project in (self.q, self.k, self.v))
        x = x + self.proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT(nnx.Module):
    def __init__(self, layers, width, vocab, length):
        rngs = nnx.Rngs(0)
        self.wte, self.wpe = nnx.Embed(vocab, width, rngs=rngs), nnx.Embed(length, width, rngs=rngs)
        self.h = nnx.List([GPTBlock(width, rngs) for _ in range(layers)])
        self.ln_f = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens):
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def next_token_loss(model, batch, key):
    logits = model(batch["tokens"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def texts(rows, length):
    return dict.fromkeys(["tokens", "targets"], np.zeros((rows, length), np.int32))


def on_h100s(name, build, loss_fn, settings, batch):
    result = plan(build, loss_fn, zerojax.load_config(*settings), batch=batch, target="h100-8")
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    gib, moved = result.bytes_per_device / 2**30, sum(each.bytes for each in result.collectives.values()) / 1e9
    products = re.findall(r"= \(?(\w+)\[[^=]*(?: dot\(|custom_call_target=\"__cublas)", result.hlo)
    print(
        f"{name}: {gib:.2f} GiB, {moved:.2f} GB sent by each device, {products.count('bf16')} of {len(products)} "
        f"products in bfloat16, a modelled {result.seconds * 1e3:.1f} ms",
        flush=True,
    )
    return gib, moved


def gpt():
    def row(name, *settings):
        build, settings = lambda: GPT(12, 2048, 32768, 1024), ["optimizer.name=adamw", *settings]
        return on_h100s(f"670M GPT, {name}", build, next_token_loss, settings, texts(8, 1024))[0]

    row("as written", *AS_WRITTEN)
    row("remat auto")
    row("remat dots", "layers.remat=dots")
    if row("remat full", "layers.remat=full") > 1.9:
        yield "the GPT takes more than 1.9 GiB"


def cpu():
    def row(name, *settings):
        config = zerojax.load_config("optimizer.name=sgd", *settings)
        engine = zerojax.initialize(lambda: GPT(12, 384, 256, 16), next_token_loss, config)
        used = engine.lower(texts(8, 16)).compile().memory_analysis()
        total = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        share = (total + used.temp_size_in_bytes) / (4 * sum(engine.summary().groups.values()))
        print(f"GPT of width 384 on CPUs, {name}: {share:.2f} times its weights on each device", flush=True)
        return share

    row("as written", *AS_WRITTEN)
    if row("with its layers found") >= 0.8:
        yield "the small GPT takes 0.8 times its weights or more"


def compile_time():
    def seconds(layers):
        start, settings = time.process_time(), ["optimizer.name=adamw", "layers.remat=full"]
        on_h100s(f"{layers} layers", lambda: GPT(layers, 2048, 32768, 1024), next_token_loss, settings, texts(8, 1024))
        return time.process_time() - start

    seconds(2)  # the first compilation also loads the compiler
    shallow, deep = seconds(12), seconds(48)
    print(f"12 layers take {shallow:.0f} s of processor time to trace and compile, and 48 take {deep:.0f} s")
    if deep > 1.3 * shallow:
        yield f"48 layers take {deep / shallow:.1f} times as long as 12, which is more than 1.3"


ROWS = {"gpt": gpt, "cpu": cpu, "compile": compile_time}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"error: there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    sys.exit("\n".join([miss for name in sys.argv[1:] or ROWS for miss in ROWS[name]()]) or 0)
