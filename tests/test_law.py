"""Layout never changes the result: random models, rules, precisions and layouts against one device.

`ZEROJAX_CASES=100 pytest -m "" tests/test_law.py` draws more.
"""

import functools
import itertools
import math
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.backends.models import UNEVEN_CASES
from tests.common import assert_close, assert_same_bits, make
from tests.passes.models import CASES
from tests.passes.spelled_models import SPELLED_CASES
from zerojax.models import Llama, language_model_loss, resolve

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


def draw_layout(random, layers, heads=0, experts=1):
    """`mesh.tensor` divides the `heads`, if they are given, and `mesh.expert` the `experts`."""

    def divisor(number, most=8):
        return int(random.choice([each for each in range(1, most + 1) if number % each == 0]))

    devices = int(random.choice([2, 3, 4, 4, 5, 6, 8, 8, 8]))
    expert = math.gcd(devices, experts, int(random.choice([2, 3, 4, 6]))) if experts > 1 else 1
    left, axes = devices // expert, {"mesh.expert": expert}
    most = {"pipeline.stages": layers, "mesh.tensor": 8, "mesh.context": 4, "mesh.replicas": 2}
    for key in map(str, random.permutation([*most])):
        axes[key] = divisor(math.gcd(left, heads) if key == "mesh.tensor" else left, most[key])
        left //= axes[key]
    config = axes | {
        "zero.stage": int(random.integers(4)),
        "zero.min_shard_size": int(random.choice([0, 0, 20])),
        "zero.offload_optimizer": bool(random.random() < 0.25),
        "zero.offload_params": bool(random.random() < 0.25),
        "batch.microbatches": divisor(ROWS // left // expert // axes["mesh.replicas"], 3),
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


class Precision(NamedTuple):
    """In 16 or 8 bits, a layout changes which partial sums are rounded, so the results agree only this far."""

    config: dict
    metrics: float  # the relative error of the loss and of the gradient's norm
    updates: float  # that of each parameter's change, as `update_errors` measures it


FLOAT32 = None  # which is compared element by element
# Each limit is about twice the largest measured error. A gradient that is halved or doubled is off by 0.5 or 1.
# In bfloat16 a rounding is up to 0.4%, and gradients are sums whose terms mostly cancel. Ten draws, two of them with
# experts, gave up to 0.0024 in the metrics and 0.066 in the updates.
BFLOAT16 = Precision({"precision.compute": "bfloat16"}, metrics=0.005, updates=0.13)
# In float8 a gradient's rounding is up to 12.5%, and a difference in bfloat16's last bit can send it the other way.
# Five draws, three of them with experts, gave up to 0.0062 in the metrics and 0.15 in the updates.
FLOAT8 = Precision(BFLOAT16.config | {"precision.float8": True}, metrics=0.0125, updates=0.3)


def update_errors(first, actual, expected):
    """For each parameter, the norm of the error in its change over the norm of that change.

    Some gradients are nothing but rounding, as that of the keys' bias is, so a change counts as at least 1% of the
    largest one.
    """
    changes = {path: np.linalg.norm(expected[path] - first[path]) for path in first}
    least = 0.01 * max(changes.values())
    return {path: np.linalg.norm(actual[path] - expected[path]) / max(changes[path], least) for path in first}


def assert_same_training(engine, alone, batches, precision, float32_tolerance, in_float32=None):
    first = dict(alone.params)
    steps = [jax.device_get((engine.step(batch), alone.step(batch))) for batch in batches]
    if precision is FLOAT32:
        for actual, expected in [*steps, (engine.params, alone.params)]:
            assert_close(actual, expected, float32_tolerance)
        return
    errors = update_errors(first, dict(engine.params), dict(alone.params))

    def distance(pairs):
        return np.max([abs(ours[name] / one[name] - 1) for ours, one in pairs for name in ("loss", "grad_norm")])

    of_metrics = distance(steps)
    if in_float32 and of_metrics >= precision.metrics:
        # A CPU sums a bias's gradient in 16 bits, so one device, which has all the rows, can be the one that is off.
        exact = jax.device_get([*map(in_float32().step, batches)])
        of_metrics, of_one_device = (distance(zip(each, exact, strict=True)) for each in zip(*steps, strict=True))
        assert of_metrics < of_one_device
    print(f"errors: {of_metrics:.2g} in the metrics, {max(errors.values()):.2g} in {max(errors, key=errors.get)}")
    assert of_metrics < precision.metrics
    assert all(error < precision.updates for error in errors.values()), errors


# By turns: ordinary models, those whose layers differ, and those with their own letters or sharding code.
_BY_TURNS = itertools.zip_longest(*(each.items() for each in (CASES, UNEVEN_CASES, SPELLED_CASES)))
PLAIN_MODELS = [case for turn in _BY_TURNS for case in turn if case]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * DRAWS))
def test_a_plain_model_in_any_layout_trains_as_it_is_written(seed):
    random, (name, case) = np.random.default_rng([seed, 1]), PLAIN_MODELS[seed % len(PLAIN_MODELS)]
    layout, devices = draw_layout(random, 1 if name in ("resnet", "unet", "for_pmap") else 4)
    layout |= {
        "pipeline.sequence_chunks": 1,
        "layers.remat": str(random.choice(["none", "dots", "full"])) if seed % 3 < 2 else "auto",
        "memory.limit_gib": 8,
        "layers.offload": bool(random.random() < 0.25),
    }
    # These models are too narrow for float8. In bfloat16, the T5 is 14% off its float32 gradient even on one device.
    precision = BFLOAT16 if seed % 2 and name in CASES else FLOAT32
    print(name, precision, layout, devices)
    optimizer = {"name": str(random.choice(["sgd", "adamw"])), "lr": 0.03, "eps": 1e-2, "momentum": 0.5}
    both = {"optimizer": optimizer, "batch.microbatches": layout["batch.microbatches"]}  # for dropout's masks
    both |= precision.config if precision else {}
    engine = make(case.build, case.loss_fn, both, layout, devices=devices)
    alone = make(case.build, case.loss_fn, both, "layers.path=null")
    exact = functools.partial(make, case.build, case.loss_fn, both, "precision.compute=float32")
    assert_same_training(engine, alone, [case.batch(step, ROWS) for step in range(2)], precision, 1e-4, exact)


