"""Frozen weights in checkpoints, and adapters as files."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.common import assert_close, assert_same_bits, make
from tests.lora.test_any_model import LORA, TOKENS, TOWER, X, tower, with_random_b
from tests.lora.test_quantised import NF4, llama
from zerojax import CheckpointError, ConfigError, checkpoint_steps
from zerojax.export import export
from zerojax.models import language_model_loss, load_pretrained, save_pretrained
from zerojax.params.trees import by_path


def saved(engine, folder, **options):
    engine.save(folder, **options)
    engine.wait()
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("frozen-*")}


def test_frozen_weights_are_written_once_and_outlast_pruning_and_a_move(tmp_path):
    engine, folder = make(TOWER, tower, LORA), tmp_path / "run"
    engine.step(X)
    first = saved(engine, folder, keep=1)
    for _ in range(2):
        engine.step(X)
        assert saved(engine, folder, keep=1) == first
    assert (len(first), checkpoint_steps(folder)) == (1, [3])
    assert "head" not in (folder / "3/weights/_METADATA").read_text()

    moved, zeros = folder.rename(tmp_path / "moved"), {"h": [{k: 0 * w for k, w in x.items()} for x in TOWER["h"]]}
    other = make(TOWER | zeros, tower, LORA, devices=2)
    other.load(moved)
    assert_same_bits(dict(other.params), dict(engine.params))
    assert_close(other.step(X), engine.step(X))
    assert saved(other, moved, keep=1) == first

    other.set_params({"head": np.ones((6, 3))})
    other.step(X)
    assert saved(other, moved, keep=1).keys().isdisjoint(first)
    engine.load(moved)
    assert engine.params["head"].min() == 1


def test_missing_or_damaged_frozen_weights_are_named_and_written_again(tmp_path):
    engine = make(TOWER, tower, LORA)
    (name,) = saved(engine, tmp_path)
    largest = max((tmp_path / name).rglob("d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(bytes(255 - byte for byte in largest.read_bytes()))
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        engine.load(tmp_path)
    shutil.rmtree(tmp_path / name)
    with pytest.raises(
        CheckpointError, match=f"keeps its frozen weights in the folder {name} beside it, and .* is missing"
    ):
        engine.load(tmp_path)
    engine.step(X)
    saved(engine, tmp_path)
    assert engine.load(tmp_path) == 1


@pytest.mark.slow
def test_a_checkpoint_opens_in_another_form_and_a_plain_one_opens_under_lora(tmp_path):
    plain = make(llama(), language_model_loss, LORA)
    quantised = make(llama(), language_model_loss, LORA, NF4, devices=2)
    path, expected = "layers/mlp/down/kernel", dict(quantised.params)
    saved(plain, tmp_path / "float32")
    saved(quantised, tmp_path / "nf4")
    quantised.set_params({path: 0 * expected[path]})
    quantised.load(tmp_path / "float32")
    plain.load(tmp_path / "nf4")
    assert_close(quantised.params, expected, 1e-7)
    assert_same_bits(dict(plain.params), expected)

    whole, engine = make(TOWER, tower), make(TOWER, tower, LORA)
    whole.step(X)
    saved(whole, tmp_path / "whole")
    engine.load(tmp_path / "whole", weights_only=True)
    assert_same_bits(by_path(engine.model), dict(whole.params))


def test_a_users_own_model_exports_merged_or_as_adapters_that_an_engine_loads(tmp_path):
    config = LORA, "model.lora.also_train=head"
    engine = make(TOWER, tower, *config)
    with_random_b(engine, X)
    engine.step(X)
    saved(engine, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "merged")
    assert_close(safetensors.numpy.load_file(tmp_path / "merged/model.safetensors"), by_path(engine.model), 1e-6)
    export(tmp_path / "run", tmp_path / "one", adapters=True)
    save_pretrained(engine, tmp_path / "other", adapters=True)
    for folder in ("one", "other"):
        arrays = safetensors.numpy.load_file(tmp_path / folder / "adapters.safetensors")
        assert arrays.keys() == {path for path, update in engine.update_specs.items() if update.trainable}
        new = make(TOWER, tower, *config)
        assert new.load(tmp_path / folder) == 1
        assert_close(new.evaluate(X), engine.evaluate(X), 1e-6)
    with pytest.raises(CheckpointError, match=r"differ in the adapters of h/0/down.* rank 2 and the scale 1.5"):
        make(TOWER, tower, "model.lora=2").load(tmp_path / "one")
    for targets in ("[up]", "[up,down,head]"):
        with pytest.raises(CheckpointError, match="differ in the adapters of"):
            make(TOWER, tower, *config, f"model.lora.targets={targets}").load(tmp_path / "one")
    with pytest.raises(CheckpointError, match=r"have the scale 1.5, and this engine's have 4"):
        make(TOWER, tower, *config, "model.lora.alpha=8").load(tmp_path / "run", weights_only=True)
    with pytest.warns(UserWarning, match=r"bfloat16 loses part of the fine-tune: the error is \d+%"):
        engine.set_params({path: value / 100 for path, value in engine.params.items() if path.endswith("lora/b")})
        saved(engine, tmp_path / "short")
        export(tmp_path / "short", tmp_path / "rounded", dtype="bfloat16")


def test_a_built_in_model_that_an_engine_saved_exports_for_transformers(tmp_path):
    engine = make(llama(width=16), language_model_loss, LORA, NF4)
    with_random_b(engine, TOKENS)
    saved(engine, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out")
    assert_close(by_path(load_pretrained(tmp_path / "out")), by_path(engine.model), 1e-6)
    with pytest.raises(ConfigError, match="the model has no adapters"):
        save_pretrained(engine.model, tmp_path / "none", adapters=True)
