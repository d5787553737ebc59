"""Turns the user's records into rows and batches, in an order that depends only on the seed."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from zerojax.errors import ConfigError, DataError
from zerojax.params.trees import PyTree, by_path, leaf_paths
from zerojax.runtime.hosts import Hosts

Augment = Callable[[Any, np.random.Generator], Any]

_ENDLESS = 2**52  # rows; Grain's repeat() has the length sys.maxsize, and its arithmetic is exact up to this
_FINGERPRINTED = 16  # records
_COMPARED_IN_MEMORY, _COMPARED_ELSEWHERE = 2**16, 2**8  # records
_FURTHER_SECONDS, _MOST_SHARES = 2.0, 2**8  # for reading more records than those
_log = logging.getLogger("zerojax")


def as_source(data: Any, name: str) -> Any:
    """`data` as something that has a length and gives one record for each index."""
    if isinstance(data, Mapping | tuple) and all(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(data)):
        data = _Columns(data, name)
    if isinstance(data, Mapping | str) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ConfigError(
            f"the task's {name} is a {type(data).__name__}, which cannot be read by index, as resuming and several "
            "hosts need; give a list of records, a dict of arrays, a Grain MapDataset (before to_iter_dataset), or "
            "any object with __len__ and __getitem__"
        )
    if not len(data):
        raise ConfigError(f"the task's {name} is empty; give it at least one record")
    return data


class _Columns:
    def __init__(self, arrays: PyTree, name: str) -> None:
        # Indexing a JAX array would run a program for each record.
        self.arrays = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, arrays)
        self._lengths = {path: leaf.shape[0] for path, leaf in by_path(arrays).items()}
        if len(set(self._lengths.values())) > 1:
            raise ConfigError(f"the arrays of the task's {name} should have as many rows each; got {self._lengths}")

    def __len__(self) -> int:
        return max(self._lengths.values(), default=0)

    def __getitem__(self, index: int) -> PyTree:
        return jax.tree.map(lambda array: array[index], self.arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """A `RowSource`. Row `epoch * size + i` is record `i` as it is read in that epoch."""

    source: Any
    name: str
    seed: int = 0
    group: int = 1  # this many consecutive records stay together
    threads: int = 1
    augment: Augment | None = None
    picked: np.ndarray | None = None  # the source's records that these are, if not all

    def __post_init__(self) -> None:
        if len(self.source) % self.group and not self.is_endless:
            raise ConfigError(
                f"the {len(self.source)} records of the task's {self.name} are not whole groups of batch.group "
                f"{self.group}; complete the last group or drop it"
            )

    @property
    def is_endless(self) -> bool:
        return len(self.source) >= _ENDLESS

    @property
    def size(self) -> int:
        return min(len(self.source), _ENDLESS) if self.picked is None else len(self.picked)

    def order(self, seed: int) -> Any:
        """Each epoch shuffles the groups anew. An endless source has its own order."""
        import grain  # it takes seconds

        places = grain.MapDataset.range(_ENDLESS)
        if self.is_endless:
            return places
        size, group = self.size, self.group
        groups = grain.MapDataset.range(size // group).shuffle(seed).repeat()
        return places.map(lambda place: place // size * size + groups[place // group] * group + place % group)

    def read(self, indices: np.ndarray) -> PyTree:
        rows = indices.tolist()
        if self.threads > 1:
            with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
                records = list(pool.map(self.record, rows))
        else:
            records = list(map(self.record, rows))
        expected = _describe(records[0])
        for row, record in zip(rows, records, strict=True):
            if (found := _describe(record)) != expected:
                raise DataError(
                    f"record {self._index(row)} of the task's {self.name} has {found}, and record "
                    f"{self._index(rows[0])} has {expected}; pad, crop or resize all records to the same shapes"
                )
        return jax.tree.map(lambda *leaves: np.stack(leaves), *records)

    def _index(self, row: int) -> int:
        return row % self.size if self.picked is None else int(self.picked[row % self.size])

    def record(self, row: int) -> PyTree:
        index = self._index(row)
        # Grain takes an index past the end for a later epoch, and seeds random_map anew. It also shuffles anew,
        # which would mix held-out records into the training ones.
        grain = sys.modules.get("grain")
        has_epochs = grain and isinstance(self.source, grain.MapDataset) and self.picked is None
        try:
            record = self.source[row if has_epochs else index]
            if self.augment and record is not None:
                record = self.augment(record, np.random.default_rng([self.seed, row]))
        except Exception as error:
            error.add_note(f"while reading record {index} of the task's {self.name}")
            raise
        return _as_arrays(record, f"record {index} of the task's {self.name}")


def _as_arrays(record: Any, name: str) -> PyTree:
    def is_array(node: Any) -> bool:
        return node is None or (isinstance(node, list) and all(np.isscalar(x) or is_array(x) for x in node))

    if record is None:
        raise DataError(f"{name} is None, as Grain's filter() leaves it; choose the records before you make the source")
    leaves, structure = jax.tree.flatten(dict(record) if isinstance(record, Mapping) else record, is_array)
    arrays = []
    for path, leaf in zip(leaf_paths(jax.tree.unflatten(structure, [0] * len(leaves))), leaves, strict=True):
        try:
            arrays.append(np.asarray(leaf))
        except ValueError:
            raise DataError(f"'{path}' in {name} holds lists of different lengths; pad them") from None
        if arrays[-1].dtype.kind in "OSUMm":
            raise DataError(
                f"'{path}' in {name} is a {type(leaf).__name__}, and a record holds only numbers and arrays; convert "
                "it or leave it out, as with grain.MapDataset.source(data).map(function)"
            )
    return jax.tree.unflatten(structure, arrays)


def _describe(record: PyTree) -> dict[str, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in by_path(record).items()}


def hold_out(records: Records, fraction: float, most: int) -> tuple[Records, Records]:
    """Splits off some groups. They are drawn at random, since records often cycle through their classes."""
    groups = records.size // records.group
    count = 0 if records.is_endless else min(int(fraction * groups), most // records.group)
    if not count:
        amount = "endless data" if records.is_endless else f"{records.size} records"
        raise ConfigError(
            f"eval.fraction {fraction} cannot hold out any of the task's {amount}; raise it, give the task "
            "eval_data, or set eval.every to 0"
        )
    is_held = np.zeros((groups, records.group), bool)
    is_held[np.random.RandomState(0).permutation(groups)[:count]] = True  # NumPy never changes this generator
    kept, held = (dataclasses.replace(records, picked=np.flatnonzero(mask)) for mask in (~is_held, is_held))
    return kept, held


class RecordIdentity:
    """It covers arrays in memory whole. Reading all of another source could take an epoch, so it covers a sample of
    the records, and as many more as can be read in a moment.
    """

    def __init__(self, records: Records) -> None:
        self._name = records.name
        first, second = (self._digest(records) if records.size else "" for _ in range(2))
        if first != second:
            _log.warning(
                "the task's %s gives another record each time that an index is read, so a resumed run will differ "
                "from a straight one; draw random numbers in the task's augment function instead",
                records.name,
            )
        self._outline = f"{records.size}:{first if first == second else 'random'}"
        is_comparable = first == second and records.size and not records.is_endless
        self._digests = self._wider_digests(records) if is_comparable else iter(())
        self._contents = next(self._digests, None)
        self.fingerprint = f"{self._outline}:{self._contents}"

    @functools.cached_property
    def _further(self) -> list[str]:
        """How many there are depends on the time that reading takes, so only as many as both sides have count."""
        found, deadline = [], time.monotonic() + _FURTHER_SECONDS
        with contextlib.suppress(Exception):  # a faulty record is reported when training reaches it
            for digest in self._digests:
                found.append(digest)
                if time.monotonic() > deadline:
                    break
        return found

    @staticmethod
    def _digest(records: Records) -> str:
        rows = np.unique(np.linspace(0, (2**10 if records.is_endless else records.size) - 1, _FINGERPRINTED, dtype=int))
        leaves = (leaf for row in rows for leaf in jax.tree.leaves(records.read(np.array([row]))))
        return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]

    @staticmethod
    def _wider_digests(records: Records) -> Iterator[str]:
        """One of the arrays or of the sample, and then one for each evenly spaced share of all the records."""

        def of_rows(rows: Iterable[int]) -> str:
            return _hash(leaf for row in rows for leaf in jax.tree.leaves(records.record(row)))

        source, size = records.source, records.size
        arrays = jax.tree.leaves(source.arrays) if isinstance(source, _Columns) else [source]
        if all(type(array) is np.ndarray and array.dtype.kind != "O" for array in arrays):
            yield _hash(arrays if records.picked is None else (array[records.picked] for array in arrays))
            return
        count = min(size, _COMPARED_IN_MEMORY if isinstance(source, list | tuple) else _COMPARED_ELSEWHERE)
        yield of_rows(np.linspace(0, size - 1, count).round().astype(int).tolist())
        if count < size:
            shares = -(-size // _COMPARED_ELSEWHERE)
            yield from (of_rows(range(first, size, shares)) for first in range(min(shares, _MOST_SHARES)))

    def record(self) -> dict[str, Any]:
        return {"data": self._outline, "data_contents": self._contents, "data_further": self._further}

    def change_since(self, record: Mapping[str, Any]) -> str | None:
        saved = record.get("data")
        if (
            saved == self._outline
            and record.get("data_contents", self._contents) == self._contents
            and all(map(str.__eq__, record.get("data_further", ()), self._further))
        ):
            return None
        return f"the data is not what the checkpoint was trained on: {_difference(str(saved), self.fingerprint)}"

    def check_hosts_agree(self, hosts: Hosts) -> None:
        (first, expected), *others = hosts.exchange("compare data", self.fingerprint).items()
        for process, theirs in others:
            if theirs != expected:
                raise ConfigError(
                    f"processes {first} and {process} have different {self._name}: {_difference(expected, theirs)}; "
                    "give every process all the records in the same order, and each will read only its own rows"
                )


def _hash(arrays: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _difference(one: str, other: str) -> str:
    counts = [fingerprint.partition(":")[0] for fingerprint in (one, other)]
    return "the records or their order differ" if counts[0] == counts[1] else f"{counts[0]} and {counts[1]} records"
