"""Joins the other processes of a run, and leaves without waiting for dead ones."""

import argparse
import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax

from zerojax.errors import ConfigError, PeerError
from zerojax.runtime.hosts import Hosts
from zerojax.train.jobs import Job, find_job

_HEARTBEAT_SECONDS = 30  # a process that is silent for this long is dead, and JAX ends the others
_FAREWELL_SECONDS = 5.0


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `join` takes."""
    hosts = parser.add_argument_group("several hosts", "Found without these flags on TPU pods, Slurm and Open MPI.")
    hosts.add_argument(
        "--coordinator", metavar="HOST:PORT", help="where process 0 listens; in a job it may stand alone"
    )
    hosts.add_argument("--num-processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I", help="from 0 to N-1")
    hosts.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="how long to wait for a late process (default 300)",
    )


def join(coordinator: str | None, processes: int | None, process_id: int | None, seconds: float) -> None:
    """Starts `jax.distributed` from the three flags, or else from a job of several processes, if there is one."""
    if not 0 < seconds < 1e6:
        raise ConfigError(f"--timeout should be a positive number of seconds; got {seconds:g}")
    flags = {"--coordinator": coordinator, "--num-processes": processes, "--process-id": process_id}
    missing = [flag for flag, value in flags.items() if value is None]
    job = find_job() if processes is None and process_id is None else None
    if not job and 0 < len(missing) < len(flags):
        raise ConfigError(f"{', '.join(flags)} go together; add {' and '.join(missing)}")
    if processes is not None and process_id is not None:
        if not 0 <= process_id < processes:
            raise ConfigError(
                f"--process-id should be from 0 to {processes - 1} with --num-processes {processes}; got {process_id}"
            )
        job = Job(processes, process_id)
    if coordinator is not None:
        _check_address(coordinator)
    if not job or job.processes == 1:
        return

    jax.config.update("jax_enable_preemption_service", False)  # SIGTERM is the trainer's to handle
    # JAX aborts the process when its own time runs out, so give up a little before it does.
    late = f"the {job.processes} processes did not all join within {seconds:g} s; check that each was started, "
    with time_limit(seconds, lambda: _exit(late + "with its own --process-id, and can reach the coordinator")):
        address = coordinator or job.coordinator(int(seconds))
        is_loopback = re.match(r"(localhost|\[::1\]|127\.[\d.]+):", address)
        jax.distributed.initialize(
            address,
            job.processes,
            job.process_id,
            job.gpus(),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if is_loopback else None,  # else every interface
            initialization_timeout=int(seconds) + 30,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
        jax.devices()


@contextlib.contextmanager
def time_limit(seconds: float, give_up: Callable[[], object]) -> Iterator[None]:
    """Calls `give_up` on another thread if the block takes longer."""
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def fail(message: str) -> NoReturn:
    """Ends a process that has joined others. A normal exit would wait for them all, and some may be dead."""
    _say(message)
    hosts = Hosts.of()
    # If they are failing too, let them say why before the coordinator goes, which aborts them.
    with contextlib.suppress(PeerError):
        hosts.exchange("fail", None, _FAREWELL_SECONDS)
    time.sleep(1 if hosts.is_leader else 0)
    os._exit(1)


def _check_address(coordinator: str) -> None:
    address = re.fullmatch(r"[^\s/]+:(\d+)", coordinator)
    if not address or not 0 < int(address[1]) < 65536:
        raise ConfigError(f"--coordinator should be HOST:PORT of process 0, such as node1:7777; got '{coordinator}'")


def _exit(message: str) -> NoReturn:
    _say(message)
    os._exit(1)


def _say(message: str) -> None:
    sys.stdout.flush()
    print(f"error: {message}", file=sys.stderr, flush=True)
