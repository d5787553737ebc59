"""Models as their authors write them, against a plain loop on one device."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import assert_close, make
from tests.passes.models import CASES
from zerojax.params.trees import by_path

ROWS, MICROBATCHES, RATE = 8, 2, 0.1
BASE = {"optimizer": {"name": "sgd", "lr": RATE, "clip_norm": 0}, "batch": {"microbatches": MICROBATCHES}}


def arrays_of(model):
    """Weights, batch statistics and the counts of random streams."""
    tree = nnx.state(model, nnx.Not(nnx.RngKey)) if isinstance(model, nnx.Module) else model
    return {path: leaf for path, leaf in by_path(tree).items() if isinstance(leaf, jax.Array | np.ndarray)}


@functools.cache
def plain_loop(name):
    """The loss and the model after one step of SGD, with the keys that an engine hands out."""
    case, keys = CASES[name], []

    def record(model, batch, key):
        jax.debug.callback(keys.append, jax.random.key_data(key), ordered=True)
        return model["w"].sum()

    jax.block_until_ready(make({"w": np.ones(1)}, record, BASE).step(np.ones(ROWS)))
    jax.effects_barrier()
    model = jax.jit(case.build)() if name in ("vit", "resnet", "scanned") else case.build()
    if isinstance(model, nnx.Module):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        join = functools.partial(nnx.merge, graph, copy=True)
    elif name == "equinox":
        import equinox

        (params, static), rest = equinox.partition(model, equinox.is_array), {}
        join = lambda params, rest: equinox.combine(params, static)  # noqa: E731
    else:
        rest = {key: model[key] for key in model if key == "batch_stats"}
        params, join = {key: model[key] for key in model if key not in rest}, lambda params, rest: params | rest

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def gradient(params, rest, microbatch, key):
        model = join(params, rest)
        result = case.loss_fn(model, microbatch, jax.random.wrap_key_data(key))
        if isinstance(result, zerojax.Loss):
            return result.total / result.count, result.state
        rest = nnx.split(model, nnx.Param, ...)[2] if isinstance(model, nnx.Module) else rest
        return (result[0] if isinstance(result, tuple) else result), rest

    total, after = 0, params
    for first, key in enumerate(keys):
        microbatch = jax.tree.map(lambda x, first=first: x[first::MICROBATCHES], case.batch(0, ROWS))
        (loss, rest), grads = gradient(params, rest, microbatch, key)
        total += float(loss) / MICROBATCHES
        after = jax.tree.map(lambda w, g: np.asarray(w) - RATE / MICROBATCHES * np.asarray(g), after, grads)
    return total, arrays_of(join(after, rest))


def check(name, *config, devices):
    case = CASES[name]
    engine = make(case.build, case.loss_fn, BASE, *config, devices=devices)
    loss, (expected_loss, expected) = engine.step(case.batch(0, ROWS))["loss"], plain_loop(name)
    assert_close(arrays_of(engine.model) | {"loss": loss}, expected | {"loss": expected_loss}, 2e-5)
    return engine


@pytest.mark.sampled
@pytest.mark.filterwarnings("error:most of the model runs on the whole batch")
@pytest.mark.parametrize(
    ("name", "config", "found"),
    [
        ("gpt", ["layers.remat=full"], "4 from h/0 to h/3; 0 of 4 scanned, remat full"),
        ("vit", [], "4 from Block_0 to Block_3; 4 of 4 scanned"),
        ("dit", ["layers.remat=dots", "layers.offload=true"], "4 from blocks/0 to blocks/3; 4 of 4 scanned"),
        ("encoder_decoder", [], "3 from encoder/0 to encoder/2, 4 from decoder/0 to decoder/3; 7 of 7 scanned"),
        ("resnet", ["layers.remat=full"], "2 from ResNetBlock_0 to ResNetBlock_1, ResNetBlock_2, ResNetBlock_3"),
        ("unet", ["zero.offload_params=true"], "3 from down/0 to down/2, 3 from up/0 to up/2"),
        ("scanned", ["zero.offload_params=true"], "4 from layers[0] to layers[3]; 4 of 4 scanned"),
        ("nnx_scanned", ["layers.remat=full"], "4 of 4 scanned"),
        ("equinox", [], "4 from blocks/0 to blocks/3; 4 of 4 scanned"),
        ("wrapped", [], "4 from layers/0 to layers/3; 4 of 4 scanned"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_layers_are_found_and_the_step_is_that_of_a_plain_loop(name, config, found):
    assert found in check(name, *config, devices=4).summary()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "stages", "config"),
    [
        ("gpt", 2, []),
        ("vit", 3, ["zero.stage=1"]),
        ("dit", 2, ["layers.offload=true"]),
        ("nnx_scanned", 2, []),
        ("encoder_decoder", 2, ["pipeline.schedule=gpipe"]),
        ("wrapped", 2, []),
    ],
)
def test_a_plain_loss_runs_in_stages(name, stages, config):
    summary = check(name, f"pipeline.stages={stages}", *config, devices=2 * stages).summary()
    assert ("layers 2+2, " if stages == 2 else "layers 2+2+0, ") in summary


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unet", r"down/0 makes a float32\[4, 8, 8, 8\] that skips ahead to up/2"),
        ("resnet", r"differ in shape: ResNetBlock_0 has .*\[3, 3, 8, 8\].* where ResNetBlock_2 has"),
    ],
)
def test_what_cannot_be_cut_into_stages_is_refused_by_name(name, reason, compilations):
    case = CASES[name]
    with pytest.raises(zerojax.ConfigError, match=reason):
        make(case.build, case.loss_fn, BASE, "pipeline.stages=2", devices=2).step(case.batch(0, ROWS))
    assert "jit(step)" not in compilations
