"""Loading and exporting, on folders written here. test_transformers.py holds the logits against transformers'."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from tests.common import SGD, assert_close, make, normal
from tests.models.test_llama import BATCH, TOKENS, build, numpy_llama
from zerojax import ConfigError
from zerojax.models import (
    folder_writer,
    generate,
    language_model_loss,
    load_pretrained,
    pretrained,
    resolve,
    save_pretrained,
)
from zerojax.params.trees import by_path

CONFIG = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 16, "num_attention_heads": 4}
CONFIG |= {"num_key_value_heads": 2, "intermediate_size": 20, "vocab_size": 31, "rms_norm_eps": 1e-5}
IN_A_LAYER = {
    "self_attn.q_proj": ("attention/query/kernel", (16, 16)),
    "self_attn.k_proj": ("attention/key/kernel", (8, 16)),
    "self_attn.v_proj": ("attention/value/kernel", (8, 16)),
    "self_attn.o_proj": ("attention/out/kernel", (16, 16)),
    "mlp.gate_proj": ("mlp/gate/kernel", (20, 16)),
    "mlp.up_proj": ("mlp/up/kernel", (20, 16)),
    "mlp.down_proj": ("mlp/down/kernel", (16, 20)),
    "input_layernorm": ("attention_norm/scale", (16,)),
    "post_attention_layernorm": ("mlp_norm/scale", (16,)),
}
SHAPES = {f"model.layers.{n}.{name}.weight": shape for n in range(3) for name, (_, shape) in IN_A_LAYER.items()}
SHAPES |= {"model.embed_tokens.weight": (31, 16), "model.norm.weight": (16,), "lm_head.weight": (31, 16)}
TENSORS = {name: (0.4 * value).astype(jax.numpy.bfloat16) for name, value in normal(0, **SHAPES).items()}
WEIGHTS = {
    f"layers/{path}": np.float32([TENSORS[f"model.layers.{n}.{name}.weight"].T for n in range(3)])
    for name, (path, _) in IN_A_LAYER.items()
} | {
    "embed/embedding": np.float32(TENSORS["model.embed_tokens.weight"]),
    "norm/scale": np.float32(TENSORS["model.norm.weight"]),
    "lm_head/kernel": np.float32(TENSORS["lm_head.weight"].T),
}


def write(folder, tensors=TENSORS, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def logits(model):
    return jax.jit(lambda model: model(TOKENS))(model)


def test_a_folder_gives_a_float32_module_with_its_logits(tmp_path):
    model = load_pretrained(write(tmp_path))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
    np.testing.assert_allclose(logits(model)[0], numpy_llama(WEIGHTS, TOKENS[0]), atol=2e-5)


@pytest.mark.parametrize(("devices", "stages"), [(3, 1), (8, 2)])
def test_in_a_builder_only_shards_are_read(tmp_path, monkeypatch, devices, stages):
    sizes, read = [], pretrained._read
    monkeypatch.setattr(pretrained, "_read", lambda *a: sizes.append((a[0], (x := read(*a)).size)) or x)
    write(tmp_path)
    engine = make(lambda: load_pretrained(tmp_path), language_model_loss, f"pipeline.stages={stages}", devices=devices)
    assert_close(engine.params, WEIGHTS, 0)
    assert all(size < WEIGHTS[path].size / 2 for path, size in sizes)


@pytest.mark.slow
def test_lora_trains_adapters_alone_over_bfloat16_weights_and_is_merged_on_export(tmp_path, monkeypatch):
    lora = {"rank": 2, "alpha": 6, "targets": ["query", "down"], "also_train": "norm/*"}
    config = resolve([{"model": {"pretrained": write(tmp_path / "in"), "lora": lora}}, "precision.frozen=bfloat16"])
    engine = make(lambda: load_pretrained(tmp_path / "in", config), language_model_loss, config, SGD, devices=2)
    np.testing.assert_allclose(logits(engine.model)[0], numpy_llama(WEIGHTS, TOKENS[0]), atol=2e-5)
    for _ in range(2):
        engine.step(BATCH)
    trained = 3 * 2 * (16 + 16 + 20 + 16) + 16
    assert engine.summary().groups["sgd"] == trained
    assert engine.summary().bytes_per_device["weights"] == (4 * trained + 2 * engine.summary().groups["frozen"]) / 2
    assert [path for path in WEIGHTS if not np.array_equal(engine.params[path], WEIGHTS[path])] == ["norm/scale"]

    monkeypatch.setattr(folder_writer, "_FILE_BYTES", 4096)
    (tmp_path / "in/model.safetensors").unlink()
    save_pretrained(engine, tmp_path / "out")
    assert len(list(tmp_path.glob("out/model-*-of-*.safetensors"))) > 3
    np.testing.assert_allclose(logits(load_pretrained(tmp_path / "out")), logits(engine.model), atol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "model",
    [
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"original_length": 16}, "head_width": 8},
        {"architecture": "mistral", "sliding_window": 3, "rope_scaling": {"name": "linear", "factor": 2}},
        {"architecture": "qwen2", "tie_embeddings": True},
        {"architecture": "qwen3"},
    ],
)
def test_each_architecture_comes_back_from_its_export_and_generates_what_its_logits_say(tmp_path, model):
    model = build({"model": model})
    weights = by_path(nnx.state(model))
    save_pretrained(model, tmp_path.with_suffix(".out"))
    loaded = load_pretrained(tmp_path.with_suffix(".out"), devices=jax.devices()[:1])
    assert loaded.config.model_copy(update={"pretrained": None}).model_dump() == model.config.spelled_out().model_dump()
    assert_close(by_path(nnx.state(loaded)), weights, 0)
    tokens = [3, 1, 4, *generate(loaded, [3, 1, 4], 6)]
    assert jax.jit(lambda model: model(np.array([tokens])))(model)[0, 2:-1].argmax(-1).tolist() == tokens[3:]
    assert generate(loaded, [3, 1, 4], 6, stop=tokens[-1]) == tokens[3 : tokens.index(tokens[-1], 3)]
    with pytest.raises(ConfigError, match=r"integers \[rows, length\]"):
        loaded(tokens)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "own"}, "model_type 'own' is not built in"),
        ({"hidden_act": "mish"}, "does not implement hidden_act 'mish'"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "rope_type 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_bias": True}, r"they lack model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 2}, r"they have the unknown model.layers.2"),
        ({"vocab_size": 32}, r"model.embed_tokens.weight as BF16 \(31, 16\), not floats \(32, 16\)"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path, compilations, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_pretrained(write(tmp_path, **settings))
    assert not compilations


def test_damaged_and_missing_files_are_named(tmp_path):
    weights = write(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=r"model.safetensors is missing or damaged"):
        load_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"pytorch_model.bin is missing or damaged"):
        load_pretrained(tmp_path)


def test_dynamic_rotary_scaling_is_refused_only_at_the_lengths_that_it_changes(tmp_path):
    model = load_pretrained(write(tmp_path, rope_scaling={"type": "dynamic", "factor": 4}, max_position_embeddings=64))
    np.testing.assert_allclose(logits(model)[0], numpy_llama(WEIGHTS, TOKENS[0]), atol=2e-5)
    with pytest.raises(ConfigError, match="needs 65 positions, and dynamic"):
        model(np.zeros((1, 65), int))


def test_a_runs_folder_is_not_taken_for_a_model(tmp_path):
    (tmp_path / "config.json").write_text(resolve({}).model_dump_json())
    with pytest.raises(ConfigError, match=r"python -m zerojax\.export"):
        load_pretrained(tmp_path)


def test_sizes_that_a_pretrained_model_overrules_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"in place of model.layers$"):
        assert resolve({"model": {"pretrained": write(tmp_path), "layers": 9, "width": 16}}).model.layers == 3


def test_a_head_that_is_stored_though_marked_as_tied_is_loaded(tmp_path):
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        model = load_pretrained(write(tmp_path, tie_word_embeddings=True))
    np.testing.assert_array_equal(model.head(), WEIGHTS["lm_head/kernel"])
