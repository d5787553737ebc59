import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from zerojax.pipeline.assignment import LayerAssignment


@pytest.mark.parametrize(("layers", "stages", "virtual_stages"), [(16, 4, 2), (11, 4, 2), (29, 8, 3), (9, 2, 4)])
def test_each_layer_reaches_the_stage_that_runs_it_and_comes_back(layers, stages, virtual_stages):
    assignment = LayerAssignment(layers, stages, virtual_stages)
    stored = np.arange(stages * assignment.shard_size * 16).reshape(stages, -1, 4, 4)
    mesh = Mesh(np.reshape(jax.devices(), (stages, -1, min(2, 8 // stages))), ("pipeline", "one", "other"))
    specs = {"w": PartitionSpec(None, "one", "other")}

    def there_and_back(stack):
        there = assignment.exchange({"w": stack}, specs)
        return there["w"], assignment.exchange(there, specs, back=True)["w"]

    with jax.set_mesh(mesh):
        there, back = map(np.asarray, jax.jit(there_and_back)(stored))
    np.testing.assert_array_equal(back, stored)
    for number, run in enumerate(np.array_split(np.arange(layers), stages * virtual_stages)):
        virtual, stage = divmod(number, stages)
        assert (assignment.firsts[stage, virtual], assignment.counts[stage, virtual]) == (run[0], len(run))
        np.testing.assert_array_equal(there[stage, assignment.places[run]], stored.reshape(-1, 4, 4)[run])
