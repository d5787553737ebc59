"""Damage that leaves the sum of an array's words alone is found, in any layout."""

import itertools
import shutil

import numpy as np
import pytest
import xxhash

from tests.common import ROOT, assert_same_bits, make, normal
from tests.fixtures import version_1
from zerojax import CheckpointError, read_manifest
from zerojax.checkpoint import checksums
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.runtime.hosts import Hosts

W = normal(0, w=(64, 48))
TOP, BOTTOM = (half.tobytes() for half in np.split(W["w"], 2))


def engine_on(devices):
    return make(W, lambda model, x, key: model["w"].sum(), "optimizer.name=sgd", devices=devices)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    engine, folder = engine_on(2), tmp_path_factory.mktemp("saved")
    engine.save(folder, attachments={"position": b"12"})
    engine.wait()
    return folder


def replace(folder, changes):
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    places = [
        (file, data.find(old), new) for old, new in changes.items() for file, data in files.items() if old in data
    ]
    assert len(places) == len(changes)
    for file, start, new in places:
        with file.open("r+b") as opened:
            opened.seek(start)
            opened.write(new)


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize(
    "changes",
    [
        {TOP: TOP[2048:4096] + TOP[:2048]},
        {TOP: TOP[4:8] + TOP[:4]},
        {TOP: (-W["w"][0, :2]).tobytes()},
        {TOP: BOTTOM, BOTTOM: TOP},
    ],
    ids=["blocks swapped", "words swapped", "two signs flipped", "shards swapped"],
)
def test_damage_is_refused(saved, tmp_path, changes, devices):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    replace(tmp_path, changes)
    with pytest.raises(CheckpointError, match="the checksum of w is wrong"):
        engine_on(devices).load(tmp_path)


def test_a_load_checks_the_attachments(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    (tmp_path / "0/attachments/position").write_bytes(b"21")
    with pytest.raises(CheckpointError, match="position is damaged"):
        engine_on(1).load(tmp_path)


def test_the_checksum_is_the_documented_one(saved):
    seeds = (xxhash.xxh3_64_intdigest(np.array([row, 0], "<u8").tobytes()) for row in (0, 32))
    expected = sum(map(xxhash.xxh3_64_intdigest, (TOP, BOTTOM), seeds)) % 2**64
    assert read_manifest(saved).arrays["weights"]["w"].checksum == expected


def test_hosts_verify_blocks_that_none_of_them_holds_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_ELEMENTS", 48 * 3)
    engine_on(3).save(tmp_path)
    reader, parts = CheckpointReader.open(tmp_path, 0, Hosts((0,)), 1), []
    for rows, columns in itertools.product([(0, 10), (10, 64)], [(0, 7), (7, 48)]):
        request = {"weights": {"w": {(rows, columns): True}}}
        parts.append(reader._own_parts(request, reader._read(request))["weights"]["w"])
    assert sum(parts) % 2**64 == reader.manifest.arrays["weights"]["w"].checksum
    (other := engine_on(2)).load(tmp_path)
    assert_same_bits(other.params["w"], W["w"])


def test_the_sum_of_format_version_1_is_still_checked(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/version_1", tmp_path, dirs_exist_ok=True)
    name, record = next(iter(read_manifest(tmp_path).arrays["weights"].items()))
    file = tmp_path / "2/manifest.json"
    file.write_text(file.read_text().replace(str(record.checksum), str(record.checksum + 1)))
    with pytest.raises(CheckpointError, match=f"the checksum of {name} is wrong"):
        version_1.engine(devices=1).load(tmp_path)
