"""`python -m zerojax.check`."""

import json
import re

import jax
import pytest

from tests.common import finish, start_python
from tests.kernels.test_selection import break_splash
from tests.train.runs import flags
from zerojax.check import __main__ as command
from zerojax.check import collectives, kernels, training


@pytest.fixture
def check(monkeypatch, capfd):
    """Runs the checks whose names start in one of some ways, and gives the exit status, the output and the errors."""

    def run(names, *arguments):
        def only(make):
            return lambda *of: {name: each for name, each in make(*of).items() if name.startswith(names)}

        monkeypatch.setattr(command, "kernel_checks", only(kernels.kernel_checks))
        monkeypatch.setattr(command, "collective_checks", only(collectives.collective_checks))
        monkeypatch.setattr(training.TrainingChecks, "checks", only(training.TrainingChecks.checks))
        return command.main([*arguments]), *capfd.readouterr()

    return run


def statuses(output):
    return {each["name"]: each["status"] for each in json.loads(output)["checks"]}


def test_the_table_has_each_status_the_speeds_and_the_versions(check):
    status, output, _ = check(("collectives", "Pallas norm", "cuDNN"))
    rows = {row[1].strip(): row[2:] for line in output.splitlines() if len(row := line.split("|")) > 1}
    assert status == 0
    assert rows["cuDNN attention"][0].strip() == "unavailable"
    assert "GB/s" in rows["collectives, all-to-all"][2]
    assert f"jax {jax.__version__}" in output
    assert "6 right, 0 wrong, 1 unavailable" in output


def test_a_wrong_collective_and_a_check_that_raises_give_a_status_of_one(check, monkeypatch):
    among_all = collectives._COLLECTIVES
    monkeypatch.setitem(among_all, "all-to-all", among_all["all-to-all"]._replace(run=lambda x: x))
    monkeypatch.setitem(among_all, "all-gather", among_all["all-gather"]._replace(run=lambda x: 1 / 0))
    status, output, errors = check("collectives, all-", "--json")
    assert (status, [*statuses(output).values()]) == (1, ["right", "wrong", "wrong"])
    assert errors.startswith("error: wrong on these devices: collectives, all-gather")


@pytest.mark.slow
def test_a_wrong_kernel_is_named_with_its_error(check, monkeypatch):
    break_splash(monkeypatch.setattr)
    status, output, _ = check("splash attention, packed chunk", "--json")
    (result,) = json.loads(output)["checks"]
    assert (status, result["status"], result["error"]) == (1, "wrong", pytest.approx(0.3, abs=1e-3))
    assert "gradient of the queries" in result["detail"]


def test_a_folder_that_cannot_be_written_is_refused_at_once(check, tmp_path, compilations):
    (tmp_path / "file").touch()
    status, output, errors = check("", "--dir", str(tmp_path / "file/below"))
    assert (status, output, compilations) == (1, "", [])
    assert "set --dir to a writable folder" in errors


@pytest.mark.slow
def test_a_check_that_hangs_ends_the_command_with_the_table_so_far(tmp_path):
    code = """if True:
        import time
        from zerojax.check import __main__ as command
        command.kernel_checks = lambda: {"first": lambda: command.Result("right"), "second": lambda: time.sleep(600)}
        command.main(["--timeout", "1"])
    """
    status, output = finish(start_python("-c", code, cwd=tmp_path))
    assert status == 1
    assert "1 right, 1 wrong" in output
    assert "error: second: it did not end within --timeout" in output


@pytest.mark.slow
@pytest.mark.long
def test_on_two_hosts_all_that_cpus_have_is_right_and_the_checkpoint_is_removed(tmp_path):
    processes = [
        start_python("-m", "zerojax.check", "--json", "--dir", tmp_path, *each, cwd=tmp_path) for each in flags()
    ]
    (status, output), (other_status, other_output) = (finish(process, 600) for process in processes)
    assert (status, other_status) == (0, 0), output + other_output
    found = statuses(output[output.index("{") : output.rindex("}") + 1])
    assert "checks" not in other_output
    for_gpus = {name for name in found if re.search("cuDNN|Mosaic|Triton", name)}
    assert {name for name, status in found.items() if status != "right"} == for_gpus
    assert {"splash attention, packed", "Llama training", "offload", "checkpoint save and load"} <= found.keys()
    assert not [*tmp_path.iterdir()]
