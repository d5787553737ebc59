"""Reads this process's place in a job of Open MPI, Slurm, a TPU pod or Kubernetes."""

import functools
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from zerojax.errors import ConfigError
from zerojax.runtime.compat import cluster_readers

_log = logging.getLogger("zerojax")


class Job(NamedTuple):
    processes: int
    process_id: int
    find_coordinator: Callable[[int], str] | None = None
    local_id: int | None = None  # among the job's processes on this host
    local_processes: int | None = None

    def coordinator(self, seconds: int) -> str:
        """Where process 0 listens. Finding that out may take waiting for the other processes."""
        assert self.find_coordinator
        try:
            return os.environ.get("JAX_COORDINATOR_ADDRESS") or self.find_coordinator(seconds)
        except (ImportError, OSError, RuntimeError) as error:
            raise ConfigError(f"cannot find this job's process 0 ({error}); add --coordinator HOST:PORT") from None

    def gpus(self) -> list[int] | None:
        """Which of the GPUs that this process sees it should take. None stands for all, or for the user's choice."""
        visible = _visible_gpus()
        # The launcher may have shared them out already. Slurm's count is written as 4 or as h100:4.
        is_bound = str(visible) in ("1", os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2])
        if self.local_id is None or self.local_processes == 1 or is_bound or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            return None
        if self.local_processes and 0 < visible < self.local_processes:
            raise ConfigError(
                f"this host has {self.local_processes} processes for {visible} GPUs; "
                "start one process for each GPU, or one for each host"
            )
        if self.local_processes and visible > self.local_processes and self.local_id == 0:
            _log.warning(
                "%d of this host's %d GPUs stay idle; start one process for each GPU, or one for each host",
                visible - self.local_processes,
                visible,
            )
        return [self.local_id]


def find_job() -> Job | None:
    """The job of several processes that this one is part of, if there is one."""
    readers, job = cluster_readers(), None
    # Open MPI comes first, since mpirun inside a Slurm job leaves Slurm's variables as they are for its daemons.
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        size, rank, local_id, local_size = (
            _number(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")
        )
        find = functools.partial(_open_mpi_coordinator, readers, is_one_host=size == local_size)
        job = Job(size or 1, rank or 0, find, local_id, local_size)
    else:
        # Any pod has Kubernetes' variables, but only those of an indexed Job have a place among others.
        names = ["slurm", "gcetpu", "gketpu", *(["k8s"] if "JOB_COMPLETION_INDEX" in os.environ else [])]
        job = next(filter(None, (_read(name, readers[name]) for name in names if name in readers)), None)
    if job and sys.platform == "linux" and len(cores := os.sched_getaffinity(0)) <= 2 < (os.cpu_count() or 0) // 2:
        _log.warning(
            "this process may use only %d of the host's %d CPUs, which slows compiling and reading data; "
            "give srun --cpus-per-task, or mpirun --bind-to none",
            len(cores),
            os.cpu_count(),
        )
    return job if job and job.processes > 1 else None


def _read(name: str, reader: Any) -> Job | None:
    try:
        if not reader.is_env_present():
            return None
        if (processes := reader.get_process_count()) == 1:
            return Job(1, 0)
        place = (reader.get_local_process_id(), _slurm_tasks_here()) if name == "slurm" else (None, None)
        return Job(processes, reader.get_process_id(), functools.partial(_address, reader), *place)
    except Exception as error:  # each reader has libraries and errors of its own
        raise ConfigError(
            f"cannot read this {name} job ({error}); pass --coordinator, --num-processes and --process-id"
        ) from None


def _address(reader: Any, seconds: int) -> str:
    return reader.get_coordinator_address(seconds, os.environ.get("JAX_COORDINATOR_PORT"))


def _open_mpi_coordinator(readers: dict[str, Any], seconds: int, *, is_one_host: bool) -> str:
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # up to Open MPI 4, the address of mpirun
        return _address(readers["ompi"], seconds)
    if is_one_host:
        port = 61440 + zlib.crc32(os.environ.get("PMIX_NAMESPACE", "").encode()) % 4096  # one for each job
        return f"127.0.0.1:{os.environ.get('JAX_COORDINATOR_PORT') or port}"
    if readers["mpi4py"].is_env_present():
        return _address(readers["mpi4py"], seconds)
    raise ConfigError(
        "Open MPI 5 does not tell its processes where rank 0 is; add --coordinator HOST:PORT with the host of rank 0 "
        "and a free port, or run pip install mpi4py"
    )


def _slurm_tasks_here() -> int | None:
    """Slurm lists the tasks of each node as in `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return tasks[node] if node < len(tasks) else None


def _visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([entry for entry in listed.split(",") if entry.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _number(variable: str) -> int | None:
    return int(os.environ[variable]) if variable in os.environ else None
