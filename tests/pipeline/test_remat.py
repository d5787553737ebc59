import jax
import jax.numpy as jnp
import pytest

import zerojax

LAYERS, ROWS, WIDTH, INNER = 3, 5, 4, 11


def block(weights, x, unit):
    """Two projections to [rows, inner], a batched product that gives [rows, inner, inner], and a projection back."""
    gate, up = x @ weights["gate"], x @ weights["up"]
    pairs = jnp.einsum("ri,rj->rij", jax.nn.silu(gate), up)
    return (pairs * pairs).reshape(ROWS, -1) @ weights["down"]


# Each of the four products runs once forwards and twice backwards. Any more are recomputed.
@pytest.mark.parametrize(
    ("remat", "kept_projections", "kept_batched_products", "products"),
    [("none", 2, 1, 12), ("dots", 2, 0, 12 + 1), ("full", 0, 0, 12 + 3)],
)
def test_a_layer_keeps_the_products_that_remat_names_and_no_elementwise_result(
    remat, kept_projections, kept_batched_products, products
):
    loss_fn = zerojax.Pipeline(
        layers="stack",
        before=lambda model, unit: unit.batch,
        block=block,
        after=lambda model, x, unit: x.sum(),
        remat=remat,
    )
    shapes = {"gate": (WIDTH, INNER), "up": (WIDTH, INNER), "down": (INNER * INNER, WIDTH)}
    model = {"stack": {name: jnp.ones((LAYERS, *shape)) for name, shape in shapes.items()}}

    def loss(model):
        return loss_fn(model, jnp.ones((ROWS, WIDTH)), jax.random.key(0))

    residuals = jax.tree.leaves(jax.eval_shape(lambda model: jax.vjp(loss, model)[1], model))
    kept = [leaf.shape for leaf in residuals]
    assert kept.count((LAYERS, ROWS, INNER)) == kept_projections
    assert kept.count((LAYERS, ROWS, INNER, INNER)) == kept_batched_products
    assert str(jax.make_jaxpr(jax.grad(loss))(model)).count("dot_general") == products
