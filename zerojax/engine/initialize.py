"""`initialize`: checks the model against the config, decides the layout and builds the first state."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from zerojax.compat import avoid_cached_programs_over_gloo
from zerojax.compiler import check_options
from zerojax.config import Config, ConfigSource, load_config
from zerojax.engine.adapters import ModelAdapter
from zerojax.engine.construction import Source, cannot_take, open_model
from zerojax.engine.engine import Engine
from zerojax.engine.loss import LossFn
from zerojax.engine.parts import Parts
from zerojax.engine.program import Program
from zerojax.engine.protocol import Pipeline
from zerojax.engine.settling import compute_dtype, settle_batch
from zerojax.engine.state import Blueprint
from zerojax.engine.summary import summarize
from zerojax.errors import ConfigError, format_list
from zerojax.optim import groups
from zerojax.optim.optimizer import from_config, from_optax
from zerojax.optim.schedules import run_schedule
from zerojax.optim.treatment import FROZEN
from zerojax.pipeline.schedules import make_schedule
from zerojax.sharding.memory import check_pinned_limit, lift_pinned_limit
from zerojax.sharding.mesh import DATA, PIPELINE, make_mesh, platform_of
from zerojax.sharding.placement import lay_out


def initialize(
    model: Any,
    loss_fn: LossFn,
    config: ConfigSource = None,
    *,
    eval_fn: LossFn | None = None,
    optimizer: optax.GradientTransformation | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Engine:
    """Makes an `Engine` that trains `model` on `loss_fn`.

    >>> def loss_fn(model, batch, key):
    ...     return jnp.mean((batch["x"] @ model["w"] - 1) ** 2)
    >>> engine = initialize({"w": jnp.zeros((4, 2))}, loss_fn, {"zero": {"stage": 3}})
    >>> float(engine.step({"x": jnp.ones((8, 4))})["loss"])
    1.0

    Args:
        model: an NNX module, Linen's variables or any pytree of arrays, which is copied and left as
            it is; or a function of no arguments that builds one, which runs under `jit` straight
            into its shards.
        loss_fn: `(model, batch, key)` to a scalar mean, `(mean, metrics)` or a `Loss`.
        config: whatever `load_config` takes, or a list of such sources.
        eval_fn: the loss for `Engine.evaluate`; by default `loss_fn`.
        optimizer: an Optax transformation in place of the config's rule, rate, decay and schedule.
            Clipping, which is on by default, freezing and `lr_scale` still apply.
        devices: by default all of them.

    Raises:
        ConfigError: before anything is compiled.
    """
    settings = load_config(config)
    lift_pinned_limit(settings.zero)
    program, materialize = prepare(model, loss_fn, settings, eval_fn=eval_fn, optimizer=optimizer, devices=devices)
    if program.plan.offloads and platform_of(program.plan.mesh) == "gpu":
        check_pinned_limit(summarize(program).offloaded_bytes)
    with jax.set_mesh(program.plan.mesh):
        return Engine(program, program.first_state(materialize(program.model_placements, program.plan.master_dtypes)))


def prepare(
    model: Any,
    loss_fn: LossFn,
    config: ConfigSource = None,
    *,
    eval_fn: LossFn | None = None,
    optimizer: optax.GradientTransformation | None = None,
    devices: Sequence[jax.Device] | None = None,
    mesh: Any = None,
) -> tuple[Program, Any]:
    """All of `initialize` that allocates nothing, so `devices` may be ones that only a compiler knows.

    A `mesh` takes their place, and may be an abstract one if nothing is to be compiled.
    Returns the program, and the function that puts the model's arrays into their placements.
    """
    settings = load_config(config)
    _check_functions(loss_fn, eval_fn, optimizer)
    if mesh is None:
        mesh = make_mesh(settings.mesh, devices, settings.pipeline.stages)
        avoid_cached_programs_over_gloo(mesh)
    settings = settle_batch(settings, mesh)
    with jax.set_mesh(mesh if isinstance(mesh, Mesh) else None):
        if isinstance(mesh, Mesh):
            check_options(settings.compiler, mesh)
        source = open_model(model)
        parts = _parts(settings, source, loss_fn, eval_fn or loss_fn)
        plan = _plan(settings, mesh, source.adapter, parts, optimizer)
        training_loss = loss_fn.for_training(plan.trained) if isinstance(loss_fn, Pipeline) else loss_fn
        logical = jax.eval_shape(plan.first_state, source.shapes)
        return Program(plan, logical, training_loss, eval_fn or loss_fn), source.materialize


def _plan(
    config: Config, mesh: Mesh, adapter: ModelAdapter, parts: Parts | None, custom: optax.GradientTransformation | None
) -> Blueprint:
    compute = compute_dtype(config.precision, mesh)
    treatments = groups.assign(adapter.parameters, config.optimizer, custom=custom is not None)
    staged = parts.stacked if parts else ()
    dtypes = {path: config.precision.frozen if t.group == FROZEN else "float32" for path, t in treatments.items()}
    layouts = {
        path: lay_out(
            t.shape, mesh, config.zero, mixed_precision=dtypes[path] == "float32" != compute, stacked=path in staged
        )
        for path, t in treatments.items()
    }
    if custom is None:
        rates, placements = run_schedule(config.schedule, config.run), {p: x.optimizer for p, x in layouts.items()}
        optimizer = from_config(config.optimizer, rates, (PIPELINE, DATA), treatments, placements)
    else:
        _warn_of_replaced_keys(config)
        optimizer = from_optax(custom, treatments, adapter.param_tree)
    pipeline, schedule = config.pipeline, None
    if parts:
        schedule = make_schedule(
            pipeline.schedule, pipeline.stages, config.batch.microbatches, pipeline.sequence_chunks
        )
    return Blueprint(config, mesh, jnp.dtype(compute), dtypes, adapter, treatments, layouts, optimizer, parts, schedule)


def _warn_of_replaced_keys(config: Config) -> None:
    given = config.optimizer.model_fields_set - {"clip_norm", "rules", "norm_backend", "max_skipped_steps"}
    if keys := [f"optimizer.{key}" for key in sorted(given)] + ["schedule"] * bool(config.schedule.model_fields_set):
        warnings.warn(f"your own optimizer takes the place of the config's {format_list(keys, 12)}", stacklevel=5)


def _parts(config: Config, source: Source, loss_fn: Any, eval_fn: Any) -> Parts | None:
    """The model's division for a pipeline, if the config asks for one and it can work."""
    stages, chunks = config.pipeline.stages, config.pipeline.sequence_chunks
    if stages == chunks == 1:
        return None
    asked = f"pipeline.stages {stages}" if stages > 1 else f"pipeline.sequence_chunks {chunks}"
    for name, function in (("loss_fn", loss_fn), ("eval_fn", eval_fn)):
        if not isinstance(function, Pipeline):
            raise ConfigError(
                f"{asked} needs the loss in parts, and {name} is one function; pass "
                "zerojax.Pipeline(layers=, before=, block=, after=), as docs/pipelines.md shows"
            )
        if chunks > 1 and not function.keeps:
            raise ConfigError(
                f"pipeline.sequence_chunks {chunks} would change the result, since the Pipeline given as {name} does "
                "not say what a block carries from chunk to chunk; give it keeps=, or set pipeline.sequence_chunks to 1"
            )
    if eval_fn.layers != loss_fn.layers:
        raise ConfigError(f"eval_fn's layers '{eval_fn.layers}' should be loss_fn's, '{loss_fn.layers}'")
    parts = Parts.of(loss_fn.layers, source.adapter, source.shapes)
    if stages > parts.layers:
        raise ConfigError(
            f"pipeline.stages {stages} is more than the model's {parts.layers} layers; use at most {parts.layers}"
        )
    return parts


def _check_functions(loss_fn: Any, eval_fn: Any, optimizer: Any) -> None:
    for name, function in (("loss_fn", loss_fn), ("eval_fn", loss_fn if eval_fn is None else eval_fn)):
        if not callable(function):
            raise ConfigError(f"{name} should be a function of (model, batch, key); got a {type(function).__name__}")
        if mismatch := cannot_take(function, 3):
            raise ConfigError(f"{name} is called as {name}(model, batch, key), and must take those three ({mismatch})")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ConfigError(
            f"optimizer should be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}. "
            "To choose one by name, set optimizer.name in the config"
        )
