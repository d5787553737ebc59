"""The record of one parameter: what its model says of it, how it is updated, and where its copies live."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.params.quantised import Quantised
from zerojax.sharding.axes import MESH_AXES, TENSOR, Dim, Dims
from zerojax.sharding.experts import is_routing
from zerojax.sharding.zero import ZeroPlacements

FROZEN = "frozen"
EMPTY = "empty"  # a parameter with no elements
CUSTOM = "custom"  # updated by the user's own Optax transformation
BALANCE = "balance"  # a routing bias, which is moved by the sign of its experts' excess load
REFERENCE_SUFFIX = "/reference"


class Matrix(NamedTuple):
    """The dims of a parameter that form a matrix's input and output. The other dims are a stack of matrices."""

    in_dims: tuple[int, ...]
    out_dims: tuple[int, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return self.in_dims + self.out_dims

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return math.prod(shape[dim] for dim in self.in_dims), math.prod(shape[dim] for dim in self.out_dims)


MatrixForm = Matrix | Literal["no matrix", "unknown"]


class Role(NamedTuple):
    """What a parameter is to the loss. Unless a rule says otherwise, Muon trains the hidden matrices."""

    matrix: Matrix | None = None  # None for a table, and if no product shows one
    is_hidden: bool = False  # and so no output head


Roles = Mapping[str, Role]
"""By path. A parameter that forms no matrix may be left out."""


def split_dim(dims: Dims) -> int | None:
    """The dim that the tensor axis splits."""
    return next((index for index, dim in enumerate(dims) if TENSOR in MESH_AXES[dim]), None)


def split_dims(ndim: int, dim: int | None, meaning: Dim = Dim.HIDDEN) -> Dims:
    """The dims of an array that the tensor axis splits along `dim`, or not at all."""
    return tuple(meaning if index == dim else None for index in range(ndim))


@dataclasses.dataclass(frozen=True)
class ParamInfo:
    """What the model says of a parameter, before any config is applied."""

    paths: tuple[str, ...]  # several if NNX modules share it; the first is its name
    shape: tuple[int, ...]
    dims: Dims
    form: MatrixForm  # how the layer that owns it multiplies by it
    # What decided whether and how the tensor axis splits it. With None, its `dims` are only a guess.
    split_by: Literal["experts", "annotation", "rule", "trace"] | None = dataclasses.field(default=None, kw_only=True)
    members: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)  # the paths of its layers, if it is a stack
    is_frozen: bool = dataclasses.field(default=False, kw_only=True)  # by the model, whatever the rules say
    is_usual_target: bool = dataclasses.field(default=True, kw_only=True)  # whether LoRA may choose it unasked
    is_reference: bool = dataclasses.field(default=False, kw_only=True)  # a frozen copy of another's first value

    @property
    def name(self) -> str:
        return self.paths[0]

    @property
    def model_paths(self) -> tuple[str, ...]:
        """The path of each of the model's parameters that it holds."""
        return self.members or (self.name,)

    @property
    def stays_float32(self) -> bool:
        """Whether the loss gets it in float32, whatever the compute dtype. That is so for a router's parameters."""
        return self.split_by == "experts" and is_routing(self.name.removesuffix(REFERENCE_SUFFIX))

    def last_dims(self, count: int) -> Dims:
        return self.dims[max(0, len(self.dims) - count) :]


@dataclasses.dataclass(frozen=True)
class UpdateSpec:
    """How the optimizer updates one parameter.

    A tuple has one value for each index of the first dim, which is usually a layer. Those values may be tuples in turn,
    for the experts along the next dim.
    """

    shape: tuple[int, ...]
    group: str
    lr: float = 0.0  # the group's peak rate; 1 in the custom group, which has its own
    lr_scale: float | tuple[Any, ...] = 1.0
    weight_decay: float = 0.0
    matrix: Matrix | None = None
    since: int | tuple[Any, ...] = 0  # how many updates the run had applied when the moments started from zero
    shares: int | tuple[int, ...] = 1  # of the matrix's outputs, which Muon takes apart; or a count of equal ones

    @property
    def trainable(self) -> bool:
        return self.group not in (FROZEN, EMPTY)

    @property
    def widths(self) -> tuple[int, ...]:
        """How many of the matrix's outputs each of the `shares` has."""
        assert self.matrix
        shares = self.shares if isinstance(self.shares, tuple) else (1,) * self.shares
        outputs, total = self.matrix.sizes(self.shape)[1], sum(shares)
        return tuple(outputs * share // total for share in shares)

    @property
    def is_per_layer(self) -> bool:
        """Whether each layer of the stack has a rate of its own."""
        return isinstance(self.lr_scale, tuple)

    @property
    def scales(self) -> np.ndarray:
        """`lr_scale`, shaped to broadcast against the parameter."""
        return self._by_layer(np.asarray(self.lr_scale, np.float32))

    @property
    def trained_layers(self) -> slice:
        """The shortest slice of the first dim that holds every layer that is trained."""
        trained = np.nonzero(np.atleast_1d(self.scales))[0]
        return slice(int(trained[0]), int(trained[-1]) + 1) if self.is_per_layer else slice(0, None)

    def count(self, applied: jax.Array) -> jax.Array:
        """How many of the run's `applied` updates the moments have seen, shaped to broadcast against the parameter."""
        return applied - self._by_layer(jnp.asarray(self.since))

    def decayed(self, direction: jax.Array, weight: jax.Array) -> jax.Array:
        return direction + self.weight_decay * weight if self.weight_decay else direction

    def where_trained(self, trained: jax.Array, frozen: jax.Array | float) -> jax.Array:
        """The values of `trained`, except for those of `frozen` in the frozen layers of a stack."""
        return trained if self.scales.all() else jnp.where(self.scales != 0, trained, frozen)

    def _by_layer(self, values: Any) -> Any:
        return values.reshape(*values.shape, *[1] * (len(self.shape) - values.ndim)) if values.ndim else values


@dataclasses.dataclass(frozen=True)
class ParamSpec(ParamInfo):
    """Everything about a parameter but its values. If it is `quantised`, its shape and dims are those of its bytes."""

    dtype: np.dtype  # of the master weights
    update: UpdateSpec
    placements: ZeroPlacements
    quantised: Quantised | None
    logical: ParamInfo  # with the shape and the dims that the loss sees

    @property
    def is_stacked(self) -> bool:
        """Whether its first dim is layers."""
        return self.dims[:1] == (Dim.LAYERS,)

    def cast(self, master: jax.Array, dtype: np.dtype) -> jax.Array:
        """The `master` weights in `dtype`. They are cast on their shards, so what is gathered is the narrow copy."""
        placement = self.placements.master
        return placement.constrain(placement.fetch(master).astype(self.dtype_in_step(dtype)))

    @property
    def stored_as(self) -> np.dtype | Quantised:
        return self.quantised or self.dtype

    def dtype_in_step(self, compute_dtype: np.dtype) -> np.dtype:
        """That in which it is gathered."""
        return self.dtype if self.quantised or self.stays_float32 else compute_dtype


ParamSpecs = Mapping[str, ParamSpec]
"""By path."""


def as_tuples(values: np.ndarray) -> Any:
    """An array in the form that `UpdateSpec` holds."""
    return tuple(map(as_tuples, values)) if values.ndim else values.item()


def trained(params: ParamSpecs) -> dict[str, ParamSpec]:
    return {path: param for path, param in params.items() if param.update.trainable}
