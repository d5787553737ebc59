"""What is held out depends on its content, and a run keeps it."""

import numpy as np
import pytest

from tests.data.opening import everything, json_lines
from zerojax import load_config
from zerojax.data import Tokenizer, open_dataset
from zerojax.data.held_out import Split


def opened(path, *settings, split=None):
    config = load_config({"data": {"path": path, "sequence_length": 16}, "eval.fraction": 0.1}, *settings)
    return open_dataset(config.data, config.eval, Tokenizer("bytes"), 256, split=split)


def targets(rows):
    batch = everything(rows)
    return bytes(batch["targets"][batch["mask"]].tolist()).decode()


def numbers(rows):
    return [int(number) for number in targets(rows).split()]


def write(folder, form, items):
    if form == "text":  # a row for each
        (folder / "a.txt").write_text(" " + "".join(f"{n:15} " for n in items))
        return folder / "a.txt"
    if form == "tokens":
        np.save(folder / "a.npy", np.array([list(f" {n:6} ".encode()) for n in items]))
        return folder / "a.npy"
    record = {
        "documents": lambda n: {"text": f" {n}" + " " * (1 + n % 40)},
        "prompts": lambda n: {"prompt": "p" * (1 + n % 5), "completion": f"{n} "},
    }[form]
    return json_lines(folder / "a.jsonl", *map(record, items))


@pytest.mark.parametrize("form", ["documents", "prompts", "tokens", "text"])
def test_what_is_held_out_stays_so_when_the_data_grows(tmp_path, form):
    first = opened(write(tmp_path, form, range(300)))
    held, trained = numbers(first.held_out), numbers(first.training)
    assert sorted(held + trained) == list(range(300))
    assert 15 <= len(held) <= 45
    grown = write(tmp_path, form, np.random.default_rng(0).permutation(500).tolist())
    assert {number for number in numbers(opened(grown).held_out) if number < 300} == set(held)
    resumed = opened(grown, split=first.split)
    assert sorted(numbers(resumed.held_out)) == held
    assert sorted(numbers(resumed.training)) == sorted(set(range(500)) - set(held))


def test_a_run_keeps_its_split_under_a_limit_with_other_rows_and_without_evaluation(tmp_path):
    first = opened(write(tmp_path, "documents", range(300)), "eval.max_rows=12")
    held = numbers(first.held_out)
    assert 0 < first.held_out.size <= 12
    path = write(tmp_path, "documents", range(900))
    assert numbers(opened(path, "data.sequence_length=24", split=first.split).held_out) == held
    unevaluated = opened(path, "eval.every=0", split=first.split)
    assert (unevaluated.held_out.size, set(range(900)) - set(numbers(unevaluated.training))) == (0, set(held))


def test_no_copy_of_a_held_out_document_is_trained_on(tmp_path):
    data = opened(write(tmp_path, "documents", [*range(100)] * 3))
    assert numbers(data.held_out)
    assert not set(numbers(data.held_out)) & set(numbers(data.training))


def test_a_long_document_gives_passages_and_loses_no_target(tmp_path):
    texts = [
        "".join(map(chr, np.random.default_rng(n).integers(97, 123, size))) for n, size in enumerate([1601, 9, 999])
    ]
    data = opened(json_lines(tmp_path / "a.jsonl", *({"text": text} for text in texts)))
    assert 100 < len(targets(data.held_out)) < 500
    assert sorted(targets(data.held_out) + targets(data.training)) == sorted("".join(text[1:] for text in texts))


def test_a_few_documents_lose_about_the_fraction_and_not_a_whole_one(tmp_path):
    texts = ["".join(f"{n:15} " for n in range(first, first + 30)) for first in (0, 30, 60)]
    data = opened(json_lines(tmp_path / "a.jsonl", *({"text": text} for text in texts)), "eval.fraction=0.02")
    assert 0 < data.held_out.size <= 6


def test_a_short_text_keeps_its_held_out_passages_beside_a_new_file(tmp_path):
    first = opened(path := write(tmp_path, "text", range(30)))
    held = numbers(first.held_out)
    grown = opened([str(path), str(write(tmp_path, "documents", range(100, 110)))], split=first.split)
    assert held and numbers(grown.held_out) == held


def test_a_split_by_position_takes_evenly_spaced_rows(tmp_path):
    assert numbers(opened(write(tmp_path, "text", range(40)), split=Split(0.1, 512)).held_out) == [9, 19, 29, 39]
    same = opened(write(tmp_path, "text", [7] * 40))
    assert (same.split.is_by_position, same.held_out.size, same.training.size) == (True, 4, 36)
