"""Puts the weights of the layers that stages share out into stacks, of which each stage holds its own layers.

All stages run one program, so they all have the same stacks, with as many places as the stage that needs most. A layer
has a place only in the stacks for which it has a weight. Unlike layers, such as an encoder's and a decoder's, share a
stack wherever their weights have the same shape, so that few places stay empty.
"""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from zerojax.backends.cut import StageCut
from zerojax.backends.weights import like_a_parameter
from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Value, sliced_from
from zerojax.params.trees import Arrays
from zerojax.pipeline.assignment import LayerAssignment
from zerojax.sharding.axes import PIPELINE, ZERO_AXES, axis_size
from zerojax.sharding.placement import Placement
from zerojax.sharding.zero import ZeroPlacements, zero_placements

Stack = dict[int, Value]
"""One weight of each of some layers, by the layer's index."""


class StageStacks:
    """The stacks for one assignment of layers to stages.

    Attributes:
        stacks: by name. One that is a whole parameter, and is stored where the stages need it, has that one's name.
        sent: the names of the others, which are built and sent to the stages in each step.
        places: where each layer lies in its stage's part of a stack, unless the assignment says that.
    """

    def __init__(self, cut: StageCut, spec: StepSpec, assignment: LayerAssignment) -> None:
        self._spec, self._stage_of = spec, assignment.stage_of
        self.stacks: dict[str, Stack] = {}
        self.sent: list[str] = []
        for stack in _like_weights(cut, spec):
            name = _stored_as(stack, assignment)
            if name is None or name in self.stacks:
                name = self._sent_stack_for(stack)
            self.stacks[name] = dict(sorted((self.stacks.get(name, {}) | stack).items()))
        self.places = {
            name: self._places(stack)
            for name, stack in self.stacks.items()
            if name in self.sent or len(stack) < assignment.layers
        }

    @property
    def whole(self) -> set[str]:
        """The names of those that are parameters with a weight of every layer, which can be in running order."""
        return self.stacks.keys() - self.places.keys()

    def first(self, name: str) -> Value:
        return next(iter(self.stacks[name].values()))

    def origins(self, name: str) -> list[Value]:
        """The values that a stack is made of. A larger stack stands for its slices."""
        return list(dict.fromkeys(_origin(value)[0] for value in self.stacks[name].values()))

    def placements(self, name: str) -> ZeroPlacements:
        """Those of a stack during the step, with its first dim over the stages."""
        spread = self._spread(name) if name in self.sent else self._spec.params[name].placements
        return spread.map(lambda each: each.without(PIPELINE).stacked(each.shape, PIPELINE))

    def build(self, names: list[str], arrays: Mapping[Value, jax.Array], *, as_gradients: bool = False) -> Arrays:
        """These stacks, from the `arrays` of their origins.

        A stack is put together with each layer spread over all the stages, so that no layer is whole on the way. One
        all-to-all then takes it to the stages.
        """
        built = {}
        for name in names:
            placements, like = self._spread(name), self.first(name)
            spread, pieces = placements.accumulator if as_gradients else placements.resident, []
            dtype = self._spec.precision.accumulate if as_gradients else like.dtype
            for _, group in itertools.groupby(enumerate(self._laid_out(name)), key=_piece):
                values = [value for _, value in group]
                if values[0] is None:
                    pieces.append(jnp.zeros((len(values), *like.shape), dtype))
                    continue
                origin, start = _origin(values[0])
                array = jnp.asarray(arrays[origin], dtype)
                if start is None:
                    pieces.append(array[None])
                else:
                    pieces.append(spread.stacked(origin.shape).constrain(array)[start : start + len(values)])
            built[name] = spread.constrain(jnp.concatenate(pieces))
        return built

    def to_origins(self, grads: Arrays) -> dict[Value, jax.Array]:
        """The gradients of the origins, from those of the stacks that were sent."""
        names, dtype = [name for name in self.sent if name in grads], self._spec.precision.accumulate
        origins = list(dict.fromkeys(origin for name in names for origin in self.origins(name)))

        def build(arrays: list[jax.Array]) -> Arrays:
            return self.build(names, dict(zip(origins, arrays, strict=True)), as_gradients=True)

        _, pull_back = jax.vjp(build, [jnp.zeros(origin.shape, dtype) for origin in origins])
        return {
            origin: self._spec.params[origin.param].placements.accumulator.constrain(grad) if origin.param else grad
            for origin, grad in zip(origins, *pull_back({name: grads[name] for name in names}), strict=True)
        }

    def _sent_stack_for(self, weights: Stack) -> str:
        """The name of a stack in which their layers have no place yet. One that is trained as they are comes first."""
        like = next(iter(weights.values()))
        fitting = [
            name
            for name in self.sent
            if _type(self.first(name), self._spec) == _type(like, self._spec)
            and self.stacks[name].keys().isdisjoint(weights)
        ]
        if not fitting:
            self.sent.append(f"layer weight {len(self.stacks)}")
            return self.sent[-1]
        return max(fitting, key=lambda x: has_gradient(self.first(x), self._spec) == has_gradient(like, self._spec))

    def _places(self, stack: Stack) -> np.ndarray:
        """A layer without a weight in the stack gets the first place, and ignores what lies there."""
        places, taken = np.zeros(len(self._stage_of), np.int32), collections.Counter[int]()
        for layer in stack:
            places[layer] = taken[self._stage_of[layer]]
            taken[self._stage_of[layer]] += 1
        return places

    def _laid_out(self, name: str) -> list[Value | None]:
        """The places of all the stages in turn."""
        size = int(self.places[name].max()) + 1
        at = {self._stage_of[i] * size + self.places[name][i]: value for i, value in self.stacks[name].items()}
        return [at.get(place) for place in range(self._spec.stages * size)]

    def _spread(self, name: str) -> ZeroPlacements:
        """The placements of a stack of which every stage has a part of each layer."""
        spec, like = self._spec, self.first(name)
        param, shape = like_a_parameter(like, spec.params), (len(self._laid_out(name)), *like.shape)
        of_layer = param.placements if param else zero_placements(like.shape, spec.mesh, spec.zero)
        is_large = like.size >= max(spec.zero.min_shard_size, 2)
        return of_layer.map(lambda each: _over_stages(each.stacked(shape)) if is_large else each.stacked(shape))


