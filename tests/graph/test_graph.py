"""The graph of a loss: printing it, replacing parts of it, following its rows, and how often a loss is traced."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import SGD, make, normal
from tests.passes.test_float8 import BATCH, PIPELINE, block, build, plain_loss
from zerojax.graph.builder import of_type, replace, trace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import LossInputs
from zerojax.graph.rows import Rows


def test_a_subgraph_is_replaced_also_inside_a_scan_and_a_checkpoint():
    def softplus(x):
        return jnp.log(jnp.exp(x) + 1)

    def function(x):
        return jax.lax.scan(lambda y, _: (jax.checkpoint(softplus)(y), None), softplus(x), length=2)[0]

    def rule(op, build):
        if op.name != "log":
            return None
        exp = op.inputs[0].producer.inputs[0].producer
        return [build.call(jax.nn.softplus, *build.new(exp.inputs))]

    x = np.float32([-1, 2, 200])
    graph = replace(trace(function, of_type(x)), rule)
    assert np.isinf(function(x)[-1])
    np.testing.assert_allclose(graph.run([x]), np.logaddexp(np.float64(x), np.log(3)), rtol=1e-6)
    assert "exp(" not in str(graph)


def test_the_printed_graph_has_one_body_for_like_layers():
    def loss_fn(model, x, key):
        for kernel in model:
            x = jnp.tanh(x @ kernel)
        return x.sum()

    engine = make(list(normal(0, a=(4, 4), b=(4, 4), c=(4, 4)).values()), loss_fn, SGD)
    with jax.set_mesh(engine.mesh):
        text = str(engine._program.graph(np.ones((2, 4), np.float32)))
    assert text.count("= layer ") == text.count("by body 1") == 3
    assert text.count("= dot_general(") == text.count("= tanh(") == 1


@pytest.mark.parametrize(
    ("function", "dim"),
    [
        (lambda x: x.swapaxes(0, 1), 1),
        (lambda x: jnp.einsum("btd,de->ebt", x, np.ones((4, 4))), 1),
        (lambda x: x.transpose(2, 0, 1).reshape(4, 16), 1),
        (lambda x: jnp.concatenate([x, x]).reshape(2, 4, 4, 4), 1),
        (lambda x: jax.lax.scan(lambda h, step: (h + step, h), jnp.zeros((4, 4)), x.swapaxes(0, 1))[1], 1),
        (lambda x: jnp.arange(40.0).reshape(10, 4)[x[..., 0].astype(int).T], 1),
        (lambda x: x.sum(0), None),
        (lambda x: jnp.ones((4, 4)), None),
    ],
)
def test_rows_are_found_by_dataflow_when_every_dim_has_their_size(function, dim):
    graph = trace(function, x := of_type(np.ones((4, 4, 4), np.float32), uses_batch=True))
    graph = dataclasses.replace(graph, inputs=LossInputs({}, {}, graph.inputs, x))
    assert Rows(Dataflow(graph)).dim(graph.outputs) == dim


@pytest.mark.parametrize("is_in_parts", [False, True])
def test_a_loss_is_traced_twice_with_tensor_parallelism_float8_and_stages(is_in_parts):
    calls = []
    parts = dataclasses.replace(PIPELINE, block=lambda layer, x, unit: calls.append(1) or block(layer, x))
    loss_fn = parts if is_in_parts else lambda *arguments: calls.append(1) or plain_loss(*arguments)
    config = ["mesh.tensor=2", "precision.float8=true", "pipeline.stages=2", "batch.microbatches=2"]
    make(build(is_in_parts), loss_fn, SGD, config, "precision.compute=float16", devices=4).summary(BATCH)
    assert len(calls) == 2
