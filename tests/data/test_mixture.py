import itertools
import json
import types

import grain
import numpy as np
import pytest

from tests.data.opening import dataset, everything, json_lines
from zerojax import ConfigError, load_config
from zerojax.data.batches import batches, one_pass, row_order
from zerojax.tasks import resolve_task

ROWS = [20, 20, 7, 33]


@pytest.fixture
def paths(tmp_path):
    """A row's first token is 1000 times its source plus 4 times its number."""
    for source, rows in enumerate(ROWS):
        np.save(tmp_path / f"{source}.npy", 1000 * source + np.arange(4 * rows + 1))
    return [tmp_path / f"{source}.npy" for source in range(len(ROWS))]


def mixture(paths, weights, *settings):
    return dataset(paths[: len(weights)], f"data.weights={weights}", *settings, vocab_size=4000)


def drawn(source, count, **options):
    options = {"rows": 8, "seed": 0, "first_row": 0, "local_rows": np.arange(8)} | options
    return np.stack([batch["tokens"][:, 0] for batch in itertools.islice(batches(source, **options), count)])


@pytest.mark.parametrize("seed", range(6))
def test_every_stretch_as_long_as_the_weights_sum_has_exactly_their_proportions(paths, seed):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 9, 2 + seed % 3)
    first_row = int(random.integers(10**12))
    sources = drawn(mixture(paths, (counts / 10).tolist()).training, 12, first_row=first_row).ravel() // 1000
    for window in np.lib.stride_tricks.sliding_window_view(sources, counts.sum()):
        assert np.bincount(window).tolist() == counts.tolist()


def test_each_source_is_shuffled_and_repeated_on_its_own(paths):
    training = mixture(paths, [1, 1, 2]).training
    assert training.size == 47
    tokens = drawn(training, 20).ravel()
    passes = [(tokens[tokens // 1000 == source] % 1000 // 4)[: 2 * ROWS[source]].reshape(2, -1) for source in range(3)]
    for first, second in (rows.tolist() for rows in passes):
        assert sorted(first) == sorted(second) == list(range(len(first))) and sorted(first) != first != second
    assert passes[0].tolist() != passes[1].tolist()
    assert drawn(training, 20, seed=1).ravel().tolist() != tokens.tolist()


@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_the_order_is_the_same_on_any_number_of_hosts_and_after_a_resume(paths, hosts):
    whole = drawn(mixture(paths, [3, 1, 0.5]).training, 12)
    parts = [
        drawn(mixture(paths, [3, 1, 0.5]).training, 7, first_row=40, local_rows=rows)
        for rows in np.split(np.arange(8), hosts)
    ]
    np.testing.assert_equal(np.concatenate(parts, axis=1), whole[5:])


def test_each_source_holds_out_its_own_rows_whatever_the_weights(paths):
    settings = "eval.every=1", "eval.fraction=0.25", "eval.max_rows=13"
    data = mixture(paths, [5, 1, 1, 2], *settings)
    held_batches = one_pass(data.held_out, rows=8, local_rows=np.arange(8))
    held = np.concatenate([batch["tokens"][batch["mask"][:, 0], 0] for batch in held_batches])
    assert all(0 < count <= most for count, most in zip(np.bincount(held // 1000), [4, 3, 3, 3], strict=True))
    np.testing.assert_equal(everything(mixture(paths, [1, 2, 3, 4], *settings).held_out)["tokens"][:, 0], held)
    every_row = [1000 * source + 4 * row for source, rows in enumerate(ROWS) for row in range(rows)]
    assert sorted([*set(drawn(data.training, 24).ravel()), *held]) == every_row


def test_other_weights_are_other_data_and_the_same_proportions_are_not(paths):
    record = json.loads(json.dumps(mixture(paths, [3, 1]).identity.record()))
    assert mixture(paths, [0.75, 0.25]).identity.change_since(record) is None
    assert "were 3/4, 1/4, and are 1/4, 3/4" in mixture(paths, [1, 3]).identity.change_since(record)
    assert "are unweighted" in dataset(paths[:2], vocab_size=4000).identity.change_since(record)
    np.save(paths[1], np.arange(9))
    assert mixture(paths, [3, 1]).identity.change_since(record).endswith(": 1.npy differs")


def test_one_source_keeps_grains_order_whether_it_is_weighted_or_foreign(paths):
    expected = [grain.MapDataset.range(20).shuffle(3).repeat()[position] for position in range(48)]
    foreign = types.SimpleNamespace(size=20, read=lambda indices: {"tokens": 4 * indices[:, None]})
    for source in (mixture(paths, [2]).training, foreign):
        assert (drawn(source, 6, seed=3).ravel() // 4).tolist() == expected
        assert row_order(source, 3)[47] == expected[47]


def test_the_language_task_mixes_text_with_prompts_and_says_in_what_shares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("x" * 81)
    json_lines(tmp_path / "b.jsonl", *[{"prompt": "ab", "completion": "CDE"}] * 4)
    config = load_config("data.path=[a.txt,b.jsonl]", "data.weights=[3,1]", "data.sequence_length=8")
    task = resolve_task(config)[1]
    data = task.open_data(config)
    assert data.amount == "101 tokens (75% from the 10 rows of a.txt, 25% from the 4 rows of b.jsonl)"
    assert data.training.read(np.arange(2)).keys() == task.batch_shapes(2).keys()
    shown = task.show_rows(data, 4, config.seed)
    assert (shown.count("x⟦xxxxxxxx⟧"), shown.count("ab⟦CDE⟧")) == (3, 1)


@pytest.mark.parametrize("weights", ["[1]", "[1,2,3]", "[]", "[1,0]", "[1,-1]", "[1,true]", "[1,.inf]", "[1,a]"])
def test_weights_are_positive_and_one_for_each_path(weights):
    with pytest.raises(ConfigError, match=r"data\.weights"):
        load_config("data.path=[a,b]", f"data.weights={weights}")


def test_a_file_may_not_be_in_two_sources(paths, tmp_path):
    with pytest.raises(ConfigError, match=r"0.npy is in two sources"):
        mixture([paths[0], tmp_path], [1, 1])
