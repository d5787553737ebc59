import jax
import jax.numpy as jnp
import pytest

import zerojax

LAYERS, ROWS, WIDTH, INNER = 3, 5, 4, 11


@pytest.mark.parametrize(("remat", "kept", "products"), [("none", 2, 9), ("dots", 2, 9), ("full", 0, 11)])
def test_a_layer_keeps_no_elementwise_result_and_repeats_a_product_only_if_asked(remat, kept, products):
    loss_fn = zerojax.Pipeline(
        layers="stack",
        before=lambda model, unit: unit.batch,
        block=lambda w, x, unit: (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"].T,
        after=lambda model, x, unit: x.sum(),
        remat=remat,
    )
    model = {"stack": dict.fromkeys(("gate", "up", "down"), jnp.ones((LAYERS, WIDTH, INNER)))}

    def loss(model):
        return loss_fn(model, jnp.ones((ROWS, WIDTH)), jax.random.key(0))

    residuals = jax.tree.leaves(jax.eval_shape(lambda model: jax.vjp(loss, model)[1], model))
    assert [leaf.shape for leaf in residuals].count((LAYERS, ROWS, INNER)) == kept
    assert str(jax.make_jaxpr(jax.grad(loss))(model)).count("dot_general") == products
