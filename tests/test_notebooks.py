"""The notebooks, in a real kernel."""

import importlib.metadata
import importlib.util
import json
import re
import sys
import types

import pytest

from tests.common import ROOT

INTERRUPTED = """
import signal, threading
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    while True:
        engine.step(batch_of(0))
except KeyboardInterrupt:
    print("whole:", int(engine.step(batch_of(0))["step"]) * len(batch_of(0)["tokens"]) == engine.rows_seen)
"""


def outputs(name, folder, monkeypatch, again=lambda source: False, more=""):
    """Of every cell, then of some a second time, then of `more`."""
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    del notebook.cells[2]  # the check, which has tests of its own
    repeated = [cell.source for cell in notebook.cells if cell.cell_type == "code" and again(cell.source)]
    notebook.cells += map(nbformat.v4.new_code_cell, [*repeated, more])
    nbclient.execute(notebook, cwd=folder, timeout=600)
    found = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(output.get("text", "") for output in found), [output.data for output in found if "data" in output]


@pytest.mark.hub
def test_the_first_trains_plots_and_survives_a_second_run_and_an_interrupt(tmp_path, monkeypatch):
    text, shown = outputs("1-your-own-model", tmp_path, monkeypatch, lambda code: "engine.s" in code, INTERRUPTED)
    assert "whole: True" in text
    sharded, pipelined = json.loads(re.findall(r"\[[\d., ]+\]", text)[0])
    assert pipelined == pytest.approx(sharded, abs=1e-4)
    assert any("<table>" in data.get("text/html", "") for data in shown)
    assert sum("image/png" in data for data in shown) == 3


@pytest.mark.hub
def test_the_second_fine_tunes_resumes_exports_and_samples(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # a real model needs optimised code
    text, _ = outputs("2-fine-tuning", tmp_path, monkeypatch, lambda code: "run.steps" in code)
    assert "resuming from step 4" in text
    assert "already finished" in text
    assert "A: Arr, that" in text
    assert (tmp_path / "adapters/adapter_model.safetensors").exists()


@pytest.mark.hub
def test_the_third_draws_both_schedules_and_gets_the_losses_of_one_device(tmp_path, monkeypatch):
    text, shown = outputs("3-pipelines", tmp_path, monkeypatch)
    rows, rows_alone, chunks, chunks_alone = map(json.loads, re.findall(r"\[[\d., ]+\]", text))
    assert rows + chunks == pytest.approx(rows_alone + chunks_alone, abs=1e-4)
    assert sum("image/png" in data for data in shown) == 2


@pytest.mark.parametrize(("package", "extra"), [("jax_cuda12_plugin", "cuda12"), ("libtpu", "tpu"), ("numpy", "cpu")])
def test_the_install_cell_upgrades_the_accelerators_packages_with_jax(monkeypatch, package, extra):
    (cell,) = {"".join(json.loads(file.read_text())["cells"][1]["source"]) for file in ROOT.glob("notebooks/*.ipynb")}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: [types.SimpleNamespace(name=package)])
    commands = []
    exec(re.sub(r"%pip (.*)", r"pip(f'\1')", cell), {"pip": commands.append})
    assert commands == [f'install --quiet ".." "jax[{extra}]"']


def test_each_runs_the_check_before_it_imports_jax():
    (cell,) = {"".join(json.loads(file.read_text())["cells"][2]["source"]) for file in ROOT.glob("notebooks/*.ipynb")}
    commands = []
    exec(re.sub(r"!(.*)", r"shell(f'\1')", cell), {"shell": commands.append})
    assert commands == [f'"{sys.executable}" -m zerojax.check']
