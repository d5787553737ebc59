"""Handles DeepSpeed keys with no translation: each is refused, or reported as having no effect or as unknown."""

import difflib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zerojax.config.deepspeed.document import Document, Layer
from zerojax.config.schema import Config
from zerojax.errors import ConfigError, close_match, format_list, format_problems


def _keys(names: str, prefix: str = "") -> list[str]:
    return [f"{prefix}{name}" for name in names.split()]


def _is_true(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "0.0", "{}", "[]")


_ZERO = "zero_optimization."
_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
_BUFFERS = "nvme_path buffer_count buffer_size max_in_cpu pin_memory pipeline_read pipeline_write fast_init ratio"

# Keys that DeepSpeed itself has removed. A config that has one relies on behaviour that no longer exists.
_REMOVED_FROM_ZERO = "mics_shard_size mics_hierarchical_params_gather zeropp_loco_param"
_REMOVED = (
    *_keys("graph_harvesting sparse_attention nebula compression_training amp quantize_training sparse_gradients"),
    *_keys("eigenvalue elasticity curriculum_learning progressive_layer_drop"),
    *_keys(_REMOVED_FROM_ZERO, _ZERO),
    *_keys(_REMOVED_FROM_ZERO, "zero."),
)
# Features that zerojax lacks, each with a test of whether a value switches it on. If it is off, its keys are ignored.
_UNSUPPORTED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_keys("zenflow reflow", _ZERO), lambda value: value is not False),
    **dict.fromkeys(
        _keys("zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients", _ZERO)
        + _keys("super_offload offload_optimizer.super_offload", _ZERO)
        + _keys("hybrid_engine.enabled autotuning.enabled data_efficiency.enabled zenflow super_offload")
        + _keys("weight_quantization data_types.param_dtype data_types.buffer_dtype fp16.fp16_master_weights_and_grads")
        + _keys("bf16_master_weights_and_grads bf16_optimizer_states", "bf16.")
        + _keys("amsgrad maximize dampening eps_inside_sqrt max_grad_norm", "optimizer.params."),
        _is_true,
    ),
    "gradient_allreduce_op": lambda value: value != "mean",
}
_NO_EFFECT_BY_PREFIX = {
    "": """prescale_gradients gradient_predivide_factor disable_allgather zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer compile aio activation_checkpointing managed_gradient_accumulation steps_per_print
        tensorboard wandb comet csv_monitor wall_clock_breakdown memory_breakdown timers flops_profiler comms_logger
        dump_state log_level disable_python_gc dataloader_drop_last vocabulary_size seq_parallel_communication_data_type
        use_data_before_expert_parallelism tensor_parallel expert_parallel hybrid_engine autotuning data_efficiency
        checkpoint pipeline communication_data_type data_types.keep_in_fp32_modules optimizer.legacy_fusion
        torch_autocast.lower_precision_safe_modules""",
    "bf16.": "immediate_grad_update check_grad_overflow check_overflow",
    "optimizer.params.": "torch_adam fused foreach set_grad_none fp32_optimizer_states ns_method",
    _ZERO: f"""overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
        allgather_bucket_size use_multi_rank_bucket_allreduce sub_group_size round_robin_gradients
        memory_efficient_linear cpu_offload_use_pin_memory load_from_fp32_weights elastic_checkpoint
        ignore_unused_parameters legacy_stage1 parameter_alignment pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks leaf_module compute_grad_norm retain_gpu_grad_partition_until_step
        save_muon_momentum_buffer_in_memory zero_hpz_partition_size {_STAGE_3}""",
    f"{_ZERO}stage3_": _STAGE_3,
    f"{_ZERO}offload_param.": _BUFFERS,
    f"{_ZERO}offload_optimizer.": f"{_BUFFERS} cpuadam_cores_perc",
}
NO_EFFECT = [key for prefix, names in _NO_EFFECT_BY_PREFIX.items() for key in _keys(names, prefix)]
BLOCKS = _keys("optimizer scheduler fp16 bf16 bfloat16 torch_autocast data_types zero_optimization")
"""An unknown key in one of these could change the result, so it is an error."""

