"""Growing a pretrained model's vocabulary."""

import warnings

import numpy as np
import pytest

from tests.common import assert_close
from tests.models.recording import write_recorded
from tests.models.test_families import load, stored, weights
from zerojax import ConfigError, load_config
from zerojax.data import Tokenizer
from zerojax.models import save_pretrained, weight_files
from zerojax.tasks import resolve_task


def test_new_rows_lie_near_the_mean_of_the_old_on_every_layout_and_are_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "_BLOCK_ROWS", 7)
    folder = write_recorded(tmp_path / "in", "yarn")
    model = load(folder, "model.vocab_size=4096", devices=8)
    assert_close(weights(model), weights(load(folder, "model.vocab_size=4096")), 0)
    save_pretrained(model, tmp_path / "out")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, (kept, new) = stored(folder)[name], np.split(stored(tmp_path / "out")[name], [19])
        np.testing.assert_array_equal(kept, old)
        assert len(np.unique(new, axis=0)) == 4096 - 19
        assert np.all(np.abs(new - old.mean(0)) < 0.06 * old.std(0))
    assert_close(weights(load(tmp_path / "out")), weights(model), 0)


def resolved(tmp_path, *sources):
    Tokenizer().save(folder := write_recorded(tmp_path / "in", "yarn"))
    config = load_config({"model": {"pretrained": folder}, "run": {"dir": tmp_path / "run"}}, *sources)
    return resolve_task(config, for_training=True)[1].model


def test_the_vocabulary_grows_to_a_named_tokenizer_and_never_shrinks(tmp_path):
    assert resolved(tmp_path).vocab_size == 19
    assert resolved(tmp_path, "data.tokenizer=bytes").vocab_size == 256
    assert resolved(tmp_path, "data.tokenizer=bytes", "model.vocab_size=320").vocab_size == 320
    with pytest.warns(UserWarning, match=r"in place of model.vocab_size"):
        assert resolved(tmp_path, "model.vocab_size=10").vocab_size == 19


def test_new_rows_that_would_not_train_are_refused_with_a_fix_that_works(tmp_path):
    with pytest.raises(ConfigError, match=r"add \[embed/embedding, lm_head/kernel\] to model.lora.also_train"):
        resolved(tmp_path, "data.tokenizer=bytes", "model.lora=2")
    with pytest.raises(ConfigError, match=r"new rows of lm_head/kernel are frozen.*optimizer.rules"):
        load(tmp_path / "in", ["model.vocab_size=20", {"optimizer": {"rules": [{"match": "lm*", "lr_scale": 0}]}}])
    with warnings.catch_warnings(action="error"):
        resolved(tmp_path, "data.tokenizer=bytes", "model.lora.also_train=[embed/embedding, lm_head/kernel]")
        resolved(tmp_path, "model.lora=2", "model.vocab_size=128")


@pytest.mark.slow
def test_a_grown_run_resumes_and_exports(train, tmp_path):
    write_recorded(tmp_path / "in", "gpt2")
    settings = [
        "model.pretrained=in",
        "data.tokenizer=bytes",
        "sample.tokens=0",
        "eval.every=0",
        "schedule.total_steps=4",
    ]
    for run in (["run.steps=2"], ["run.steps=4", "run.export=out"], ["run.steps=4", "run.dir=b", "run.export=whole"]):
        status, output = train(*settings, *run)
        assert status == 0, output
    assert_close(stored(tmp_path / "out"), stored(tmp_path / "whole"), 0)
    assert load(tmp_path / "out").embed.embedding.shape == (256, 24)


def test_a_run_that_began_without_growing_resumes_without(tmp_path, monkeypatch):
    manifest = type("Manifest", (), {"config": {"model": {"vocab_size": 19}}})
    monkeypatch.setattr("zerojax.tasks.language_settings.checkpoint_steps", lambda _: [1])
    monkeypatch.setattr("zerojax.tasks.language_settings.read_manifest", lambda *_: manifest)
    with pytest.warns(UserWarning, match="resumes with its vocabulary of 19"):
        assert resolved(tmp_path, "data.tokenizer=bytes").vocab_size == 19
