"""Long rows and `mesh.context`, compiled for GPUs and lowered for TPUs."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from tests.plan.programs import compiled, config_of, matching
from tests.plan.test_tpu_lowering import kernels, lowered
from zerojax.engine.initialize import prepare
from zerojax.models import Llama, language_model_loss
from zerojax.sharding.axes import CONTEXT, DATA, PIPELINE, REPLICA

LONG = 2**20
ONE_ROW = ["batch.size=1", "mesh.context=8", f"data.sequence_length={LONG}", "model.layers=2"]
# Without the passes that take most of the compiler's time.
QUICK = {"compiler": {"options": {"optimization_level": None, "xla_gpu_experimental_enable_fusion_autotuner": False}}}


@pytest.mark.gpu_compiler
def test_a_long_row_takes_linear_memory_and_its_offloaded_inputs_are_counted():
    settings = "model.heads=8", "model.kv_heads=2", "model.mlp_width=3000", "layers.offload=true"
    result, program = compiled("h100-8", QUICK, *ONE_ROW, *settings)
    assert matching(program, "__cudnn")
    assert result.bytes_per_device < 8 * 2**30
    assert not matching(program, rf"\b{LONG // 8},3000\]")  # the MLP's inner width is only ever a tile long
    assert "collective-permute" not in result.collectives
    inputs = 2 * LONG // 8 * 512 * 2
    assert result.host_bytes == pytest.approx(inputs, rel=0.01)
    assert "in host memory: 256 MiB for each device" in str(result)


@pytest.mark.slow
def test_splash_lowers_for_a_long_row_with_more_shards_than_heads():
    config, tpu = config_of(*ONE_ROW), AbstractDevice("TPU v6 lite", 1, "tpu")
    mesh = AbstractMesh((1, 1, 1, 8), (REPLICA, PIPELINE, DATA, CONTEXT), (AxisType.Auto,) * 4, abstract_device=tpu)
    program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, mesh=mesh)
    row = jax.ShapeDtypeStruct((1, LONG), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec()))
    batch = dict.fromkeys(("tokens", "targets", "segments"), row)
    text = lowered(mesh, program.jit_step(), program.abstract_state, batch)
    assert "splash_mha_dkv_segmented_no_residuals" in kernels(text)
    assert "collective_permute" not in text
    sizes = {math.prod(map(int, dims.split("x"))) for dims in re.findall(r"tensor<([\dx]+)x\D", text)}
    assert max(sizes) <= 2 * LONG * config.model.width  # the inputs of both layers
