"""Compiles the engine's own step for a target, allocating nothing."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from zerojax import __version__
from zerojax.compiler.builds import Build, build
from zerojax.config import Config, ConfigSource, load_config
from zerojax.engine import batches
from zerojax.engine.advice import advise
from zerojax.engine.initialize import prepare
from zerojax.engine.precision import check_float8
from zerojax.engine.program import Program
from zerojax.engine.summary import describe_splits, summarize
from zerojax.errors import ConfigError
from zerojax.kernels.gpus import half_dtype
from zerojax.loss import LossFn
from zerojax.params.trees import PyTree
from zerojax.passes.spend import Spending
from zerojax.pipeline.lockstep import LOCKSTEP_NOTE
from zerojax.plan import gpu_compiler
from zerojax.plan.layouts import Layout
from zerojax.plan.memory import step_memory, within_limit
from zerojax.plan.report import Plan, gpu_notes
from zerojax.plan.speed import step_seconds
from zerojax.plan.targets import Target, parse_target
from zerojax.plan.timeline import play
from zerojax.plan.traffic import traffic
from zerojax.plan.workload import read_workload, trace_loss, with_true_groups
from zerojax.runtime.compat import as_if_local, printing_in_stages
from zerojax.runtime.machines import MACHINES
from zerojax.sharding.mesh import abstract_mesh, make_mesh
from zerojax.shared import over_rows


def plan(
    model: Any,
    loss_fn: LossFn,
    config: ConfigSource = None,
    *,
    batch: PyTree,
    target: str,
    optimizer: optax.GradientTransformation | None = None,
    tokens_per_row: int | None = None,
) -> Plan:
    """What `initialize` and `step` would need on `target`: a TPU slice such as `v6e-16`, or GPUs such as `h100-8`.

    If a piece of the compiler is not installed, the plan names it, and only estimates the activations.

    Args:
        model: as for `initialize`. With a builder, no weight is ever made.
        batch: a global batch, or `jax.ShapeDtypeStruct`s like one.
        tokens_per_row: for the estimate of speed. By default it is the length of the batch's integer arrays.
    """
    hardware, settings = parse_target(target), load_config(config)
    missing = hardware.missing_compiler()
    program = prepare_for(hardware, model, loss_fn, settings, optimizer)
    mesh = program.spec.mesh
    batch = batches.marked(batch)
    batches.check_rows(rows := batches.count_rows(batch), program.spec.batch, mesh)
    if not missing:
        with _on_target(program):
            program = program.for_batch(_batch_shapes(batch, program))
    else:
        try:
            program = with_true_groups(program, batch, rows // program.spec.batch.microbatches, hardware)
        except ConfigError:
            raise
        except Exception:
            pass  # the estimates need the same trace, and their note says why there is none
    spec, summary = program.spec, summarize(program)

    options: dict[str, Any] = {}
    notes = [*(program.inspection.lines if program.findings else ()), *describe_splits(spec)]
    if not missing:
        if _calls_cudnn(program, batch):
            missing, options = gpu_compiler.missing_for_cudnn(), gpu_compiler.CUDNN_WITHOUT_A_GPU
        notes += program.kernels.describe()
    sizes, hlo = {kind: summary.bytes_per_device[kind] for kind in ("weights", "optimizer")}, ""
    if missing:
        sizes |= {"gradients": summary.bytes_per_device["gradients"], "other": summary.bytes_per_device["model_state"]}
        total = sum(sizes.values())
    else:
        built = _compile(program, batch, options, hardware)
        total, temporaries, hlo = built.total, built.temporaries, built.text
        notes += filter(None, [program.memory_line, LOCKSTEP_NOTE * built.lockstep])
        sizes |= {"temporaries": temporaries, "other": max(0, total - temporaries - sum(sizes.values()))}
    try:
        estimated = estimates(program, batch, hardware, tokens_per_row)
    except Exception as error:
        if missing and isinstance(error, ConfigError):
            raise
        estimated = {}  # as for a loss that calls cuDNN itself, or that expects a certain mesh
        where = "without the compiler" if missing else "for one device"
        notes.append(f"there is no estimate, since the loss cannot be traced {where}: {error!r:.200}")
    needed, advised, capacity = total, sizes, hardware.within(settings.memory).capacity
    if not missing:
        estimated["host_temporary_bytes"] = built.host_temporaries
    if missing and estimated:
        needed = estimated["estimated_bytes_per_device"] = max(total, estimated["estimated_bytes_per_device"])
        advised = sizes | {"temporaries": needed - sizes["weights"] - sizes["optimizer"]}
    result = Plan(
        target=target,
        mesh=dict(mesh.shape),
        parameters=sum(summary.groups.values()),
        compiled=not missing,
        bytes_per_device=total,
        capacity=capacity,
        bytes_by_kind=sizes,
        offloaded_bytes=summary.offloaded_bytes,
        collectives=traffic(hlo, mesh.size) if hlo else {},
        bubble=float(spec.schedule.bubble) if spec.schedule else 0.0,
        advice=advise(program, advised, rows) if needed > capacity else [],
        hlo=hlo,
        timeline=play(hlo, hardware) if hlo and hardware.card else None,
        missing=missing,
        versions={"zerojax": __version__, "jax": jax.__version__},
        **estimated,
    )
    return dataclasses.replace(result, notes=notes + (gpu_notes(result, hardware) if hardware.card else []))


def prepare_for(
    hardware: Target, model: Any, loss_fn: LossFn, config: Config, optimizer: optax.GradientTransformation | None
) -> Program:
    """The program on devices that only the compiler knows, or without the compiler on an abstract mesh."""
    check_float8(config.precision, hardware.kind, hardware.capability)
    card, stages = hardware.card, config.pipeline.stages
    mesh: Mesh | AbstractMesh = abstract_mesh(config.mesh, hardware.devices, stages)
    if not hardware.missing_compiler():
        mesh = make_mesh(config.mesh, gpu_compiler.devices(card, mesh.size) if card else hardware.tpu_devices(), stages)
    else:
        device = (
            AbstractDevice(card.name, None, "gpu") if card else AbstractDevice(MACHINES[hardware.kind].name, 1, "tpu")
        )
        mesh = AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape), abstract_device=device
        )
        if config.precision.compute == "auto":  # an abstract mesh cannot say what its GPUs can do
            config = load_config(config, f"precision.compute={half_dtype(hardware.capability)}")
    return prepare(model, loss_fn, config, optimizer=optimizer, mesh=mesh, capacity=hardware.capacity)[0]


def trace_step(program: Program, batch: PyTree) -> None:
    """Raises what the first step would raise before it compiles, for a program on an abstract mesh."""
    with jax.sharding.use_abstract_mesh(program.spec.mesh.abstract_mesh):
        shapes = _batch_shapes(batch, program)
        program = program.for_batch(shapes)
        program.jit_step().trace(program.abstract_state, shapes)


def estimates(program: Program, batch: PyTree, hardware: Target, tokens_per_row: int | None) -> dict[str, Any]:
    """The fields of a `Plan` that can be estimated."""
    rows, layout = batches.count_rows(batch), Layout.of(program.spec)
    workload = read_workload(program, trace_loss(program, batch, rows // layout.microbatches, hardware), rows)
    layout = within_limit(workload, layout, program.spec.memory_limit or hardware.capacity)
    seconds, length = step_seconds(workload, layout, hardware), tokens_per_row or workload.length
    memory = step_memory(workload, layout)
    return {
        "estimated_seconds": seconds,
        "estimated_rows_per_second": rows / sum(seconds.values()),
        "estimated_tokens_per_second": length and rows * length / sum(seconds.values()),
        "estimated_bytes_per_device": int(memory.total),
        "host_temporary_bytes": int(memory.host_temporaries),
    }


@contextlib.contextmanager
def _on_target(program: Program) -> Iterator[None]:
    with jax.set_mesh(program.spec.mesh), as_if_local(program.spec.mesh.devices.flat[0]), printing_in_stages():
        yield


def _batch_shapes(batch: PyTree, program: Program) -> PyTree:
    mesh = program.spec.mesh
    rows = batches.row_sharding(batches.count_rows(batch), mesh)

    def shape(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)

    all_shared = jax.tree.map(lambda leaf: shape(leaf, batches.shared_sharding(leaf, mesh)), batch)
    return over_rows(lambda leaf: shape(leaf, rows), all_shared)


def _calls_cudnn(program: Program, batch: PyTree) -> bool:
    with _on_target(program):
        traced = program.jit_step().trace(program.abstract_state, _batch_shapes(batch, program))
    return "dot_product_attention_fwd" in str(traced.jaxpr)


def _compile(program: Program, batch: PyTree, options: dict[str, Any], hardware: Target) -> Build:
    shapes = _batch_shapes(batch, program)

    def built(lockstep: bool, spending: Spending) -> Build:
        lowered = program.jit_step(lockstep, spending).lower(program.abstract_state, shapes)
        try:
            return build(lowered, program.state_bytes, options)
        except jax.errors.JaxRuntimeError as error:
            message = " ".join(str(error).split())[:600]
            raise ConfigError(f"the compiler for {hardware.name} refuses this step: {message}") from None

    with _on_target(program):
        return program.fit(shapes, built)
