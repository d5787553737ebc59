"""Layout never changes the result: random models, rules and layouts against one device.

`ZEROJAX_CASES=100 pytest -m "" tests/test_law.py` draws more.
"""

import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import assert_close, assert_same_bits, make
from tests.tracing.models import CASES
from zerojax.models import Llama, language_model_loss

ROWS, LENGTH = 240, 4  # 240 rows divide into any layout below
DRAWS = int(os.environ.get("ZEROJAX_CASES", "3"))


class Model(nnx.Module):
    """A stack that carries a running sum along the sequence, between an embedding that may be tied and a head."""

    def __init__(self, random, layers):
        def weight(*shape):
            return nnx.Param(jnp.asarray(0.4 * random.standard_normal(shape), jnp.float32))

        width, inner, outer = random.choice([1, 2, 3, 5, 7, 8, 12, 17], 3)
        self.embed = weight(outer, width)
        self.layers = nnx.Dict(
            up=weight(layers, width, inner), down=weight(layers, inner, width), bias=weight(layers, inner)
        )
        self.out = self.embed if random.random() < 0.5 else weight(outer, width)
        self.nothing, self.gain, self.unused = weight(width, 0), weight(), weight(3, 2)


ROW_MIXERS = [  # the last one makes stages run in lock-step
    None,
    lambda h: h - h.mean(0),
    lambda h: h + 0.5 * jnp.roll(h, 1, axis=0),
]


def block(mix_rows, layer, x, unit):
    h = jnp.tanh(x @ layer.up[...] + layer.bias[...])
    h = mix_rows(h) if mix_rows else h
    so_far = h.cumsum(1) + (0 if unit.past is None else unit.past.sum(0)[:, None])
    sums = zerojax.BlockSums(total=0.01 * (1 + unit.layer) * jnp.sum(h**2), metrics={"hidden": h.sum()})
    return x + 0.3 * so_far @ layer.down[...], h.sum(1), sums


def after(model, x, unit):
    y = (1 + model.gain[...]) * x @ model.out[...].T + (x @ model.nothing[...]).sum(-1, keepdims=True)
    errors = (jnp.sin(y) - unit.batch["x"][..., -y.shape[-1] :]) ** 2 * unit.batch["mask"][..., None]
    return zerojax.Loss(total=errors.sum(), count=unit.batch["mask"].sum())


def loss_with(mix_rows):
    return zerojax.Pipeline(
        layers="layers",
        before=lambda model, unit: unit.batch["x"][..., : len(model.embed[...])] @ model.embed[...],
        block=functools.partial(block, mix_rows),
        after=after,
        keeps=lambda layer, x: x[:, 0] @ layer.up[...],
    )


def draw_optimizer(random, layers):
    scales = [*random.choice([0, 0.5, 1], layers - 1).tolist(), 1]
    rules = [
        {"match": "layers/*", "lr_scale": random.permutation(scales).tolist()},
        {"match": str(random.choice(["embed", "out", "layers/up", "gain"])), "lr_scale": 0},
        {"match": "layers/down", "use": "sgd", "weight_decay": 0.3},
    ]
    rules = [rule for rule in rules if random.random() < 0.5]
    rules += [{"match": "layers/[ud]*", "matrix": {"in": 1, "out": 2}}]
    # A large eps, since Adam would turn the rounding of a gradient near zero into a whole step.
    settings = {"lr": 0.03, "eps": 1e-2, "momentum": 0.5, "weight_decay": 0.1, "clip_norm": random.choice([0, 0.3])}
    return {
        "optimizer": settings | {"name": str(random.choice(["muon", "muon", "adamw", "sgd", "lamb"])), "rules": rules}
    }


