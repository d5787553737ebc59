"""Muon: momentum, orthogonalised."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import MuonConfig
from zerojax.optim.elementwise import Commit
from zerojax.optim.exchange import orthogonalize_sharded
from zerojax.optim.newton_schulz import orthogonalize
from zerojax.optim.treatment import Treatment
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays

# float16 has three more bits than bfloat16, and normalised matrices do not need the range. TPUs do not multiply it.
_AUTO_DTYPES = {"cpu": "float32", "gpu": "float16", "tpu": "bfloat16"}


def scale_by_muon(
    config: MuonConfig,
    treatments: Mapping[str, Treatment],
    placements: Mapping[str, Placement] | None,
    group_axes: tuple[str, ...],
) -> optax.GradientTransformationExtraArgs:
    """m ← βm + (1-β)g, and the direction is scale · orthogonalize(βm + (1-β)g), for each matrix.

    The scale is 0.2·√max(in, out), which gives the update AdamW's usual size, or √max(1, out/in).
    """
    beta = config.momentum
    matrices = {path: treatment.matrix for path, treatment in treatments.items() if treatment.matrix}
    mesh = next(iter(placements.values())).sharding.mesh if placements else jax.sharding.get_abstract_mesh()
    dtype = _AUTO_DTYPES.get(platform_of(mesh), "float32") if config.dtype == "auto" else config.dtype

    # Frozen layers at the ends of a stack are left out, unless they lie on other devices than the rest.
    live = {
        path: slice(0, None) if placements and placements[path].axes[0] else treatments[path].trained_layers
        for path in matrices
    }

    def whole(path: str, part: jax.Array) -> jax.Array:
        after = treatments[path].shape[0] - live[path].start - len(part)
        return jnp.pad(part, [(live[path].start, after)] + [(0, 0)] * (part.ndim - 1))

    def scale(path: str) -> float:
        fan_in, fan_out = matrices[path].sizes(treatments[path].shape)
        return 0.2 * math.sqrt(max(fan_in, fan_out)) if config.scale == "rms" else math.sqrt(max(1, fan_out / fan_in))

    def init(params: Arrays) -> dict[str, Arrays]:
        return {path: {"momentum": jnp.zeros_like(params[path], jnp.float32)} for path in matrices}

    def update(
        grads: Arrays, state: dict[str, Arrays], params: Arrays, *, commit: Commit, **_: Any
    ) -> tuple[Arrays, dict[str, Arrays]]:
        def blend(old: Arrays) -> Arrays:
            return {path: beta * old[path] + (1 - beta) * grads[path] for path in matrices}

        before = {path: state[path]["momentum"] for path in matrices}
        momenta = jax.tree.map(commit, blend(before), before)
        inputs = {path: x[live[path]] for path, x in (blend(momenta) if config.nesterov else momenta).items()}
        directions = orthogonalize_sharded(
            inputs,
            matrices,
            placements and {path: Placement(x.shape, placements[path].sharding) for path, x in inputs.items()},
            group_axes,
            lambda x, aspect, team: orthogonalize(x, config.coefficients, aspect, team),
            dtype,
        )
        updates = {
            path: treatments[path].decayed(scale(path) * whole(path, x).astype(jnp.float32), params[path])
            for path, x in directions.items()
        }
        return {**grads, **updates}, {path: {"momentum": momentum} for path, momentum in momenta.items()}

    return optax.GradientTransformationExtraArgs(init, update)
