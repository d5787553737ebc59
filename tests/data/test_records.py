import bz2
import gzip
import json
import lzma
import tracemalloc

import pytest

from zerojax.data.records import read_records

RECORDS = [{"text": 'a ], "é" 🙂\n' * size, "more": [None, True, -1.5e-7, {}]} for size in range(12)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_gives_its_records_wherever_the_blocks_end(tmp_path, monkeypatch, compress, indent):
    (tmp_path / "a.json").write_bytes(compress(json.dumps(RECORDS, indent=indent).encode()))
    for block in (1, 7, 64):
        monkeypatch.setattr("zerojax.data.files._BLOCK", block)
        places, records = zip(*read_records(tmp_path / "a.json", lambda _: None), strict=True)
        assert list(records) == RECORDS
        assert places[1].endswith(f"line {11 if indent else 1}, record 2")


def test_a_large_array_is_not_held_in_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * 10_000}] * 3000))
    next(read_records(tmp_path / "a.json", lambda _: None))  # which loads chardet's tables
    tracemalloc.start()
    count = sum(1 for _ in read_records(tmp_path / "a.json", lambda _: None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < 5e6
