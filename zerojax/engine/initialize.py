"""`initialize`: checks the model against the config, decides the layout and builds the first state."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from zerojax.compiler.options import check_options
from zerojax.config import ConfigSource, load_config
from zerojax.config.schema import OptimizerConfig, ScheduleConfig
from zerojax.engine.additions import first_additions
from zerojax.engine.advice import explaining_memory
from zerojax.engine.batches import resolve_batch
from zerojax.engine.engine import Engine
from zerojax.engine.precision import check_accumulator, check_float8, compute_dtype
from zerojax.engine.program import Program
from zerojax.engine.spec import StepSpec
from zerojax.engine.summary import summarize
from zerojax.errors import ConfigError, divisors, format_list
from zerojax.frontends import choose_front_end
from zerojax.kernels.gpus import compute_capability
from zerojax.kernels.selection import without_kernels
from zerojax.loss import LossFn
from zerojax.offload.limits import check_pinned_limit, lift_pinned_limit
from zerojax.optim import groups, roles
from zerojax.optim.optimizer import from_config, from_optax
from zerojax.optim.schedules import run_schedule
from zerojax.optim.targets import Targets
from zerojax.params.adapters import ModelArrays
from zerojax.params.additions import Additions, with_lora_rule
from zerojax.params.construction import open_model, signature_mismatch
from zerojax.params.layer_paths import AUTO
from zerojax.params.spec import BALANCE, FROZEN, ParamSpecs
from zerojax.pipeline.schedules import make_schedule
from zerojax.runtime.compat import avoid_cached_programs_over_gloo
from zerojax.sharding.axes import DATA, EXPERT, Dim, axis_size
from zerojax.sharding.memory import device_capacity, step_limit
from zerojax.sharding.mesh import make_mesh, platform_of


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
            Freezing and `lr_scale` still apply, and clipping only if the config sets `optimizer.clip_norm`.
        devices: by default all of them.

    Raises:
        ConfigError: before anything is compiled.
        DeviceMemoryError: if the training state does not fit on the devices.
    """
    settings = load_config(config)
    lift_pinned_limit(settings.zero, offloads_layers=settings.layers.offload)
    program, materialize = prepare(model, loss_fn, settings, eval_fn=eval_fn, optimizer=optimizer, devices=devices)
    if program.spec.offloads and platform_of(program.spec.mesh) == "gpu":
        check_pinned_limit(summarize(program).offloaded_bytes)
    with jax.set_mesh(program.spec.mesh), without_kernels(), explaining_memory(program, "making the training state"):
        state = jax.block_until_ready(program.first_state(materialize()))
    resolved = {"batch": program.spec.batch, "optimizer": program.spec.optimizer_config}
    return Engine(program, state, settings.model_copy(update=resolved))


