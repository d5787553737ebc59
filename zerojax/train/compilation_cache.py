"""JAX's persistent cache of compiled programs, as the trainer uses it."""

import contextlib
import logging
import uuid
from pathlib import Path

import jax

from zerojax.data.cache import cache_home
from zerojax.files.paths import is_remote
from zerojax.runtime.compat import turn_off_compilation_cache
from zerojax.runtime.hosts import Hosts
from zerojax.train.side_output import warning_on_failure

_log = logging.getLogger("zerojax")


def keep_compiled_programs() -> None:
    """Turns the cache on, unless the environment already says where it is or that it is off."""
    folder = cache_home() / "compiled"
    if jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir is None:
        with warning_on_failure(f"the compilation cache {folder}"):  # which only means compiling again
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))


def drop_unless_shared(hosts: Hosts) -> None:
    """Turns the cache off on all processes unless they all see the same folder.

    Only process 0 writes to it. If that process alone found a program there, the others would compile without it,
    and on GPUs they would wait for its share of the autotuning.
    """
    if len(hosts.processes) == 1:
        return
    folder = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    name = hosts.from_leader("check the compilation cache", lambda: f".probe-{uuid.uuid4().hex}")
    probe = Path(folder, name) if folder and not is_remote(folder) else None
    if probe and hosts.is_leader:
        with contextlib.suppress(OSError):
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
    hosts.exchange("check the compilation cache", None)
    sees_it = hosts.exchange("check the compilation cache", probe.exists() if probe else bool(folder))
    if probe and hosts.is_leader:
        with contextlib.suppress(OSError):
            probe.unlink()
    if folder and not all(sees_it.values()):
        turn_off_compilation_cache()
        if hosts.is_leader:
            _log.warning(
                "the hosts do not share %s, so a restart will compile again; set JAX_COMPILATION_CACHE_DIR to a "
                "shared folder or a gs:// path",
                folder,
            )
