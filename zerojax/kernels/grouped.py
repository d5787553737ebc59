"""Grouped products: rows that are sorted by group, each multiplied by its own group's matrix.

Each kernel's work follows the number of rows, and not the rows times the groups.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zerojax.errors import ConfigError
from zerojax.kernels.gpus import compute_capability
from zerojax.kernels.selection import kernel_platform, permits, stand_in
from zerojax.kernels.trials import Sample, Trial, normal, shortened

_MOSAIC_BLOCKS = {"block_m": 128, "block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 4}


class _Kernel(NamedTuple):
    product: Callable[..., jax.Array]  # (rows [m, k], matrices [groups, k, n], sizes, transposed, dtype) -> [m, n]
    outer: Callable[..., jax.Array]  # (rows [m, k], other rows [m, n], sizes) -> [groups, k, n]


def choose_kernel(name: str, dtype: DTypeLike, *, is_per_device: bool) -> str:
    """The kernel for the current mesh. XLA expands `ragged_dot` into a dense product everywhere but on TPUs."""
    if stand_in.value:
        return "ragged_dot"
    has_mosaic = is_per_device and jnp.dtype(dtype).itemsize == 2 and int(compute_capability()) == 9
    if name == "mosaic" and not has_mosaic and is_per_device:
        raise ConfigError(
            "the experts' kernel mosaic needs Hopper GPUs, such as H100s, and a 16-bit compute dtype; set "
            "model.expert_kernel, or the layer's kernel, to auto"
        )
    if name in ("ragged_dot", "loop"):
        return name
    return "mosaic" if has_mosaic else "ragged_dot" if kernel_platform() == "tpu" else "loop"


def proven_product(kernel: str, rows: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    """`grouped_product` with `kernel` if that passes its trial, and otherwise with the loop."""
    is_proven = kernel == "loop" or stand_in.value or permits(grouped_trial(kernel, matrices.shape, rows.dtype))
    return grouped_product(kernel if is_proven else "loop", rows, matrices, sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedTrial(Trial):
    choice: str
    matrix: tuple[int, ...]

    operands = "rows", "matrices"
    cost = "a loop over tiles of rows, which does up to 1.5 times the arithmetic in many small products"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        """The groups are empty, within a block, and across several."""
        sizes = np.array([300, 0, 21, 128, 191], np.int32)
        shapes = (int(sizes.sum()), self.matrix[0]), (sizes.size, *self.matrix)
        yield *(normal(random, shape, self.dtype) for shape in shapes), sizes

    def kernel(self, *arguments: Any) -> jax.Array:
        return grouped_product(self.choice, *arguments)

    def plain(self, *arguments: Any) -> jax.Array:
        rows, matrices, sizes = arguments
        groups = jnp.repeat(jnp.eye(len(sizes), dtype=rows.dtype), sizes, axis=0, total_repeat_length=len(rows))
        return jnp.einsum("mg,mk,gkn->mn", groups, rows, matrices)


def grouped_trial(kernel: str, shape: tuple[int, ...], dtype: np.dtype) -> GroupedTrial:
    """For matrices of this `shape`."""
    matrix = tuple(shortened(size, 512) for size in shape[1:])
    name = f"{'Mosaic' if kernel == 'mosaic' else kernel} grouped product"
    return GroupedTrial(name=name, dtype=dtype, is_hand_written=kernel == "mosaic", choice=kernel, matrix=matrix)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_product(kernel: str, rows: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    """The first `sizes[0]` of `rows` times `matrices[0]`, and so on. The sizes must add up to the number of rows."""
    return unbatched(KERNELS[kernel].product, transposed=False)(rows, matrices, sizes)


def _backward(kernel: str, inputs: tuple[jax.Array, ...], d_result: jax.Array) -> tuple[jax.Array | None, ...]:
    (rows, matrices, sizes), (product, outer) = inputs, KERNELS[kernel]
    d_rows = unbatched(product, transposed=True)(d_result, matrices, sizes)
    return d_rows, unbatched(outer)(rows, d_result, sizes), None


grouped_product.defvjp(lambda kernel, *inputs: (grouped_product(kernel, *inputs), inputs), _backward)


def unbatched(function: Callable[..., jax.Array], **options: Any) -> Callable[..., jax.Array]:
    """Stages in lock-step run under `vmap`, which the kernels do not support."""
    return jax.custom_batching.sequential_vmap(functools.partial(function, **options))


def _ragged_product(
    rows: jax.Array, matrices: jax.Array, sizes: jax.Array, transposed: bool, dtype: Any = None
) -> jax.Array:
    return jax.lax.ragged_dot(rows, matrices.mT if transposed else matrices, sizes, preferred_element_type=dtype)


def _ragged_outer(rows: jax.Array, others: jax.Array, sizes: jax.Array) -> jax.Array:
    dims = jax.lax.RaggedDotDimensionNumbers(
        dot_dimension_numbers=(((0,), (0,)), ((), ())), lhs_ragged_dimensions=[0], rhs_group_dimensions=[]
    )
    return jax.lax.ragged_dot_general(rows, others, sizes, ragged_dot_dimension_numbers=dims)


def _mosaic_product(
    rows: jax.Array, matrices: jax.Array, sizes: jax.Array, transposed: bool, dtype: Any = None
) -> jax.Array:
    if dtype:  # JAX's kernel would round its result to the dtype of its operands
        widening = importlib.import_module("zerojax.kernels.grouped_gpu").widening_product
        return widening(_blocked(rows), _blocked(matrices), sizes, dtype)[: len(rows), : matrices.shape[1]]
    kernel = importlib.import_module("jax.experimental.pallas.ops.gpu.ragged_dot_mgpu").ragged_dot
    result = kernel(_blocked(rows), _blocked(matrices), group_sizes=sizes, transpose_rhs=transposed, **_MOSAIC_BLOCKS)
    return result[: len(rows), : matrices.shape[1 if transposed else 2]]


def _mosaic_outer(rows: jax.Array, others: jax.Array, sizes: jax.Array) -> jax.Array:
    kernel = importlib.import_module("zerojax.kernels.grouped_gpu").grouped_outer
    return kernel(_blocked(rows), _blocked(others), sizes)[:, : rows.shape[1], : others.shape[1]]


def _blocked(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, -size % 128) for size in array.shape[-2:]])


def _tiles(count: int, sizes: jax.Array) -> tuple[int, tuple[jax.Array, jax.Array, jax.Array]]:
    """Cuts each group into tiles of one size. Gives that size, and each tile's group, first row and number of rows.

    The number of tiles does not depend on `sizes`, so the last few are empty. They start after the last row.
    """
    size = -(-count // (2 * len(sizes)))
    each = -(-sizes // size)
    tiles = jnp.arange((count + len(sizes) * (size - 1)) // size)
    groups = jnp.minimum((each.cumsum() <= tiles[:, None]).sum(1), len(sizes) - 1)
    ends = sizes.cumsum()[groups]
    starts = jnp.minimum(ends - sizes[groups] + (tiles - (each.cumsum() - each)[groups]) * size, count)
    return size, (groups, starts, jnp.minimum(ends - starts, size))


def _loop_product(
    rows: jax.Array, matrices: jax.Array, sizes: jax.Array, transposed: bool, dtype: Any = None
) -> jax.Array:
    size, tiles = _tiles(len(rows), sizes)
    padded = jnp.pad(rows, [(0, size), (0, 0)])

    def one(result: jax.Array, tile: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        """What a tile writes beyond its own rows, a later one overwrites."""
        matrix, start = matrices[tile[0]], tile[1]
        own = jax.lax.dynamic_slice_in_dim(padded, start, size)
        product = jnp.dot(own, matrix.T if transposed else matrix, preferred_element_type=result.dtype)
        return jax.lax.dynamic_update_slice_in_dim(result, product, start, 0), None

    result = jnp.zeros((len(padded), matrices.shape[1 if transposed else 2]), dtype or rows.dtype)
    return jax.lax.scan(one, result, tiles)[0][: len(rows)]


def _loop_outer(rows: jax.Array, others: jax.Array, sizes: jax.Array) -> jax.Array:
    size, tiles = _tiles(len(rows), sizes)
    padded = [jnp.pad(array, [(0, size), (0, 0)]) for array in (rows, others)]

    def one(totals: jax.Array, tile: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        group, start, count = tile
        is_in_group = (jnp.arange(size) < count)[:, None]
        left, right = (jnp.where(is_in_group, jax.lax.dynamic_slice_in_dim(array, start, size), 0) for array in padded)
        total = totals[group] + jnp.dot(left.T, right, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(totals, total, group, 0), None

    totals = jnp.zeros((len(sizes), rows.shape[1], others.shape[1]), jnp.float32)
    return jax.lax.scan(one, totals, tiles)[0].astype(rows.dtype)


KERNELS = {
    "mosaic": _Kernel(_mosaic_product, _mosaic_outer),
    "ragged_dot": _Kernel(_ragged_product, _ragged_outer),
    "loop": _Kernel(_loop_product, _loop_outer),
}
