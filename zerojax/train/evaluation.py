"""Evaluates on all of a task's held-out rows, each counted once on any number of hosts."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from zerojax.data.batches import one_pass
from zerojax.engine.engine import Engine
from zerojax.params.trees import PyTree
from zerojax.tasks import TaskData
from zerojax.train.last_step import StopRequest


def evaluate_held_out(engine: Engine, data: TaskData, stop: StopRequest) -> dict[str, Any]:
    """`loss`, `count` and the loss's metrics. With a moving average, also its loss and metrics, as `ema_loss` etc."""
    result = engine.evaluate_all(_read_together(_batches(engine, data), stop))
    count = result.pop("count")
    if engine.config.ema.decay is not None:
        averaged = engine.evaluate_all(_read_together(_batches(engine, data), stop), ema=True)
        result |= {f"ema_{name}": value for name, value in averaged.items() if name != "count"}
    return result | {"count": int(count) if count.is_integer() else count}


def _batches(engine: Engine, data: TaskData) -> Iterator[PyTree]:
    source, rows = data.held_out, engine.config.batch.size
    assert rows
    stream = one_pass(source, rows=rows, local_rows=engine.local_rows(rows))
    yield from stream if data.has_padding else itertools.islice(stream, source.size // rows)
    if not data.has_padding and (left := source.size % rows):
        # These rows need not divide among the processes, so each reads them all.
        everywhere = NamedSharding(engine.mesh, PartitionSpec())
        yield jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, everywhere, leaf.__getitem__),
            source.read(np.arange(source.size - left, source.size)),
        )


def _read_together(stream: Iterator[PyTree], stop: StopRequest) -> Iterator[PyTree]:
    """Yields a batch only once every process has its own, since the others would wait for ever in a collective."""
    while True:
        with stop.deferring_errors():
            batch = next(stream, None)
        stop.agreed()
        if batch is None:
            return
        yield batch
