"""Chooses the products that run in float8. It reads the user's own code, so no layout changes the choice."""

import collections
import math
from collections.abc import Collection, Iterator

import jax.numpy as jnp
from jax.extend import core

from zerojax.splitting.dataflow import Body, Dataflow, Node, Product
from zerojax.tracing.autocast import PRODUCTS, asks_for_precision
from zerojax.tracing.pieces import Piece

NARROWEST = 64  # inputs and outputs of a weight
OPEN_CALLS = ("remat2", "scan")  # the calls whose products can be chosen, besides `jit`

_CHOICES = ("top_k", "approx_top_k", "argmax", "argmin", "sort")
_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def weights_of_layers(pieces: list[Piece]) -> frozenset[str]:
    """Their paths. A lone matrix at either end, unlike its neighbour, is an embedding or a head with a number."""
    repeats = collections.Counter(piece.repeat for piece in pieces)

    def is_a_layer(piece: Piece) -> bool:
        matrices = {weight.sources for weight in piece.weights if weight.aval.ndim > 1}
        return piece not in (pieces[0], pieces[-1]) or repeats[piece.repeat] > 1 or len(matrices) > 1

    weights = (weight for piece in filter(is_a_layer, pieces) for weight in piece.weights)
    return frozenset(source.path for weight in weights for source in weight.sources)


def choose_products(flow: Dataflow, paths: Collection[str]) -> list[Product]:
    """The large products with the weights at `paths`, other than routers."""
    scores = _scores(flow)
    return [
        product
        for product in _products(flow.body)
        if product.weight.sources.issubset(paths) and _is_a_large_matrix(product) and product.result not in scores
    ]


def _products(body: Body) -> Iterator[Product]:
    for step in body.steps:
        if step.body and step.name in OPEN_CALLS:
            yield from _products(step.body)
        elif step.product and not asks_for_precision(step.eqn):
            yield step.product


def _is_a_large_matrix(product: Product) -> bool:
    _, (batched, _) = product.step.eqn.params["dimension_numbers"]
    sizes = (math.prod(product.weight.shape[dim] for dim in dims) for dims in (product.summed, product.columns))
    return not batched and min(sizes) >= NARROWEST and all(node.aval.dtype in _DTYPES for node in product.step.inputs)


def _scores(flow: Dataflow) -> set[Node]:
    """The arrays that decide a choice, such as that of a token's experts, with no further product on the way."""
    found: set[Node] = set()
    for step in reversed(flow.steps):
        may_multiply = step.name in PRODUCTS or (step.eqn and any(True for _ in core.jaxprs_in_params(step.eqn.params)))
        if step.name in _CHOICES or not (may_multiply or found.isdisjoint(step.outputs)):
            found.update(step.inputs)
    return found
