"""GPT-2, Gemma 3, YaRN, Mixtral and Qwen3-MoE, against logits that were recorded from transformers."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from tests.common import SGD, assert_close, make
from tests.fixtures.record_transformers import TOKENS
from tests.models.recording import LOGITS, VARIANTS, write_recorded
from tests.models.test_llama import build
from tests.pipeline.test_llama import batch_of, gradient, layout
from zerojax import ConfigError, load_config
from zerojax.engine.initialize import prepare
from zerojax.models import Llama, generate, language_model_loss, load_pretrained, resolve, save_pretrained
from zerojax.models.conventions import from_hugging_face, to_hugging_face
from zerojax.models.flops import flops_per_token
from zerojax.params.trees import by_path
from zerojax.tasks import resolve_task

GPT2 = {"model": {"architecture": "gpt2", "kv_heads": None, "max_positions": 12, "tie_embeddings": True}}
GEMMA3 = {"model": {"architecture": "gemma3", "sliding_window": 3, "layer_types": ["sliding", "sliding", "full"]}}
NEW_FAMILIES = pytest.mark.parametrize("family", [GPT2, GEMMA3], ids=["gpt2", "gemma3"])


def load(folder, config=None, devices=1):
    return load_pretrained(folder, config, devices=jax.devices()[:devices])


def logits(model, tokens=TOKENS):
    return jax.jit(Llama.__call__)(model, tokens)


def weights(model):
    return by_path(nnx.state(model))


def stored(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def read_pretrained(folder):
    return from_hugging_face(json.loads(Path(folder, "config.json").read_text()), folder)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_model_gives_the_logits_that_transformers_gave_and_is_exported_as_it_came(tmp_path, name):
    model = load(write_recorded(tmp_path / "in", name))
    with np.load(LOGITS) as expected:
        np.testing.assert_allclose(logits(model), expected[name], atol=1e-4, rtol=0)
    save_pretrained(model, tmp_path / "out")
    assert_close(stored(tmp_path / "out"), stored(tmp_path / "in"), 0)

    model_type, older_form = VARIANTS[name]
    decided = read_pretrained(str(tmp_path / "in"))
    assert read_pretrained(str(tmp_path / "out")) == decided
    assert from_hugging_face(to_hugging_face(model.config, 999), "") == decided
    assert from_hugging_face(older_form | {"model_type": model_type, "vocab_size": 19}, "") == decided


def test_gpt2_is_read_into_shards_without_its_prefix_and_with_its_masks(tmp_path):
    def as_first_published(tensors):
        masks = {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "h.1.attn.masked_bias": np.array(-1e4, np.float32)}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks

    old = load(write_recorded(tmp_path / "old", "gpt2", as_first_published), devices=8)
    assert_close(weights(old), weights(load(write_recorded(tmp_path / "new", "gpt2"))), 0)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_gemma_gives_its_language_model_and_is_exported_whole(tmp_path, prefix):
    def with_vision(tensors):
        return {name.replace("model.", prefix): x for name, x in tensors.items()} | {"vision_tower.w": np.ones(2)}

    text, both = write_recorded(tmp_path / "text", "gemma3"), write_recorded(tmp_path / "both", "gemma3", with_vision)
    settings = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": [1, 7]}
    settings["text_config"] = json.loads((text / "config.json").read_text())
    (both / "config.json").write_text(json.dumps(settings))
    (both / "preprocessor_config.json").write_text("{}")
    save_pretrained(load(both), tmp_path / "out")
    expected = {f"language_model.{name}": x for name, x in stored(text).items()} | {"vision_tower.w": np.ones(2)}
    assert_close(stored(tmp_path / "out"), expected, 0)
    exported = json.loads((tmp_path / "out/config.json").read_text())
    assert [exported[key] for key in settings][:3] == ["gemma3", ["Gemma3ForConditionalGeneration"], [1, 7]]
    assert read_pretrained(str(tmp_path / "out")) == read_pretrained(str(text))
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_an_adapter_is_merged_into_its_share_of_gpt2s_fused_projection(tmp_path):
    model = build(GPT2, "model.lora={rank: 2, targets: [key, down]}")
    engine = make(model, language_model_loss)
    engine.set_params({path: np.ones_like(b) for path, b in engine.params.items() if "lora/b" in path})
    save_pretrained(engine, tmp_path / "out")
    expected = logits(engine.model, TOKENS[:, :9])
    np.testing.assert_allclose(logits(load(tmp_path / "out"), TOKENS[:, :9]), expected, atol=1e-4)


@pytest.mark.slow
@NEW_FAMILIES
def test_stages_and_chunks_of_packed_rows_give_the_gradient_of_each_document_alone(family):
    model, batch = build(family), batch_of(4, 8)
    documents = [(row, ids == own) for row, ids in enumerate(batch["segments"]) for own in np.unique(ids)]
    assert len(documents) > 6
    apart = {
        name: np.stack([np.pad(batch[name][row, own], (0, 8 - own.sum())) for row, own in documents]) for name in batch
    }

    def plain(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(apart["tokens"]), apart["targets"])
        return losses.mean(where=apart["mask"])

    loss, grads = jax.jit(jax.value_and_grad(plain))(model)
    metrics, ours = gradient(make(model, language_model_loss, SGD, layout(2, 1, 2), devices=4), batch)
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert_close(ours, weights(grads))


@pytest.mark.slow
@NEW_FAMILIES
def test_prompts_of_different_lengths_are_continued_as_the_logits_say(family):
    model, prompts = build(family), [[3, 1, 4, 1, 5], [9, 2]]
    rows = [prompt + new for prompt, new in zip(prompts, generate(model, prompts, 7), strict=True)]
    likeliest = logits(model, np.array([np.pad(row, (0, 12 - len(row))) for row in rows])).argmax(-1).tolist()
    assert [likeliest[0][4:11], likeliest[1][1:8]] == [rows[0][5:], rows[1][2:]]


def updates_of(*sources):
    config = load_config({"model": {"layers": 3, "width": 8, "heads": 2}}, *sources)
    program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config)
    return config.model, {path: param.update for path, param in program.spec.params.items()}


@pytest.mark.parametrize(
    ("family", "matrices", "pairs"),
    [(GPT2, 4 * 64 + 2 * 8 * 32, 3 * 55), (GEMMA3, 4 * 64 + 3 * 8 * 24, 55 + 2 * (1 + 2 + 8 * 3))],
)
def test_muon_takes_the_projections_alone_and_flops_follow_each_layers_window(family, matrices, pairs):
    config, updates = updates_of(family, "optimizer.name=muon")
    projections = {path for path in updates if path.startswith("layers/") and path.endswith("/kernel")}
    assert {path for path, update in updates.items() if update.group == "muon"} == projections
    assert flops_per_token(config, updates, 10) == pytest.approx(6 * (3 * matrices + 8 * 256) + 12 * 8 * pairs / 10)


def test_more_positions_than_gpt2_has_are_refused_before_compiling(compilations):
    model = nnx.eval_shape(lambda: Llama(load_config(GPT2).model, nnx.Rngs(0)))
    with pytest.raises(ConfigError, match="needs 13 positions, and the model has only 12"):
        jax.eval_shape(Llama.__call__, model, TOKENS[:, :13])
    with pytest.raises(ConfigError, match="10 new_tokens needs 13 positions"):
        generate(model, [[1], [1, 2, 3]], 10)
    with pytest.raises(ConfigError, match=r"data.sequence_length needs 13 .* or raise model.max_positions"):
        resolve_task(load_config(GPT2, "data.sequence_length=13"))
    with pytest.raises(ConfigError, match=r"sample.tokens 10 needs 13"):
        resolve_task(
            load_config(GPT2, "data.sequence_length=12", "sample={prompt: abc, tokens: 10}"), for_training=True
        )
    assert not compilations


def test_yarn_extends_a_pretrained_model_and_is_exported(tmp_path):
    folder = write_recorded(tmp_path / "in", "yarn", rope_parameters={"rope_theta": 100.0})
    save_pretrained(load(folder, "model.rope_scaling={name: yarn, factor: 4, original_length: 256}"), tmp_path / "out")
    assert read_pretrained(str(tmp_path / "out")) == read_pretrained(str(write_recorded(tmp_path / "yarn", "yarn")))
    with pytest.raises(ConfigError, match=r"set model.rope_scaling.original_length"):
        load(folder, "model.rope_scaling.name=yarn")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt2", {"activation_function": "mish"}, "activation_function 'mish'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ("gemma3", {"layer_types": ["full_attention"]}, "one entry for each"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "for sliding_attention"),
        ("yarn", {"rope_parameters": {"rope_type": "yarn"}, "max_position_embeddings": None}, "YaRN needs numbers"),
    ],
)
def test_a_setting_of_transformers_that_the_layers_lack_is_refused(tmp_path, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        resolve({"model": {"pretrained": write_recorded(tmp_path, name, **settings)}})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"architecture": "gpt2", "kv_heads": 2}, "remove model.kv_heads"),
        ({"architecture": "gpt2", "rope_theta": 5}, "rope_theta needs model.architecture llama"),
        ({"architecture": "gpt2", "lora": {"targets": ["up", "gate"]}}, "has no gate"),
        ({"max_positions": 8}, "needs model.architecture gpt2"),
        ({"architecture": "gemma3", "layer_types": ["full"] * 5}, "more than 4 layers"),
        ({"architecture": "gemma3", "rope_scaling": {"name": "yarn", "truncate": False}}, "ignores truncate"),
        ({"rope_scaling": {"beta_fast": 4}}, "needs model.rope_scaling.name yarn"),
    ],
)
def test_a_key_that_the_family_would_ignore_is_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"model": model})