def draw_layout(random, layers, heads=0):
    """`mesh.tensor` divides the `heads`, if they are given."""

    def divisor(number, most=8):
        return int(random.choice([each for each in range(1, most + 1) if number % each == 0]))

    devices = int(random.choice([2, 3, 4, 4, 5, 6, 8, 8, 8]))
    left, axes = devices, {}
    most = {"pipeline.stages": layers, "mesh.tensor": 8, "mesh.context": 4, "mesh.replicas": 2}
    for key in map(str, random.permutation([*most])):
        axes[key] = divisor(math.gcd(left, heads) if key == "mesh.tensor" else left, most[key])
        left //= axes[key]
    config = axes | {
        "zero.stage": int(random.integers(4)),
        "zero.min_shard_size": int(random.choice([0, 0, 20])),
        "zero.offload_optimizer": bool(random.random() < 0.25),
        "zero.offload_params": bool(random.random() < 0.25),
        "batch.microbatches": divisor(ROWS // left // axes["mesh.replicas"], 3),
        "pipeline.schedule": str(random.choice(["1f1b", "gpipe"])),
        "pipeline.sequence_chunks": int(random.choice([1, 1, 2, 4])),
    }
    if (runs := layers // axes["pipeline.stages"]) > 1 and random.random() < 0.7:
        config |= {"pipeline.schedule": "interleaved", "pipeline.virtual_stages": int(random.integers(2, runs + 1))}
    return config, devices


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_run_that_changes_layout_midway_is_that_of_one_device(tmp_path, seed):
    random = np.random.default_rng(seed)
    layers = int(random.integers(1, 9))
    model, optimizer = Model(random, layers), draw_optimizer(random, layers)
    layouts = [({}, 1), draw_layout(random, layers), draw_layout(random, layers)]
    loss_fn = loss_with(mix_rows := ROW_MIXERS[seed % len(ROW_MIXERS)])
    if mix_rows:  # then the microbatches are a part of the model, and not of the layout
        microbatches = {"batch.microbatches": int(random.integers(1, 3))}
        layouts = [(config | microbatches, devices) for config, devices in layouts]
    print(optimizer, layouts, jax.tree.map(jnp.shape, nnx.to_pure_dict(nnx.state(model))))
    alone, engine, second = (make(model, loss_fn, optimizer, config, devices=devices) for config, devices in layouts)
    for step in range(4):
        if step == 2:
            engine.save(tmp_path)
            engine.wait()
            second.load(tmp_path)
            assert_same_bits(dict(second.params), dict(engine.params))
            engine = second
        batch = {
            "x": random.standard_normal((ROWS, LENGTH, 17), np.float32),
            "mask": random.random((ROWS, LENGTH)) < 0.6,
        }
        assert_close(engine.step(batch), alone.step(batch), 1e-4)
    assert_close(engine.params, alone.params, 1e-4)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_plain_model_in_any_layout_trains_as_it_is_written(seed):
    random, name = np.random.default_rng([seed, 1]), [*CASES][seed % len(CASES)]
    case, (layout, devices) = CASES[name], draw_layout(random, 1 if name in ("resnet", "unet") else 4)
    layout |= {
        "pipeline.sequence_chunks": 1,
        "layers.remat": str(random.choice(["none", "dots", "full"])),
        "layers.offload": bool(random.random() < 0.25),
    }
    print(name, layout, devices)
    optimizer = {"name": str(random.choice(["sgd", "adamw"])), "lr": 0.03, "eps": 1e-2, "momentum": 0.5}
    both = {"optimizer": optimizer, "batch.microbatches": layout["batch.microbatches"]}
    engine = make(case.build, case.loss_fn, both, layout, devices=devices)
    alone = make(case.build, case.loss_fn, both, "layers.path=null")
    for step in range(2):
        assert_close(engine.step(case.batch(step, ROWS)), alone.step(case.batch(step, ROWS)), 1e-4)
    assert_close(engine.params, alone.params, 1e-4)


def draw_decoder(random, length):
    heads = int(random.choice([2, 4, 6]))
    family = random.choice(
        [
            {"kv_heads": int(random.choice([1, 2, heads]))},
            {"kv_heads": 2, "lora": {"rank": 2}},
            {"architecture": "gemma3", "kv_heads": 1, "sliding_window": 5},
            {"architecture": "gpt2", "max_positions": length},
        ]
    )
    sizes = {"layers": random.integers(1, 6), "vocab_size": random.integers(9, 40), "mlp_width": random.integers(5, 20)}
    options = {"tie_embeddings": bool(random.random() < 0.5), "remat": str(random.choice(["none", "dots", "full"]))}
    return {"heads": heads, "width": 4 * heads} | jax.tree.map(int, sizes) | options | family


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_built_in_model_in_any_layout_trains_as_on_one_device(seed):
    random, length = np.random.default_rng([seed, 2]), 48  # which divides into any chunks and shards
    shape = draw_decoder(random, length)
    layout, devices = draw_layout(random, shape["layers"], shape["heads"])
    layout["layers.offload"] = bool(random.random() < 0.25)
    print(shape, layout, devices)
    model = Llama(zerojax.load_config({"model": shape}).model, nnx.Rngs(seed))
    optimizer = {"optimizer": {"name": str(random.choice(["sgd", "adamw"])), "lr": 0.03, "eps": 1e-2}}
    engine = make(model, language_model_loss, optimizer, layout, devices=devices)
    alone = make(model, language_model_loss, optimizer)
    for _ in range(2):
        tokens = random.integers(shape["vocab_size"], size=(ROWS, length + 1))
        segments = np.cumsum(random.random((ROWS, length)) < 0.1, axis=1)
        batch = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "segments": segments}
        assert_close(engine.step(batch), alone.step(batch))
    assert_close(engine.params, alone.params)
