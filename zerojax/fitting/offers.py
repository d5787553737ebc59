"""What spare memory can buy for a step, with estimates of the bytes on a device and of the time saved."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from zerojax.backends.remat import Kind, Remat, is_costly, kind_of, remat_policy
from zerojax.backends.scan import group_into_scans
from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Graph, Layer, Value
from zerojax.graph.residuals import Linearized
from zerojax.params.held import count_copies, held_form
from zerojax.params.spec import ParamSpec
from zerojax.passes.copies import can_have_copies
from zerojax.pipeline.assignment import LayerAssignment
from zerojax.runtime.machines import gpus_in_a_host, machine_like
from zerojax.sharding.axes import CONTEXT, EXPERT, REPLICA, TENSOR, ZERO_AXES, Dim, axis_size
from zerojax.sharding.mesh import platform_of, row_shards

_EXPOSED = 0.5  # the share of a collective's time that a step is taken to lose, though products run beside it
_MOST_UNROLLED = 40  # layers, since straight code takes longer to compile


class Offer(NamedTuple):
    """The kinds of offer are `keep`, `keep all`, `unroll`, `hold` and `unreduced`."""

    kind: str
    subject: Any  # a `Kind` of results, or the names of some parameters
    nbytes: float
    seconds: float
    by_layer: tuple[float, ...] = ()  # its bytes in each layer of the last scan, if a part of those can have it


class Offers(NamedTuple):
    all: list[Offer]  # those that save most time for each byte come first, and of equals, the smaller
    least_temporaries: float  # the bytes beside the state if nothing is bought. The first compilation corrects this
    can_offload: bool


def find_offers(graph: Graph, spec: StepSpec, microbatches: int, assignment: LayerAssignment | None) -> Offers:
    """For a `graph` that has been through the passes. An `assignment` is that of layers which stay on their stages."""
    step = _Step(graph, spec, microbatches, assignment)
    found = [offer for offer in (*step.for_layers(), *step.for_parameters()) if offer.seconds > 0]
    found.sort(key=lambda offer: (-float(f"{offer.seconds / max(offer.nbytes, 1):.3g}"), offer.nbytes))
    return Offers(found, step.least_temporaries(), bool(step.layers) and not spec.layers.offload)


class _Step:
    """Makes the estimates. Sizes are bytes on a device, and times are for the whole step."""

    def __init__(self, graph: Graph, spec: StepSpec, microbatches: int, assignment: LayerAssignment | None) -> None:
        self._graph, self._spec = graph, spec
        self._units = microbatches * (spec.schedule.chunks if spec.schedule else 1)
        self._machine = machine_like(spec.mesh.devices.flat[0].device_kind)
        self._shards = row_shards(spec.mesh) * axis_size(spec.mesh, CONTEXT, TENSOR)
        self._varying = {graph.inputs.params[name] for name in spec.trained}
        for op in graph.ops:
            if op.name != "stop_gradient" and not self._varying.isdisjoint(op.inputs):
                self._varying.update(op.outputs)
        self.layers = [x for x in graph.layers if x.remat and not self._varying.isdisjoint(x.inputs)]
        # A stage keeps its own layers' residuals, for each unit that is in flight.
        self._in_flight = 1.0
        if schedule := spec.schedule:
            count, runs = max(len(self.layers), 1), schedule.stages * schedule.virtual_stages
            longest = int(assignment.counts.max()) if assignment else math.ceil(count / runs)
            self._in_flight = schedule.slots(1)[0] * longest / count
        self._layers_travel = bool(schedule and schedule.virtual_stages > 1 and not assignment)
        self._is_accumulated = self._units > 1 or bool(spec.schedule)
        # Weights are cast a layer at a time, unless the layers keep everything or run more than once.
        narrowed = (x.placements for x in spec.params.values() if x.dtype != x.dtype_in_step(spec.compute_dtype))
        cast = (each for each in narrowed if not each.working)
        self._casts = sum(each.master.bytes_per_device(spec.compute_dtype) for each in cast if not each.master.host)
        self._kinds: dict[Graph, set[Kind]] = collections.defaultdict(set)
        self._measured: dict[Any, float] = {}

    def least_temporaries(self) -> float:
        spec, narrow = self._spec, self._spec.compute_dtype
        dtypes = [narrow] * (not spec.schedule) + [spec.precision.accumulate] * self._is_accumulated
        gradients = sum(
            x.placements.accumulator.bytes_per_device(dtype) for x in spec.trained.values() for dtype in dtypes
        )
        split = axis_size(spec.mesh, TENSOR, EXPERT)
        running = max(
            (2 * self._kept(x, "none") + 3 * sum(w.nbytes for w in x.weights) / split for x in self.layers),
            default=0,
        )
        outer = (x for op in self._graph.ops if not isinstance(op, Layer) and is_costly(op.name) for x in op.outputs)
        outside = 2 * sum(x.nbytes for x in outer if x.uses_batch) / self._shards
        inputs = (x for layer in self.layers for x in layer.inputs if x.uses_batch and x.uses_weights)
        waiting = 0 if spec.layers.offload else self._in_flight * sum(x.nbytes for x in inputs) / self._shards
        return gradients + self._casts * self._is_accumulated + waiting + max(running, outside)

    def for_layers(self) -> Iterator[Offer]:
        spec, runs = self._spec, self._units / self._spec.stages
        last_scan = [] if spec.schedule else [[], *group_into_scans(self._graph.layers, spec.params)][-1]

        def to_keep(kind: str, subject: Kind | None, sizes: dict[Layer, float], seconds_a_byte: float) -> Offer:
            total, by_layer = sum(sizes.values()), tuple(sizes.get(layer, 0) for layer in last_scan)
            return Offer(kind, subject, self._in_flight * total, runs * total * seconds_a_byte, by_layer)

        rest = {layer: self._kept(layer, "none") for layer in self.layers}
        everything = sum(rest.values())
        for kind in sorted(set().union(*self._kinds.values())):
            sizes = {x: self._kept(x, frozenset([kind])) - self._kept(x, "full") for x in self.layers}
            yield to_keep("keep", kind, sizes, kind.flops_per_byte / self._machine.flops)
            rest = {layer: max(size - sizes[layer], 1) for layer, size in rest.items()}
        if spec.zero.offload_params:  # the backward pass would keep every layer that was read from the host
            return
        casts = self._casts * (not self._is_accumulated) / max(len(rest), 1)
        # The rest takes no products to compute, so it comes after all that does.
        yield to_keep("keep all", None, {x: size + casts for x, size in rest.items()}, self._seconds_to_move(0.1))
        is_scanned = len(self.layers) > len({layer.body for layer in self.layers}) and not spec.schedule
        may_unroll = platform_of(spec.mesh) == "gpu" and len(self.layers) <= _MOST_UNROLLED and not spec.layers.offload
        if is_scanned and may_unroll:
            # In straight code XLA also keeps the gathered weights, unless they are held anyway. It needs no room for
            # the layers' gradients until their residuals are gone.
            names = frozenset(self._in_layers)
            summed = (spec.trained[name].placements.accumulator for name in names & spec.trained.keys())
            freed = sum(each.bytes_per_device(spec.compute_dtype) for each in summed)
            nbytes = self._bytes_to_hold(names) * (self._units == 1) - freed
            yield Offer("unroll", names, nbytes, runs * self._seconds_to_move(4 * everything))

    def for_parameters(self) -> Iterator[Offer]:
        spec = self._spec
        if self._units == 1 or spec.zero.offload_params or self._layers_travel:
            return
        copyable = can_have_copies(self._graph, spec)
        experts = {name for name in self._in_layers if Dim.EXPERTS in spec.params[name].dims}
        outer = set() if spec.schedule else copyable - self._in_layers
        for names, gathers in (self._in_layers - experts, 2), (experts, 2), (outer, 1):
            size, seconds_a_byte = self._bytes_to_hold(names), _EXPOSED / self._link_rate(names is experts)
            yield Offer("hold", frozenset(names), size, (gathers * self._units - 1) * size * seconds_a_byte)
            params = [
                x for name in names & copyable if (x := spec.params[name]).update.trainable and count_copies(x) > 1
            ]
            whole = sum(_on_a_device(x, gathered=True) for x in params)
            added = whole - sum(x.placements.accumulator.bytes_per_device("int8") for x in params)
            wide, narrow = jnp.dtype(spec.precision.accumulate).itemsize, spec.compute_dtype.itemsize
            seconds = (self._units - 1) * whole * narrow * seconds_a_byte
            if spec.schedule:  # where adding to a whole gradient takes kernels of its own
                seconds -= self._units * self._seconds_to_move(whole * (narrow + 2 * wide))
            nbytes = added * (wide + narrow * (not spec.schedule))
            yield Offer("unreduced", frozenset(x.name for x in params), nbytes, seconds)

    @functools.cached_property
    def _in_layers(self) -> set[str]:
        read = {name for layer in self._graph.layers for weight in layer.weights for name in weight.sources}
        return read - set(self._graph.outputs.params)

    def _bytes_to_hold(self, names: Iterable[str]) -> float:
        params, dtype = [self._spec.params[name] for name in names], self._spec.compute_dtype
        added = ((x, _on_a_device(x, gathered=True) - _on_a_device(x, gathered=False)) for x in params)
        return sum(size * x.dtype_in_step(dtype).itemsize for x, size in added)

    def _kept(self, layer: Layer, remat: Remat) -> float:
        """The bytes of a layer's residuals on a device, without its inputs."""
        is_varying = tuple(x in self._varying and x.is_float for x in layer.inputs)
        if (key := (layer.body, is_varying, remat)) not in self._measured:
            policy = remat_policy(remat)

            def noting(*arguments: Any, **params: Any) -> Any:
                self._kinds[layer.body].update(filter(None, [kind_of(*arguments, **params)]))
                return policy(*arguments, **params)

            def run(varying: dict[int, Any], fixed: dict[int, Any]) -> tuple[Any, None]:
                return layer.body.run([array for _, array in sorted((varying | fixed).items())]), None

            inputs: list[tuple[int, Value]] = list(enumerate(layer.body.inputs))
            parts = ({i: x for i, x in inputs if is_varying[i] == wanted} for wanted in (True, False))
            self._measured[key] = sum(x.nbytes for x in Linearized(run, noting, *parts).residuals) / self._shards
        return self._measured[key]

    def _seconds_to_move(self, nbytes: float) -> float:
        return nbytes / (self._machine.memory * 1e9)

    def _link_rate(self, is_for_experts: bool) -> float:
        """The bytes a second at which the devices that share a weight exchange it."""
        mesh, machine = self._spec.mesh, self._machine
        axes = {REPLICA, *ZERO_AXES} - ({EXPERT} if is_for_experts else set())
        group = np.arange(mesh.size).reshape(mesh.axis_sizes)[
            tuple(slice(None if x in axes else 1) for x in mesh.axis_names)
        ]
        in_a_host = np.sum(group < gpus_in_a_host(mesh.size))
        spans_hosts = machine.network and in_a_host < group.size
        return 1e9 * (min(machine.link, in_a_host * machine.network) if spans_hosts else machine.link)


def _on_a_device(param: ParamSpec, *, gathered: bool) -> int:
    """Its elements."""
    return (held_form(param, False) if gathered else param).placements.resident.bytes_per_device("int8")
