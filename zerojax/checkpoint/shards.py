"""The shards of an array that one process holds, in host memory and without padding."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from zerojax.sharding.transfer import Region


@dataclasses.dataclass(frozen=True)
class Pieces:
    """One process's shards of an array, keyed by the region of the whole array that each covers."""

    shape: tuple[int, ...]  # of the whole array
    dtype: np.dtype
    shard_shape: tuple[int, ...]  # of a full shard, which is the same on every process
    values: Mapping[Region, np.ndarray]
