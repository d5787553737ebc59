"""Orthogonalises whole matrices on one device, by Newton-Schulz iteration."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from zerojax.sharding.mesh import platform_of

Coefficients = tuple[tuple[float, float, float], ...]

_JORDAN: Coefficients = ((3.4445, -4.7750, 2.0315),) * 5
_POLAR_EXPRESS: Coefficients = (  # arXiv 2505.16932
    (8.28721202, -23.59588652, 17.30038731),
    (4.10705911, -2.94784992, 0.54484311),
    (3.94869085, -2.90890212, 0.55181914),
    (3.31841966, -2.48848802, 0.51004894),
    (2.30065202, -1.66890398, 0.41880731),
)
_GRAM_ASPECT = 1.5  # for n x αn, five steps cost (10α + 5)n³ plainly and (4α + 14)n³ in the Gram form
_RESTART_AFTER = 2  # rounding makes small negative eigenvalues in R, and each step multiplies them
_MOST_BANDS, _THINNEST_BAND = 4, 256  # four bands take 5/8 of a product's work; thinner ones multiply too slowly


class Team(NamedTuple):
    """Devices that each hold some of a matrix's columns."""

    size: int
    add_up: Callable[[jax.Array], jax.Array]


ALONE = Team(1, lambda part: part)


def orthogonalize(x: jax.Array, coefficients: str, aspect: float, team: Team = ALONE) -> jax.Array:
    """Takes the singular values of each matrix from (0, 1] to near 1.

    Each step is X ← (aI + bR + cR²)X with R = XXᵀ.

    Args:
        x: [..., short, long], in the dtype to iterate in, each matrix with norm at most 1.
        coefficients: `polar_express` or `jordan`.
        aspect: long / short of the matrices, were they whole and not padded with zeros.
    """
    is_wide = aspect > _GRAM_ASPECT
    steps = _JORDAN if coefficients == "jordan" else _with_margin(_POLAR_EXPRESS, 1.05 if is_wide else 1.01)
    own_aspect = aspect / team.size
    if own_aspect > _GRAM_ASPECT and x.dtype != jnp.bfloat16:  # whose eight bits are too few for the Gram form
        return _run(_run(x, steps[:_RESTART_AFTER], team), steps[_RESTART_AFTER:], team)
    for step in steps:
        x = _run(x, (step,), team) if own_aspect >= 1 else _narrow_step(x, *step, team)
    return x


def _with_margin(steps: Coefficients, s: float) -> Coefficients:
    """Each polynomial applied to x / s, so that a singular value rounded upwards still converges."""
    return tuple((a / s, b / s**3, c / s**5) for a, b, c in steps)


def _narrow_step(x: jax.Array, a: float, b: float, c: float, team: Team) -> jax.Array:
    """With fewer columns than rows on a device, R(RX) costs it less than R², which all its team would repeat."""
    r = team.add_up(_gram(x)).astype(x.dtype)
    once = _product(r, x)
    return (a * x.astype(jnp.float32) + b * once + c * _product(r, once.astype(x.dtype))).astype(x.dtype)


def _run(x: jax.Array, steps: Coefficients, team: Team) -> jax.Array:
    """Several steps on the small square R alone, gathering their product in Q; then X ← QX.

    With P = aI + bR + cR², a step is Q ← PQ and R ← PRP. One step alone is the plain iteration.
    All these are polynomials in the first R, so they are symmetric, and so are their products.
    """
    r = team.add_up(_gram(x)).astype(x.dtype)
    q, times_p = _polynomial(r, *steps[0])
    if len(steps) == 1:
        return times_p(x, _product)
    for step in steps[1:]:
        r = times_p(times_p(r, _symmetric_product).mT, _symmetric_product)
        _, times_p = _polynomial(r, *step)
        q = times_p(q, _symmetric_product)
    return _product(q, x).astype(x.dtype)


def _polynomial(r: jax.Array, a: float, b: float, c: float) -> tuple[jax.Array, Callable[..., jax.Array]]:
    """P, and the function that multiplies by it from the left."""
    z = b * r.astype(jnp.float32) + c * _symmetric_product(r, r)
    p = (z + a * jnp.eye(r.shape[-1], dtype=jnp.float32)).astype(r.dtype)
    if r.dtype == jnp.float32:
        return p, lambda y, product: product(p, y)
    # Rounding aI + Z to a half dtype would lose Z's low bits, so aY is added after the product.
    return p, lambda y, product: (product(z.astype(r.dtype), y) + a * y.astype(jnp.float32)).astype(r.dtype)


def _gram(x: jax.Array) -> jax.Array:
    return _symmetric_product(x, x.mT)


def _symmetric_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product that is known to be symmetric: its bands of rows from the diagonal on, and their mirror images."""
    size = left.shape[-2]
    bands = min(_MOST_BANDS, size // _THINNEST_BAND)
    # A TPU's compiler takes seconds over each large product, and bands would make that many minutes.
    if bands < 2 or platform_of(jax.sharding.get_abstract_mesh()) == "tpu":
        return _product(left, right)
    starts = [size * band // bands for band in range(bands + 1)]
    upper = [_product(left[..., start:stop, :], right[..., start:]) for start, stop in itertools.pairwise(starts)]
    rows = [
        jnp.concatenate(
            [*(upper[i][..., start - starts[i] : stop - starts[i]].mT for i in range(band)), upper[band]], -1
        )
        for band, (start, stop) in enumerate(itertools.pairwise(starts))
    ]
    return jnp.concatenate(rows, -2)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    # Left alone, TPUs and GPUs multiply float32 in fewer bits.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.matmul(left, right, precision=precision, preferred_element_type=jnp.float32)
