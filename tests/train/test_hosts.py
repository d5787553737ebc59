"""Several real processes, over Gloo on loopback."""

import signal

import pytest

from tests.common import finish, start_python
from tests.train.runs import flags, free_port, lines, logged, start, wait_until
from zerojax import checkpoint_steps
from zerojax.train.cli import main

STEPS = ["run.steps=120", "checkpoint.every=20"]


def losses(run_dir):
    return [record["loss"] for record in logged(run_dir)]


def slurm(rank, port):
    variables = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "PROCID": rank, "LOCALID": rank}
    loopback = {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | loopback


def open_mpi(version, rank, port):
    variables = {"COMM_WORLD_SIZE": 2, "COMM_WORLD_RANK": rank, "COMM_WORLD_LOCAL_RANK": rank}
    variables |= {"MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"} if version == 4 else {"COMM_WORLD_LOCAL_SIZE": 2}
    return {f"OMPI_{name}": str(value) for name, value in variables.items()} | {"JAX_COORDINATOR_PORT": str(port)}


@pytest.mark.slow
def test_two_processes_stop_together_survive_a_death_and_give_the_losses_of_one(tmp_path):
    assert finish(start(tmp_path, *STEPS, "run.dir=one", devices=4))[0] == 0
    run = tmp_path / "two"

    # Found by Slurm's variables. SIGTERM on the second: both save the same step and exit.
    port = free_port()
    pair = [start(tmp_path, *STEPS, "run.dir=two", devices=2, environment=slurm(rank, port)) for rank in range(2)]
    wait_until(lambda: lines(run) >= 3, *pair)
    pair[1].terminate()
    (status, output), (other_status, other_output) = map(finish, pair)
    assert (status, other_status) == (0, 0), output + other_output
    assert "data 4 (cpu)" in output
    assert "loss" not in other_output
    stopped = lines(run)
    assert checkpoint_steps(run / "checkpoints")[-1] == stopped < 120

    # By the three flags. The second is killed, and the first ends by itself.
    pair = [start(tmp_path, *STEPS, "run.dir=two", *own, devices=2) for own in flags()]
    wait_until(lambda: lines(run) >= stopped + 25, *pair)
    pair[1].kill()
    (status, output), (other_status, _) = (finish(process, 90) for process in pair)
    assert status != 0
    assert other_status == -signal.SIGKILL
    assert "has died" in output or "another task died" in output, output
    assert "Traceback" not in output

    # One process of another size and stage takes it from there.
    status, output = finish(start(tmp_path, *STEPS, "run.dir=two", "zero.stage=1", devices=2))
    assert status == 0, output
    assert losses(run) == pytest.approx(losses(tmp_path / "one"), rel=1e-4)


@pytest.mark.slow
def test_all_the_axes_together_work_across_processes(tmp_path, train):
    """Each host is a stage. The rows are too few to share out, and float16 overflows on the same steps everywhere."""
    both = ["run.steps=4", "model.layers=4", "batch.size=2", "batch.microbatches=2", "precision.compute=float16"]
    both += ["precision.loss_scale.initial=524288", "precision.loss_scale.hysteresis=1", "optimizer.lr=0.002"]
    axes = ["mesh.tensor=2", "mesh.context=2", "pipeline.stages=2", "pipeline.schedule=interleaved"]
    pair = [start(tmp_path, *both, *axes, "run.dir=two", *own, devices=4) for own in flags()]
    for status, output in map(finish, pair):
        assert status == 0, output
    assert train(*both, "pipeline.stages=2")[0] == 0
    ours, theirs = logged(tmp_path / "two"), logged(tmp_path / "run")
    assert [record["loss_scale"] for record in ours] == [record["loss_scale"] for record in theirs]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "run"), rel=1e-3)
    assert ours[-1]["grad_norm"] == pytest.approx(theirs[-1]["grad_norm"], rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("version", [5, 4])
def test_processes_with_different_configs_all_say_so(tmp_path, version):
    port = free_port()
    pair = [
        start(tmp_path, f"optimizer.lr=0.{rank + 1}", environment=open_mpi(version, rank, port)) for rank in range(2)
    ]
    for status, output in map(finish, pair):
        assert status == 1
        assert "processes 0 and 1 have different configs or data: optimizer.lr 0.1 -> 0.2" in output


def test_a_process_that_nobody_joins_gives_up(tmp_path):
    status, output = finish(start(tmp_path, *flags()[0], "--timeout=1"))
    assert (status, "did not all join within 1 s" in output) == (1, True)


@pytest.mark.slow
def test_the_engine_works_across_processes(tmp_path):
    port = free_port()
    pair = [start_python("-m", "tests.train.two_hosts", port, rank, cwd=tmp_path, devices=2) for rank in range(2)]
    for status, output in map(finish, pair):
        assert (status, "all checked" in output) == (0, True), output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--num-processes=2"], "add --coordinator and --process-id"),
        (["--coordinator=localhost:1"], "add --num-processes and --process-id"),
        (["--coordinator=localhost", "--num-processes=2", "--process-id=0"], "should be HOST:PORT"),
        (["--coordinator=localhost:1", "--num-processes=2", "--process-id=2"], "from 0 to 1"),
    ],
)
def test_bad_flags_are_refused(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
