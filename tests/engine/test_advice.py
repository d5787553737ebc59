"""What a run says when a device is out of memory. The arrays here are larger than any address space."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zerojax
from tests.common import ONES, make
from zerojax import DeviceMemoryError
from zerojax.engine.advice import explaining_memory
from zerojax.train.cli import main

HUGE = 10_000_001


def loss_fn(model, batch, key):
    row = jnp.sin(jnp.arange(HUGE) * batch.mean())
    return model["w"].sum() * jnp.sort(jnp.outer(row, row))[:, 1].max()


def task():
    return zerojax.Task({"w": np.ones(3, np.float32)}, loss_fn, ONES)


@pytest.fixture(scope="module")
def engine():
    return make(task().model, loss_fn, "zero.stage=1", devices=2)


def test_a_step_that_does_not_fit_gives_advice_in_place_of_xlas_report(engine):
    with pytest.raises(DeviceMemoryError, match="while running a step: XLA asked for") as caught:
        engine.step(ONES)
    assert all(part in str(caught.value) for part in ("zero.stage=3", "batch.microbatches=60", "plan --search"))
    assert isinstance(caught.value, jax.errors.JaxRuntimeError)  # which programs caught before
    assert caught.value.__suppress_context__


def test_the_trainer_prints_the_advice_without_a_traceback(tmp_path, capsys):
    assert main([f"--task={__file__}:task", f"run.dir={tmp_path}", "batch.size=8", "report.tensorboard=false"]) == 1
    said = capsys.readouterr().err
    assert ("error: a device ran out of memory" in said, "Traceback" in said) == (True, False)


@pytest.mark.parametrize(
    ("report", "size"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 21474836480 bytes.\nBuffer 1:", "20 GiB"),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12.50GiB.", "12.5 GiB"),
        ("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 33.25G of "
         "31.25G hbm.\nBuffer 1:", "33.25 GiB"),
    ],
)  # fmt: skip
def test_the_reports_of_accelerators_are_read(engine, report, size):
    with pytest.raises(DeviceMemoryError) as caught, explaining_memory(engine._program, "running a step", 8):
        raise jax.errors.JaxRuntimeError(report)
    assert (f"XLA asked for {size}" in str(caught.value), "Buffer 1" in str(caught.value)) == (True, False)


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem."),
        jax.errors.JaxRuntimeError("INTERNAL: a kernel failed"),
        ValueError("my loader is out of memory"),
    ],
)
def test_other_errors_pass_unchanged(engine, error):
    with pytest.raises(type(error)) as caught, explaining_memory(engine._program, "running a step", 8):
        raise error
    assert caught.value is error
