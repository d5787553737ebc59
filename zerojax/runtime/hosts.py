"""Agreement among the processes of a run.

It goes through `jax.distributed`'s service and not the devices, so any thread may use it while a step
runs, and every wait has a time limit. With one process it is all local.
"""

import collections
import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
from jax.sharding import Mesh

from zerojax import errors
from zerojax.runtime.compat import coordination_client

T = TypeVar("T")

PATIENCE = 86400  # seconds that a host may take to download, tokenise or export; a dead one is noticed sooner

_exchanges: collections.Counter[str] = collections.Counter()  # so far, by topic


@dataclasses.dataclass(frozen=True)
class Hosts:
    processes: tuple[int, ...]
    seconds: float = PATIENCE  # that each waits for the others, unless a call gives a limit

    @classmethod
    def of(cls, mesh: Mesh | None = None, *, seconds: float = PATIENCE) -> Self:
        """The processes that have devices in `mesh`; by default all."""
        devices = jax.devices() if mesh is None else mesh.devices.flat
        return cls(tuple(sorted({device.process_index for device in devices})), seconds)

    @property
    def is_leader(self) -> bool:
        return jax.process_index() == self.processes[0]

    def exchange(self, topic: str, value: Any, seconds: float | None = None) -> dict[int, Any]:
        """Each process's JSON `value`, leaving out Nones. `topic` says what they do, as in "save step 4".

        Raises:
            PeerError: if some process does not make the same call within `seconds`.
        """
        if len(self.processes) == 1:
            return {} if value is None else {self.processes[0]: value}
        seconds = self.seconds if seconds is None else seconds
        client, name = coordination_client(), f"zerojax/{hash(self.processes)}/{topic}"
        _exchanges[name] += 1
        folder = f"{name}/{_exchanges[name]}"
        try:
            if value is not None:
                client.key_value_set(f"{folder}/{jax.process_index()}", json.dumps(value))
            client.wait_at_barrier(name, int(seconds * 1000), list(self.processes))
            entries = client.key_value_dir_get(folder)
        except jax.errors.JaxRuntimeError as error:
            raise errors.PeerError(
                f"process {jax.process_index()} waited up to {seconds:g} s for the other processes to {topic}, and "
                f"one did not: it has died, hangs, or does not make the same calls ({str(error).splitlines()[0]})"
            ) from None
        return dict(sorted((int(key.rsplit("/", 1)[1]), json.loads(text)) for key, text in entries))

    def all_succeed(self, topic: str, function: Callable[[], T], seconds: float | None = None) -> T:
        """`function()`, once it has returned on every process. If it raised on any, this raises on all."""
        try:
            result = function()
        except Exception as error:
            public = (each.__name__ for each in type(error).__mro__ if each.__module__ == errors.__name__)
            kind = next(public, "PeerError")
            self.exchange(topic, [kind, str(error)], seconds)
            raise
        for process, (kind, message) in self.exchange(topic, None, seconds).items():
            raise getattr(errors, kind)(f"on process {process}: {message}")
        return result

    def from_leader(self, topic: str, function: Callable[[], T], seconds: float | None = None) -> T:
        """The JSON result of `function()`, which only the first process runs, on all of them."""
        result = self.all_succeed(topic, lambda: function() if self.is_leader else None, seconds)
        return self.exchange(topic, [result] if self.is_leader else None, seconds)[self.processes[0]][0]
