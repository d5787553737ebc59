"""Cuts microbatches along the sequence, into the units that pass through the stages."""

import jax
import jax.numpy as jnp

from zerojax.errors import ConfigError, divisors, format_list
from zerojax.metrics import among_zeros, over_per_row
from zerojax.params.trees import PyTree, by_path
from zerojax.pipeline.parts import Unit
from zerojax.shared import over_rows, rows_of


def make_unit(whole: PyTree, key: jax.Array, chunks: int, chunk: jax.Array) -> Unit:
    """The unit that is one `chunk` of the microbatch `whole`."""
    if chunks == 1:
        return Unit(whole, whole, key)
    length = _sequence_length(whole, chunks) // chunks
    batch = over_rows(lambda x: jax.lax.dynamic_slice_in_dim(x, chunk * length, length, 1) if x.ndim > 1 else x, whole)
    return Unit(batch, whole, jax.random.fold_in(key, chunk), chunk, chunk * length)


def spread_per_row(sums: PyTree, microbatches: PyTree, count: int, chunks: int, number: jax.Array) -> PyTree:
    """Unit `number`'s sums, with each `PerRow` metric in its place among those of all `count` microbatches.

    One that has the chunk's positions as its second dim is joined along it. Any other is added up over the chunks.
    """

    def spread(array: jax.Array) -> jax.Array:
        microbatch, chunk = jnp.divmod(number, chunks)
        first = over_rows(lambda leaf: leaf[0], microbatches)
        if chunks > 1 and array.shape[1:2] == (_sequence_length(first, chunks) // chunks,):
            array = among_zeros(array, chunk, chunks, 1)
        return among_zeros(array, microbatch, count)

    return over_per_row(spread, sums)


def check_length(length: int, chunks: int) -> None:
    if length % chunks:
        below = length // chunks * chunks
        nearby = f"{below} or {below + chunks}" if below else chunks
        fewer = max(count for count in divisors(length) if count < chunks)
        raise ConfigError(
            f"a sequence of length {length} does not divide into pipeline.sequence_chunks {chunks}; "
            f"try a length of {nearby}, or {fewer} chunks"
        )


def _sequence_length(batch: PyTree, chunks: int) -> int:
    """The size of the second dim. Raises unless the arrays that have one agree on it, and `chunks` divides it."""
    lengths = {path: leaf.shape[1] for path, leaf in by_path(rows_of(batch)).items() if leaf.ndim > 1}
    if len(set(lengths.values())) != 1:
        found = format_list(f"'{path}' has {length}" for path, length in lengths.items()) or "none has one"
        raise ConfigError(
            f"pipeline.sequence_chunks cuts the second dim of the batch's arrays, which must agree, but {found}"
        )
    check_length(length := next(iter(lengths.values())), chunks)
    return length
