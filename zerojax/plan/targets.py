"""The hardware that a plan can be made for."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

from jax.experimental import topologies

from zerojax.config.schema import MemoryConfig
from zerojax.errors import ConfigError
from zerojax.plan import gpu_compiler
from zerojax.plan.cards import CARDS, Card
from zerojax.runtime.compat import replacing
from zerojax.sharding.memory import gpu_share, step_limit

_GIB = 2**30
# What the compiler may use of a chip's memory, and how many of the number in a slice's name make a chip.
_TPUS = {"v4": (30.75, 2), "v5e": (15.75, 1), "v5p": (95.74, 2), "v6e": (31.25, 1)}
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8", 512: "8x8x8"}
_CUBIC |= {1024: "8x8x16", 2048: "8x16x16", 4096: "16x16x16"}
_WITHOUT_A_TPU = {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v5litepod-4"}
_WITHOUT_A_TPU |= {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}


class Target(NamedTuple):
    name: str
    kind: str
    devices: int
    capacity: int  # bytes that JAX can use on each
    topology: str | None  # None for GPUs
    capability: float = 0.0  # of a GPU

    @property
    def card(self) -> Card | None:
        return CARDS.get(self.kind)

    def within(self, memory: MemoryConfig) -> "Target":
        """The same, with no more capacity than the config allows."""
        return self._replace(capacity=step_limit(memory.limit_gib, self.capacity) or 0) if memory.limit_gib else self

    def missing_compiler(self) -> list[str]:
        """What this machine lacks to compile for the target, each with the way to get it."""
        if self.card:
            return gpu_compiler.missing_pieces()
        return [] if importlib.util.find_spec("libtpu") else ["the TPU compiler: install zerojax's tpu extra, on Linux"]

    def tpu_devices(self) -> list[Any]:
        """Devices that only the compiler knows."""
        options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if self.devices == 1 else {}
        options |= {"chip_config_name": "megacore"} if self.kind == "v4" else {}  # a chip's two cores as one device
        # Unless told, libtpu asks a cloud metadata server where it is. Later processes must not inherit the answers.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        with replacing(os.environ, **{name: os.environ.get(name, value) for name, value in _WITHOUT_A_TPU.items()}):
            return topologies.get_topology_desc(f"{self.kind}:{self.topology}", "tpu", **options).devices


def parse_target(name: str) -> Target:
    """A TPU slice by its Cloud name, such as `v6e-16`, or a GPU and their number, such as `h100-8`."""
    plain = name.lower().replace("v5litepod", "v5e").replace("100-80gb", "100")
    kind, count = found.groups() if (found := re.fullmatch(r"(.+?)[-x]([1-9]\d{0,5})", plain)) else (plain, "1")
    if card := CARDS.get(kind):
        return Target(name, kind, int(count), int(card.memory * gpu_share()), None, card.capability)
    if kind not in _TPUS:
        raise ConfigError(
            f"unknown target '{name}'; give a kind and a size, as in v6e-16 or h100-8, of {', '.join([*_TPUS, *CARDS])}"
        )
    capacity, cores = _TPUS[kind]
    slices = {chips * cores: shape for chips, shape in (_FLAT if cores == 1 else _CUBIC).items()}
    if int(count) not in slices:
        raise ConfigError(f"there is no slice '{name}'; the sizes of {kind} are {', '.join(map(str, slices))}")
    shape = slices[int(count)]
    return Target(name, kind, math.prod(map(int, shape.split("x"))), int(capacity * _GIB), shape)
