"""The estimate of speed, against arithmetic done by hand and against published runs."""

import json
import runpy
import statistics

import jax
import jax.numpy as jnp
import pytest

from tests.common import ROOT
from tests.plan.models import LAYERS, builder, loss_fn
from zerojax import attention
from zerojax.plan import plan
from zerojax.plan.__main__ import main
from zerojax.plan.cards import CARDS
from zerojax.plan.links import Group
from zerojax.plan.targets import Target, parse_target
from zerojax.runtime.machines import MACHINES

WIDTH, ROWS, LENGTH = 4096, 16, 1024
WEIGHTS = LAYERS * 8 * WIDTH**2
FORWARD = 2 * WEIGHTS * ROWS * LENGTH
PUBLISHED = runpy.run_path(ROOT / "benchmarks/estimates.py")
TUNED_RUNS = PUBLISHED["RUNS"][:9]  # on each kind of TPU but v4, and on H100s with and without the tensor axis


@pytest.fixture(autouse=True)
def no_compilers(monkeypatch):
    monkeypatch.setattr(Target, "missing_compiler", lambda target: ["a compiler"])


def estimated(target, *settings, **options):
    batch = jax.ShapeDtypeStruct((ROWS, LENGTH, WIDTH), jnp.bfloat16)
    return plan(builder(WIDTH), loss_fn, ["optimizer.name=adamw", *settings], batch=batch, target=target, **options)


def test_arithmetic_is_the_models_products_at_the_hardwares_efficiency():
    result, flops = estimated("h100-8", "layers.remat=full"), 8 * 989e12 * MACHINES["h100"].efficiency
    # The batch needs no gradient, and no gradient needs the result of a block's second product.
    assert result.estimated_seconds["arithmetic"] == pytest.approx((3 - 1 / (2 * LAYERS)) * FORWARD / flops)
    assert result.estimated_seconds["recomputation"] == pytest.approx(FORWARD / 2 / flops)
    assert result.estimated_rows_per_second == pytest.approx(ROWS / sum(result.estimated_seconds.values()))
    assert (result.estimated_tokens_per_second, "rows/s" in str(result)) == (None, True)


def test_a_slow_link_limits_the_step():
    result = estimated("l4-16", "zero.stage=3", tokens_per_row=LENGTH)
    assert result.estimated_tokens_per_second == pytest.approx(LENGTH * result.estimated_rows_per_second)
    assert "limited by ZeRO's traffic" in str(result)


def test_the_bubble_is_that_of_the_schedule():
    result = estimated("h100-4", "pipeline.stages=4", "batch.microbatches=8", "layers.remat=full")
    busy = sum(result.estimated_seconds[name] for name in ("arithmetic", "recomputation", "memory traffic"))
    idle = result.estimated_seconds["the pipeline's bubble"]
    assert idle / (idle + busy) == pytest.approx(3 / 11, rel=0.05)


def test_a_group_that_leaves_its_host_is_as_fast_as_its_members_network_cards():
    target, gigabyte = parse_target("h100-64"), 1e9 * 8 / 7
    assert Group(target, 8).gather(gigabyte) == pytest.approx(1 / (0.7 * 450))
    assert Group(target, 8, stride=8).gather(gigabyte) == pytest.approx(1 / (0.7 * 50))
    assert Group(target, 8, stride=4).gather(gigabyte) == pytest.approx(1 / (0.7 * 2 * 50))


def test_offloaded_layer_inputs_are_counted_on_the_host():
    result = estimated("h100-8", "layers.remat=full", "layers.offload=true")
    # The first layer's input is the batch, which is on the device anyway.
    assert result.host_temporary_bytes == (LAYERS - 1) * 2 * ROWS * LENGTH * WIDTH / 8


def test_attention_that_cudnn_does_not_take_is_counted_with_its_scores():
    def memory(dtype):
        def loss(model, batch, key):
            heads = (batch * model["scale"]).astype(dtype)
            return attention(heads, heads, heads).mean()

        batch = jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.bfloat16)
        config = "precision.autocast=false"
        return plan({"scale": jnp.ones(64)}, loss, config, batch=batch, target="a100").estimated_bytes_per_device

    assert memory(jnp.bfloat16) < 8 * 4096**2 < memory(jnp.float32)


def test_each_card_has_its_rates():
    assert all(MACHINES[kind].flops for kind in CARDS)


@pytest.mark.parametrize("target", ["t4-2", "v6e-4"])
def test_the_command_labels_the_speed_an_estimate(target, capsys):
    assert main(["tiny", f"--target={target}", "model.layers=1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["estimated_tokens_per_second"] == pytest.approx(16 * 128 / sum(result["estimated_seconds"].values()))
    assert result["limited_by"] in result["estimated_seconds"]


@pytest.mark.slow
@pytest.mark.parametrize("run", TUNED_RUNS, ids=lambda run: f"{run.model} on {run.target}")
def test_the_estimate_is_near_a_run_that_it_was_tuned_on(run):
    assert PUBLISHED["estimate"](run)[0] == pytest.approx(run.published, rel=0.2)


@pytest.mark.slow
def test_the_estimate_is_near_the_runs_that_it_was_not_tuned_on():
    """`HELD_OUT` has 12 runs of torchtitan and LLM Foundry on A100s and H100s, listed after the constants were chosen.

    Other runs of those two projects on the same cards are among the tuned ones, and no held-out run has TPUs, experts
    or stages, so this says nothing about those. The median error is 10%, and all but one estimate is too fast. Eleven
    lie between -3% and +20%. The other has rows of 32,768 tokens, and is 53% too fast.
    """
    held_out = PUBLISHED["HELD_OUT"]
    assert not set(held_out) & set(PUBLISHED["RUNS"])
    errors = {run: abs(PUBLISHED["estimate"](run)[0] / run.published - 1) for run in held_out}
    assert statistics.median(errors.values()) < 0.12
    assert not {run: error for run, error in errors.items() if error > (0.22 if run.length <= 8192 else 0.6)}
