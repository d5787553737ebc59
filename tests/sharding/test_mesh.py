"""Meshes over several TPU slices, on objects that have the attributes of a TPU's devices."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from zerojax import load_config
from zerojax.sharding import mesh


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    coords: tuple
    process_index: int
    platform: str = "tpu"
    device_kind: str = "TPU v5 lite"
    core_on_chip: int = 0


@pytest.fixture
def slices_of(monkeypatch):
    """Gives the slice of each device of the mesh, for some slices of 4 x 4 chips, listed in no order."""
    monkeypatch.setattr(jax, "Device", Chip)
    monkeypatch.setattr(mesh, "Mesh", lambda devices, names: devices)

    def make(slices, *settings):
        places = enumerate(itertools.product(range(slices), range(4), range(4)))
        chips = [Chip(number, own, (x, y, 0), number // 4) for number, (own, x, y) in places]
        config = load_config(*settings)
        arranged = mesh.make_mesh(config.mesh, np.random.default_rng(0).permutation(chips), config.pipeline.stages)
        assert set(arranged.flat) == set(chips)
        return np.vectorize(lambda chip: chip.slice_index)(arranged)

    return make


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("slices", "settings", "shape"),
    [
        (1, [], (1, 1, 16)),
        (2, [], (2, 1, 16)),
        (2, ["mesh.replicas=4"], (4, 1, 8)),
        (3, ["pipeline.stages=2"], (3, 2, 8)),
        (4, ["pipeline.stages=2"], (2, 2, 16)),
        (2, ["mesh.shards=4"], (8, 1, 4)),
    ],
)
def test_a_zero_group_stays_inside_a_slice(slices_of, slices, settings, shape):
    found = slices_of(slices, *settings)
    assert found.shape == shape
    assert (found == found[..., :1]).all()


def test_a_group_that_is_told_to_span_slices_does_so_with_a_warning(slices_of):
    with pytest.warns(UserWarning, match="spans 2 TPU slices.*set mesh.replicas to 4"):
        found = slices_of(4, "mesh.replicas=2")
    assert found.reshape(4, 16).tolist() == [[number] * 16 for number in range(4)]
