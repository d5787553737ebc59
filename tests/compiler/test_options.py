import jax
import pytest

from tests.common import ONES, make, normal, with_gradients
from zerojax import ConfigError, load_config
from zerojax.compiler.options import compiler_options, is_deterministic

COMBINE = "xla_gpu_all_gather_combine_threshold_bytes"


def options(*sources, platform="gpu"):
    return compiler_options(load_config(*sources).compiler, platform)


def test_the_engines_options_are_for_gpus_and_give_way_to_the_users(monkeypatch):
    assert set(options()) == {"optimization_level", COMBINE}
    assert options("compiler.deterministic=true", platform="cpu") == options(platform="tpu") == {}
    assert options({"compiler.options": {COMBINE: 5, "optimization_level": None}}) == {COMBINE: 5}
    monkeypatch.setenv("XLA_FLAGS", f"--other --{COMBINE}=7")
    assert set(options()) == {"optimization_level"}
    assert options({"compiler.options": {COMBINE: 5}})[COMBINE] == 5


def test_this_jaxs_compiler_knows_all_of_the_engines_options():
    every = compiler_options(load_config("compiler.deterministic=true").compiler, "gpu", remats=False)
    assert jax.jit(lambda x: x + 1, compiler_options=every)(1) == 2


def test_an_option_reaches_the_step_and_the_evaluation_and_no_other_program(tmp_path):
    engine = make(normal(0, w=3), with_gradients(normal(1, w=3)), f"compiler.options.xla_dump_to={tmp_path}")
    engine.step(ONES)
    engine.evaluate(ONES)
    dumped = {file.name.split(".")[1] for file in tmp_path.glob("module_*")}
    assert dumped - {"jit__lambda", "jit__lambda_"} == {"jit_step", "jit_evaluate"}
    assert hash(engine.config) == hash(load_config(engine.config))


def test_kernels_are_told_of_determinism_by_the_options_or_the_environment(monkeypatch):
    told = []

    def loss_fn(model, batch, key):
        told.append(is_deterministic())
        return model["w"].sum()

    for settings in ([], "compiler.options.xla_gpu_exclude_nondeterministic_ops=true"):
        make(normal(0, w=3), loss_fn, settings).lower(ONES)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops")
    assert [*told, is_deterministic()] == [False, True, True]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("xla_gpu_no_such=1", "compiler.options.xla_gpu_no_such: the compiler of JAX"),
        (f"{COMBINE}=lots", f"compiler.options.{COMBINE}: the compiler of JAX"),
        ("optimization_level=fast", "should be O0, O1, O2, O3 or null"),
        ("xla_gpu_cuda_data_dir=here", "give it in XLA_FLAGS"),
    ],
)
def test_a_bad_option_is_refused_at_the_start(setting, message):
    with pytest.raises(ConfigError, match=message):
        make(normal(0, w=3), with_gradients(normal(1, w=3)), f"compiler.options.{setting}")