def draw_decoder(random, length, *, has_experts, is_wide):
    """Float8 takes only the weights of a model that `is_wide`, with 64 features or more on each side."""
    heads = int(random.choice([2, 4, 6]))
    dense = [
        {"kv_heads": int(random.choice([1, 2, heads]))},
        {"kv_heads": 2, "lora": {"rank": 2}},
        {"architecture": "gemma3", "kv_heads": 1, "sliding_window": 5},
        {"architecture": "gpt2", "max_positions": length},
    ]
    sparse = [
        {"architecture": "mixtral", "experts": 4, "z_loss": 0.01},
        {"architecture": "mixtral", "experts": 6, "shared_experts": 1},
        {"architecture": "qwen3_moe", "experts": 8, "active_experts": 3, "renormalize": False},
    ]
    sizes = {"layers": random.integers(1, 6), "vocab_size": random.integers(9, 40), "mlp_width": random.integers(5, 20)}
    sizes |= {"width": 72, "mlp_width": 64, "layers": 2} if is_wide else {"width": 4 * heads}
    options = {"tie_embeddings": bool(random.random() < 0.5), "remat": str(random.choice(["none", "dots", "full"]))}
    return {"heads": heads} | jax.tree.map(int, sizes) | options | random.choice(sparse if has_experts else dense)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_built_in_model_in_any_layout_trains_as_on_one_device(seed):
    random, length = np.random.default_rng([seed, 9]), 48  # which divides into any chunks and shards
    precision = [FLOAT8, FLOAT32, BFLOAT16, FLOAT32][seed % 4]
    shape = draw_decoder(random, length, has_experts=seed % 5 < 2, is_wide=precision is FLOAT8)
    layout, devices = draw_layout(random, shape["layers"], shape["heads"], shape.get("experts", 1))
    layout["layers.offload"] = bool(random.random() < 0.25)
    layout |= {"model.remat": "auto", "memory.limit_gib": 8} if seed % 3 == 1 else {}
    print(shape, precision, layout, devices)
    optimizer = {"name": str(random.choice(["sgd", "adamw"])), "lr": 0.03, "eps": 1e-2}
    frozen = {"precision.frozen": ["nf4", "int8"][seed % 2]} if "lora" in shape else None
    both = resolve([{"model": shape, "optimizer": optimizer}, precision and precision.config, frozen])
    model = Llama(both.model, nnx.Rngs(seed))
    engine = make(model, language_model_loss, both, layout, devices=devices)
    alone = make(model, language_model_loss, both)
    shards = devices // math.prod(layout[key] for key in ("pipeline.stages", "mesh.tensor", "mesh.context"))
    rows, batches = math.lcm(12, shards * layout["batch.microbatches"]), []  # few, since 16 bits are slow on a CPU
    for _ in range(2):
        tokens = random.integers(shape["vocab_size"], size=(rows, length + 1))
        segments = np.cumsum(random.random((rows, length)) < 0.1, axis=1)
        batches.append({"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "segments": segments})
    assert_same_training(engine, alone, batches, precision, 1e-5)
