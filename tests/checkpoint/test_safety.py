"""Whatever trains is saved, damage is found, and a diverged run keeps its way back."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.common import ONES, ROOT, assert_same_bits, make, normal
from zerojax import CheckpointError, Manifest, checkpoint_steps, read_manifest
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.checkpoint.retention import before_skips


def loss_fn(model, batch, key):
    return (model["w"] ** 2).sum() * batch.mean()


def bits(state):
    def plain(leaf):
        return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf

    return jax.tree.map(lambda leaf: np.array(plain(leaf)), state)


def test_keys_narrow_dtypes_and_leaves_of_one_name_come_back(tmp_path, compilations):
    def engine(seed, devices):
        numbers = np.arange(15).reshape(3, 5) % 4 - 1 - seed
        names = ("bool", "complex64", "int4", "uint4", "uint2", "float8_e4m3", "float8_e5m2")
        odd = {name: numbers.astype(jnp.dtype(name)) for name in names}

        def init(_):
            keys = {"keys": jax.random.split(jax.random.key(seed), 5), "rbg": jax.random.key(seed, impl="rbg")}
            return odd | keys | {"a/b": jnp.full(2, seed + 1), "a": {"b": jnp.full(2, seed + 3)}}

        holder = optax.GradientTransformation(init, lambda updates, state, params=None: (updates, state))
        optimizer = optax.chain(holder, optax.noisy_sgd(0.1, key=seed))
        return make(normal(seed, w=(4, 4)) | odd | {"complex64": None}, loss_fn, optimizer=optimizer, devices=devices)

    first, second = engine(0, devices=2), engine(1, devices=2)
    first.step(ONES)
    saved = bits(first.state)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same_bits(bits(second.state), saved)
    second.step(ONES)
    first.load(tmp_path)
    first.step(ONES)
    assert_same_bits(bits(second.state), bits(first.state))
    assert compilations.count("jit(step)") == 2


def test_any_changed_digit_of_a_manifest_or_an_attachment_is_refused(tmp_path):
    engine = make(normal(0, w=4), loss_fn)
    engine.save(tmp_path, extra={"epoch": 7}, attachments={"loader/position": b"12"})
    engine.wait()
    assert CheckpointReader.open_alone(tmp_path, 0).attachments("loader/") == {"position": b"12"}
    (tmp_path / "0/attachments/loader/position").write_bytes(b"13")
    with pytest.raises(CheckpointError, match="loader/position is damaged"):
        CheckpointReader.open_alone(tmp_path, 0).attachments()
    with pytest.raises(CheckpointError, match="relative file names"):
        engine.save(tmp_path, attachments={"../outside": b""})

    file = tmp_path / "0/manifest.json"
    text = file.read_text()
    digits = [index for index, character in enumerate(text) if character.isdigit()]
    changed = [text[:index] + str((int(text[index]) + 1) % 10) + text[index + 1 :] for index in digits[::7]]
    for damaged in [*changed, text.replace('"rows_seen": 0', '"rows_seen": 8'), text.replace('"digest"', '"digesu"')]:
        file.write_text(damaged)
        with pytest.raises(CheckpointError, match=r"manifest.json (is damaged|has format version)"):
            read_manifest(tmp_path)
    file.write_text(json.dumps(json.loads(text), sort_keys=True))
    assert read_manifest(tmp_path).extra == {"epoch": 7}


@pytest.mark.parametrize("config", [[], ["precision.compute=float16", "precision.loss_scale.initial=64"]])
def test_saves_during_skipped_steps_spare_the_checkpoints_from_before(tmp_path, config):
    engine = make(normal(0, w=4), loss_fn, *config)
    for step in range(1, 7):
        engine.step(ONES * (np.nan if step > 3 else 1))
        engine.save(tmp_path, keep=2)
    engine.wait()
    assert checkpoint_steps(tmp_path) == [2, 3, 6]
    for _ in range(2):
        engine.step(ONES)
        engine.save(tmp_path, keep=2)
    engine.wait()
    assert checkpoint_steps(tmp_path) == [7, 8]


@pytest.mark.parametrize(
    ("updates_by_step", "now", "expected"),
    [
        ({5: 5, 10: 10}, (12, 12), []),
        ({5: 5, 10: 10, 15: 12}, (19, 12), [10]),
        ({5: 5, 10: 10, 15: 10}, (19, 10), [5, 10]),
        ({5: 4, 10: 9}, (12, 11), []),
        ({5: 2, 10: 2}, (12, 2), []),
        ({0: 0, 5: 0}, (7, 0), [0]),
        ({5: None, 10: 7}, (12, 7), [5]),
    ],
)
def test_the_way_back(updates_by_step, now, expected):
    saved = {step: Manifest.model_construct(step=step, applied_updates=n) for step, n in updates_by_step.items()}
    assert before_skips(saved, *now) == expected


def test_a_manifest_from_before_digests_opens(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/version_1", tmp_path, dirs_exist_ok=True)
    manifest = read_manifest(tmp_path)
    assert (manifest.digest, manifest.updates) == (None, 2)
