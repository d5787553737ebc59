import json
import resource
import shutil
import signal

import numpy as np
import pytest

from tests.common import ONES, assert_same_bits, finish, make, normal, snapshot, start_python
from zerojax import CheckpointError, checkpoint_steps
from zerojax.checkpoint import directory


def engine_of(*config, **shapes):
    def loss_fn(model, x, key):
        return sum((leaf**2).sum() for leaf in model.values())

    return make(normal(0, **{"w": (256, 256), "bias": 7} | shapes), loss_fn, "optimizer.name=adamw", *config, devices=2)


def save_steps(engine, folder, count, **options):
    for _ in range(count):
        engine.step(ONES)
        engine.save(folder, **options)
    engine.wait()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    engine, folder = engine_of(), tmp_path_factory.mktemp("original")
    save_steps(engine, folder, 2)
    engine.step(ONES)
    return engine, folder


@pytest.fixture
def refused(original, tmp_path):
    """A copy of steps 1 and 2 in `tmp_path`, and a check that loading it fails and changes nothing."""
    shutil.copytree(original[1], tmp_path, dirs_exist_ok=True)

    def check(message, engine=original[0], folder=tmp_path, **options):
        before = snapshot(engine.state)
        with pytest.raises(CheckpointError, match=message):
            engine.load(folder, **options)
        assert_same_bits(engine.state, before)

    return check


def files(folder):
    return sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def test_any_missing_or_truncated_file_is_named(refused, tmp_path):
    assert len(files(tmp_path / "2")) > 10
    for file in files(tmp_path / "2"):
        contents = file.read_bytes()
        file.write_bytes(contents[: len(contents) // 2])
        refused(str(file))
        file.unlink()
        refused(f"{file} is missing")
        file.write_bytes(contents)


def test_a_flipped_bit_is_found(refused, tmp_path):
    file = files(tmp_path / "2/state")[-1]
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    refused("state is damaged: the checksum of optimizer/w/.u is wrong")


def test_a_scrambled_index_is_reported(refused, tmp_path):
    file = tmp_path / "2/weights/manifest.ocdbt"
    file.write_bytes(bytes(file.stat().st_size))
    refused("2/weights is damaged")


def test_a_newer_format_is_refused(refused, tmp_path):
    (tmp_path / "2/manifest.json").write_text(json.dumps({"format_version": 3}))
    refused("manifest.json has format version 3.*upgrade zerojax")


def test_another_architecture_is_refused_by_leaf(refused):
    message = r"only in the model: more; different: w \(float32\[256, 256\] saved, float32\[4, 4\] in the model\)"
    refused(message, engine_of(w=(4, 4), more=2))


def test_a_wrong_place_or_step_says_what_there_is(refused, tmp_path):
    refused(r"no checkpoint of step 5; it has steps \[1, 2\]", step=5)
    shutil.copytree(tmp_path / "1", tmp_path / "10")
    refused("10 holds step 1")
    refused("does not exist", folder=tmp_path / "nowhere")
    refused(f"one step's folder, so pass {tmp_path}", folder=tmp_path / "2")


def test_a_full_disk_fails_loudly_and_keeps_the_earlier_checkpoints(tmp_path, caplog):
    engine = engine_of()
    save_steps(engine, tmp_path, 1)
    # Writes past this limit fail in the kernel, as they do on a full disk.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"(?s)could not save step 2.*File too large"):
            save_steps(engine, tmp_path, 1, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "could not save step 2" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    assert engine.load(tmp_path) == 1
    save_steps(engine, tmp_path, 1, keep=1)
    assert checkpoint_steps(tmp_path) == [2]


KILLED = """
import os
from tests.checkpoint.test_failures import *
engine = engine_of()
engine.load(".")
engine.step(ONES)
directory.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
save_steps(engine, ".", 1, keep=1)
"""


@pytest.mark.slow
def test_after_a_kill_while_writing_step_4_step_2_loads_and_step_4_can_be_saved(original, tmp_path):
    shutil.copytree(original[1], tmp_path, dirs_exist_ok=True)
    assert finish(start_python("-c", KILLED, cwd=tmp_path, devices=2))[0] == -signal.SIGKILL
    assert (tmp_path / "4/weights").exists()
    engine = engine_of()
    assert engine.load(tmp_path) == 2
    engine.step(ONES)
    save_steps(engine, tmp_path, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "4"]


def test_keep_removes_only_older_checkpoints(tmp_path, caplog):
    own = {"0", "0.01", "0.1", "1", "2024"}  # the user's folders
    for name in own:
        (tmp_path / name).mkdir()
    engine = engine_of("checkpoint.keep=3")
    save_steps(engine, tmp_path, 5)
    assert {path.name for path in tmp_path.iterdir()} == own | {"3", "4", "5"}
    (tmp_path / "3").rename(tmp_path / "0/archived")
    (tmp_path / "3").symlink_to(tmp_path / "0/archived")
    engine.load(tmp_path, 3)
    save_steps(engine, tmp_path, 1, keep=1)
    assert {path.name for path in tmp_path.iterdir()} == own | {"4", "4.1", "5"}
    assert (tmp_path / "0/archived/manifest.json").exists()
    assert (checkpoint_steps(tmp_path), "4, 5 in" in caplog.text) == ([4], True)


def test_a_step_is_replaced_only_once_its_successor_is_whole(tmp_path, monkeypatch):
    engine = engine_of()
    engine.save(tmp_path, extra="first")
    engine.wait()
    with monkeypatch.context() as patch:
        patch.setattr(directory, "commit", lambda *_: 1 / 0)
        engine.save(tmp_path, extra="second")
        with pytest.raises(CheckpointError):
            engine.wait()
    assert directory.read_manifest(tmp_path).extra == "first"
    engine.save(tmp_path, extra="third")
    engine.wait()
    assert directory.read_manifest(tmp_path).extra == "third"


def test_another_runs_checkpoints_are_not_overwritten_unasked(tmp_path):
    engine_of().save(tmp_path)
    with pytest.raises(CheckpointError, match="holds checkpoints of another model"):
        engine_of(w=(4, 4)).save(tmp_path)
    other = engine_of("optimizer.lr=0.5")
    with pytest.raises(CheckpointError, match="holds step 0 of a run that differs in optimizer"):
        other.save(tmp_path)
    other.save(tmp_path, overwrite=True)
    other.wait()
    assert directory.read_manifest(tmp_path).config["optimizer"]["lr"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directory": "/dev/null/checkpoints"}, "could not save step 3 in /dev/null/checkpoints"),
        ({"directory": None}, "is a path"),
        ({"directory": "a\\b"}, "has a backslash"),
        ({"directory": "unknown://a"}, "neither a local path nor"),
        ({"keep": 0}, "keep should be 1 or more"),
        ({"extra": np.ones(2)}, "extra should be made of"),
    ],
)
def test_a_save_that_cannot_begin_raises_at_once(original, tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        original[0].save(**{"directory": tmp_path} | options)
