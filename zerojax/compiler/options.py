"""The options that the engine's steps are compiled with. They go to each compilation, never into the environment."""

import contextlib
import os
import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zerojax.config.schema import CompilerConfig
from zerojax.errors import ConfigError
from zerojax.runtime.compat import effort_level

# Every supported JAX has these names. Those of the passes that O1 turns on differ from one version to the next.
_FOR_GPUS = {
    # Schedules collectives beside products, and moves a layer's collectives into the next or the previous turn.
    "optimization_level": "O1",
    # Larger gathers leave fewer products to hide behind, and smaller ones leave more of them exposed.
    "xla_gpu_all_gather_combine_threshold_bytes": 2**27,
}
# For a step that spends spare memory, which the engine itself holds to its limit.
_FOR_SPENDING = {
    # XLA overestimates a loop's memory, and would compute again, several times over, what the step has chosen to keep.
    "xla_disable_hlo_passes": "rematerialization",
    # The scheduler would stop overlapping collectives at about 76% of a GPU's memory, however much JAX may use.
    "xla_gpu_memory_limit_slop_factor": 200,
}
# The first rules out atomic additions, and the second also kernels that are chosen by timing them.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_deterministic_ops": True}
_LEVELS = ("optimization_level", "memory_fitting_level")

_options_are_deterministic = jax.make_user_context(False)


def compiler_options(config: CompilerConfig, platform: str, *, remats: bool = True) -> dict[str, Any]:
    """For `jax.jit`: the engine's own options, less those that the user has set for all of JAX, under the config's."""
    chosen: dict[str, Any] = {}
    if platform == "gpu":
        taken = {*_xla_flags(), *(name for name in _LEVELS if jax.config.values[f"jax_{name}"] != "UNKNOWN")}
        wanted = _FOR_GPUS if remats else _FOR_GPUS | _FOR_SPENDING
        chosen = {name: value for name, value in wanted.items() if name not in taken}
        chosen |= _DETERMINISTIC if config.deterministic else {}
    return {
        name: _level(name, value) if name in _LEVELS else value
        for name, value in (chosen | config.options).items()
        if value is not None
    }


def check_options(config: CompilerConfig, mesh: Mesh) -> None:
    """Has the compiler of `mesh` read each of the config's options, by compiling a function that does nothing."""
    nothing = jax.ShapeDtypeStruct((), np.float32, sharding=NamedSharding(mesh, PartitionSpec()))
    for name, value in config.options.items():
        if value is None or name in _LEVELS:
            continue
        try:
            jax.jit(lambda x: x, compiler_options={name: value}).lower(nothing).compile()
        except jax.errors.JaxRuntimeError as error:
            raise ConfigError(
                f"compiler.options.{name}: the compiler of JAX {jax.__version__} refuses it "
                f"({str(error).splitlines()[0]}); correct it, or set it to null"
            ) from None


def tracing_for(options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Tells the kernels that are traced inside which options they will be compiled with."""
    return _options_are_deterministic(any(options.get(name) is True for name in _DETERMINISTIC))


def is_deterministic() -> bool:
    """Whether the function that is being traced will be compiled to give the same bits on every run."""
    flags = _xla_flags()
    return _options_are_deterministic.value or any(flags.get(name) in ("", "true", "1") for name in _DETERMINISTIC)


def _level(name: str, value: Any) -> Any:
    if str(value).upper() not in ("O0", "O1", "O2", "O3"):
        raise ConfigError(f"compiler.options.{name} should be O0, O1, O2, O3 or null; got {value!r}")
    return effort_level(str(value).upper())


def _xla_flags() -> dict[str, str]:
    return dict(re.findall(r"--(\w+)=?(\S*)", os.environ.get("XLA_FLAGS", "").lower()))
