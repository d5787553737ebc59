import math

import jax
import numpy as np
import pytest

from tests.common import collectives
from zerojax import ConfigError, load_config
from zerojax.sharding.mesh import make_mesh
from zerojax.sharding.transfer import to_devices, to_host
from zerojax.sharding.zero import sharded


def mesh_of(devices):
    return make_mesh(load_config().mesh, jax.devices()[:devices])


@pytest.mark.parametrize(
    ("shape", "devices", "stored", "dim"),
    [
        ((50257, 16), 3, (50259, 16), 0),
        ((50257, 16), 4, (50257, 16), 1),
        ((8, 64, 256), 8, (8, 64, 256), 1),
        ((64, 512), 8, (64, 512), 1),  # as a vocabulary is
        ((4, 129, 131), 4, (4, 129, 132), 2),  # within the layers, though only their number divides
        ((4096, 3, 3), 8, (4096, 3, 3), 0),
    ],
)
def test_the_sharded_dim_is_chosen_for_little_padding(shape, devices, stored, dim):
    placement = sharded(shape, mesh_of(devices), ("data",))
    assert placement.stored_shape == stored
    assert placement.axes[dim] == ("data",)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_goes_to_the_devices_and_back(seed):
    random = np.random.default_rng(seed)
    shape = tuple(map(int, random.integers(0, 12, size=random.integers(0, 4))))
    x = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
    placement = sharded(shape, mesh_of(random.integers(1, 9)), ("data",))
    stored = to_devices(x, placement, np.float32)
    assert np.asarray(stored).sum() == x.sum()  # the padding is zeros
    np.testing.assert_array_equal(to_host(stored, placement), x, strict=True)


def test_padding_comes_off_and_on_without_communication():
    placement = sharded((50257, 16), mesh_of(5), ("data",))
    stored = jax.ShapeDtypeStruct(placement.stored_shape, np.float32, sharding=placement.sharding)
    add_one = jax.jit(lambda x: placement.pack(placement.unpack(x) + 1), out_shardings=placement.sharding)
    assert collectives(add_one.lower(stored).compile().as_text()) == []


def test_replicas_must_divide_the_devices():
    with pytest.raises(ConfigError, match=r"mesh.replicas 4 does not divide the 6 devices; try one of \[1, 2, 3, 6\]"):
        make_mesh(load_config("mesh.replicas=4").mesh, jax.devices()[:6])
