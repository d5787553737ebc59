"""How long a group of a target's devices takes to communicate."""

import math
from typing import NamedTuple

from zerojax.plan.targets import Target
from zerojax.runtime.machines import MACHINES, gpus_in_a_host

BANDWIDTH_SHARE = 0.7  # of the peak of any memory or link
_HOP_SECONDS = 2e-6  # for each step of a ring


class Group(NamedTuple):
    """Devices of a target that communicate: `size` of them, each `stride` after the one before."""

    target: Target
    size: int
    stride: int = 1

    def gather(self, size: float, calls: float = 0) -> float:
        """The seconds to all-gather, or reduce-scatter, `size` bytes in all over so many `calls`."""
        machine = MACHINES[self.target.kind]
        # The rings of a group leave a host through the network cards of all its members there.
        rate = min(self._link, self._in_a_host * machine.network) if self._spans_hosts else self._link
        latency = calls * min(self.size - 1, 32) * _HOP_SECONDS
        return transfer_seconds(size * (self.size - 1) / self.size, rate) + latency

    def all_to_all(self, size: float, calls: float = 0) -> float:
        """The seconds in which each device deals out `size` bytes."""
        if not self.target.card:  # on a torus, a byte crosses a quarter of each axis on average
            return self.gather(size * max(1, self.size ** (1 / self._axes) / 4), calls)
        leaving = transfer_seconds(size * (1 - self._in_a_host / self.size), MACHINES[self.target.kind].network)
        return max(leaving, self._replace(size=self._in_a_host, stride=1).gather(size, calls))

    def shift(self, size: float) -> float:
        """The seconds in which each device sends `size` bytes to the next."""
        machine = MACHINES[self.target.kind]
        return transfer_seconds(size, machine.network if self._spans_hosts else machine.link) if self.size > 1 else 0

    @property
    def _in_a_host(self) -> int:
        return max(1, min(self.size, gpus_in_a_host(self.target.devices) // self.stride))

    @property
    def _spans_hosts(self) -> bool:
        return bool(self.target.card) and self._in_a_host < self.size

    @property
    def _axes(self) -> int:
        """How many of a TPU slice's axes the group extends along."""
        sides = sorted(map(int, str(self.target.topology).split("x")), reverse=True)
        return 1 + sum(math.prod(sides[:count]) < self.size for count in range(1, len(sides)))

    @property
    def _link(self) -> float:
        link = MACHINES[self.target.kind].link
        if self.target.card:
            return link
        is_a_torus = self.target.devices >= (64 if self.target.kind in ("v4", "v5p") else 128)
        return link * self._axes * (2 if is_a_torus else 1)


def transfer_seconds(size: float, rate: float) -> float:
    return size / (BANDWIDTH_SHARE * rate * 1e9)
