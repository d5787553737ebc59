"""The keys that translate into nothing: each is refused, listed as having no effect, or warned of as unknown."""

import warnings
from collections.abc import Callable
from typing import Any

from zerojax.config.deepspeed.document import Document
from zerojax.config.schema import Config
from zerojax.errors import ConfigError, nearest


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}{name}" for name in names.split()]


def _is_true(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "0.0", "{}", "[]")


def _above_one(value: Any) -> bool:
    return _is_true(value) and str(value) not in ("1", "1.0")


_ZERO = "zero_optimization."
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
_BUFFERS = "nvme_path buffer_count buffer_size max_in_cpu pin_memory pipeline_read pipeline_write fast_init ratio"

# What zerojax lacks, and whether a value switches it on. A block's other keys then have no effect.
_LACKING: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_under(_ZERO, "zenflow reflow"), lambda value: value is not False),
    **dict.fromkeys(
        _under(_ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients")
        + _under(_ZERO, "super_offload offload_optimizer.super_offload")
        + _under("", "hybrid_engine.enabled autotuning.enabled data_efficiency.enabled expert_parallel.enabled")
        + _under("", "zenflow super_offload weight_quantization data_types.param_dtype data_types.buffer_dtype")
        + _under("fp16.", "fp16_master_weights_and_grads")
        + _under("bf16.", "bf16_master_weights_and_grads bf16_optimizer_states")
        + _under("optimizer.params.", "amsgrad maximize dampening eps_inside_sqrt max_grad_norm"),
        _is_true,
    ),
    **dict.fromkeys(
        _under("tensor_parallel.", "autotp_size tp_size tp.tp_size")
        + _under("", "sequence_parallel_size expert_parallel.autoep_size expert_parallel.ep_size"),
        _above_one,
    ),
    "gradient_allreduce_op": lambda value: value != "mean",
}
NO_EFFECT = (
    _under("", "prescale_gradients gradient_predivide_factor disable_allgather zero_allow_untested_optimizer")
    + _under("", "zero_force_ds_cpu_optimizer compile aio activation_checkpointing managed_gradient_accumulation")
    + _under("", "steps_per_print tensorboard wandb comet csv_monitor wall_clock_breakdown memory_breakdown timers")
    + _under("", "flops_profiler comms_logger dump_state log_level disable_python_gc dataloader_drop_last")
    + _under("", "vocabulary_size seq_parallel_communication_data_type use_data_before_expert_parallelism")
    + _under("", "tensor_parallel sequence_parallel_size expert_parallel hybrid_engine autotuning data_efficiency")
    + _under("", "checkpoint pipeline communication_data_type data_types.keep_in_fp32_modules optimizer.legacy_fusion")
    + _under("", "torch_autocast.lower_precision_safe_modules")
    + _under("bf16.", "immediate_grad_update check_grad_overflow check_overflow")
    + _under("optimizer.params.", "torch_adam fused foreach set_grad_none fp32_optimizer_states ns_method")
    + _under(_ZERO, "overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions")
    + _under(_ZERO, "allgather_bucket_size use_multi_rank_bucket_allreduce sub_group_size round_robin_gradients")
    + _under(_ZERO, "memory_efficient_linear cpu_offload_use_pin_memory load_from_fp32_weights elastic_checkpoint")
    + _under(_ZERO, "ignore_unused_parameters legacy_stage1 parameter_alignment pipeline_loading_checkpoint")
    + _under(_ZERO, "override_module_apply log_trace_cache_warnings enable_sanity_checks leaf_module compute_grad_norm")
    + _under(_ZERO, "retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory zero_hpz_partition_size")
    + _under(_ZERO, _STAGE_3)
    + _under(_ZERO + "stage3_", _STAGE_3)
    + _under(_ZERO + "offload_param.", _BUFFERS)
    + _under(_ZERO + "offload_optimizer.", _BUFFERS + " cpuadam_cores_perc")
)
BLOCKS = _under("", "optimizer scheduler fp16 bf16 bfloat16 torch_autocast data_types zero_optimization")
"""An unknown key in one of these could change the result, so it is an error."""

TOP_LEVEL = {key.partition(".")[0] for key in (*BLOCKS, *NO_EFFECT, *_LACKING)} | {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
}


def refuse_what_is_lacking(document: Document) -> None:
    asked = {
        f"{document.origin(key)}: {feature}: zerojax does not have this feature; delete the key, or switch it off": None
        for feature, is_on in _LACKING.items()
        for key in document.unread(feature)
        if is_on(document.peek(key))
    }
    if asked:
        raise ConfigError("\n".join(asked))


def account_for_the_rest(document: Document) -> None:
    if "pipeline.stages" in document and _above_one(stages := document.get("pipeline.stages")):
        warnings.warn(
            f"{document.origin('pipeline.stages')}: DeepSpeed's pipeline block makes no pipeline; for one, add "
            f"'pipeline.stages={stages}' as a source of its own",
            stacklevel=4,
        )
    idle: dict[str, None] = {}
    for name in (*NO_EFFECT, *_LACKING):
        for key in document.unread(name):
            idle[name] = None
            document.get(key)
    errors: list[str] = []
    unknown: dict[str, None] = {}
    for key in document.unread():
        top, where = key.partition(".")[0], f"{document.origin(key)}: "
        if top in BLOCKS and document.peek(key) != {}:
            known = {name for name in (*document.asked, *NO_EFFECT) if name.startswith(f"{top}.") and name != key}
            if key in BLOCKS or any(name.startswith(f"{key}.") for name in known):
                errors.append(f"{where}{key} should be a block of keys and values; got {document.peek(key)!r}")
            else:
                errors.append(
                    f"{where}'{key}' is unknown, or not for this type; did you mean '{nearest(key, known)[0]}'?"
                )
        elif top in Config.model_fields and top not in BLOCKS:
            unknown[
                f"{where}'{top}' is not DeepSpeed's, and is ignored; give zerojax's keys in a source of their own"
            ] = None
        elif top not in BLOCKS:
            unknown[f"{where}the unknown key '{top}' is ignored; the nearest is '{nearest(top, TOP_LEVEL)[0]}'"] = None
    if errors:
        raise ConfigError("\n".join(errors))
    for message in unknown:
        warnings.warn(message, stacklevel=4)
    if idle:
        warnings.warn(f"these DeepSpeed keys have no effect under XLA: {', '.join(idle)}", stacklevel=4)
