"""What zerojax needs from Python and its libraries that has no public name, and their faults that it avoids."""

import threading
from collections.abc import Callable
from typing import Any

import jax
from jax._src import clusters, distributed
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh


def coordination_client() -> Any:
    """The client of `jax.distributed`'s service, with its barriers and key-value store."""
    return distributed.global_state.client


def detected_cluster() -> Any:
    """JAX's reader for the Slurm, Open MPI or TPU job that this process is part of, or None.

    JAX asks a cloud metadata server only on a machine that has TPU chips.
    """
    kinds = (kind for kind in clusters.ClusterEnv._cluster_types if not kind.opt_in_only_method)
    return next((kind for kind in kinds if kind.is_env_present()), None)


def avoid_cached_programs_over_gloo(mesh: Mesh) -> None:
    """On CPUs only process 0 finds its programs in JAX's persistent cache, and on JAX 0.12 they then deadlock."""
    is_cached = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    if is_cached and mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def forget_listings(path: Any) -> None:
    """An `epath.Path` in an object store caches listings, which miss what TensorStore and other hosts write."""
    if file_system := getattr(path._backend, "fs", None):
        file_system(path).invalidate_cache()


def before_threads_stop(function: Callable[[], None]) -> None:
    """Calls `function` at exit while thread pools still take work, which `atexit` is too late for."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
