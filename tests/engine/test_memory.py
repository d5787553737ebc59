import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.common import SGD, bytes_on_fullest_device, collectives, make, normal
from zerojax.engine.initialize import prepare


def lookup_loss(params, tokens, key):
    return jnp.mean(params["embed"][tokens].astype(jnp.float32) ** 2) + jnp.sum(params["small"] ** 2)


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
@pytest.mark.parametrize(("stage", "n"), [(0, 3), (1, 5), (2, 3), (3, 3), (3, 5), (3, 8)])
def test_state_per_device_follows_the_table_for_shapes_that_do_not_divide(stage, n, compute):
    params = normal(0, embed=(50257, 16), small=(7, 13))
    config = [
        "optimizer.name=adamw",
        f"zero.stage={stage}",
        f"precision.compute={compute}",
        "zero.min_shard_size=16384",
    ]
    engine = make(params, lookup_loss, *config, devices=n)
    middle = 4 + 8 / n if compute == "float32" else 2 + 12 / n
    held = bytes_on_fullest_device(engine.state)
    assert held / (50257 * 16) == pytest.approx([12, middle, middle, 12 / n][stage], rel=0.01)
    reported = engine.summary().bytes_per_device
    assert reported["weights"] + reported["optimizer"] == pytest.approx(held, abs=64)
    assert reported["gradients"] / (50257 * 16) == pytest.approx(4 / n if stage >= 2 else 4, rel=0.01)


@pytest.mark.parametrize("devices", [3, 5])
def test_padding_shows_in_no_norm_and_no_copy(devices):
    params, tokens = normal(0, embed=(50257, 16), small=(7, 13)), np.arange(50257 - 15, 50257)
    engine = make(params, lookup_loss, SGD, devices=devices)
    grads = jax.jit(jax.grad(lookup_loss))(params, tokens, None)
    assert engine.step(tokens)["grad_norm"] == pytest.approx(
        np.sqrt(sum((g**2).sum() for g in grads.values())), rel=1e-5
    )
    for copy in (engine.params, engine.model):
        np.testing.assert_allclose(copy["embed"], params["embed"] - grads["embed"], atol=1e-6, strict=True)


class Deep(nnx.Module):
    def __init__(self, rngs, width):
        self.layers = nnx.List([nnx.Linear(width, width, use_bias=False, rngs=rngs)])
        for _ in range(3):
            self.layers.append(nnx.Linear(self.layers[-1].kernel.shape[1], width, use_bias=False, rngs=rngs))

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x


def deep_loss(model, x, key):
    return jnp.mean(model(x).astype(jnp.float32) ** 2)


@pytest.mark.parametrize("width", [1024, 1023])
def test_no_device_holds_the_whole_model_while_it_is_built(monkeypatch, width):
    peaks, real_jit = [], jax.jit

    def measuring_jit(function, **options):
        def run(*static):
            compiled = real_jit(function, **options).lower(*static).compile()
            memory = compiled.memory_analysis()
            peaks.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
            return compiled()

        return run

    _, materialize = prepare(lambda: Deep(nnx.Rngs(0), width), deep_loss)
    monkeypatch.setattr(jax, "jit", measuring_jit)
    arrays = materialize()
    whole = 4 * width * width * 4
    assert bytes_on_fullest_device(arrays) < 1.01 * whole / 8
    assert 0 < peaks[0] < 0.7 * whole


def test_the_step_reuses_the_states_buffers():
    engine = make(lambda: Deep(nnx.Rngs(0), 64), deep_loss, devices=2)
    old = engine.state
    engine.step(np.ones((4, 64), np.float32))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((old.params, old.optimizer)))


def compile_for_tpus(tpus, *config, rows):
    program, _ = prepare(lambda: Deep(nnx.Rngs(0), 512), deep_loss, list(config), devices=tpus)
    x = jax.ShapeDtypeStruct((rows, 512), jnp.bfloat16, sharding=jax.NamedSharding(program.spec.mesh, jax.P("data")))
    with jax.set_mesh(program.spec.mesh):
        return program.jit_step().lower(program.abstract_state, x).compile().as_text()


@pytest.mark.tpu_compiler
def test_on_tpus_weights_are_gathered_in_bfloat16_and_clipping_uses_the_kernel(tpus):
    hlo = compile_for_tpus(tpus, rows=8192)
    gathered = [result for kind, result in collectives(hlo) if kind == "all-gather"]
    assert gathered
    assert not any("f32" in result for result in gathered)
    assert "tpu_custom_call" in hlo


@pytest.mark.tpu_compiler
def test_on_tpus_stage_1_reduces_gradients_once_a_step(tpus):
    hlo = compile_for_tpus(tpus, "zero.stage=1", "batch.microbatches=4", "optimizer.name=adamw", rows=8192)
    called, entry = hlo.split("\nENTRY")
    # The compiler wraps the reduction in a fusion. It must be called after the loop, not from its body.
    reduction = re.compile(r"calls=%all-reduce-scatter|512,512.* (all-reduce|reduce-scatter)\(")
    outside_fusions = re.sub(r"(?s)\n%all-reduce-scatter.*?\n\}", "", called)
    assert " while(" in entry
    assert reduction.search(entry)
    assert not reduction.search(outside_fusions)
