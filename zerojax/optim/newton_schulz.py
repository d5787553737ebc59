"""Orthogonalises whole matrices on one device, by Newton-Schulz iteration.

The steps are loops in the compiled program too, since a compiler's time grows with the products that it is shown.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from zerojax.compiler.loops import loop
from zerojax.kernels.symmetric import SymmetricProduct, in_blocks, product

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


class Team(NamedTuple):
    """Devices that each hold some of a matrix's columns."""

    size: int
    add_up: Callable[[jax.Array], jax.Array]


ALONE = Team(1, lambda part: part)


def is_wide(aspect: float) -> bool:
    """Whether matrices with this ratio of long to short side take the polynomials with the larger margin."""
    return aspect > _GRAM_ASPECT


def orthogonalize(
    x: jax.Array, coefficients: str, aspect: float, team: Team = ALONE, symmetric: SymmetricProduct = in_blocks
) -> jax.Array:
    """Takes the singular values of each matrix from (0, 1] to near 1.

    Each step is X ← (aI + bR + cR²)X with R = XXᵀ.

    Args:
        x: [..., short, long], in the dtype to iterate in, each matrix with norm at most 1.
        coefficients: `polar_express` or `jordan`.
        aspect: long / short of the matrices, were they whole and not padded with zeros.
    """
    margin = 1.05 if is_wide(aspect) else 1.01
    steps = jnp.asarray(_JORDAN if coefficients == "jordan" else _with_margin(_POLAR_EXPRESS, margin), jnp.float32)
    own_aspect = aspect / team.size

    def gram(x: jax.Array) -> jax.Array:
        return team.add_up(symmetric(x, x)).astype(x.dtype)

    def plain_step(index: jax.Array, x: jax.Array) -> jax.Array:
        return _Polynomial.of(gram(x), steps[index], symmetric).applied(lambda p: product(p, x), x)

    def narrow_step(index: jax.Array, x: jax.Array) -> jax.Array:
        """With fewer columns than rows on a device, R(RX) costs it less than R², which all its team would repeat."""
        (a, b, c), r = steps[index], gram(x)
        once = product(r, x)
        return (a * x.astype(jnp.float32) + b * once + c * product(r, once.astype(x.dtype))).astype(x.dtype)

    def gram_run(index: jax.Array, x: jax.Array) -> jax.Array:
        start, stop = index * _RESTART_AFTER, jnp.where(index == 0, _RESTART_AFTER, len(steps))
        return product(_gathered_steps(gram(x), steps, start, stop, symmetric), x).astype(x.dtype)

    if is_wide(own_aspect) and x.dtype != jnp.bfloat16:  # whose eight bits are too few for the Gram form
        return jax.lax.fori_loop(0, 2, gram_run, x)
    return jax.lax.fori_loop(0, len(steps), plain_step if own_aspect >= 1 else narrow_step, x)


def _with_margin(steps: Coefficients, s: float) -> Coefficients:
    """Each polynomial applied to x / s, so that a singular value rounded upwards still converges."""
    return tuple((a / s, b / s**3, c / s**5) for a, b, c in steps)


def _gathered_steps(
    r: jax.Array, steps: jax.Array, start: jax.Array, stop: jax.Array, symmetric: SymmetricProduct
) -> jax.Array:
    """The Q for which X ← QX takes `steps[start:stop]` at once, from the small square R alone.

    With P = aI + bR + cR², a step is Q ← PQ and R ← PRP. All these are polynomials in the first R, so they are
    symmetric, and so are their products.
    """
    State = tuple[jax.Array, _Polynomial, jax.Array]  # R, P and Qᵀ, which is multiplied from the right

    def step(index: jax.Array, state: State) -> State:
        r, p, q = state
        r = jax.lax.fori_loop(0, 2, lambda _, r: p.applied(lambda p: symmetric(p, r), r.mT), r)  # PRᵀ, twice
        following = _Polynomial.of(r, steps[start + 1 + index], symmetric)
        return r, following, following.applied(lambda p: symmetric(q, p), q)

    first = _Polynomial.of(r, steps[start], symmetric)
    return loop(stop - start - 1, len(steps) / 2 - 1, step, (r, first, first.whole(r.dtype)))[-1].mT


class _Polynomial(NamedTuple):
    """P = aI + Z, in float32."""

    a: jax.Array
    z: jax.Array

    @classmethod
    def of(cls, r: jax.Array, step: jax.Array, symmetric: SymmetricProduct) -> Self:
        a, b, c = step
        return cls(a, b * r.astype(jnp.float32) + c * symmetric(r, r))

    def whole(self, dtype: jnp.dtype) -> jax.Array:
        return (self.z + self.a * jnp.eye(self.z.shape[-1], dtype=jnp.float32)).astype(dtype)

    def applied(self, multiply: Callable[[jax.Array], jax.Array], y: jax.Array) -> jax.Array:
        """`multiply(P)`, which is a product of P and `y`, in the dtype of `y`."""
        if y.dtype == jnp.float32:
            return multiply(self.whole(y.dtype))
        # Rounding aI + Z to a half dtype would lose Z's low bits, so aY is added after the product.
        return (multiply(self.z.astype(y.dtype)) + self.a * y.astype(jnp.float32)).astype(y.dtype)
