import itertools

import numpy as np
import pytest

from zerojax import ConfigError, load_config
from zerojax.data import batches, read_corpus


def take(count, **options):
    return list(itertools.islice(batches(np.arange(161), **{"rows": 8, "length": 4, "seed": 0} | options), count))


def test_each_pass_visits_every_window_once_in_a_new_order():
    drawn = take(10)
    first, second = np.reshape([batch["tokens"][:, 0] for batch in drawn], (2, 40)).tolist()
    assert sorted(first) == sorted(second) == list(range(0, 160, 4))
    assert sorted(first) != first != second
    assert all((batch["targets"] == batch["tokens"] + 1).all() for batch in drawn)


def test_the_order_depends_on_the_seed_alone():
    np.testing.assert_equal(take(3), take(3))
    assert not np.array_equal(take(1)[0]["tokens"], take(1, seed=1)[0]["tokens"])


@pytest.mark.parametrize("step", [3, 5, 7])
def test_a_stream_can_start_anywhere_and_be_split_among_hosts(step):
    halves = [take(4, first_row=8 * step, local_rows=rows) for rows in np.split(np.arange(8), 2)]
    joined = [np.concatenate([a["tokens"], b["tokens"]]) for a, b in zip(*halves, strict=True)]
    np.testing.assert_equal(joined, [batch["tokens"] for batch in take(step + 4)[step:]])


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot read data.path .*book.txt"), ("", "has 0 bytes"), ("é" * 99, "byte 195, beyond")],
)
def test_a_corpus_that_cannot_be_used_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        read_corpus(load_config({"data": {"path": tmp_path / "book.txt"}}).data, vocab_size=128)
