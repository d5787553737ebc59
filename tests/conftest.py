import importlib.metadata
import importlib.util
import os
import signal
from collections import Counter
from pathlib import Path

# Before JAX is imported. libtpu would otherwise ask a cloud metadata server where it is.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The models are tiny, so optimising their machine code would be most of a test's time.
    older_emitters = " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith("0.10.")
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0{older_emitters}")
    os.environ.setdefault("PJRT_NPROC", "16")  # see "Virtual CPU devices" in docs/zero.md
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

import jax
import pytest
from jax.experimental import topologies

from tests.train.runs import SMALL
from zerojax.plan import gpu_compiler
from zerojax.train.cli import main

jax.config.update("jax_num_cpu_devices", 8)
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background jobs start without


def pytest_addoption(parser):
    parser.addoption("--thin", action="store_true", help="run the share of the tests that CI has time for")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    cases, defaults, kept, dropped = Counter(), Counter(), [], []
    for item in items:
        is_sampled, case = item.get_closest_marker("sampled"), cases[item.function]
        if is_sampled and case % 6:
            item.add_marker("slow")
        is_default = not any(map(item.get_closest_marker, ("slow", "hub", "gpu_compiler")))
        if is_sampled or is_default:
            is_in_the_share = case % 6 == 1 if is_sampled else defaults[item.path] % 6 == 0
        else:
            is_in_the_share = (case % 3 == 0 or item.get_closest_marker("hub")) and not item.get_closest_marker("long")
        (kept if is_in_the_share or not config.getoption("thin") else dropped).append(item)
        cases[item.function] += 1
        defaults[item.path] += is_default
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("no GPU; with one, run JAX_PLATFORMS=cuda,cpu pytest -m gpu -n 0")
    if item.get_closest_marker("gpu_compiler") and (missing := gpu_compiler.missing_pieces()):
        pytest.fail(f"needs {'; '.join(missing)}", pytrace=False)  # these tests run only when they are asked for
    for marker, module, extra in (("tpu_compiler", "libtpu", "tpu"), ("triton", "jax_triton", "triton")):
        if item.get_closest_marker(marker) and not importlib.util.find_spec(module):
            pytest.skip(f"needs the {extra} extra")


@pytest.fixture(autouse=True)
def own_token_cache(tmp_path_factory, monkeypatch):
    # The hub's cache, which would move with XDG_CACHE_HOME, stays where it is.
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the trainer's command on two devices in this process, and gives its status and output."""
    monkeypatch.chdir(tmp_path)
    first_two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda *_: first_two)
    return lambda *arguments: (main([*SMALL, "run.dir=run", *arguments]), "".join(capsys.readouterr()))


@pytest.fixture(scope="session")
def tpus():
    """Four v5e chips that only the compiler knows."""
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices


@pytest.fixture(scope="session", autouse=True)
def driver_library(request):
    """Loads libcuda for the GPU compiler's tests, while the cache folder that may hold it is still the user's."""
    if any(item.get_closest_marker("gpu_compiler") for item in request.session.items):
        gpu_compiler.missing_for_cudnn()


@pytest.fixture
def no_gpu_compiler(monkeypatch):
    monkeypatch.setattr(gpu_compiler, "_version", lambda package: "")


@pytest.fixture
def compilations():
    """A list that grows by the name of each function that is compiled."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
