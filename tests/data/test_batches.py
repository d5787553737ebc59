import itertools

import numpy as np
import pytest

from tests.data.opening import dataset, everything, json_lines
from zerojax import ConfigError
from zerojax.data.batches import batches, one_pass


@pytest.fixture
def counting(tmp_path):
    np.save(tmp_path / "counting.npy", np.arange(161))
    return tmp_path / "counting.npy"


def take(path, count, **options):
    defaults = {"rows": 8, "seed": 0, "first_row": 0, "local_rows": np.arange(8)}
    return list(itertools.islice(batches(dataset(path).training, **defaults | options), count))


def test_each_pass_visits_every_window_once_in_a_new_order(counting):
    drawn = take(counting, 10)
    first, second = np.reshape([batch["tokens"][:, 0] for batch in drawn], (2, 40)).tolist()
    assert sorted(first) == sorted(second) == list(range(0, 160, 4))
    assert sorted(first) != first != second
    assert all((batch["targets"] == batch["tokens"] + 1).all() and "segments" not in batch for batch in drawn)


def test_the_order_depends_on_the_seed_alone(counting):
    np.testing.assert_equal(take(counting, 3), take(counting, 3))
    assert not np.array_equal(take(counting, 1)[0]["tokens"], take(counting, 1, seed=1)[0]["tokens"])


@pytest.mark.parametrize("step", [3, 5, 7])
def test_a_stream_can_start_anywhere_and_be_split_among_hosts(counting, step):
    halves = [take(counting, 4, first_row=8 * step, local_rows=rows) for rows in np.split(np.arange(8), 2)]
    joined = [np.concatenate([a["tokens"], b["tokens"]]) for a, b in zip(*halves, strict=True)]
    np.testing.assert_equal(joined, [batch["tokens"] for batch in take(counting, step + 4)[step:]])


@pytest.mark.parametrize("fraction", [0.05, 0.13, 0.37, 0.5])
def test_each_target_is_either_trained_on_or_held_out(counting, fraction):
    data = dataset(counting, "data.sequence_length=7", "eval.every=1", f"eval.fraction={fraction}")
    assert 0 < data.held_out.size <= 23 // 2
    targets = [batch["targets"][batch["mask"]] for batch in map(everything, data[:2])]
    assert sorted(np.concatenate(targets)) == list(range(1, 161))


def test_37_held_out_rows_are_counted_once_by_two_hosts_in_batches_of_one_shape(counting, tmp_path):
    np.save(tmp_path / "other.npy", np.arange(37 * 4 + 1))
    held_out = dataset(counting, "eval.every=1", f"eval.path={tmp_path}/other.npy").held_out
    drawn = [b for rows in np.split(np.arange(16), 2) for b in one_pass(held_out, rows=16, local_rows=rows)]
    assert [batch["tokens"].shape for batch in drawn] == [(8, 4)] * 6
    assert sorted(np.concatenate([batch["targets"][batch["mask"]] for batch in drawn])) == list(range(1, 149))


def test_a_fraction_of_less_than_a_row_is_refused(counting):
    with pytest.raises(ConfigError, match=r"eval.fraction 0.01 of the 40 rows"):
        dataset(counting, "eval.every=1", "eval.fraction=0.01")


@pytest.mark.parametrize("seed", range(6))
def test_packing_keeps_documents_apart_and_short_examples_whole(tmp_path, seed):
    random, length = np.random.default_rng(seed), 12
    sizes = random.integers(1, 16 if seed % 2 else 7, (26, 2))
    letters = [chr(ord("a") + index) for index in range(26)]
    records = [{"prompt": c * p, "completion": c.upper() * n} for c, (p, n) in zip(letters, sizes, strict=True)]
    settings = f"data.sequence_length={length}", "data.skip_long_examples=true"
    batch = everything(dataset(json_lines(tmp_path / "a.jsonl", *records), *settings).training)
    fitting = [record for record, size in zip(records, sizes, strict=True) if size.sum() <= length + 1]
    assert bytes(batch["targets"][batch["mask"]].tolist()).decode() == "".join(r["completion"] for r in fitting)
    assert batch["mask"].any(axis=1).all()
    for tokens, targets, mask, segments in zip(*batch.values(), strict=True):
        for position in np.flatnonzero(mask):
            seen = bytes(tokens[: position + 1][segments[: position + 1] == segments[position]].tolist()).decode()
            record = records[targets[position] - ord("A")]
            whole = record["prompt"] + record["completion"]
            assert whole.startswith(seen) and seen.startswith(record["prompt"])


@pytest.mark.parametrize(("prompt", "completion"), [("p" * 20, "c"), ("p", "c" * 20)])
def test_an_example_that_is_longer_than_a_row_is_refused_or_skipped_at_every_start(tmp_path, prompt, completion):
    records = [{"prompt": "a", "completion": "b"}, {"prompt": prompt, "completion": completion}, {"text": "t" * 30}]
    path = json_lines(tmp_path / "a.jsonl", *records)

    def targets(*settings):
        batch = everything(dataset(path, *settings).training)
        return bytes(batch["targets"][batch["mask"]].tolist()).decode()

    for _ in range(2):
        assert targets("data.sequence_length=20") == f"b{completion}{'t' * 29}"
        with pytest.raises(ConfigError, match=r"a.jsonl, line 2: .* set data.sequence_length=20, or data.skip_long"):
            targets("data.sequence_length=19")
        with pytest.warns(UserWarning, match=r"in 1 record \(first: .*line 2\), the example is longer"):
            assert targets("data.sequence_length=19", "data.skip_long_examples=true") == f"b{'t' * 29}"
