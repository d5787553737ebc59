"""Runs a kernel and its plain path on the same made-up arrays, and measures how far apart they are."""

import abc
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

_SLABS = 16
_LEAST_SIZE = 0.01  # an exact result may be zero, where a kernel gives rounding errors. The samples' size is about 1
_TIMED_RUNS = 3

Sample = tuple[Any, ...]
"""A kernel's arguments as NumPy arrays: those that it has gradients for, and then the others."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial(abc.ABC):
    """A small problem on which a kernel takes the block sizes, the dtype and the branches that a step gives it.

    Attributes:
        name: of the kernel, as a user sees it.
        operands: the names of the first arguments, whose gradients are compared too.
        cost: what a step loses by taking the plain path.
        is_hand_written: false for what is made of XLA's own operations, which `compiler.kernels: xla` leaves on.
    """

    name: str
    dtype: np.dtype
    is_hand_written: bool = True
    operands: ClassVar[tuple[str, ...]] = ()
    cost: ClassVar[str]

    @abc.abstractmethod
    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        """One or more, all of the same shapes."""

    @abc.abstractmethod
    def kernel(self, *arguments: Any) -> jax.Array: ...

    @abc.abstractmethod
    def plain(self, *arguments: Any) -> jax.Array:
        """The same function in plain operations. It gets float32 arrays, and runs at the highest precision."""

    def tolerance(self, platform: str) -> float:
        """The largest relative error that rounding explains. Accelerators multiply float32 in fewer bits."""
        return 1e-4 if self.dtype == jnp.float32 and platform == "cpu" else 0.03


class Verdict(NamedTuple):
    """What a trial has shown.

    Attributes:
        fault: what is wrong with the kernel, if anything is.
        error: the largest relative error in the result or a gradient, if the kernel ran.
        seconds: that the kernel and the plain path take in the trial's dtype, if they were timed.
    """

    fault: str | None
    error: float | None = None
    seconds: tuple[float, float] | None = None


@jax.transfer_guard("allow")
def run_trial(
    trial: Trial, devices: Sequence[jax.Device], options: Mapping[str, Any] | None = None, *, is_timed: bool = False
) -> Verdict:
    """Runs the kernel on each of this process's `devices`, compiled with these `options`. Call it outside any trace."""
    random = np.random.default_rng(0)
    worst, where = 0.0, ""
    names = ["result", *(f"gradient of the {operand}" for operand in trial.operands)]
    kernel, plain = (_on_each(trial, *each, options) for each in ((trial.kernel, devices), (trial.plain, devices[:1])))
    try:
        for sample in trial.samples(random):
            cotangent = normal(random, jax.eval_shape(trial.plain, *sample).shape, jnp.float8_e5m2).astype(np.float32)
            wide = [x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in sample]
            with jax.default_matmul_precision("highest"):
                expected = jax.device_get(plain(cotangent, *wide))
            for name, by_device, (exact,) in zip(names, kernel(cotangent, *sample), expected, strict=True):
                for shard in by_device.addressable_shards:
                    if (error := relative_error(np.asarray(shard.data)[0], exact)) > worst:
                        worst, where = error, f"on {shard.device} its {name}"
        seconds = None
        if is_timed:
            arguments = jax.device_put((cotangent, *sample), devices[0])
            alone = kernel if len(devices) == 1 else _on_each(trial, trial.kernel, devices[:1], options)
            seconds = least_seconds(alone, arguments), least_seconds(plain, arguments)
    except Exception as error:  # Pallas, Mosaic, cuDNN and XLA each have errors of their own
        return Verdict(f"it does not compile or run ({type(error).__name__}: {' '.join(str(error).split())[:300]})")
    tolerance = trial.tolerance(devices[0].platform)
    if worst <= tolerance:
        return Verdict(None, worst, seconds)
    amount = "is not finite" if np.isinf(worst) else f"is off by {100 * worst:.3g}%"
    return Verdict(f"{where} {amount}, where rounding explains at most {100 * tolerance:g}%", worst, seconds)


def normal(random: np.random.Generator, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    return random.standard_normal(tuple(shape), np.float32).astype(dtype)


def shortened(size: int, block: int) -> int:
    """At most two blocks, of which the last is as full as that of `size`, so that the same blocks divide both."""
    return size if size <= block else block + (size % block or block)


def relative_error(actual: np.ndarray, exact: np.ndarray) -> float:
    """The largest among slabs of consecutive elements, so that one wrong block is not lost among right ones."""
    actual, exact = (np.asarray(x, np.float32).ravel() for x in (actual, exact))
    if not np.isfinite(actual).all():
        return np.inf
    slabs = zip(*(np.array_split(x, min(_SLABS, x.size)) for x in (actual - exact, exact)), strict=True)
    return max(float(np.linalg.norm(off) / max(np.linalg.norm(x), _LEAST_SIZE * x.size**0.5)) for off, x in slabs)


def _on_each(
    trial: Trial, function: Callable[..., jax.Array], devices: Sequence[jax.Device], options: Mapping[str, Any] | None
) -> Callable[..., list[jax.Array]]:
    """From a cotangent and a sample to the function's result and gradients, each with a first dim for the devices."""
    count, mesh = len(trial.operands), Mesh(np.array(devices), ("devices",))

    def results(cotangent: jax.Array, *sample: jax.Array) -> list[jax.Array]:
        if not count:
            return [function(*sample)[None]]
        result, pull_back = jax.vjp(lambda *operands: function(*operands, *sample[count:]), *sample[:count])
        return [x[None] for x in (result, *pull_back(cotangent.astype(result.dtype)))]

    whole, by_device = PartitionSpec(), PartitionSpec("devices")
    mapped = jax.shard_map(results, mesh=mesh, in_specs=whole, out_specs=by_device, check_vma=False)
    return jax.jit(mapped, in_shardings=NamedSharding(mesh, whole), compiler_options=dict(options or {}) or None)


def least_seconds(function: Callable[..., Any], arguments: Sequence[jax.Array]) -> float:
    """The least of a few runs, of which the first may compile."""
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)