def has_gradient(weight: Value, spec: StepSpec) -> bool:
    return not spec.trained.keys().isdisjoint(weight.sources)


def share_that_stays(cut: StageCut, spec: StepSpec, assignment: LayerAssignment) -> float:
    """The share of the layers' weights that are stored where `assignment` needs them."""
    sizes = [(sum(x.size for x in each.values()), _stored_as(each, assignment)) for each in _like_weights(cut, spec)]
    return sum(size for size, name in sizes if name) / max(sum(size for size, _ in sizes), 1)


def layers_of_largest_stack(cut: StageCut, spec: StepSpec) -> list[int]:
    return list(max(_like_weights(cut, spec), key=lambda stack: sum(weight.size for weight in stack.values())))


def _like_weights(cut: StageCut, spec: StepSpec) -> list[Stack]:
    """Those that are slices of one stack, or whose paths differ only in their numbers."""
    found: dict[Hashable, Stack] = collections.defaultdict(dict)
    for index, layer in enumerate(cut.layers):
        seen = collections.Counter[Hashable]()
        for weight in sorted(cut.weights[layer], key=lambda weight: (str(weight), _pattern(weight))):
            origin, start = _origin(weight)
            kind = _type(weight, spec), _pattern(weight) if start is None else origin
            seen[kind] += 1
            found[kind, seen[kind]][index] = weight
    return list(found.values())


def _stored_as(stack: Stack, assignment: LayerAssignment) -> str | None:
    """The parameter that is the whole of `stack`, if its layers are stored on the stages that need them."""
    whole = sliced_from(list(stack.values()))
    if whole and whole[0].shape[0] == len(stack) and assignment.suits_storage(list(stack)):
        return whole[0].param
    return None


def _pattern(weight: Value) -> str:
    return re.sub(r"\d+", "", min(weight.sources))


def _type(weight: Value, spec: StepSpec) -> Hashable:
    """Equal for weights that one stack can hold."""
    param = like_a_parameter(weight, spec.params)
    return str(weight), param.last_dims(weight.ndim) if param else (None,) * weight.ndim


def _origin(weight: Value) -> tuple[Value, int | None]:
    return sliced_from([weight]) or (weight, None)


def _piece(placed: tuple[int, Value | None]) -> Hashable:
    """Equal for neighbouring places that are empty, or that hold consecutive slices of one stack."""
    place, weight = placed
    if weight is None:
        return None
    origin, start = _origin(weight)
    return origin, place - (start or 0)


def _over_stages(stack: Placement) -> Placement:
    """Shards a dim of the layers over the stages, unless one is. ZeRO's dim is best, since no other axis then moves."""
    if stack.splits(PIPELINE):
        return stack
    mesh, axes = stack.sharding.mesh, stack.axes

    def merit(dim: int) -> tuple[bool, bool, bool, int]:
        divides = (
            stack.shape[dim] % (math.prod(mesh.shape[axis] for axis in axes[dim]) * axis_size(mesh, PIPELINE)) == 0
        )
        return divides, not set(axes[dim]).isdisjoint(ZERO_AXES), not axes[dim], stack.shape[dim]

    axes[max(range(1, len(axes)), key=merit)] += (PIPELINE,)
    return Placement(stack.shape, stack.sharding.update(spec=PartitionSpec(*(own or None for own in axes))))
