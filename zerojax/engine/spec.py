"""`StepSpec`: everything about a training step that is decided before an array exists."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from zerojax.config.schema import (
    BatchConfig,
    CompilerConfig,
    EmaConfig,
    LayersConfig,
    MemoryConfig,
    OptimizerConfig,
    PrecisionConfig,
    ReportConfig,
    ZeroConfig,
)
from zerojax.optim import groups
from zerojax.optim.optimizer import Optimizer
from zerojax.optim.roles import first_guess
from zerojax.optim.targets import Targets
from zerojax.params import stacks
from zerojax.params.adapters import ModelAdapter
from zerojax.params.additions import Additions
from zerojax.params.first_splits import with_first_splits
from zerojax.params.layer_paths import LayerPaths, group_by_path
from zerojax.params.quantised import Quantised
from zerojax.params.spec import FROZEN, ParamInfo, ParamSpec, ParamSpecs, Roles, UpdateSpec, trained
from zerojax.pipeline.schedules import Schedule
from zerojax.sharding.axes import CONTEXT, TENSOR, Dim, Dims, axis_size
from zerojax.sharding.zero import zero_placements


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSpec:
    """The step is a function of this, a `State` and a batch."""

    mesh: Mesh
    adapter: ModelAdapter
    targets: Targets
    additions: Additions
    quantised: Mapping[str, Quantised]  # by path
    # By path, with the dims that have been decided or guessed so far.
    infos: Mapping[str, ParamInfo] = dataclasses.field(default_factory=dict)
    updates: Mapping[str, UpdateSpec] = dataclasses.field(default_factory=dict)  # by path
    make_optimizer: Callable[[ParamSpecs], Optimizer]
    has_own_optimizer: bool  # which must see the model's own tree, so that no parameters are stacked
    schedule: Schedule | None  # with stages or sequence chunks
    compute_dtype: np.dtype
    seed: int
    remat: str  # `layers.remat`, or else the model's own choice. It is `auto` only if there is a `memory_limit`
    memory_limit: int | None  # the bytes that a step is to take at most on a device
    held: ParamSpecs = dataclasses.field(default_factory=dict)  # parameters in another form, for a part of the step
    roles: Roles | None = None  # from the loss, or from the run that is resumed; until then, the groups are guesses
    optimizer_config: OptimizerConfig
    layers: LayersConfig
    memory: MemoryConfig
    batch: BatchConfig  # with `rows_per_device` resolved
    zero: ZeroConfig
    ema: EmaConfig
    precision: PrecisionConfig
    compiler: CompilerConfig
    report: ReportConfig

    @functools.cached_property
    def parameters(self) -> dict[str, ParamInfo]:
        """The model's own and the added ones, before any config is applied."""
        return self.additions.parameters(self.adapter.parameters)

    @functools.cached_property
    def layer_paths(self) -> LayerPaths:
        return group_by_path({path: info.shape for path, info in self.parameters.items()}, self.layers.path)

    @functools.cached_property
    def by_path(self) -> ParamSpecs:
        """The parameters, each with the placements that it would have by itself."""
        return {path: self._complete(self.infos[path], update) for path, update in self.updates.items()}

    @functools.cached_property
    def params(self) -> ParamSpecs:
        """The parameters as they are stored, by name. A stack takes the place of its members."""
        layer_of = {} if self.has_own_optimizer else self.layer_paths.layer_of
        like = stacks.group_like(self.by_path, layer_of, fewest=max(2, self.stages))
        stored = {name: self._complete(*stacks.stacked(name, members)) for name, members in like.items()}
        in_stacks = {path for stack in stored.values() for path in stack.members}
        return {path: param for path, param in self.by_path.items() if path not in in_stacks} | stored | dict(self.held)

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        return self.make_optimizer(self.trained)

    @functools.cached_property
    def trained(self) -> ParamSpecs:
        return trained(self.params)

    @property
    def size(self) -> int:
        """The number of elements of all the parameters."""
        return sum(math.prod(info.shape) for info in self.infos.values())

    @property
    def stages(self) -> int:
        return self.schedule.stages if self.schedule else 1

    @property
    def splits_tokens(self) -> bool:
        return axis_size(self.mesh, CONTEXT, TENSOR) > 1

    @property
    def has_guessed_splits(self) -> bool:
        return axis_size(self.mesh, TENSOR) > 1 and not all(info.split_by for info in self.infos.values())

    @property
    def has_guessed_groups(self) -> bool:
        return self.roles is None and self.optimizer_config.name == "muon" and not self.has_own_optimizer

    @property
    def scales_loss(self) -> bool:
        return self.compute_dtype == jnp.float16

    @property
    def offloads(self) -> bool:
        return self.zero.offload_optimizer or self.zero.offload_params

    @property
    def autocast_dtype(self) -> np.dtype | None:
        return self.compute_dtype if self.precision.autocast and self.compute_dtype.itemsize == 2 else None

    def with_additions(self, additions: Additions) -> "StepSpec":
        """The same step with these added parameters. Those that are new have guesses for their groups and dims."""
        parameters, config = additions.parameters(self.adapter.parameters), self.optimizer_config
        new = {x: info for x, info in parameters.items() if x not in self.infos or info != self.parameters[x]}
        stacked = {path for path in new if additions.origins.get(path, path) in self.targets.stacked}
        updates = {**self.updates, **groups.update_specs(new, config, first_guess(new), custom=self.has_own_optimizer)}
        new = with_first_splits(new, config, axis_size(self.mesh, TENSOR), stacked, self.zero.min_shard_size)
        new |= {path: dataclasses.replace(new[path], dims=(Dim.LAYERS, *new[path].dims[1:])) for path in stacked}
        infos = {path: new[path] if path in new else self.infos[path] for path in parameters}
        updates = {path: updates[path] for path in parameters}
        return dataclasses.replace(self, additions=additions, infos=infos, updates=updates)

    def with_roles(self, roles: Roles | None) -> "StepSpec":
        """The same step, with Muon on the hidden matrices among these `roles` unless a rule says otherwise."""
        if self.has_own_optimizer:
            return dataclasses.replace(self, roles=roles)
        parameters, config = self.parameters, self.optimizer_config
        updates = groups.update_specs(parameters, config, first_guess(parameters) if roles is None else roles)
        if roles is not None:
            groups.check_split_rules(parameters, updates, config)
        since = {path: update.since for path, update in self.updates.items()}
        return dataclasses.replace(self, roles=roles, updates=updates).trained_since(since)

    def with_dims(self, dims: Mapping[str, Dims]) -> "StepSpec":
        """The same step, with the `dims` that reading the loss has given each parameter, in place of any guesses."""

        def decided(info: ParamInfo, new: Dims) -> ParamInfo:
            new = (Dim.LAYERS, *new[1:]) if Dim.LAYERS in info.dims else new
            return dataclasses.replace(
                info, dims=new, split_by=info.split_by or ("trace" if self.has_guessed_splits else None)
            )

        return dataclasses.replace(self, infos={path: decided(info, dims[path]) for path, info in self.infos.items()})

    def trained_since(self, since: Mapping[str, int | tuple[int, ...]]) -> "StepSpec":
        """The same step, for moments that started from zero after so many updates."""
        updates = {path: dataclasses.replace(x, since=since.get(path, 0)) for path, x in self.updates.items()}
        return dataclasses.replace(self, updates=updates)

    def _complete(self, info: ParamInfo, update: UpdateSpec) -> ParamSpec:
        """Adds a parameter's dtype and placements to its record."""
        dims = info.dims if math.prod(info.shape) else (None,) * len(info.shape)  # an empty array has nothing to split
        logical = dataclasses.replace(info, dims=dims)
        if form := self.quantised.get(info.model_paths[0]):
            dims = form.stored_dims(dims, axis_size(self.mesh, TENSOR))
        shape = form.stored_shape(info.shape) if form else info.shape
        dtype = jnp.dtype("uint8" if form else self._master_dtype(info, update))
        needs_cast = dtype == jnp.float32 and self.compute_dtype != jnp.float32 and not info.stays_float32
        placements = zero_placements(shape, self.mesh, self.zero, dims=dims, needs_cast=needs_cast)
        fields: dict[str, Any] = vars(info) | {"shape": shape, "dims": dims, "quantised": form, "logical": logical}
        return ParamSpec(**fields, dtype=dtype, update=update, placements=placements)

    def _master_dtype(self, info: ParamInfo, update: UpdateSpec) -> Any:
        if update.group != FROZEN or info.stays_float32:
            return "float32"
        if info.is_reference:  # so that the loss gets the very values that it first got of the trained weight
            return self.compute_dtype
        if self.quantised:  # a cast from the other kind of 16 bits would copy the embedding and the head
            return "float16" if self.scales_loss else "bfloat16"
        return self.precision.frozen
