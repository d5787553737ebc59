"""How fast each kind of accelerator computes and communicates. Rates are in GB/s, in one direction."""

import math
from typing import NamedTuple

from zerojax.plan.gpu_compiler import gpus_in_a_host
from zerojax.plan.targets import Target
from zerojax.train.peaks import peak_flops

BANDWIDTH_SHARE = 0.7  # of the peak of any memory or link
_HOP_SECONDS = 2e-6  # for each step of a ring


class Machine(NamedTuple):
    name: str  # as in JAX's `device_kind`
    efficiency: float  # the share of the peak arithmetic that large products sustain
    memory: float
    link: float  # a GPU's to the others in its host, or one of a TPU's to a neighbour
    network: float  # a GPU's share of its host's
    host: float  # to host memory, while all the host's devices use it
    host_memory: float  # GB of it for each device, in a typical machine
    attention: float = 0.8  # the speed of attention's kernel, relative to that of a large product
    float32: float = 0.5  # the same for products in float32
    grouped: float = 0.5  # and for the experts' products, which pad their tiles where there is no kernel for them

    @property
    def flops(self) -> float:
        return self.efficiency * (peak_flops(self.name) or 0)


MACHINES = {
    "t4": Machine("Tesla T4", 0.4, 320, 8, 1.5, 16, 24, float32=0.2),
    "l4": Machine("NVIDIA L4", 0.5, 300, 16, 1.5, 32, 48),
    "a100-40gb": Machine("A100", 0.7, 1555, 300, 25, 16, 85),
    "a100": Machine("A100", 0.7, 2039, 300, 25, 16, 170),
    "h100": Machine("H100", 0.55, 3352, 450, 50, 40, 230, grouped=0.75),
    "h200": Machine("H200", 0.55, 4800, 450, 50, 40, 230, grouped=0.75),
    "b200": Machine("B200", 0.55, 7672, 900, 50, 40, 230),
    # A TPU multiplies float32 arrays in bfloat16. The arrays of a v6e are twice as wide as a head of 128.
    "v4": Machine("TPU v4", 0.85, 1200, 45, 0, 16, 100, 0.6, 1, 0.75),
    "v5e": Machine("TPU v5e", 0.85, 819, 45, 0, 16, 48, 0.6, 1, 0.75),
    "v5p": Machine("TPU v5", 0.85, 2765, 90, 0, 16, 112, 0.6, 1, 0.75),
    "v6e": Machine("TPU v6", 0.7, 1640, 90, 0, 32, 176, 0.5, 1, 0.75),
}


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
