"""Which dim of each weight the tensor axis splits. The expected dims are Megatron's. Nothing is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from tests.common import SGD, make
from tests.passes.models import CASES
from tests.passes.tensor_models import IN_PARTS, Decoder, stacked_weights, texts
from zerojax import ConfigError, load_config
from zerojax.config.differences import changed_keys
from zerojax.engine.initialize import prepare
from zerojax.engine.summary import summarize

ROWS = np.ones((4, 8), np.float32)


def rules(*each):
    return {"optimizer": {"rules": list(each)}}


def chosen(model, loss_fn, batch, *config, devices=2):
    """The dim of each parameter that is split over the tensor axis, and the summary."""
    config = ["optimizer.name=sgd", "zero.stage=0", f"mesh.tensor={devices}", *config]
    program, _ = prepare(model, loss_fn, config, devices=jax.devices()[:devices])
    with jax.set_mesh(program.spec.mesh):
        program = program.for_batch(batch)
    axes = {path: param.placements.master.axes for path, param in program.spec.by_path.items()}
    return {path: own.index(("tensor",)) for path, own in axes.items() if ("tensor",) in own}, summarize(program)


def in_each(layer, count, **dims):
    return {f"{layer}{index}/{path.replace('__', '/')}": dim for index in range(count) for path, dim in dims.items()}


def test_fused_projections_their_adapters_and_a_tied_head():
    dims, summary = chosen(Decoder, Decoder.loss, texts())
    attention = {"qkv__kernel": 1, "qkv__bias": 0, "qkv__lora__lora_b": 1, "out__kernel": 0}
    assert dims == in_each("blocks/", 2, up__kernel=1, down__kernel=0, **attention) | {"embed/embedding": 0}
    assert "tensor: by the traced loss, blocks/*/down/kernel dim 0, " in summary


@pytest.mark.slow
def test_flaxs_attention_is_split_by_heads():
    dims, _ = chosen(*CASES["vit"][:2], CASES["vit"].batch(0, 4))
    heads = {f"MultiHeadDotProductAttention_0__{name}__kernel": 1 for name in ("query", "key", "value")}
    mlp = {"Dense_0__kernel": 1, "Dense_0__bias": 0, "Dense_1__kernel": 0}
    assert dims == in_each("Block_", 4, MultiHeadDotProductAttention_0__out__kernel=0, **heads, **mlp)


def test_a_pipelines_stack_and_a_rule_that_overrides_the_trace():
    dims, summary = chosen(stacked_weights(), IN_PARTS, texts(), rules({"match": "stack/up", "tensor": False}))
    assert dims == {"embed": 0, "head": 1, "stack/qkv": 2, "stack/out": 1}  # `down` has lost its other half
    assert "tensor: by optimizer.rules, stack/up whole" in summary


def test_heads_that_do_not_divide_stay_whole_and_the_user_is_told(caplog):
    dims, summary = chosen(stacked_weights(), IN_PARTS, texts(), devices=4)
    assert dims == {"embed": 0, "head": 1, "stack/up": 2, "stack/down": 1}
    for text in (summary, caplog.text):
        assert "mesh.tensor 4 does not divide the heads or the width before stack/out" in text
        assert "try mesh.tensor 2" in text


def mlp_in_nnx(up, down, **metadata):
    def linear(inputs, outputs, names):
        init = nnx.with_partitioning(nnx.initializers.ones, names, **metadata) if names else nnx.initializers.ones
        return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))

    return lambda: nnx.Dict(up=linear(8, 16, up), down=linear(16, 8, down))


def mlp_in_linen(up, down, **options):
    def box(shape, names):
        return {"kernel": linen.LogicallyPartitioned(np.ones(shape, np.float32), names, **options)}

    return {"params": {"up": box((8, 16), up), "down": box((16, 8), down)}}


def mlp_loss(model, x, key):
    if isinstance(model, nnx.Module):
        return jnp.mean(x + model.down(jnp.tanh(model.up(x))))
    return jnp.mean(x + jnp.tanh(x @ model["params"]["up"]["kernel"]) @ model["params"]["down"]["kernel"])


@pytest.mark.parametrize(
    ("model", "config", "up", "down"),
    [
        (mlp_in_nnx(("model", None), (None, ("data", "tensor"))), {}, 0, 1),  # against the trace
        (mlp_in_nnx((None, "model"), None), {}, 1, 0),  # the trace completes the pair
        (mlp_in_nnx((None, "model"), ("data", None)), {}, 1, 0),  # also where the annotation is silent
        (mlp_in_nnx(("fsdp", None), (None, "fsdp")), {}, 1, 0),  # these say nothing of tensor parallelism
        (mlp_in_nnx(("a", "mlp"), ("mlp", "a"), sharding_rules=(("a", "model"), ("mlp", None))), {}, 0, 1),
        (mlp_in_linen(("heads", "embed"), ("embed", "vocab")), {}, 0, 1),
        (mlp_in_linen(("a", "b"), ("b", "a"), rules=(("a", "tensor"),)), {}, 0, 1),
        (mlp_in_linen(("model", None), (None, "model")), rules({"match": "up/*", "tensor": -1}), 1, 1),
    ],
)
def test_annotations_come_before_the_trace_and_rules_before_both(model, config, up, down):
    dims, _ = chosen(model, mlp_loss, ROWS, config)
    assert (dims.get("up/kernel"), dims.get("down/kernel")) == (up, down)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "head", "tensor": True}, r"optimizer.rules.*tensor.*should be the dim that mesh.tensor splits"),
        ({"match": "head", "tensor": "rows"}, r"optimizer.rules.*tensor.*or false for none"),
        ({"match": "head", "tensor": 2}, r"tensor: 2, but head has shape \(16, 19\); name a dim from 0 to 1"),
        ({"match": "stack/up", "tensor": 0}, r"whose first dim is the Pipeline's layers; name a dim from 1 to 2"),
        ({"match": "gains", "tensor": 0}, r"gains \(3,\) is shorter than mesh.tensor 4; .* try mesh.tensor 2"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(rule, message, compilations):
    with pytest.raises(ConfigError, match=message):
        chosen(stacked_weights() | {"gains": np.ones(3)}, IN_PARTS, texts(), rules(rule), devices=4)
    assert not compilations


def test_rules_that_were_saved_without_the_key_have_not_changed():
    now = load_config(rules({"match": "*", "lr_scale": 2})).model_dump(mode="json")
    saved = rules({key: value for key, value in now["optimizer"]["rules"][0].items() if key != "tensor"})
    assert not changed_keys(saved, now)
    now["optimizer"]["rules"][0]["tensor"] = False
    assert [change.key for change in changed_keys(saved, now)] == ["optimizer.rules"]


def test_a_summary_that_is_given_a_batch_shows_the_choice_before_any_step(compilations):
    engine = make(stacked_weights(), IN_PARTS, SGD, "mesh.tensor=2", devices=2)
    assert "guesses" in engine.summary()
    assert "stack/qkv dim 2" in engine.summary(texts())
    assert "jit(step)" not in compilations
