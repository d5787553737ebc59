"""Each kind of collective among all the devices, on numbers whose results are known exactly."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from zerojax.check.results import Checks, Result, unavailable
from zerojax.kernels.trials import least_seconds

_AXIS = "devices"
_ELEMENTS, _ELEMENTS_ON_CPUS = 2**24, 2**18  # of float32, in the larger of a device's operand and result


class _Collective(NamedTuple):
    """Each device starts with a piece for every device, which is a random number plus a pattern that all share."""

    run: Callable[[jax.Array], jax.Array]
    expected: Callable[[np.ndarray, int], np.ndarray]  # from the numbers [device, piece], those that a device ends with
    is_a_sum: bool = False


def _shift(x: jax.Array) -> jax.Array:
    return jax.lax.ppermute(x, _AXIS, [(device, (device + 1) % len(x)) for device in range(len(x))])


_COLLECTIVES = {
    "all-reduce": _Collective(lambda x: jax.lax.psum(x, _AXIS), lambda x, _: x.sum(0), is_a_sum=True),
    "reduce-scatter": _Collective(
        lambda x: jax.lax.psum_scatter(x, _AXIS, tiled=True), lambda x, device: x.sum(0)[[device]], is_a_sum=True
    ),
    "all-gather": _Collective(lambda x: jax.lax.all_gather(x[0], _AXIS), lambda x, _: x[:, 0]),
    "all-to-all": _Collective(lambda x: jax.lax.all_to_all(x, _AXIS, 0, 0, tiled=True), lambda x, device: x[:, device]),
    "collective-permute": _Collective(_shift, lambda x, device: x[device - 1]),
}


def collective_checks() -> Checks:
    if jax.device_count() == 1:
        return {"collectives": unavailable("need several devices")}
    return {f"collectives, {name}": functools.partial(_check, each) for name, each in _COLLECTIVES.items()}


def _check(collective: _Collective) -> Result:
    devices, count = jax.devices(), jax.device_count()
    size = (_ELEMENTS_ON_CPUS if jax.default_backend() == "cpu" else _ELEMENTS) // count
    # Small enough that float32 holds every sum exactly.
    numbers = np.random.default_rng(0).integers(512, size=(count, count)).astype(np.float32)
    pattern = np.arange(size, dtype=np.float32) % 61

    def on_each(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
        mesh, by_device = Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS)
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=by_device, out_specs=by_device, check_vma=False))

    pieces = on_each(lambda row: row[0, :, None] + jnp.arange(size) % 61)(numbers)
    run = on_each(collective.run)
    result = run(pieces)
    speed = {"GB/s": count * size * 4 / least_seconds(run, [pieces]) / 1e9}
    for shard in result.addressable_shards:
        expected = collective.expected(numbers, devices.index(shard.device))[:, None]
        if wrong := np.sum(np.asarray(shard.data) != expected + pattern * (count if collective.is_a_sum else 1)):
            return Result("wrong", f"{wrong:,} of {shard.data.size:,} elements differ on {shard.device}", speed=speed)
    return Result("right", f"{count * size * 4 / 2**20:.3g} MiB on each device", 0.0, speed)
