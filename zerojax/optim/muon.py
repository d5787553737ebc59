"""Muon: momentum, orthogonalised."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from zerojax.config.schema import MuonConfig
from zerojax.errors import ConfigError
from zerojax.kernels.gpus import compute_capability
from zerojax.kernels.symmetric import SymmetricProduct, by_kernel, in_blocks
from zerojax.optim.elementwise import Commit, unmasked
from zerojax.optim.exchange import orthogonalize_sharded
from zerojax.optim.newton_schulz import orthogonalize
from zerojax.params.spec import ParamSpec, ParamSpecs, UpdateSpec
from zerojax.params.trees import Arrays
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement

# float16 has three more bits than bfloat16, and normalised matrices do not need the range. TPUs do not multiply it.
_AUTO_DTYPES = {"cpu": "float32", "gpu": "float16", "tpu": "bfloat16"}


def scale_by_muon(
    config: MuonConfig, params: ParamSpecs, group_axes: tuple[str, ...]
) -> optax.GradientTransformationExtraArgs:
    """m ← βm + (1-β)g, and the direction is scale · orthogonalize(βm + (1-β)g), for each matrix it is given.

    The scale is 0.2·√max(in, out), which gives the update AdamW's usual size, or √max(1, out/in).
    The devices along `group_axes` share the work.
    """
    mesh = next(iter(params.values())).placements.update.sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    dtype = _AUTO_DTYPES.get(platform_of(mesh), "float32") if config.dtype == "auto" else config.dtype
    symmetric = _symmetric_kernel(mesh, dtype) if config.backend == "pallas" else in_blocks

    def direction(param: ParamSpec, orthogonal: jax.Array, weight: jax.Array) -> jax.Array:
        scale, first = _scale(param.update, config.scale), _layers_to_orthogonalize(param).start
        padding = [(first, param.shape[0] - first - len(orthogonal))] + [(0, 0)] * (orthogonal.ndim - 1)
        return param.update.decayed(jnp.pad(orthogonal, padding).astype(jnp.float32) * scale, weight)

    def init(weights: Arrays) -> dict[str, Arrays]:
        return jax.tree.map(lambda weight: {"momentum": jnp.zeros_like(weight, jnp.float32)}, weights)

    def update(
        grads: Arrays, state: dict[str, Arrays], weights: Arrays, *, commit: Commit, **_: Any
    ) -> tuple[Arrays, dict[str, Arrays]]:
        def with_gradients(momenta: Arrays) -> Arrays:
            return optax.tree.update_moment(unmasked(grads), momenta, config.momentum, 1)

        before = {path: state[path]["momentum"] for path in unmasked(grads)}
        momenta = jax.tree.map(commit, with_gradients(before), before)
        inputs = with_gradients(momenta) if config.nesterov else momenta
        inputs = {path: x[_layers_to_orthogonalize(params[path])] for path, x in inputs.items()}
        orthogonal = orthogonalize_sharded(
            inputs,
            {path: params[path].update for path in inputs},
            {path: Placement(x.shape, params[path].placements.update.sharding) for path, x in inputs.items()},
            group_axes,
            lambda x, aspect, team: orthogonalize(x, config.coefficients, aspect, team, symmetric),
            dtype,
        )
        directions = {path: direction(params[path], x, weights[path]) for path, x in orthogonal.items()}
        return grads | directions, state | {path: {"momentum": momentum} for path, momentum in momenta.items()}

    return optax.GradientTransformationExtraArgs(init, update)


def _symmetric_kernel(mesh: Mesh | AbstractMesh, dtype: str) -> SymmetricProduct:
    platform, capability = platform_of(mesh), compute_capability(mesh)
    is_unknown = platform == "gpu" and not capability and isinstance(mesh, AbstractMesh)  # a plan without a compiler
    if capability != 9.0 and not is_unknown:
        found = f"have compute capability {capability}" if capability else f"are {platform.upper()}s"
        raise ConfigError(
            "optimizer.muon.backend 'pallas' needs NVIDIA's Hopper GPUs, such as H100s and H200s, but the devices "
            f"{found}; use 'xla'"
        )
    if dtype == "float32":
        raise ConfigError(
            "optimizer.muon.backend 'pallas' multiplies 16-bit matrices, but optimizer.muon.dtype is float32; set "
            "that to auto, or use the backend 'xla'"
        )
    return by_kernel


def _scale(update: UpdateSpec, kind: str) -> float | np.ndarray:
    """The factor for each part of the outputs, by that part's own shape, to broadcast against the parameter."""
    assert update.matrix
    inputs, widths, dims = update.matrix.sizes(update.shape)[0], np.array(update.widths), update.matrix.out_dims
    scales = 0.2 * np.sqrt(np.maximum(inputs, widths)) if kind == "rms" else np.sqrt(np.maximum(1, widths / inputs))
    if len(set(scales)) == 1:
        return float(scales[0])
    shape = [update.shape[dim] for dim in dims] + [1] * (len(update.shape) - len(dims))
    return np.moveaxis(np.repeat(scales, widths).astype(np.float32).reshape(shape), range(len(dims)), dims)


def _layers_to_orthogonalize(param: ParamSpec) -> slice:
    """Frozen layers at the ends of a stack are left out, unless they lie on other devices than the rest."""
    return slice(0, None) if param.placements.update.axes[0] else param.update.trained_layers
