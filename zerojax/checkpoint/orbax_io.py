"""Writes and reads `Pieces` as an Orbax pytree of NumPy arrays.

Orbax's own handler for JAX arrays would store a padded array with its padding, and would restore it straight onto
the devices. The handler here moves regions of unpadded arrays between storage and host memory. The caller coordinates
the processes, because Orbax's checkpointers keep waiting for a process that has failed, and use device collectives.
"""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from zerojax.checkpoint.shards import Pieces
from zerojax.runtime.compat import forget_listings
from zerojax.sharding.transfer import Region, slices

_CHUNK_BYTES = 2**25  # a reader fetches whole chunks, so this bounds what it reads beyond its own shards
_ARRAYS_AT_ONCE = 8  # bounds memory: an array that is being read holds its chunks as well as its shards


@dataclasses.dataclass
class _RegionArgs(ocp.RestoreArgs):
    regions: Collection[Region] = ()


class _PiecesHandler(ocp.type_handlers.NumpyHandler):
    """Declares the type `np.ndarray`, so that plain Orbax reads what it writes."""

    async def serialize(self, values: Sequence[Pieces], infos: Sequence[Any], args: Any = None) -> list[Any]:
        async def write(pieces: Pieces, info: Any) -> None:
            spec = ocp.type_handlers.get_json_tspec_write(
                info,
                use_ocdbt=True,
                global_shape=pieces.shape,
                local_shape=pieces.shard_shape,
                dtype=pieces.dtype,
                process_index=jax.process_index(),
                arg=ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES),
            )
            store = await ts.open(ts.Spec(spec), create=True, open=True, context=info.ts_context)
            writes = (
                store[slices(region)].write(piece, can_reference_source_data_indefinitely=True)
                for region, piece in pieces.values.items()
            )
            await _gather_all([written.commit for written in writes])

        await _gather_all([write(pieces, info) for pieces, info in zip(values, infos, strict=True) if pieces.values])
        return []

    async def deserialize(self, infos: Sequence[Any], args: Sequence[_RegionArgs]) -> list[Any]:
        reading = asyncio.Semaphore(_ARRAYS_AT_ONCE)

        async def read(info: Any, wanted: _RegionArgs) -> Pieces:
            spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)
            store = await ts.open(ts.Spec(spec), open=True, context=info.ts_context)
            async with reading:
                values = {region: _aligned_empty(region, store.dtype.numpy_dtype) for region in wanted.regions}
                with ts.Batch() as batch:  # a chunk that several regions overlap is fetched once
                    copies = [
                        ts.array(piece, copy=False, write=True).write(
                            store[slices(region)].translate_to[0], batch=batch
                        )
                        for region, piece in values.items()
                    ]
                await _gather_all(copies)
            return Pieces(store.shape, store.dtype.numpy_dtype, store.shape, values)

        return await _gather_all([read(info, wanted) for info, wanted in zip(infos, args, strict=True)])

    def memory_size(self, values: Sequence[Pieces]) -> list[tuple[int, int]]:
        return [(sum(piece.nbytes for piece in pieces.values.values()),) * 2 for pieces in values]  # type: ignore[misc]


def create(folder: epath.Path) -> None:
    """Makes the folder of one pytree, with Orbax's metadata in it. Only the leader calls this."""
    asyncio.run(_temporary_path(folder).create())


def write(folder: epath.Path, arrays: Mapping[str, Pieces], leader: int) -> None:
    """Writes this process's pieces into the existing `folder`. Orbax refuses arrays with no elements."""
    tree = {_key(name): _storable(pieces) for name, pieces in arrays.items() if math.prod(pieces.shape)}
    with _without_logged_tracebacks():
        _handler(leader).save(folder, args=ocp.args.PyTreeSave(tree))


def finalize(folder: epath.Path, leader: int) -> None:
    """Joins the processes' indexes and marks `folder` complete. The leader calls it once all have written."""
    forget_listings(folder)
    _handler(leader).finalize(folder)
    asyncio.run(_temporary_path(folder).finalize())


def read(folder: epath.Path, regions: Mapping[str, Collection[Region]]) -> dict[str, Pieces]:
    """Reads the given regions of the named arrays into host memory."""
    if not regions:
        return {}
    wanted = {_key(name): _RegionArgs(restore_type=Pieces, regions=parts) for name, parts in regions.items()}
    arguments = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True)
    tree = _handler(jax.process_index()).restore(folder, args=arguments)
    return {name: tree[_key(name)] for name in regions}


@contextlib.contextmanager
def _without_logged_tracebacks() -> Iterator[None]:
    """Orbax's threads log the traceback of a failed write, whose error is then raised to the caller anyway."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    log = logging.getLogger("absl")
    log.addFilter(has_no_traceback)
    try:
        yield
    finally:
        log.removeFilter(has_no_traceback)


def _storable(pieces: Pieces) -> Pieces:
    """TensorStore lacks some of the one-byte dtypes, and may change the unused bits of those that are narrower."""
    if pieces.dtype.itemsize > 1 or (hasattr(ts, pieces.dtype.name) and jax.dtypes.itemsize_bits(pieces.dtype) == 8):
        return pieces
    values = {region: piece.view(np.uint8) for region, piece in pieces.values.items()}
    return dataclasses.replace(pieces, dtype=np.dtype(np.uint8), values=values)


def _aligned_empty(region: Region, dtype: np.dtype) -> np.ndarray:
    """Allocates a buffer aligned to 64 bytes, which a CPU device can use without a copy.

    NumPy does the allocation because it asks for huge pages, which make large buffers faster to fill.
    """
    shape = [stop - start for start, stop in region]
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _key(name: str) -> str:
    return name or "(root)"  # a model that is one bare array has the empty path


def _temporary_path(folder: epath.Path) -> Any:
    """Returns Orbax's handle on a folder that is written in place and then marked complete by a commit file."""
    store = ocp.metadata.metadata_store(enable_write=True, blocking_write=True)
    return ocp.path.atomicity.CommitFileTemporaryPath.from_final(folder, checkpoint_metadata_store=store)


def _handler(leader: int) -> Any:
    return ocp.PyTreeCheckpointHandler(
        use_compression=False,  # it would save under 10% on trained weights, and be the slowest part of a save
        multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=leader),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (Pieces, _PiecesHandler()),
            # The next two handlers are never used, but Orbax looks them up.
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
            (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)),
        ),
    )


async def _gather_all(awaitables: list[Any]) -> list[Any]:
    """Like `asyncio.gather`, but raises only after every task has ended, so that no write races with the cleanup."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
