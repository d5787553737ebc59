"""Compiles the engine's own step for a target, allocating nothing."""

import re
from typing import Any

import jax
import optax

from zerojax.config import ConfigSource, load_config
from zerojax.engine import batches
from zerojax.engine.initialize import prepare
from zerojax.engine.loss import LossFn
from zerojax.engine.program import Program
from zerojax.engine.summary import summarize
from zerojax.errors import ConfigError
from zerojax.kernels.gpus import half_dtype
from zerojax.models import language_model_loss
from zerojax.plan.hlo import traffic
from zerojax.plan.report import Plan, advise
from zerojax.plan.targets import parse_target
from zerojax.sharding.mesh import DATA, abstract_mesh, make_mesh, row_shards
from zerojax.trees import PyTree

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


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

    Args:
        model: as for `initialize`. With a builder, no weight is ever made.
        batch: a global batch, or `jax.ShapeDtypeStruct`s like one.
    """
    hardware, settings = parse_target(target), load_config(config)
    if hardware.topology:
        mesh: Any = make_mesh(settings.mesh, hardware.tpu_devices(), settings.pipeline.stages)
    else:
        mesh = abstract_mesh(settings.mesh, hardware.devices, settings.pipeline.stages)
        if settings.precision.compute == "auto":
            settings = load_config(settings, f"precision.compute={half_dtype(hardware.capability)}")
    program, _ = prepare(model, loss_fn, settings, optimizer=optimizer, mesh=mesh)
    settings, summary, rows = program.plan.config, summarize(program), batches.count_rows(batch)
    batches.check_rows(rows, settings.batch, mesh)

    sizes, hlo = {kind: summary.bytes_per_device[kind] for kind in ("weights", "optimizer")}, ""
    if hardware.topology:
        total, temporaries, hlo = _compile(program, batch, sum(sizes.values()))
        sizes |= {"temporaries": temporaries, "other": max(0, total - temporaries - sum(sizes.values()))}
    else:
        sizes |= {"gradients": summary.bytes_per_device["gradients"], "other": summary.bytes_per_device["model_state"]}
        total = sum(sizes.values())
    rows_each = rows // row_shards(mesh) // settings.batch.microbatches
    remat = settings.model.remat if loss_fn is language_model_loss else None
    return Plan(
        target=target,
        mesh=dict(mesh.shape),
        parameters=sum(summary.groups.values()),
        compiled=bool(hardware.topology),
        bytes_per_device=total,
        capacity=hardware.capacity,
        bytes_by_kind=sizes,
        offloaded_bytes=summary.offloaded_bytes,
        collectives=traffic(hlo, mesh.size) if hlo else {},
        bubble=float(program.plan.schedule.bubble) if program.plan.schedule else 0.0,
        advice=advise(settings, sizes, rows_each, mesh.shape[DATA], remat) if total > hardware.capacity else [],
        hlo=hlo,
    )


def _compile(program: Program, batch: PyTree, state_bytes: int) -> tuple[int, int, str]:
    """The step's bytes per device, the temporaries among them, and its text if it fits."""
    rows = batches.row_sharding(batches.count_rows(batch), program.plan.mesh)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=rows), batch
    )
    with jax.set_mesh(program.plan.mesh):
        lowered = program.step.lower(program.abstract_state, shapes)
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        return *_read_refusal(str(error), state_bytes), ""
    m: Any = compiled.memory_analysis()
    total = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes
    return total, m.temp_size_in_bytes, compiled.as_text() or ""


def _read_refusal(message: str, state_bytes: int) -> tuple[int, int]:
    """The compiler gives no program that does not fit, but says what its temporaries, or all of it, would need."""
    found = re.search(
        r"(temporaries \(|Used )([\d.]+)([BKMGT])(?:\)| of \S+ hbm)|Allocation \(size=(\d+)\).*hbm", message
    )
    if not found:
        raise ConfigError(f"the TPU compiler refuses this step: {' '.join(message.split())[:600]}")
    size = int(found[4] or float(found[2]) * _UNITS[found[3]])
    return (size, max(0, size - state_bytes)) if found[1] == "Used " else (size + state_bytes, size)
