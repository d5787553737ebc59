"""Replaces each config source that is in DeepSpeed's format by the equivalent native keys."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from zerojax.config.deepspeed import leftovers
from zerojax.config.deepspeed.document import UNSET, Document, Layer
from zerojax.config.deepspeed.optimizers import translate_optimizer
from zerojax.config.schema import Config

_ZERO = "zero_optimization."
_BATCH = {
    "train_batch_size": "batch.size",
    "train_micro_batch_size_per_gpu": "batch.rows_per_device",
    "gradient_accumulation_steps": "batch.microbatches",
}
_DTYPES = {
    name: dtype
    for dtype, short in {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}.items()
    for name in (short, dtype, f"torch.{dtype}")
} | {"bfp16": "bfloat16"}


def translate(layers: Sequence[Layer]) -> list[Layer]:
    """Returns `layers` in native, possibly dotted, keys. If any was DeepSpeed's, its defaults are put first."""
    priorities = [priority for priority, (_, layer) in enumerate(layers) if _is_deepspeed(layer)]
    if not priorities:
        return list(layers)
    document = Document([(origin, _modernize(layer)) for origin, layer in layers], priorities)
    leftovers.refuse_unsupported(document)
    document.defaults({"zero.stage": 0, "precision.compute": "float32"})
    for section in (_translate_batch, _translate_mesh, _translate_zero, _translate_precision, translate_optimizer):
        section(document)
    document.copy("gradient_clipping", "optimizer.clip_norm")
    document.copy("tensorboard.enabled", "report.tensorboard")
    leftovers.report_unread_keys(document)
    native = {priority: [layer] for priority, layer in enumerate(layers) if priority not in priorities}
    return [layer for _, place in sorted((native | document.translated).items()) for layer in place]


def _is_deepspeed(layer: Mapping[str, Any]) -> bool:
    optimizer = layer.get("optimizer")
    has_type = isinstance(optimizer, Mapping) and bool({"type", "params"} & optimizer.keys())
    return has_type or bool((leftovers.TOP_LEVEL - Config.model_fields.keys()) & layer.keys())


def _modernize(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrites the older forms of `bf16` and `zero_optimization` to their current ones."""
    layer = {"bf16" if key == "bfloat16" and "bf16" not in layer else key: value for key, value in layer.items()}
    if isinstance(layer.get("zero_optimization"), bool):
        layer["zero_optimization"] = {"stage": int(layer["zero_optimization"])}
    return layer


def _translate_batch(document: Document) -> None:
    """If two of the three batch keys are given, they determine the third, even if an earlier source set it."""
    given = [key for key in _BATCH if key in document]
    for key, native_key in _BATCH.items():
        document.copy(key, native_key)
        if len(given) == 2 and key not in given:
            document.set(min(given, key=document.priority), native_key, UNSET)


def _translate_mesh(document: Document) -> None:
    """DeepSpeed takes both 0 and 1 for an axis that is not used."""
    sizes = {f"tensor_parallel.{key}": "mesh.tensor" for key in ("tp.tp_size", "tp_size", "autotp_size")}
    if document.flag("expert_parallel.enabled") is not False:
        sizes |= {f"expert_parallel.{key}": "mesh.expert" for key in ("ep_size", "autoep_size")}
    for key, native_key in (sizes | {"sequence_parallel_size": "mesh.context"}).items():
        if document.number(key, 1) > 1:
            document.copy(key, native_key)


def _translate_zero(document: Document) -> None:
    document.copy(_ZERO + "stage", "zero.stage")
    older = {"optimizer": ("cpu_offload",), "param": ("cpu_offload_param", "cpu_offload_params")}
    for kind, native_key in (("optimizer", "zero.offload_optimizer"), ("param", "zero.offload_params")):
        for key in older[kind]:
            document.copy(_ZERO + key, native_key)
        key = f"{_ZERO}offload_{kind}.device"
        document.set(key, native_key, document.choice(key, {"none": False, "cpu": True}))
    if str(document.get(_ZERO + "stage", document.native("zero.stage"))) != "3":
        return  # the rest is only for stage 3
    key = document.first_present(_ZERO + "stage3_param_persistence_threshold", _ZERO + "param_persistence_threshold")
    document.copy(key, "zero.min_shard_size")
    if document.number(key := _ZERO + "zero_hpz_partition_size", 1) > 1:
        document.copy(key, "mesh.shards")


def _translate_precision(document: Document) -> None:
    autocast = document.choice("torch_autocast.dtype", _DTYPES, "float16")
    switches = {"fp16.enabled": "float16", "bf16.enabled": "bfloat16", "torch_autocast.enabled": autocast}
    on = {key: dtype for key, dtype in switches.items() if document.flag(key)}
    if {"fp16.enabled", "bf16.enabled"} <= on.keys():
        raise document.error("fp16.enabled", "bf16.enabled is true as well; switch one of them off")
    compute, off = document.native("precision.compute"), [key for key in list(switches)[:2] if key in document]
    if not on and (len(off) == 2 or any(switches[key] == compute for key in off)):
        on = {min(off, key=document.priority): "float32"}
    for key, compute in on.items():
        document.set(key, "precision.compute", compute)

    key = "data_types.grad_accum_dtype"
    document.set(key, "precision.accumulate", document.choice(key, _DTYPES))
    if document.choice("communication_data_type", _DTYPES) not in (None, compute or "float32"):
        warnings.warn("communication_data_type has no effect: XLA reduces gradients in the compute dtype", stacklevel=4)
    casts_inputs = bool(document.flag("fp16.auto_cast") and compute == "float16")
    document.set("fp16.auto_cast", "precision.cast_inputs", casts_inputs)

    scale, power = document.number("fp16.loss_scale"), document.number("fp16.initial_scale_power")
    document.set("fp16.initial_scale_power", "precision.loss_scale.initial", 2.0 ** min(power or 0, 127))
    document.set("fp16.loss_scale", "precision.loss_scale.dynamic", not scale)
    if scale:
        latest = max("fp16.loss_scale", "fp16.initial_scale_power", key=document.priority)
        document.set(latest, "precision.loss_scale.initial", scale)
    names = {"loss_scale_window": "window", "hysteresis": "hysteresis", "consecutive_hysteresis": "refill_each_step"}
    for key, native_key in names.items():
        document.copy(f"fp16.{key}", f"precision.loss_scale.{native_key}")
    # DeepSpeed takes a minimum of 0 as no lower bound, but the native key must be positive.
    minimum = document.number("fp16.min_loss_scale") or 2.0**-24
    document.set("fp16.min_loss_scale", "precision.loss_scale.minimum", minimum)
