"""What the launchers' variables say of a process's place, without starting any process."""

import os
import sys
import types

import pytest

from zerojax import ConfigError
from zerojax.train import jobs

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


@pytest.fixture
def find(monkeypatch):
    def with_variables(*variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for part in variables for name, value in part.items()})
        return jobs.find_job()

    return with_variables


def slurm(tasks, node, local_id):
    variables = {"JOB_ID": 1, "STEP_NODELIST": "node[1-4]", "NTASKS": 9, "PROCID": 3, "LOCALID": local_id}
    return {f"SLURM_{name}": x for name, x in (variables | {"STEP_TASKS_PER_NODE": tasks, "NODEID": node}).items()}


def open_mpi_5(local_size):
    variables = {"SIZE": 4, "RANK": 1, "LOCAL_RANK": 1, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in variables.items()}


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (slurm("1(x9)", 3, 0), None),
        (slurm("1,8", 0, 0), None),
        (slurm("1,8", 1, 2), [2]),
        (slurm("1,8", 1, 2) | {"CUDA_VISIBLE_DEVICES": 2}, None),
        (slurm("2(x4),1", 1, 1) | {"SLURM_GPUS_PER_TASK": "h100:8"}, None),
        (slurm("1,8", 1, 2) | {"SLURM_GPUS_PER_TASK": 1}, [2]),
        (slurm("1,8", 1, 2) | {"JAX_LOCAL_DEVICE_IDS": 5}, None),
    ],
)
def test_a_task_that_is_alone_on_its_node_or_was_given_its_gpus_takes_all_that_it_sees(find, variables, gpus):
    job = find(EIGHT_GPUS, variables)
    assert (job.processes, job.process_id, job.gpus()) == (9, 3, gpus)


def test_idle_gpus_too_few_gpus_and_a_single_cpu_are_pointed_out(find, caplog, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    assert find(EIGHT_GPUS, slurm("3(x3)", 1, 0)).gpus() == [0]
    assert "5 of this host's 8 GPUs stay idle" in caplog.text
    assert "only 1 of the host's 96 CPUs" in caplog.text
    with pytest.raises(ConfigError, match="9 processes for 8 GPUs"):
        find(EIGHT_GPUS, slurm("9", 0, 3)).gpus()


def test_open_mpi_5_is_found_also_inside_slurm_and_never_trains_alone(find, monkeypatch):
    job = find(slurm("1(x9)", 0, 0), open_mpi_5(local_size=4), {"JAX_COORDINATOR_PORT": 7})
    assert (job.processes, job.process_id, job.coordinator(1)) == (4, 1, "127.0.0.1:7")

    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ConfigError, match=r"add --coordinator HOST:PORT .* or run pip install mpi4py"):
        find(open_mpi_5(local_size=2)).coordinator(1)

    world = types.SimpleNamespace(Get_rank=lambda: 1, bcast=lambda value, root: "node1:7")
    monkeypatch.setitem(
        sys.modules, "mpi4py", types.SimpleNamespace(__spec__=True, MPI=types.SimpleNamespace(COMM_WORLD=world))
    )
    assert find(open_mpi_5(local_size=2)).coordinator(1) == "node1:7"


@pytest.mark.filterwarnings("error")
def test_a_pod_outside_an_indexed_job_is_one_process_and_a_job_that_cannot_be_read_is_an_error(find, monkeypatch):
    def refuse():
        raise KeyError("job-name")

    config = types.SimpleNamespace(load_incluster_config=refuse)
    monkeypatch.setitem(sys.modules, "kubernetes", types.SimpleNamespace(config=config))
    pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert find(pod) is None
    with pytest.raises(ConfigError, match=r"cannot read this k8s job .* pass --coordinator"):
        find(pod, {"JOB_COMPLETION_INDEX": 0})
