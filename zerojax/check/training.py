"""A small Llama through the engine: on the tuned path, with offload, and across a save and a load."""

import contextlib
import functools
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from flax import nnx

from zerojax.check.results import Checks, Result
from zerojax.checkpoint import directory
from zerojax.checkpoint.probe import check_writable_and_shared
from zerojax.config import load_config
from zerojax.engine.engine import Engine
from zerojax.engine.initialize import initialize
from zerojax.errors import CheckpointError
from zerojax.models import Llama, language_model_loss
from zerojax.runtime.hosts import Hosts

_STEPS, _LENGTH = 3, 1024  # the shortest row that gets the largest blocks
_CONFIG = {
    "model": {"layers": 2, "width": 256, "mlp_width": 256, "heads": 4, "kv_heads": 2},
    # SGD's update is linear in the gradient, so an error in one is as large in the other.
    "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9},
    "zero": {"stage": 3, "min_shard_size": 0},
}


class _Run(NamedTuple):
    engine: Engine
    outcome: dict[str, np.ndarray]  # the losses, the gradients' norms, and each parameter's change
    seconds: float  # of the last step


class TrainingChecks:
    """Each device has one packed row. The plain path takes the same rows in turn, on one device and with no kernel."""

    def __init__(self, folder: str | None, seconds: float) -> None:
        """Checks the user's `folder` for the checkpoint, if there is one, before anything compiles."""
        self._hosts, self._folder = Hosts.of(seconds=seconds), folder
        if folder is not None:
            try:
                check_writable_and_shared(folder, self._hosts, seconds)
            except CheckpointError as error:
                raise CheckpointError(str(error).replace("checkpoint.dir", "--dir")) from None
        random, shape = np.random.default_rng(0), (jax.device_count(), _LENGTH)
        self._batch = {name: random.integers(256, size=shape) for name in ("tokens", "targets")}
        self._batch["segments"] = np.cumsum(random.random(shape) < 2 / _LENGTH, axis=1)

    def checks(self) -> Checks:
        return {
            "Llama training": self._training,
            "offload": self._offload,
            "checkpoint save and load": self._checkpoint,
        }

    @functools.cached_property
    def _plain(self) -> _Run:
        settings = "compiler.kernels=xla", f"batch.microbatches={jax.device_count()}"
        return self._train(*settings, devices=jax.local_devices()[:1])

    @functools.cached_property
    def _tuned(self) -> _Run:
        return self._train(f"compiler.kernels={'interpret' if jax.default_backend() == 'cpu' else 'auto'}")

    def _training(self) -> Result:
        return self._compare(self._tuned, "; ".join(self._tuned.engine.summary().kernels).split(";")[0])

    def _offload(self) -> Result:
        run = self._train("zero.offload_optimizer=true", "zero.offload_params=true", "layers.offload=true")
        return self._compare(run, "optimizer state, parameters and layers' inputs")

    def _checkpoint(self) -> Result:
        """The step after a load has to repeat the step after the save, which needs the momentum too."""
        engine = self._tuned.engine
        with self._scratch_folder() as folder:
            try:
                check_writable_and_shared(folder, self._hosts, self._hosts.seconds)
            except CheckpointError:
                return Result("unavailable", "needs --dir with a folder that all hosts can write to")
            saved, start = dict(engine.params), time.perf_counter()
            engine.save(folder)
            engine.wait()
            speed = {"s_to_save": time.perf_counter() - start}
            expected, start = self._steps(engine, 1)[0], time.perf_counter()
            engine.load(folder)
            speed["s_to_load"] = time.perf_counter() - start
        if changed := [path for path, value in dict(engine.params).items() if not np.array_equal(value, saved[path])]:
            return Result("wrong", f"{changed[0]} is not as it was saved", speed=speed)
        return _judged(self._steps(engine, 1)[0], expected, "the next step is repeated", speed)

    @contextlib.contextmanager
    def _scratch_folder(self) -> Iterator[epath.Path]:
        root = self._hosts.from_leader("choose a folder", lambda: self._folder or tempfile.gettempdir())
        name = self._hosts.from_leader("name a folder", lambda: f"zerojax-check-{uuid.uuid4().hex}")
        folder = directory.resolve(root) / name
        try:
            yield folder
            self._hosts.exchange("finish with the folder", None)
        finally:
            with contextlib.suppress(OSError):  # another host may be removing it too
                folder.rmtree(missing_ok=True)

    def _train(self, *settings: str, devices: Any = None) -> _Run:
        config = load_config(_CONFIG, *settings)
        engine = initialize(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, devices=devices)
        return _Run(engine, *self._steps(engine, _STEPS))

    def _steps(self, engine: Engine, count: int) -> tuple[dict[str, np.ndarray], float]:
        before, metrics = dict(engine.params), []
        rows = {name: x[engine.local_rows(len(x))] for name, x in self._batch.items()}
        for _ in range(count):
            start = time.perf_counter()
            metrics.append(jax.device_get(engine.step(rows)))
            seconds = time.perf_counter() - start
        outcome = {f"the {name}": np.array([step[name] for step in metrics]) for name in ("loss", "grad_norm")}
        return outcome | {f"the update of {path}": x - before[path] for path, x in engine.params.items()}, seconds

    def _compare(self, run: _Run, detail: str) -> Result:
        speed = {"tokens/s": self._batch["tokens"].size / run.seconds}
        if rejections := [line for line in run.engine.summary().kernels if "is turned off" in line]:
            return Result("wrong", rejections[0], speed=speed)
        return _judged(run.outcome, self._plain.outcome, detail, speed)


def _judged(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray], detail: str, speed: Any) -> Result:
    """Accelerators compute in 16 bits, and CPUs in float32."""
    errors = {name: np.linalg.norm(actual[name] - x) / np.linalg.norm(x) for name, x in expected.items()}
    if broken := [name for name, error in errors.items() if not np.isfinite(error)]:
        return Result("wrong", f"{broken[0]} is not finite, or is zero on the plain path", speed=speed)
    name, error = max(errors.items(), key=lambda item: item[1])
    if error > (0.01 if jax.default_backend() == "cpu" else 0.1):
        return Result("wrong", f"{name} is off by {100 * error:.3g}%", float(error), speed)
    return Result("right", detail, float(error), speed)
