"""GPT-2 and Gemma 3 through the attention kernels, whose window is static while Gemma's layers alternate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tests.plan.programs import CHUNKS, LENGTH, compiled, config_of, matching
from tests.plan.test_gpu_path import SQUARE, attention_calls
from tests.plan.test_tpu_lowering import kernels, lowered, tpus
from zerojax.engine.initialize import prepare
from zerojax.kernels import attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.selection import KernelSelection
from zerojax.models import Llama, language_model_loss
from zerojax.sharding.axes import DATA, REPLICA

GPT2 = ["model.architecture=gpt2", f"model.max_positions={LENGTH}", "model.heads=8"]
GEMMA3 = ["model.architecture=gemma3", "model.sliding_window=300", "model.head_width=256", "model.kv_heads=1"]


@pytest.mark.slow
def test_a_kernel_applies_a_window_only_where_a_traced_flag_says():
    queries, keys, weights = np.random.default_rng(0).standard_normal((3, 1, 128, 1, 8), np.float32)

    def gradients(window, is_windowed):
        def total(queries, keys):
            return jnp.sum(
                weights * attention.causal_attention(queries, keys, keys, AttentionMask(0, None, window, is_windowed))
            )

        return jax.grad(total, (0, 1))(queries, keys)

    expected = {True: gradients(20, True), False: gradients(None, True)}
    traced = jax.jit(functools.partial(gradients, 20))
    one_device = jax.sharding.Mesh(jax.devices()[:1], "only")
    with jax.set_mesh(one_device), (selection := KernelSelection("interpret")).in_force():
        for is_windowed, plain in expected.items():
            np.testing.assert_allclose(traced(is_windowed), plain, atol=1e-4)
    assert selection.describe()[0].startswith("kernels: splash attention")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [GPT2, [*GEMMA3, "model.remat=none"], [*GEMMA3, *CHUNKS]], ids=str)
def test_a_step_lowers_for_tpus_with_splash(settings):
    config = config_of(*settings)
    mesh = tpus(config.pipeline.stages, 2)
    program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, mesh=mesh)
    rows = jax.ShapeDtypeStruct((4, LENGTH), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec((REPLICA, DATA))))
    batch = dict.fromkeys(("tokens", "targets", "segments"), rows)
    assert "splash_mha_dkv_segmented_no_residuals" in kernels(
        lowered(mesh, program.jit_step(), program.abstract_state, batch)
    )


@pytest.mark.gpu_compiler
def test_gemmas_wide_heads_go_to_cudnn_on_hopper_with_and_without_the_window():
    _, program = compiled("h100-4", *GEMMA3)
    assert {("PADDING_CAUSAL", 300, False), ("PADDING_CAUSAL", 0, False)} <= attention_calls(program)
    assert not matching(program, SQUARE)
