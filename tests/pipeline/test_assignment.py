import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from zerojax.pipeline.assignment import LayerAssignment


@pytest.mark.parametrize(
    ("layers", "stages", "virtual_stages", "lengths"),
    [(16, 4, 2, None), (11, 4, 2, None), (29, 8, 3, None), (9, 4, 1, (4, 1, 3, 1)), (9, 2, 2, (3, 1, 4, 1))],
)
def test_each_layer_reaches_the_stage_that_runs_it_and_comes_back(layers, stages, virtual_stages, lengths):
    assignment, runs = LayerAssignment(layers, stages, virtual_stages, lengths), stages * virtual_stages
    stored = np.pad(1 + np.arange(layers * 16).reshape(-1, 4, 4), [(0, -layers % stages), (0, 0), (0, 0)])
    mesh = Mesh(np.reshape(jax.devices(), (stages, -1, min(2, 8 // stages))), ("pipeline", "one", "other"))
    spec = PartitionSpec(None, "one", "other")

    def there_and_back(stack):
        there = assignment.exchange(stack, spec)
        return there, assignment.exchange(there, spec, back=True)

    with jax.set_mesh(mesh):
        there, back = map(np.asarray, jax.jit(there_and_back)(stored))
    np.testing.assert_array_equal(back, stored)
    by_run = np.array_split(np.arange(layers), np.cumsum(lengths)[:-1] if lengths else runs)
    for stage, shard in enumerate(np.split(there, stages)):
        own = stored[np.concatenate(by_run[stage::stages])]
        np.testing.assert_array_equal(shard[: len(own)], own)
        assert not shard[len(own) :].any()
