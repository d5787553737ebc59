"""The exponential moving average of the trained master weights."""

from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State, working_copies
from zerojax.offload.fetch import read_rows
from zerojax.offload.update import over_pieces, write_rows
from zerojax.params.trees import Arrays


def next_average(spec: StepSpec, averages: Arrays, masters: Arrays, applied: jax.Array) -> Arrays:
    """The averages once a step has given these `masters`. They are the old ones unless it was `applied`."""

    def moved(average: jax.Array, master: jax.Array) -> jax.Array:
        assert spec.ema.decay is not None
        return average + (1 - spec.ema.decay) * (master - average)  # in this form, a frozen layer keeps its bits

    def update(path: str) -> jax.Array:
        held = spec.params[path].placements

        def update_piece(start: Any, size: int, average: jax.Array) -> jax.Array:
            old, master = (
                read_rows(average, held.moments, start, size),
                read_rows(masters[path], held.master, start, size),
            )
            return write_rows(average, held.moments, moved(old, master), start)

        if held.moments.host or held.master.host:
            return over_pieces(spec.params[path], update_piece, averages[path], applied)
        return jnp.where(applied, moved(averages[path], held.moments.constrain(masters[path])), averages[path])

    return {path: update(path) for path in averages}


def with_averaged_weights(spec: StepSpec, state: State) -> State:
    """Under `jit`: `state` with the averages in place of the master weights."""

    def as_master(path: str) -> jax.Array:
        held, average = spec.params[path].placements, state.ema[path]
        return average if held.moments == held.master else held.master.constrain(held.moments.fetch(average))

    masters = {path: as_master(path) for path in state.ema}
    return state._replace(params=state.params | masters, working=state.working | working_copies(spec, masters))
