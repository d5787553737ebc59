"""Dropout and router jitter, as a pretrained model asks for them."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.common import SGD, assert_close, make
from tests.models.recording import write_recorded
from tests.models.test_families import GPT2
from tests.models.test_llama import build
from tests.pipeline.test_llama import batch_of, gradient, layout
from zerojax import load_config
from zerojax.kernels import attention_xla
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.models import language_model_loss, resolve
from zerojax.models.llama import _logits
from zerojax.tasks import resolve_task


def rates(model):
    return model.dropout, model.embedding_dropout, model.attention_dropout


def test_a_pretrained_model_gives_the_rates_that_are_not_set_unless_its_run_began_without(tmp_path, monkeypatch):
    given = {"model": {"pretrained": write_recorded(tmp_path, "gpt2", resid_pdrop=0.2, embd_pdrop=0.3, attn_pdrop=0.4)}}
    assert rates(resolve(given).model) == (0.2, 0.3, 0.4)
    assert rates(resolve([given, "model.embedding_dropout=0", "model.dropout=0.5"]).model) == (0.5, 0, 0.4)
    manifest = types.SimpleNamespace(config={"model": {"dropout": 0.0}})
    monkeypatch.setattr("zerojax.tasks.language_settings.checkpoint_steps", lambda _: [1])
    monkeypatch.setattr("zerojax.tasks.language_settings.read_manifest", lambda *_: manifest)
    config = load_config(given, "data={tokenizer: bytes, sequence_length: 8}", "sample.tokens=0", "model.dropout=0.5")
    assert rates(resolve_task(config, for_training=True)[1].model) == (0.5, 0, 0)


def test_each_attention_weight_is_dropped_or_scaled_up(monkeypatch):
    """With the identity for the values, the outputs are the weights."""
    monkeypatch.setattr(attention_xla, "_BLOCK_LENGTH", 5)
    queries, keys = (np.random.default_rng(n).normal(size=(8, 16, n, 16)).astype(np.float32) for n in (4, 2))
    values = np.broadcast_to(np.eye(16, dtype=np.float32)[:, None], keys.shape)
    ids = jnp.tile(jnp.arange(16) // 9, (8, 1))
    mask = AttentionMask(3, (ids[:, 3:], ids), window=6)
    got = np.array(attention_xla.attend_with_dropout(queries[:, 3:], keys, values, mask, 0.25, jax.random.key(0)))

    query, key = np.arange(16)[:, None, None], np.arange(16)
    visible = (key <= query) & (key > query - 6) & (key // 9 == query // 9)
    weights = np.exp(np.einsum("bqhd,bkhd->bqhk", queries, keys.repeat(2, 2)) / 4) * visible
    weights = (weights / weights.sum(-1, keepdims=True))[:, 3:]
    np.testing.assert_allclose(got, np.where(got, weights / 0.75, 0), rtol=1e-4)
    assert np.mean(got[weights > 0] == 0) == pytest.approx(0.25, abs=0.04)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "settings",
    [
        [GPT2, "model.attention_dropout=0.5"],
        [GPT2, "model.embedding_dropout=0.5"],
        ["model.architecture=mixtral", "model.router_jitter=0.5"],
    ],
)
def test_noise_acts_in_training_alone(settings):
    batch, parts = {"tokens": np.arange(8)[None]}, dataclasses.replace(language_model_loss, after=_logits)
    logits = nnx.jit(lambda model, seed: parts.run(model, batch, jax.random.key(seed))[0])
    model = build(*settings)
    assert np.abs(logits(model, 0) - logits(model, 1)).max() > 1e-4
    model.eval()
    np.testing.assert_array_equal(logits(model, 0), logits(model, 1))


@pytest.mark.slow
def test_attention_with_a_vanishing_rate_gives_the_plain_gradient_in_stages_and_chunks():
    batch = batch_of(4, 8)
    _, plain = gradient(make(build(GPT2), language_model_loss, SGD, devices=1), batch)
    model = build(GPT2, {"model": {"attention_dropout": 1e-9, "embedding_dropout": 1e-9}})
    assert_close(gradient(make(model, language_model_loss, SGD, layout(2, 1, 2), devices=4), batch)[1], plain)
