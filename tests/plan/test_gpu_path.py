"""What XLA's GPU compiler makes of the step."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import zerojax
from tests.common import finish, start_python
from tests.plan.programs import CHUNKS, LAYERS, LENGTH, WIDTH, compiled, config_of, matching
from zerojax import global_norm, load_config
from zerojax.compiler.options import compiler_options, tracing_for
from zerojax.config.schema import CompilerConfig
from zerojax.models import Llama, language_model_loss
from zerojax.plan import gpu_compiler, plan
from zerojax.plan.__main__ import plan_training
from zerojax.plan.cards import CARDS
from zerojax.runtime.compat import as_if_local

pytestmark = pytest.mark.gpu_compiler

SQUARE = rf"\[[\d,]*{LENGTH},{LENGTH}\]"
WINDOW = ["model.architecture=mistral", "model.sliding_window=300"]
PLAIN_ROWS = ["data.path=null", "model.layers=2"]


def attention_calls(program):
    """The mask type and window of each call of cuDNN, and whether it has a bias."""
    return {
        (config["mask_type"], config["sliding_window_length"], "ScaleBias" in call.text)
        for call in matching(program, r'custom_call_target="__cudnn\$fmha')
        for config in [json.loads(call.text.partition("backend_config=")[2])["cudnn_fmha_backend_config"]]
    }


def test_the_plain_step():
    result, program = compiled("h100-4", "model.kv_heads=2", *WINDOW)
    # Packed rows go by offsets. The call with a bias is the branch for segment ids that are out of order.
    assert attention_calls(program) == {("PADDING_CAUSAL", 300, False), ("PADDING", 0, True)}
    assert not matching(program, SQUARE)
    assert not matching(program, "CustomSPMDPartitioning")
    # No stack of layers is ever whole, and no activation is resharded.
    assert not matching(program, rf"\[{LAYERS},{WIDTH},{3 * WIDTH}\]")
    assert not matching(program, rf"\b{LENGTH}\b.* (all-\w+|all-to-all|reduce-scatter|collective-permute)-done\(")
    # Each gradient is scattered once, in bfloat16.
    assert result.collectives["reduce-scatter"].bytes == pytest.approx(2 * result.parameters * 3 / 4, rel=0.02)
    assert matching(program, '"is_pipelined":true')
    assert set(result.timeline.seconds) == {"products", "attention", "other kernels", "waiting"}
    assert result.as_json()["seconds"] == result.timeline.total
    assert re.search(r"modelled speed: .*\n(.*\n)*  attention +\d+% +[\d.]+ ms", str(result))
    assert matching(program, 'custom_call_target="mosaic_gpu')


def test_by_default_a_step_keeps_its_residuals_and_its_weights_travel_once():
    settings = [*PLAIN_ROWS, "batch.size=16", "batch.microbatches=4"]
    (full, _), (auto, _) = (compiled("h100-4", *settings, f"model.remat={remat}") for remat in ("full", "auto"))
    assert "unrolled; weights stay gathered for all the microbatches; gradients are reduced once" in str(auto)
    assert auto.timeline.flops < 0.85 * full.timeline.flops
    assert auto.timeline.sent["within a host"] < 0.4 * full.timeline.sent["within a host"]


def test_without_the_engines_options_no_collective_moves_to_another_layer():
    _, program = compiled("h100-4", "data.path=null", "compiler.options.optimization_level=null")
    assert attention_calls(program) == {("CAUSAL", 0, False)}
    assert matching(program, r"all-gather-start\(")
    assert not matching(program, '"is_pipelined":true')


def test_muon_exchanges_float16_matrices_and_ampere_is_causal_beside_its_mask():
    result, program = compiled("a100-4", "optimizer.name=muon", "model.layers=4")
    assert attention_calls(program) == {("CAUSAL", 0, True)}
    exchanges = matching(program, r" all-to-all-done\(")
    assert {re.search(r"= \(?(\w+)\[", exchange.text)[1] for exchange in exchanges} == {"f16"}
    matrices = 4 * 13 * WIDTH**2
    assert result.collectives["all-to-all"].bytes == pytest.approx(2 * 2 * matrices / 4 * 3 / 4)


def test_chunks_score_their_own_keys_and_their_past_without_a_mask():
    result, program = compiled("h100-4", *CHUNKS)
    assert attention_calls(program) == {("PADDING_CAUSAL", 0, False), ("PADDING", 0, False), ("PADDING", 0, True)}
    assert not matching(program, rf"\[[\d,]*{LENGTH // 2},({LENGTH}|{LENGTH // 2})\]")
    past = matching(program, r'"__cudnn\$fmhaSoftmaxBackward".*"mask_type": ?"PADDING"')
    assert sum(call.runs for call in past) == pytest.approx(4 * LAYERS / 2)
    assert result.collectives["collective-permute"].calls == 2 * 7  # each way in each tick
    assert "lock-step" not in str(result)


def test_offload_leaves_the_state_in_host_memory():
    settings = [*PLAIN_ROWS, "data.sequence_length=128", "ema.decay=0.99"]
    resident, _ = compiled("h100-1", *settings)
    offloaded, program = compiled("h100-1", *settings, "zero.offload_optimizer=true", "zero.offload_params=true")
    assert offloaded.offloaded_bytes == pytest.approx(16 * resident.parameters, rel=1e-3)
    assert len(matching(program, rf"= f32\[2,{WIDTH},{3 * WIDTH}\]\S*S\(5\)\S* parameter\(")) >= 2 * 3
    assert offloaded.bytes_per_device < resident.bytes_per_device - offloaded.offloaded_bytes / 2


def test_a_t4_computes_in_float16_with_a_loss_scale_and_without_cudnn():
    result, program = compiled("t4-1", *PLAIN_ROWS)
    assert matching(program, r'= \(f16\[.*custom_call_target="__cublas')
    assert matching(program, r"loss_scale.*scale")
    assert not re.search(r"bf16\[|__cudnn|mosaic_gpu", result.hlo)
    assert "attention takes the plain path, since cuDNN's attention needs" in str(result)
    assert not matching(program, SQUARE)


def test_without_kernels_a_step_for_h100s_calls_none():
    result, program = compiled("h100-1", "model.layers=2", "compiler.kernels=xla")
    assert not re.search("__cudnn|mosaic_gpu", result.hlo)
    assert not matching(program, SQUARE)


@pytest.mark.parametrize(
    ("card", "capability", "width", "deterministic"),
    [("h100", 9.0, 128, False), ("h100", 9.0, 72, False), ("b200", 12.0, 128, False), ("b200", 10.0, 128, True)],
)
def test_attention_over_a_long_packed_row_takes_little_memory(card, capability, width, deterministic):
    (device,) = gpu_compiler.devices(CARDS[card]._replace(capability=capability), 1)
    mesh, options = (
        Mesh(np.array([device]), ("data",)),
        compiler_options(CompilerConfig(deterministic=deterministic), "gpu"),
    )
    x, ids = jax.ShapeDtypeStruct((1, 8192, 32, width), jnp.bfloat16), jax.ShapeDtypeStruct((1, 8192), jnp.int32)
    gradient = jax.jit(jax.grad(lambda xs, ids: zerojax.attention(*xs, segments=ids).astype(jnp.float32).sum()))
    with jax.set_mesh(mesh), as_if_local(device), tracing_for(options):
        program = gradient.lower((x, x, x), ids).compile(options | gpu_compiler.CUDNN_WITHOUT_A_GPU)
    assert ("__cudnn" in program.as_text()) != deterministic
    assert program.memory_analysis().temp_size_in_bytes < (2 if deterministic else 0.6) * 2**30


def test_a_deterministic_step_asks_cudnn_for_that_and_keeps_its_workspace_small():
    result, program = compiled("h100-1", "model.layers=2", "compiler.deterministic=true")
    (backward,) = matching(program, r'fmha\w*Backward"')
    assert '"force_deterministic":true' in backward.text
    assert result.bytes_per_device < 2**30


def test_a_window_by_size_on_an_l4_and_offsets_on_b200s_in_two_hosts():
    _, program = compiled("l4-2", *PLAIN_ROWS, *WINDOW)
    assert attention_calls(program) == {("CAUSAL", 300, False)}
    result, program = compiled("b200-16", "model.layers=2", "batch.size=16", "optimizer.norm_backend=xla")
    assert ("PADDING_CAUSAL", 0, False) in attention_calls(program)
    assert result.collectives["reduce-scatter"].bytes == pytest.approx(2 * result.parameters * 15 / 16, rel=0.02)


def test_a_users_model_with_jaxs_own_cudnn_attention_from_python_with_no_variables_set(tmp_path, monkeypatch):
    monkeypatch.undo()  # the user's cache folder may hold libcuda
    code = """if True:
        import jax, jax.numpy as jnp
        from zerojax.plan import plan
        jnp.zeros(1)
        def loss_fn(model, x, key):
            return jax.nn.dot_product_attention(x @ model["w"], x, x, is_causal=True, implementation="cudnn").mean()
        batch = jax.ShapeDtypeStruct((8, 128, 2, 128), jnp.bfloat16)
        build = lambda: {"w": jnp.zeros((128, 128)), "v": jnp.zeros(2**20)}
        for target in ("b200-2", "h200-2"):
            result = plan(build, loss_fn, batch=batch, target=target)
            print(target, result.compiled, "fmhaSoftmaxBackward" in result.hlo, "mosaic_gpu" in result.hlo)
    """
    status, output = finish(start_python("-c", code, cwd=tmp_path, environment={"JAX_PLATFORMS": "", "XLA_FLAGS": ""}))
    # Mosaic GPU compiles for one architecture in a process, so the second plan leaves the norm to XLA.
    assert (status, output.splitlines()[-2:]) == (0, ["b200-2 True True True", "h200-2 True True False"]), output


def test_what_does_not_fit_jaxs_share_of_the_card_is_told_the_share_that_would():
    batch = jax.ShapeDtypeStruct((2, 2**15), jnp.float16)
    result = plan(
        lambda: nnx.Linear(2**15, 25_000, rngs=nnx.Rngs(0)),
        lambda model, batch, key: model(batch).mean(),
        "optimizer.name=adamw",
        batch=batch,
        target="t4-1",
    )
    assert (result.compiled, result.fits) == (True, False)
    assert 0.75 * CARDS["t4"].memory < result.bytes_per_device < CARDS["t4"].memory
    assert "with XLA_CLIENT_MEM_FRACTION=0.8" in str(result)


def test_without_the_driver_library_only_a_step_that_calls_cudnn_falls_back(monkeypatch):
    monkeypatch.setattr(gpu_compiler, "_missing_driver", lambda: ["libcuda"])
    result = plan_training(config_of(), "h100-2")
    assert (result.compiled, result.missing, "gradients" in result.bytes_by_kind) == (False, ["libcuda"], True)
    assert plan_training(config_of(*PLAIN_ROWS, "model.width=32", "precision.compute=float32"), "h100-1").compiled


@pytest.mark.parametrize("p", [2, np.inf])
@pytest.mark.parametrize(
    ("backend", "card", "call"),
    [
        ("auto", "h100", "mosaic_gpu"),
        pytest.param("auto", "a100", "triton_kernel_call", marks=pytest.mark.triton),
        pytest.param("triton", "l4", "triton_kernel_call", marks=pytest.mark.triton),
    ],
)
def test_a_norm_kernel_reads_each_shard_in_place(backend, card, call, p):
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = Mesh(np.array(gpu_compiler.devices(CARDS[card], 2)), ("data",), axis_types=explicit)
    tree = [
        jax.ShapeDtypeStruct((4096, 4096), dtype, sharding=NamedSharding(mesh, PartitionSpec("data")))
        for dtype in (jnp.float32, jnp.bfloat16)
    ]
    with jax.set_mesh(mesh):
        program = jax.jit(lambda tree: global_norm(tree, ord=p, backend=backend)).lower(tree).compile()
    assert program.as_text().count(f'custom_call_target="{call}') == 2
    assert "all-gather" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_a_block_that_permutes_rows_is_planned_in_lock_step():
    def rolled(layer, x, unit):
        return language_model_loss.block(layer, jnp.roll(x, 1, axis=0), unit)

    config = config_of("model.layers=2", "pipeline.stages=2", "batch.microbatches=2", "optimizer.norm_backend=xla")
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((4, 256), jnp.int32))
    loss_fn = dataclasses.replace(language_model_loss, block=rolled)
    result = plan(lambda: Llama(config.model, nnx.Rngs(0)), loss_fn, config, batch=batch, target="h100-4")
    assert "run in lock-step" in str(result)
    assert "__cudnn$fmha" in result.hlo


def plain_tower(*settings, target="h100-2"):
    def loss_fn(layers, x, key):
        for layer in layers:
            x = x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]
        return jnp.mean(x**2)

    def build():
        return [{"up": jnp.zeros((512, 2048)), "down": jnp.zeros((2048, 512))} for _ in range(12)]

    config = load_config("optimizer.name=sgd", "optimizer.norm_backend=xla", "layers.remat=full", *settings)
    return plan(build, loss_fn, config, batch=jax.ShapeDtypeStruct((4, LENGTH, 512), jnp.float32), target=target)


@pytest.mark.parametrize("settings", [[], ["pipeline.stages=2", "batch.microbatches=2"]], ids=["scan", "stages"])
def test_a_plain_models_offloaded_inputs_leave_the_gpus(settings):
    kept, offloaded = plain_tower(*settings), plain_tower("layers.offload=true", *settings)
    assert not re.search(rf"\b{LENGTH}\b.* all-\w+-done\(", kept.hlo)
    inputs = 12 * 2 * LENGTH * 512 * 4
    assert kept.bytes_per_device - offloaded.bytes_per_device > inputs / 2


def test_a_plain_models_offloaded_weights_come_a_layer_at_a_time():
    kept, offloaded = (plain_tower(f"zero.offload_params={on}", target="h100-1") for on in ("false", "true"))
    assert kept.bytes_per_device - offloaded.bytes_per_device > 0.75 * offloaded.offloaded_bytes


def test_a_list_of_layers_with_remat_compiles_in_microbatches_and_scatters_its_gradients():
    def build():
        return {"layers": [{"scale": jnp.ones(256), "w": jnp.ones((256, 256))} for _ in range(2)]}

    def loss_fn(model, x, key):
        for layer in model["layers"]:
            x = x + jnp.tanh((x * layer["scale"]) @ layer["w"])
        return jnp.mean(x**2)

    config = ["zero.stage=2", "layers.remat=full", "batch.microbatches=8", "optimizer={name: sgd, norm_backend: xla}"]
    result = plan(build, loss_fn, config, batch=np.zeros((16, 64, 256), np.float32), target="h100-2")
    assert result.collectives["reduce-scatter"].bytes >= 8 * 2 * 256 * 256
    assert result.collectives["all-reduce"].bytes < 256 * 256