TOP_LEVEL = {key.partition(".")[0] for key in (*BLOCKS, *NO_EFFECT, *_UNSUPPORTED)} | {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    "sequence_parallel_size",
}
_WITH_EFFECT = TOP_LEVEL - set(NO_EFFECT)
_MOST_UNKNOWN = 100  # top-level keys


def refuse_removed_keys(layers: Sequence[Layer]) -> None:
    """Raises if any of the layers has a removed key, whatever its value."""
    found = {
        f"{origin}: '{removed}' was removed from DeepSpeed and zerojax does not have it; delete the key": None
        for origin, layer in layers
        for parts in (key.split(".") for key in _two_levels(layer))
        for removed in (parts[0], ".".join(parts[:2]))
        if removed in _REMOVED
    }
    if found:
        raise ConfigError(format_problems(found))


def _two_levels(layer: Mapping[str, Any]) -> list[str]:
    nested = [f"{key}.{inner}" for key, value in layer.items() if isinstance(value, Mapping) for inner in value]
    return [*map(str, layer), *nested]


def refuse_unsupported(document: Document) -> None:
    errors = {
        f"{document.origin(key)}: {feature}: zerojax does not have this feature; delete the key, or switch it off": None
        for feature, is_on in _UNSUPPORTED.items()
        for key in document.unread(feature)
        if is_on(document.peek(key))
    }
    if errors:
        raise ConfigError(format_problems(errors))


def report_unread_keys(document: Document) -> None:
    stages = document.get("pipeline.stages", 0)
    if _is_true(stages) and str(stages) not in ("1", "1.0"):
        warnings.warn(
            f"{document.origin('pipeline.stages')}: DeepSpeed's pipeline block makes no pipeline; for one, add "
            f"'pipeline.stages={stages}' as a source of its own",
            stacklevel=4,
        )
    ignored: dict[str, None] = {}
    for name in (*NO_EFFECT, *_UNSUPPORTED):
        for key in document.unread(name):
            ignored[name] = None
            document.get(key)
    unknown = {key.partition(".")[0]: document.origin(key) for key in document.unread()}
    unknown = {top: origin for top, origin in unknown.items() if top not in BLOCKS}
    if len(unknown) > _MOST_UNKNOWN:
        unknown_keys = f"{len(unknown):,} keys are unknown; remove them: {format_list(unknown)}"
        raise ConfigError(format_problems([f"{next(iter(unknown.values()))}: {unknown_keys}"]))
    if errors := format_problems(itertools.chain(_meant_to_apply(unknown), _unknown_in_blocks(document))):
        raise ConfigError(errors)
    for top, origin in unknown.items():
        warnings.warn(f"{origin}: the unknown key '{top}' is ignored", stacklevel=4)
    if ignored:
        warnings.warn(f"these DeepSpeed keys have no effect under XLA: {', '.join(ignored)}", stacklevel=4)


def _meant_to_apply(unknown: dict[str, str]) -> Iterator[str]:
    """DeepSpeed ignores unknown top-level keys, so files have notes there. These ones would change the result."""
    for top, origin in unknown.items():
        if top in Config.model_fields:
            yield f"{origin}: '{top}' is not DeepSpeed's; remove it, or give zerojax's keys in a source of their own"
        elif near := difflib.get_close_matches(top.lower(), _WITH_EFFECT, n=1, cutoff=0.85):
            yield f"{origin}: unknown key '{top}'; did you mean '{near[0]}'?"


def _unknown_in_blocks(document: Document) -> Iterator[str]:
    for key in document.unread():
        top, where = key.partition(".")[0], f"{document.origin(key)}: "
        if top in BLOCKS and document.peek(key) != {}:
            known = {name for name in (*document.known_keys, *NO_EFFECT) if name.startswith(f"{top}.") and name != key}
            if key in BLOCKS or any(name.startswith(f"{key}.") for name in known):
                yield f"{where}{key} should be a block of keys and values; got {document.peek(key)!r}"
            else:
                parent, _, word = key.rpartition(".")
                names = {name.rpartition(".")[2]: name for name in sorted(known, key=lambda n: n.startswith(parent))}
                hint = f"did you mean '{names[near]}'?" if (near := close_match(word, names)) else "remove it"
                yield f"{where}'{key}' is unknown, or not for this type; {hint}"
