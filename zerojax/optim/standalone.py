"""The optimizer for a training loop of the user's own."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh

from zerojax.config import ConfigSource, load_config
from zerojax.config.schema import OptimizerConfig
from zerojax.errors import ConfigError, format_list
from zerojax.kernels.norm import power_sums
from zerojax.kernels.norm_backends import choose_kernel
from zerojax.kernels.selection import KernelSelection
from zerojax.optim import groups, optimizer, roles
from zerojax.optim.clipping import clip
from zerojax.optim.optimizer import OptimizerState
from zerojax.optim.schedules import run_schedule
from zerojax.params.declarations import describe
from zerojax.params.spec import ParamInfo, ParamSpec, UpdateSpec
from zerojax.params.trees import Arrays, PyTree, by_path, is_linen
from zerojax.sharding.placement import Placement, placement_of, replicated
from zerojax.sharding.zero import ZeroPlacements


def make_optimizer(params: PyTree, config: ConfigSource = None) -> optax.GradientTransformation:
    """The config's optimizer, with its rules, clipping and schedule, as an Optax transformation.

    Its state is laid out like `params`, and the devices of their mesh share Muon's work.

    >>> model = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
    >>> optimizer = nnx.Optimizer(model, make_optimizer(model, {"optimizer": {"lr": 0.02}}), wrt=nnx.Param)

    Args:
        params: the parameters, as arrays or `jax.ShapeDtypeStruct`s; or the NNX module that holds
            them, which also tells of tied weights and of which dims form each matrix.
        config: whatever `load_config` takes.
    """
    settings = load_config(config)
    given = _by_path(nnx.state(params, nnx.Param) if isinstance(params, nnx.Module) else params)
    floats = {path: leaf for path, leaf in given.items() if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)}
    shapes = {path: tuple(jnp.shape(leaf)) for path, leaf in floats.items()}
    infos = describe(params, shapes)
    trained = {path: spec for path, spec in _assign(infos, settings.optimizer).items() if spec.trainable}
    placements = _placements({path: floats[path] for path in trained})
    is_on_a_mesh = not next(iter(placements.values())).sharding.mesh.empty
    mesh = next(iter(placements.values())).sharding.mesh if is_on_a_mesh else jax.sharding.get_abstract_mesh()
    specs = {
        path: ParamSpec(
            **vars(infos[path]),
            dtype=jnp.result_type(floats[path]),
            update=update,
            quantised=None,
            logical=infos[path],
            placements=ZeroPlacements.all_like(placements[path]),
        )
        for path, update in trained.items()
    }
    schedule = run_schedule(settings.schedule, settings.run)
    inner = optimizer.from_config(settings.optimizer, schedule, mesh.axis_names, specs)
    kernel = choose_kernel(settings.optimizer.norm_backend, mesh)
    kernels = KernelSelection(settings.compiler.kernels)

    def select(tree: PyTree) -> Arrays:
        leaves = _by_path(tree)
        if odd := sorted(shapes.keys() - leaves.keys()) + sorted(leaves.keys() - given.keys()):
            raise ConfigError(
                f"this optimizer was made for another tree, and they differ in {format_list(odd)}; give "
                "make_optimizer the tree that is trained, such as nnx.state(model, wrt), or freeze the rest with "
                "optimizer.rules"
            )
        if not is_on_a_mesh and any(any(jax.typeof(leaves[path]).sharding.spec) for path in trained):
            raise ConfigError("this optimizer was made before the parameters were sharded; call make_optimizer after")
        return {path: leaves[path] for path in trained}

    def placed(state: OptimizerState) -> OptimizerState:
        if not is_on_a_mesh:
            return state
        leaves, structure = jax.tree.flatten(state.groups)
        owners = [str(slot.owner) for slot in inner.slots(state.groups)]
        moments = (placements[owner].constrain(leaf) for owner, leaf in zip(owners, leaves, strict=True))
        return OptimizerState(replicated((), mesh).constrain(state.applied), jax.tree.unflatten(structure, moments))

    @jax.jit
    def step(grads: Arrays, state: OptimizerState, weights: Arrays) -> tuple[Arrays, OptimizerState]:
        grads = {path: trained[path].where_trained(grad.astype(jnp.float32), 0.0) for path, grad in grads.items()}
        if is_on_a_mesh:
            grads = {path: placements[path].constrain(grad) for path, grad in grads.items()}
        if settings.optimizer.clip_norm:
            layout = [placements[path] for path in grads] if is_on_a_mesh else None
            norm = jnp.sqrt(power_sums(list(grads.values()), layout, 2, kernel).sum())
            grads = clip(grads, norm, settings.optimizer.clip_norm)
        updates, state = inner.update(grads, state, weights)
        # Adding -0.0 leaves every float as it is, -0.0 too.
        return {path: trained[path].where_trained(update, -0.0) for path, update in updates.items()}, placed(state)

    def init(params: PyTree) -> OptimizerState:
        return jax.jit(lambda weights: placed(inner.init(weights)), keep_unused=True)(select(params))

    def update(grads: PyTree, state: OptimizerState, params: PyTree = None) -> tuple[PyTree, OptimizerState]:
        if params is None and any(t.weight_decay or t.group == "lamb" for t in trained.values()):
            raise ConfigError("weight decay and Lamb need the weights: call update(grads, state, params)")
        with kernels.in_force():
            updates, state = step(select(grads), state, select(grads if params is None else params))
        leaves = [
            updates[path].astype(grad.dtype) if path in trained else -jnp.zeros_like(grad, jnp.result_type(given[path]))
            for path, grad in _by_path(grads).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(grads), leaves), state

    return optax.GradientTransformation(init, update)


def _assign(parameters: Mapping[str, ParamInfo], config: OptimizerConfig) -> dict[str, UpdateSpec]:
    """There is no loss to read here, so Muon's matrices are guessed, with a warning where no guess is safe."""
    updates = groups.assign(parameters, config, roles.guess(parameters))
    groups.check_split_rules(parameters, updates, config)
    as_matrices = groups.update_specs(parameters, config, roles.first_guess(parameters))
    if unclear := [path for path, update in updates.items() if update.group != as_matrices[path].group]:
        warnings.warn(
            f"AdamW will train {format_list(f'{path} {parameters[path].shape}' for path in unclear)}, since above rank "
            "2 a shape does not say which dims form Muon's matrix. To use Muon, name them in optimizer.rules, as in "
            f'{{match: "{unclear[0]}", matrix: {{in: [...], out: [...]}}}}; other dims are a stack. A rule with '
            "'use: adamw' keeps AdamW without this warning.",
            stacklevel=3,
        )
    return updates


def _by_path(tree: PyTree) -> dict[str, Any]:
    prefix = "params/" if is_linen(tree) else ""
    return {path.removeprefix(prefix): leaf for path, leaf in by_path(tree).items()}


def _placements(leaves: dict[str, Any]) -> dict[str, Placement]:
    """Leaves without a mesh are taken as replicated on the mesh of the others, or else on an empty one."""
    known = {path: placement_of(leaf) for path, leaf in leaves.items()}
    mesh = next((placement.sharding.mesh for placement in known.values() if placement), AbstractMesh((), ()))
    return {path: known[path] or replicated(tuple(jnp.shape(leaf)), mesh) for path, leaf in leaves.items()}
