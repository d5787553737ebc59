"""What a check finds, and the report of all of them."""

import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from zerojax import __version__

_PACKAGES = r"jax(lib|-.*)?|flax|optax|orbax-checkpoint|libtpu|triton|nvidia-(cudnn|nccl)-cu\d+"


@dataclasses.dataclass(frozen=True)
class Result:
    """What one check has found.

    Attributes:
        detail: why it is wrong or unavailable, or what was compared.
        error: the largest relative error.
        speed: measurements by their names, which include their units.
    """

    status: Literal["right", "wrong", "unavailable"]
    detail: str = ""
    error: float | None = None
    speed: dict[str, float] = dataclasses.field(default_factory=dict)


Checks = dict[str, Callable[[], Result]]
"""By name. Every process runs them all, in order."""


def unavailable(reason: str) -> Callable[[], Result]:
    return lambda: Result("unavailable", reason)


def describe_machine() -> dict[str, Any]:
    """The devices and the versions that a bug report needs."""
    first, packages = jax.devices()[0], importlib.metadata.distributions()
    versions = {x.name: x.version for x in packages if re.fullmatch(_PACKAGES, str(x.name).replace("_", "-"))}
    return {
        "devices": {
            "kind": first.device_kind,
            "count": jax.device_count(),
            "processes": jax.process_count(),
            "runtime": " ".join(first.client.platform_version.split()),
        },
        "versions": {"zerojax": __version__, "python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def as_json(machine: dict[str, Any], results: dict[str, Result], seconds: float) -> dict[str, Any]:
    checks = [{"name": name, **dataclasses.asdict(result)} for name, result in results.items()]
    return {**machine, "checks": checks, "seconds": round(seconds, 1)}


def as_text(machine: dict[str, Any], results: dict[str, Result], seconds: float) -> str:
    """A table that reads well in a terminal, and that Markdown renders."""
    rows = [("check", "status", "error", "speed", "notes")]
    for name, result in results.items():
        error = "" if result.error is None else f"{result.error:.1e}"
        speed = ", ".join(
            f"{float(f'{value:.3g}'):,g} {unit.replace('_', ' ')}" for unit, value in result.speed.items()
        )
        rows.append((name, result.status, error, speed, result.detail.replace("|", "/")))
    widths = [*(max(map(len, column)) for column in [*zip(*rows, strict=True)][:-1]), 5]

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(str.ljust, cells, widths))} |"

    statuses = [result.status for result in results.values()]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("right", "wrong", "unavailable"))
    return "\n".join(
        [
            *(f"- {topic}: {', '.join(f'{k} {v}' for k, v in facts.items())}" for topic, facts in machine.items()),
            "",
            *map(line, [rows[0], ["-" * width for width in widths], *rows[1:]]),
            "",
            f"{counts}, in {seconds:.0f} s",
        ]
    )
