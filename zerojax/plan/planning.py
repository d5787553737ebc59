"""Compiles the engine's own step for a target, allocating nothing."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from zerojax import __version__
from zerojax.compat import as_if_local
from zerojax.config import ConfigSource, load_config
from zerojax.config.schema import MeshConfig
from zerojax.engine import batches
from zerojax.engine.initialize import prepare
from zerojax.engine.precision import check_float8
from zerojax.engine.program import Program
from zerojax.engine.summary import describe_splits, summarize
from zerojax.errors import ConfigError
from zerojax.kernels.gpus import half_dtype
from zerojax.loss import LossFn
from zerojax.pipeline.lockstep import LOCKSTEP_NOTE, needs_lockstep
from zerojax.pipeline.protocol import Pipeline
from zerojax.plan import gpu_compiler
from zerojax.plan.report import Plan, advise, gpu_notes
from zerojax.plan.targets import Target, parse_target
from zerojax.plan.traffic import overlap, traffic
from zerojax.sharding.mesh import abstract_mesh, make_mesh
from zerojax.shared import over_rows
from zerojax.trees import PyTree

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class _Compiled(NamedTuple):
    total: int  # bytes per device
    temporaries: int  # among them
    text: str  # empty if the step is too large for the compiler to give a program
    host_temporaries: int = 0  # bytes per device, besides the total


def plan(
    model: Any,
    loss_fn: LossFn,
    config: ConfigSource = None,
    *,
    batch: PyTree,
    target: str,
    optimizer: optax.GradientTransformation | None = None,
) -> Plan:
    """What `initialize` and `step` would need on `target`: a TPU slice such as `v6e-16`, or GPUs such as `h100-8`.

    If a piece of the GPU compiler is not installed, the plan counts the training state alone, and names that piece.

    Args:
        model: as for `initialize`. With a builder, no weight is ever made.
        batch: a global batch, or `jax.ShapeDtypeStruct`s like one.
    """
    hardware, settings = parse_target(target), load_config(config)
    check_float8(settings.precision, hardware.kind, hardware.capability)
    missing = gpu_compiler.missing_pieces() if hardware.card else []
    mesh = _mesh(hardware, settings.mesh, settings.pipeline.stages, has_compiler=not missing)
    if missing and settings.precision.compute == "auto":  # an abstract mesh cannot say what its GPUs can do
        settings = load_config(settings, f"precision.compute={half_dtype(hardware.capability)}")
    program, _ = prepare(model, loss_fn, settings, optimizer=optimizer, mesh=mesh)
    batch = batches.marked(batch)
    batches.check_rows(rows := batches.count_rows(batch), program.spec.batch, mesh)
    if not missing:
        with _on_target(program):
            program = program.with_tables(program.inspect(_batch_shapes(batch, program)).tables).with_chosen_splits()
    spec, summary = program.spec, summarize(program)

    options: dict[str, Any] = {}
    notes = [*(program.inspection.lines if program.inspection else ()), *describe_splits(spec)]
    if not missing:
        lowered, calls_cudnn = _lower(program, batch)
        if calls_cudnn:
            missing, options = gpu_compiler.missing_for_cudnn(), gpu_compiler.CUDNN_WITHOUT_A_GPU
    sizes, hlo = {kind: summary.bytes_per_device[kind] for kind in ("weights", "optimizer")}, ""
    host_temporaries = 0
    if missing:
        sizes |= {"gradients": summary.bytes_per_device["gradients"], "other": summary.bytes_per_device["model_state"]}
        total = sum(sizes.values())
    else:
        total, temporaries, hlo, host_temporaries = _compile(lowered, options, sum(sizes.values()), hardware)
        if hlo and needs_lockstep(hlo, mesh):
            lowered, notes = _lower(program, batch, lockstep=True)[0], [*notes, LOCKSTEP_NOTE]
            total, temporaries, hlo, host_temporaries = _compile(lowered, options, sum(sizes.values()), hardware)
        sizes |= {"temporaries": temporaries, "other": max(0, total - temporaries - sum(sizes.values()))}
    result = Plan(
        target=target,
        mesh=dict(mesh.shape),
        parameters=sum(summary.groups.values()),
        compiled=not missing,
        bytes_per_device=total,
        capacity=hardware.capacity,
        bytes_by_kind=sizes,
        offloaded_bytes=summary.offloaded_bytes,
        host_temporary_bytes=host_temporaries,
        collectives=traffic(hlo, mesh.size) if hlo else {},
        bubble=float(spec.schedule.bubble) if spec.schedule else 0.0,
        advice=advise(spec, sizes, rows, _advice_for_loss(program, loss_fn)) if total > hardware.capacity else [],
        hlo=hlo,
        overlap=overlap(hlo, mesh.size) if hlo and hardware.card else {},
        missing=missing,
        versions={"zerojax": __version__, "jax": jax.__version__},
    )
    return dataclasses.replace(result, notes=notes + (gpu_notes(result, hardware) if hardware.card else []))


def _advice_for_loss(program: Program, loss_fn: LossFn) -> list[tuple[float, str]]:
    """What could change in the way the layers run, each with about the share of the temporaries that it would free."""
    spec = program.spec
    advice = [] if spec.layers.offload else [(0.2, "layers.offload=true keeps each layer's input in host memory")]
    if not isinstance(loss_fn, Pipeline):
        can_remat = spec.layers.remat != "full" and not spec.schedule
        return [(1.0, "layers.remat=full keeps only each layer's input"), *advice] if can_remat else advice
    remat: list[str] = []
    jax.eval_shape(
        lambda arrays: remat.append(loss_fn.remat_of(program.spec.adapter.for_loss(arrays))), program.model_shapes
    )
    if remat != ["full"] and not program.spec.schedule:
        advice.append((1.0, "model.remat=full, or remat='full' in your own Pipeline, keeps only each layer's input"))
    if loss_fn.keeps:
        advice.append((1 / 3, "a shorter data.sequence_length, or shorter rows of your own, shrink the activations"))
    return advice


def _mesh(hardware: Target, config: MeshConfig, stages: int, *, has_compiler: bool) -> Mesh | AbstractMesh:
    card = hardware.card
    axes = abstract_mesh(config, hardware.devices, stages)
    if card and not has_compiler:
        return AbstractMesh(axes.axis_sizes, axes.axis_names, abstract_device=AbstractDevice(card.name, None, "gpu"))
    return make_mesh(config, gpu_compiler.devices(card, axes.size) if card else hardware.tpu_devices(), stages)


@contextlib.contextmanager
def _on_target(program: Program) -> Iterator[None]:
    with jax.set_mesh(program.spec.mesh), as_if_local(program.spec.mesh.devices.flat[0]):
        yield


def _batch_shapes(batch: PyTree, program: Program) -> PyTree:
    mesh = program.spec.mesh
    rows = batches.row_sharding(batches.count_rows(batch), mesh)

    def shape(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)

    all_shared = jax.tree.map(lambda leaf: shape(leaf, batches.shared_sharding(leaf, mesh)), batch)
    return over_rows(lambda leaf: shape(leaf, rows), all_shared)


def _lower(program: Program, batch: PyTree, *, lockstep: bool = False) -> tuple[jax.stages.Lowered, bool]:
    """The step, and whether it calls cuDNN's attention."""
    with _on_target(program):
        traced = program.jit_step(lockstep).trace(program.abstract_state, _batch_shapes(batch, program))
        return traced.lower(), "dot_product_attention_fwd" in str(traced.jaxpr)


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any], state_bytes: int, hardware: Target) -> _Compiled:
    try:
        compiled = lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        return _read_refusal(str(error), state_bytes, hardware)
    m: Any = compiled.memory_analysis()
    total = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes
    return _Compiled(total, m.temp_size_in_bytes, compiled.as_text() or "", m.host_temp_size_in_bytes)


def _read_refusal(message: str, state_bytes: int, hardware: Target) -> _Compiled:
    """A TPU's compiler gives no program that does not fit, but says what its temporaries, or all of it, would need."""
    found = re.search(
        r"(temporaries \(|Used )([\d.]+)([BKMGT])(?:\)| of \S+ hbm)|Allocation \(size=(\d+)\).*hbm", message
    )
    if not found:
        raise ConfigError(f"the compiler for {hardware.name} refuses this step: {' '.join(message.split())[:600]}")
    size = int(found[4] or float(found[2]) * _UNITS[found[3]])
    if found[1] == "Used ":
        return _Compiled(size, max(0, size - state_bytes), "")
    return _Compiled(size + state_bytes, size, "")
