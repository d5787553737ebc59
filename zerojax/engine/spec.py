"""`StepSpec`: everything about a training step that is decided before an array exists."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from zerojax.config.schema import BatchConfig, CompilerConfig, NormBackend, PrecisionConfig, ReportConfig, ZeroConfig
from zerojax.optim.optimizer import Optimizer
from zerojax.params.adapters import ModelAdapter
from zerojax.params.spec import FROZEN, ParamInfo, ParamSpec, ParamSpecs, UpdateSpec, trained
from zerojax.pipeline.schedules import Schedule
from zerojax.pipeline.stack import LayerStack
from zerojax.sharding.axes import Dim
from zerojax.sharding.zero import zero_placements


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
    clip_norm: float
    norm_backend: NormBackend
    batch: BatchConfig  # with `rows_per_device` resolved
    zero: ZeroConfig
    precision: PrecisionConfig
    compiler: CompilerConfig
    report: ReportConfig

    @property
    def trained(self) -> ParamSpecs:
        return self.optimizer.params

    @property
    def scales_loss(self) -> bool:
        return self.compute_dtype == jnp.float16

    @property
    def offloads(self) -> bool:
        return self.zero.offload_optimizer or self.zero.offload_params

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
    dims = (Dim.LAYERS, *info.dims[1:]) if is_stacked else info.dims
    dtype = jnp.dtype(frozen_dtype if update.group == FROZEN else "float32")
    needs_cast = dtype == jnp.float32 and compute_dtype != jnp.float32
    placements = zero_placements(info.shape, mesh, zero, dims=dims, needs_cast=needs_cast)
    return ParamSpec(info.paths, info.shape, dims, info.form, dtype, update, placements)
