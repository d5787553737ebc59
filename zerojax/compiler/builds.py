"""Compiles a lowered step, and reads how much memory it takes, even from a compiler that refuses it for its size."""

import re
from typing import Any, NamedTuple

import jax

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_TOO_LARGE = re.compile(r"(temporaries \(|Used )([\d.]+)([BKMGT])(?:\)| of \S+ hbm)|Allocation \(size=(\d+)\).*hbm")


class Build(NamedTuple):
    """Sizes are bytes on each device."""

    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled | Exception  # or the refusal of a TPU's compiler
    total: int
    temporaries: int  # among them
    host_temporaries: int = 0  # besides them
    lockstep: bool = False

    @property
    def text(self) -> str:
        return "" if isinstance(self.compiled, Exception) else self.compiled.as_text() or ""


def build(lowered: jax.stages.Lowered, state_bytes: int, options: dict[str, Any] | None = None) -> Build:
    try:
        compiled = lowered.compile(options or None)
    except jax.errors.JaxRuntimeError as error:
        if not (found := _TOO_LARGE.search(str(error))):
            raise
        # It says what the temporaries would need, or all of the program.
        size = int(found[4] or float(found[2]) * _UNITS[found[3]])
        temporaries = max(0, size - state_bytes) if found[1] == "Used " else size
        return Build(lowered, error, state_bytes + temporaries, temporaries)
    m: Any = compiled.memory_analysis()
    total = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes
    return Build(lowered, compiled, total, m.temp_size_in_bytes, m.host_temp_size_in_bytes)
