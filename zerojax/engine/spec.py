"""`StepSpec`: everything about a training step that is decided before an array exists."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from zerojax.config.schema import (
    BatchConfig,
    CompilerConfig,
    EmaConfig,
    LayersConfig,
    OptimizerConfig,
    PrecisionConfig,
    ReportConfig,
    ZeroConfig,
)
from zerojax.errors import ConfigError, divisors
from zerojax.optim import groups
from zerojax.optim.optimizer import Optimizer
from zerojax.params.adapters import ModelAdapter
from zerojax.params.spec import FROZEN, ParamInfo, ParamSpec, ParamSpecs, UpdateSpec, is_split_by_hand, trained
from zerojax.pipeline.schedules import Schedule
from zerojax.pipeline.stack import LayerStack
from zerojax.sharding.axes import CONTEXT, DATA, EXPERT, TENSOR, Dim, Dims, axis_size
from zerojax.sharding.zero import zero_placements
from zerojax.tracing.paths import LayerPaths


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSpec:
    """The step is a function of this, a `State` and a batch."""

    mesh: Mesh
    adapter: ModelAdapter
    params: ParamSpecs
    optimizer: Optimizer
    stack: LayerStack | None  # if the loss is a `Pipeline`
    schedule: Schedule | None  # with stages or sequence chunks
    compute_dtype: np.dtype
    seed: int
    layer_paths: LayerPaths
    tables: frozenset[str] = frozenset()  # the parameters that the loss was seen to use as embeddings
    optimizer_config: OptimizerConfig
    layers: LayersConfig
    batch: BatchConfig  # with `rows_per_device` resolved
    zero: ZeroConfig
    ema: EmaConfig
    precision: PrecisionConfig
    compiler: CompilerConfig
    report: ReportConfig

    @property
    def trained(self) -> ParamSpecs:
        return self.optimizer.params

    @property
    def dims(self) -> dict[str, Dims]:
        return {path: param.dims for path, param in self.params.items()}

    @functools.cached_property
    def decided_dims(self) -> dict[str, Dims]:
        """The `dims` that are more than a guess."""
        return {path: param.dims for path, param in self.params.items() if param.split_by}

    @functools.cached_property
    def splits_by_trace(self) -> bool:
        """Whether there is a tensor or context axis, of which the model's own code knows nothing."""
        return axis_size(self.mesh, CONTEXT, TENSOR) > 1 and not is_split_by_hand(self.adapter.parameters)

    @property
    def scales_loss(self) -> bool:
        return self.compute_dtype == jnp.float16

    @property
    def offloads(self) -> bool:
        return self.zero.offload_optimizer or self.zero.offload_params

    @property
    def autocast_dtype(self) -> np.dtype | None:
        return self.compute_dtype if self.precision.autocast and self.compute_dtype.itemsize == 2 else None

    def with_tables(self, tables: frozenset[str]) -> "StepSpec":
        """The same step, with Muon leaving these parameters to AdamW unless a rule says otherwise."""
        if not self.optimizer.for_params:
            return dataclasses.replace(self, tables=tables)
        params = dict(self.params)
        for path in (tables ^ self.tables) & params.keys():
            info = self.adapter.parameters[path]
            info = dataclasses.replace(info, form="no matrix") if path in tables else info
            update = groups.update_spec(info, self.optimizer_config)
            if update.group != params[path].update.group:
                params[path] = dataclasses.replace(params[path], update=update)
        groups.check_split_rules(params, {path: param.update for path, param in params.items()}, self.optimizer_config)
        return dataclasses.replace(
            self, tables=tables, params=params, optimizer=self.optimizer.for_params(trained(params))
        )

    def with_splits(self, dims: Mapping[str, Dims]) -> "StepSpec":
        """The same step, with these `dims` in place of the guesses. The parameters that have none are not split."""

        def decided(path: str, param: ParamSpec) -> ParamSpec:
            info = dataclasses.replace(param, dims=dims.get(path, (None,) * len(param.shape)), split_by="trace")
            options: Any = {"frozen_dtype": self.precision.frozen, "compute_dtype": self.compute_dtype}
            return param_spec(info, param.update, self.mesh, self.zero, is_stacked=param.is_stacked, **options)

        params = {path: param if param.split_by else decided(path, param) for path, param in self.params.items()}
        for_params = self.optimizer.for_params or (lambda params: self.optimizer._replace(params=params))
        return dataclasses.replace(self, params=params, optimizer=for_params(trained(params)))

    def trained_since(self, since: Mapping[str, int | tuple[int, ...]]) -> "StepSpec":
        """The same step, for moments that started from zero after so many updates."""
        assert self.optimizer.for_params
        params = {
            path: dataclasses.replace(param, update=dataclasses.replace(param.update, since=since.get(path, 0)))
            for path, param in self.params.items()
        }
        return dataclasses.replace(self, params=params, optimizer=self.optimizer.for_params(trained(params)))


def param_spec(
    info: ParamInfo,
    update: UpdateSpec,
    mesh: Mesh,
    zero: ZeroConfig,
    *,
    is_stacked: bool,
    frozen_dtype: str,
    compute_dtype: np.dtype,
) -> ParamSpec:
    """Completes a parameter's record with its dtype and placements."""
    if info.units and info.units[0] % (parts := axis_size(mesh, TENSOR)):
        (count, key), devices = info.units, parts * axis_size(mesh, DATA, EXPERT)
        sizes = sorted(divisors(math.gcd(count, devices)), key=lambda size: abs(size - parts))
        raise ConfigError(f"mesh.tensor {parts} does not divide {key} {count}; try {' or '.join(map(str, sizes[:2]))}")
    dims = info.dims if math.prod(info.shape) else (None,) * len(info.shape)  # an empty array has nothing to split
    dims = (Dim.LAYERS, *dims[1:]) if is_stacked else dims
    dtype = jnp.dtype(frozen_dtype if update.group == FROZEN and not info.stays_float32 else "float32")
    needs_cast = dtype == jnp.float32 and compute_dtype != jnp.float32 and not info.stays_float32
    placements = zero_placements(info.shape, mesh, zero, dims=dims, needs_cast=needs_cast)
    return ParamSpec(info.paths, info.shape, dims, info.form, dtype, update, placements, split_by=info.split_by)
