"""The TPU paths, lowered. That needs no libtpu, and finds mistakes of shape, tiling and API."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from tests.passes.models import CASES
from tests.plan.programs import CHUNKS, EXPERTS, LENGTH, config_of
from zerojax import load_config
from zerojax.engine.initialize import prepare
from zerojax.kernels import norm_tpu
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.models import Llama, language_model_loss
from zerojax.sharding.axes import DATA, PIPELINE, REPLICA


def tpus(stages=1, shards=1, **inner):
    device = AbstractDevice("TPU v6 lite", 1, "tpu")
    axes = {REPLICA: 1, PIPELINE: stages, DATA: shards} | {axis: size for axis, size in inner.items() if size > 1}
    return AbstractMesh((*axes.values(),), (*axes,), (AxisType.Auto,) * len(axes), abstract_device=device)


def lowered(mesh, function, *arguments):
    with jax.sharding.use_abstract_mesh(mesh):
        return function.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def kernels(text):
    return set(re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', text))


@pytest.mark.parametrize(("shape", "dtype", "p"), [((300, 2100), "float32", 2), ((3, 129, 2049), "bfloat16", math.inf)])
def test_the_norm_kernel(shape, dtype, p):
    text = lowered(tpus(), jax.jit(lambda x: norm_tpu.total(x, p)), jax.ShapeDtypeStruct(shape, dtype))
    assert kernels(text) == {"power_sum"}


@pytest.mark.parametrize(("length", "window"), [(512, 200), (128, None)])
def test_splash_with_a_window_and_for_a_chunk(length, window):
    def total(queries, keys, start):
        return causal_attention(queries, keys, keys, AttentionMask(start, None, window)).sum()

    arrays = [jax.ShapeDtypeStruct((2, size, heads, 128), jnp.bfloat16) for size, heads in ((length, 4), (512, 2))]
    text = lowered(tpus(), jax.jit(jax.grad(total, (0, 1))), *arrays, jax.ShapeDtypeStruct((), jnp.int32))
    assert {name.split("_")[2] for name in kernels(text)} == {"fwd", "dq", "dkv"}


@pytest.mark.parametrize(
    "settings",
    [EXPERTS, ["optimizer.name=muon", *CHUNKS], ["zero.offload_optimizer=true", "mesh.tensor=2"]],
    ids=str,
)
def test_a_whole_step(settings):
    config = config_of(*settings)
    mesh = tpus(config.pipeline.stages, 2, expert=config.mesh.expert, tensor=config.mesh.tensor)
    program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, mesh=mesh)
    rows = jax.ShapeDtypeStruct((4, LENGTH), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec((REPLICA, DATA))))
    batch = dict.fromkeys(("tokens", "targets", "segments"), rows)
    text = lowered(mesh, program.jit_step(), program.abstract_state, batch)
    assert {"power_sum", "splash_mha_dkv_segmented_no_residuals"} <= kernels(text)
    assert not re.search(rf"x({LENGTH}|{LENGTH // 2})x{LENGTH}x", text)
    assert "xbf16>" in text
    assert ("chlo.ragged_dot" in text) == (settings is EXPERTS)
    assert ("pinned_host" in text) == config.zero.offload_optimizer


@pytest.mark.parametrize("stages", [1, 2])
def test_a_plain_model_with_its_layers_inputs_offloaded(stages):
    case, mesh = CASES["dit"], tpus(stages, 2)
    config = load_config(
        f"pipeline.stages={stages}", "layers.remat=full", "layers.offload=true", "zero.min_shard_size=0"
    )
    program, _ = prepare(case.build, case.loss_fn, [config, "optimizer.name=sgd"], mesh=mesh)
    rows = NamedSharding(mesh, PartitionSpec((REPLICA, DATA)))
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), case.batch(0, 4))
    text = lowered(mesh, program.jit_step(), program.abstract_state, batch)
    assert "pinned_host" in text
    assert not re.search(r"dot_general.*xf32>", text)
