import concurrent.futures
import os
import socket
import time
import tracemalloc

import pytest

from tests.data.opening import dataset, json_lines, tokens_of
from tests.data.tokenizers_for_tests import make_tokenizer
from zerojax import ConfigError
from zerojax.data import corpus
from zerojax.data.cache import cached


def test_text_is_tokenised_once_and_again_when_its_inputs_change(tmp_path, monkeypatch):
    builds, build, book = [], corpus._build, tmp_path / "book.txt"
    monkeypatch.setattr(corpus, "_build", lambda *arguments: builds.append(1) or build(*arguments))
    cache = f"data.cache_dir={tmp_path}/cache"
    book.write_text("the first text")
    assert bytes(tokens_of(book, cache)) == bytes(tokens_of(book, cache, "data.sequence_length=2")) == b"the first text"
    assert len(builds) == 1

    before = book.stat()
    time.sleep(0.02)
    book.write_text("the other text")
    os.utime(book, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bytes(tokens_of(book, cache)) == b"the other text"
    (file,) = tmp_path.glob("cache/*/*/tokens")  # the first is gone
    file.write_bytes(b"the")
    with pytest.raises(ConfigError, match="is damaged; delete that folder"):
        dataset(book, cache)

    tokenizer = make_tokenizer(tmp_path / "t")
    assert tokens_of(book, cache, f"data.tokenizer={tmp_path}/t")[:-1] == tokenizer.encode("the other text").ids


def test_tokens_that_were_made_under_other_rules_are_not_served(tmp_path, monkeypatch):
    path = json_lines(tmp_path / "a.jsonl", {"context": "c", "prompt": "p", "completion": "reply"})
    settings = f"data.cache_dir={tmp_path}/cache", "data.sequence_length=8"
    with monkeypatch.context() as released:
        released.setattr(corpus, "_CACHE_VERSION", 4)
        released.setattr("zerojax.data.forms._BEFORE_A_PROMPT", ())
        released.setattr("zerojax.data.forms._is_within", lambda *_: True)
        assert bytes(tokens_of(path, settings[0], "data.sequence_length=5")) == b"preply"
    assert bytes(tokens_of(path, *settings)) == b"c\n\npreply"
    assert bytes(tokens_of(path, settings[0], "data.sequence_length=5", "data.ignore_fields=context")) == b"preply"


def test_a_build_that_is_cut_short_leaves_nothing_that_counts_and_only_one_of_several_builds(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path, "a", 1, interrupted)
    (shelf,) = tmp_path.iterdir()
    (shelf / f".{socket.gethostname()}-draft-killed").mkdir()
    builds = []

    def slow(folder):
        builds.append(time.sleep(0.1))
        (folder / "whole").touch()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(lambda _: cached(tmp_path, "a", 1, slow).folder, range(3)))
    assert (len(builds), {file.name for file in folder.iterdir()}) == (1, {"whole", "facts.json"})
    assert [path for path in shelf.iterdir() if path.is_dir()] == [folder]


def test_memory_does_not_grow_with_the_text(tmp_path):
    peaks = []
    for megabytes in (10, 40):
        (tmp_path / "big.txt").write_text("some words, all on one line " * (megabytes * 2**20 // 28))
        tracemalloc.start()
        assert dataset(tmp_path / "big.txt").training.size > megabytes * 250_000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
