"""What zerojax needs from Python and its libraries that has no public name, and their faults that it avoids."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
from jax._src import (
    array,
    clusters,
    config,
    core,
    debugging,
    distributed,
    named_sharding,
    pjit,
    profiler,
    shard_map,
    xla_bridge,
)
from jax._src import compilation_cache as cache_entries
from jax._src import mesh as mesh_context
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.interpreters import batching
from jax._src.random import prng
from jax.experimental.compilation_cache import compilation_cache
from jax.interpreters import partial_eval
from jax.sharding import Mesh, NamedSharding


@contextlib.contextmanager
def replacing(namespace: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """Sets entries of the environment, or of an object's `vars`, until the block ends."""
    earlier = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        namespace.update(earlier)
        for name in values.keys() - earlier.keys():
            namespace.pop(name, None)


def coordination_client() -> Any:
    """The client of `jax.distributed`'s service, with its barriers and key-value store."""
    return distributed.global_state.client


def cluster_readers() -> dict[str, Any]:
    """JAX's readers for each kind of job, by name. Those for TPUs ask a metadata server only on a TPU's host."""
    return {kind.name or "k8s": kind for kind in clusters.ClusterEnv._cluster_types}


def mesh_in_context() -> Mesh:
    """The mesh that `jax.set_mesh` has set, or an empty one. Unlike `jax.sharding.get_mesh`, it works under `jit`."""
    return mesh_context.get_concrete_mesh()


def is_tracing() -> bool:
    return not core.trace_state_clean()


def is_vmapped(value: Any) -> bool:
    return isinstance(value, batching.BatchTracer)


def axis_environment() -> Any:
    """It has the `axis_names()` that collectives may use, and the `spmd_axis_names` of the enclosing `vmap`s."""
    return core.get_axis_env()


class ShardingInternals:
    """The private functions through which a sharding enters JAX."""

    read_out_sharding = pjit.canonicalize_sharding
    read_jit_sharding = pjit._create_sharding_for_array
    retyped_mesh = pjit._get_new_mesh
    check_names = named_sharding._check_mesh_resource_axis
    forget_checked_specs = named_sharding.check_pspec.cache_clear
    array_type = array._get_aval_array
    key_type = core.pytype_aval_mappings[prng.PRNGKeyArray]
    make_shard_map = shard_map._shard_map
    check_shard_map = shard_map._shmap_checks
    inferred_specs = shard_map.Infer


def keep_mesh(manager: Any) -> None:
    """Initialises a `jax.set_mesh` that changes nothing."""
    manager.prev_abstract_mesh = mesh_context.get_abstract_mesh()
    manager.prev_mesh = mesh_context.get_concrete_mesh()


def trace_context() -> Any:
    """All that a trace depends on besides its arguments, such as the mesh and JAX's settings."""
    return config.trace_context()


def backend_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def effort_level(name: str) -> Any:
    """The value of the compiler option `optimization_level` for a name such as "O1"."""
    if jax.__version_info__ < (0, 11):
        return config.EffortLevel(name).value  # type: ignore[attr-defined]
    return jax.CompilerEffortLevel(name)


def load_cuda_plugin() -> None:
    """Registers the plugin's compiler, which JAX drops with a logged traceback if it looks for a GPU and finds none.

    The backends start first, so that JAX never tries to run on a plugin that was registered without its checks.
    """
    with replacing(vars(xla_bridge.logger), disabled=True):
        jax.devices()
    if "cuda" not in xla_bridge._topology_factories:
        with replacing(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            importlib.import_module("jax_plugins.xla_cuda13").initialize()
        for callback in xla_bridge._plugin_callbacks:  # such as the partitioning of JAX's own cuDNN attention
            callback(c_api=xla_bridge._backend_factories["cuda"].c_api)


@contextlib.contextmanager
def as_if_local(device: Any) -> Iterator[None]:
    """JAX's cuDNN attention and Mosaic GPU ask the local backend what a GPU can do. This answers for `device`."""
    if device.platform != "gpu":
        yield
        return
    capability = float(device.compute_capability)
    with (
        replacing(vars(jax.extend.backend), get_default_device=lambda: device),
        replacing(
            vars(fused_attention_stablehlo),
            check_compute_capability=lambda least: capability >= float(least),
            is_cuda_compute_capability_equal=lambda other: capability == float(other),
        ),
    ):
        yield


def live_part(jaxpr: Any) -> Any:
    """An open jaxpr with the same inputs and results, less the work that those do not need."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars), instantiate=True)[0]


def in_pinned_memory(sharding: NamedSharding) -> NamedSharding:
    """GPUs that only the compiler knows have no memories, and drop the kind. An abstract mesh keeps it."""
    pinned = sharding.with_memory_kind("pinned_host")
    if pinned.memory_kind:
        return pinned
    return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind="pinned_host")


def printing_in_stages() -> contextlib.AbstractContextManager[None]:
    """JAX fails to lower `jax.debug.print` under a `shard_map` that leaves more than one axis to the partitioner."""

    def on_the_first_device(axis_context: Any, *arrays: Any, **params: Any) -> Any:
        axes = tuple(axis for axis in axis_context.mesh.axis_names if axis not in axis_context.manual_axes)

        def call() -> Any:
            is_first = jax.lax.axis_index(axes) == 0
            return jax.lax.cond(is_first, lambda: debugging.debug_callback_p.bind(*arrays, **params), list)

        return jax.shard_map(call, in_specs=(), out_specs=[])()

    return replacing(vars(debugging), _debug_callback_partial_auto=on_the_first_device)


def avoid_cached_programs_over_gloo(mesh: Mesh) -> None:
    """On CPUs only process 0 finds its programs in JAX's persistent cache, and on JAX 0.12 they then deadlock."""
    is_cached = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    if is_cached and mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu":
        turn_off_compilation_cache()


def without_callers() -> contextlib.AbstractContextManager[Any]:
    """A program records the lines that called it, and processes whose programs differ even in those wait for ever."""
    return config.traceback_in_locations_limit(0)


def turn_off_compilation_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()


def removing_unreadable_cache_entries() -> contextlib.AbstractContextManager[None]:
    """JAX never replaces an entry that a kill or a full disk has cut short, so it would compile at every start."""
    read = cache_entries.get_executable_and_time

    def read_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:
            with contextlib.suppress(OSError):
                Path(jax.config.jax_compilation_cache_dir, f"{key}-cache").unlink()
            raise

    return replacing(vars(cache_entries), get_executable_and_time=read_or_remove)


def stop_profile() -> None:
    """If JAX cannot write a profile, it takes that one to be still running, and refuses to start another."""
    try:
        jax.profiler.stop_trace()
    finally:
        profiler._profile_state.reset()


def forget_listings(path: Any) -> None:
    """An `epath.Path` in an object store caches listings, which miss what TensorStore and other hosts write."""
    if file_system := getattr(path._backend, "fs", None):
        file_system(path).invalidate_cache()


def before_threads_stop(function: Callable[[], None]) -> None:
    """Calls `function` at exit while thread pools still take work, which `atexit` is too late for."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