def prepare(
    model: Any,
    loss_fn: LossFn,
    config: ConfigSource = None,
    *,
    eval_fn: LossFn | None = None,
    optimizer: optax.GradientTransformation | None = None,
    devices: Sequence[jax.Device] | None = None,
    mesh: Any = None,
    capacity: int | None = None,
) -> tuple[Program, Callable[[], ModelArrays]]:
    """All of `initialize` that allocates nothing, so `devices` may be ones that only a compiler knows.

    A `mesh` takes their place, and may be an abstract one if nothing is to be compiled. `capacity` is the
    bytes that JAX can use on a device, if the devices cannot say.
    Returns the program, and the function that puts the model's arrays into their placements.
    """
    settings, eval_fn = with_lora_rule(load_config(config)), loss_fn if eval_fn is None else eval_fn
    _check_functions(loss_fn, eval_fn, optimizer)
    if mesh is None:
        mesh = make_mesh(settings.mesh, devices, settings.pipeline.stages)
        avoid_cached_programs_over_gloo(mesh)
        capacity = device_capacity(mesh)
    batch, dtype = resolve_batch(settings.batch, mesh), compute_dtype(settings.precision, mesh)
    check_accumulator(settings.precision, batch.microbatches * settings.pipeline.sequence_chunks)
    with jax.set_mesh(mesh if isinstance(mesh, Mesh) else None), without_kernels():
        if isinstance(mesh, Mesh):
            check_float8(settings.precision, mesh.devices.flat[0].device_kind, compute_capability(mesh))
            check_options(settings.compiler, mesh)
        source, pipeline, schedule = open_model(model), settings.pipeline, None
        training, evaluation = (
            choose_front_end(function, source, pipeline, settings.layers, evaluating=evaluating)
            for function, evaluating in ((loss_fn, False), (eval_fn, True))
        )
        if pipeline.stages > 1 or pipeline.sequence_chunks > 1:
            schedule = make_schedule(
                pipeline.schedule,
                pipeline.stages,
                batch.microbatches,
                pipeline.sequence_chunks,
                pipeline.runs_per_stage,
            )

        own = source.adapter.parameters
        targets = Targets(own, training.stacked | evaluation.stacked, source.seeds, settings)
        lora, adapters = targets.lora, targets.adapters()
        additions = Additions(adapters, (), lora.dropout if lora else 0.0, is_guess=bool(lora and not source.seeds))
        infos = additions.parameters(own)
        updates = groups.assign(infos, settings.optimizer, roles.first_guess(infos), custom=optimizer is not None)
        if training.has_reference:
            additions = dataclasses.replace(additions, references=[path for path in own if updates[path].trainable])
        quantised = targets.quantised([path for path in own if updates[path].group == FROZEN])
        if optimizer is None:
            rates = run_schedule(settings.schedule, settings.run)
            # All the devices of a replica share Muon's work.
            make_optimizer = functools.partial(from_config, settings.optimizer, rates, mesh.axis_names[1:])
        else:
            _warn_of_replaced_keys(settings.optimizer, settings.schedule)
            make_optimizer = functools.partial(from_optax, optimizer, source.adapter.param_tree)

        limit = step_limit(settings.memory.limit_gib, capacity)
        remat = training.remat if settings.layers.remat == AUTO else settings.layers.remat
        spec = StepSpec(
            mesh=mesh,
            adapter=source.adapter,
            targets=targets,
            additions=Additions(),
            quantised=quantised,
            make_optimizer=make_optimizer,
            has_own_optimizer=optimizer is not None,
            schedule=schedule,
            compute_dtype=dtype,
            seed=settings.seed,
            remat="none" if remat == AUTO and limit is None else remat,
            memory_limit=limit,
            optimizer_config=settings.optimizer if optimizer is None else settings.optimizer.for_own_transformation(),
            layers=settings.layers,
            memory=settings.memory,
            batch=batch,
            zero=settings.zero,
            ema=settings.ema,
            precision=settings.precision,
            compiler=settings.compiler,
            report=settings.report,
        ).with_additions(additions)
        _check_experts(spec.by_path, mesh, settings.precision.accumulate)
        program = Program(spec, source.shapes, training, evaluation)

    def materialize() -> ModelArrays:
        params = {path: spec.by_path[path] for path in own}
        placements: Any = {path: param.placements.master for path, param in params.items()}
        forms = {path: param.stored_as for path, param in params.items()}
        arrays = source.materialize(ModelArrays(placements, program.placements.model), forms)
        added = first_additions(spec, additions.origins, arrays.params, source.seed_keys())
        return arrays._replace(params=arrays.params | added)

    return program, materialize


def _warn_of_replaced_keys(optimizer: OptimizerConfig, schedule: ScheduleConfig) -> None:
    still_apply = {"clip_norm", "rules", "norm_backend", "max_skipped_steps", "routing_bias_rate"}
    given = optimizer.model_fields_set - still_apply
    if keys := [f"optimizer.{key}" for key in sorted(given)] + (["schedule"] if schedule.model_fields_set else []):
        warnings.warn(f"your own optimizer takes the place of the config's {format_list(keys, 12)}", stacklevel=4)


def _check_experts(params: ParamSpecs, mesh: Mesh, accumulate: str) -> None:
    parts = axis_size(mesh, EXPERT)
    counts = {path: x.shape[x.dims.index(Dim.EXPERTS)] for path, x in params.items() if Dim.EXPERTS in x.dims}
    if parts > 1 and not counts:
        raise ConfigError(
            f"mesh.expert {parts} needs a model with experts, and this one has none; remove it, or use "
            "zerojax.models.MixtureOfExperts or model.architecture mixtral or qwen3_moe"
        )
    for path, count in counts.items():
        if count % parts:
            sizes = divisors(math.gcd(count, axis_size(mesh, DATA, EXPERT)))
            raise ConfigError(f"mesh.expert {parts} does not divide the {count} experts of {path}; try one of {sizes}")
    if accumulate != "float32" and any(param.update.group == BALANCE for param in params.values()):
        raise ConfigError(
            f"a routing bias needs exact counts of tokens, which precision.accumulate {accumulate} would round; "
            "set it to float32"
        )


def _check_functions(loss_fn: Any, eval_fn: Any, optimizer: Any) -> None:
    for name, function in (("loss_fn", loss_fn), ("eval_fn", eval_fn)):
        if not callable(function):
            raise ConfigError(f"{name} should be a function of (model, batch, key); got a {type(function).__name__}")
        if mismatch := signature_mismatch(function, 3):
            raise ConfigError(f"{name} is called as {name}(model, batch, key), and must take those three ({mismatch})")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ConfigError(
            f"optimizer should be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}. "
            "To choose one by name, set optimizer.name in the config"
        )
