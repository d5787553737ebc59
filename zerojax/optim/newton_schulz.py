"""Orthogonalises whole matrices on one device, by Newton-Schulz iteration."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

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
_MOST_BANDS = 4  # which take 5/8 of a product's work
# Thinner ones multiply too slowly. TPUs have none: their compiler takes seconds over each large product.
_THINNEST_BAND = {"cpu": 128, "gpu": 1024}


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
    p = _Polynomial.of(r, *steps[0])
    if len(steps) == 1:
        return p.applied(lambda p: _product(p, x), x)
    q = p.whole()  # transposed, since it is multiplied from the right
    for step in steps[1:]:
        r = p.after(p.after(r).mT)
        p = _Polynomial.of(r, *step)
        q = p.after(q)
    return _product(q.mT, x).astype(x.dtype)


class _Polynomial(NamedTuple):
    """P = aI + Z."""

    a: float
    z: jax.Array  # in float32
    dtype: DTypeLike

    @classmethod
    def of(cls, r: jax.Array, a: float, b: float, c: float) -> Self:
        return cls(a, b * r.astype(jnp.float32) + c * _symmetric_product(r, r), r.dtype)

    def whole(self) -> jax.Array:
        return (self.z + self.a * jnp.eye(self.z.shape[-1], dtype=jnp.float32)).astype(self.dtype)

    def applied(self, multiply: Callable[[jax.Array], jax.Array], y: jax.Array) -> jax.Array:
        """`multiply(P)`, which is a product of P and `y`."""
        if self.dtype == jnp.float32:
            return multiply(self.whole())
        # Rounding aI + Z to a half dtype would lose Z's low bits, so aY is added after the product.
        return (multiply(self.z.astype(self.dtype)) + self.a * y.astype(jnp.float32)).astype(self.dtype)

    def after(self, y: jax.Array) -> jax.Array:
        """YP, for a Y that commutes with P."""
        return self.applied(lambda p: _symmetric_product(y, p), y)


def _gram(x: jax.Array) -> jax.Array:
    return _symmetric_product(x, x)


def _symmetric_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """left · rightᵀ, which is known to be symmetric: its blocks from the diagonal on, and their mirror images.

    Both factors are cut into bands of rows, which needs no transposed copy of either.
    """
    size = left.shape[-2]
    bands = min(_MOST_BANDS, size // _THINNEST_BAND.get(platform_of(jax.sharding.get_abstract_mesh()), size))
    if bands < 2:
        return _product(left, right, transposed=True)
    cuts = [size * band // bands for band in range(1, bands)]
    lefts, rights = (jnp.split(factor, cuts, -2) for factor in (left, right))
    upper = {(i, j): _product(lefts[i], rights[j], transposed=True) for i in range(bands) for j in range(i, bands)}
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].mT for j in range(bands)] for i in range(bands)])


def _product(left: jax.Array, right: jax.Array, *, transposed: bool = False) -> jax.Array:
    # Left alone, TPUs and GPUs multiply float32 in fewer bits.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    formula = "...ik,...jk->...ij" if transposed else "...ik,...kj->...ij"
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)
