"""Files that differ, change, go missing, or are no data."""

import json
import zlib

import numpy as np
import pytest

from tests.data.opening import dataset, everything, json_lines, tokens_of
from tests.data.tokenizers_for_tests import make_tokenizer
from zerojax import ConfigError, DataError, load_config
from zerojax.data import token_files
from zerojax.data.batches import batches
from zerojax.tasks import resolve_task


def shards(folder, suffix, middle=2):
    folder.mkdir(exist_ok=True)
    for name, value in zip("abc", (1, middle, 3), strict=True):
        if suffix == "npy":
            np.save(folder / f"{name}.npy", np.full(9, value))
        else:
            json_lines(folder / f"{name}.jsonl", {"text": str(value) * 9})
    return folder


@pytest.mark.parametrize("suffix", ["npy", "jsonl"])
def test_the_file_that_differs_from_a_checkpoints_or_another_hosts_is_named(tmp_path, suffix):
    first = dataset(shards(tmp_path / "here", suffix)).identity
    record = json.loads(json.dumps(first.record()))
    assert dataset(shards(tmp_path / "there", suffix)).identity.change_since(record) is None
    other = dataset(shards(tmp_path / "there", suffix, middle=4)).identity
    assert other.change_since(record).endswith(f": b.{suffix} differs")
    (tmp_path / f"there/b.{suffix}").unlink()
    assert dataset(tmp_path / "there").identity.change_since(record).endswith(f": b.{suffix} is gone")

    class TwoHosts:
        def exchange(self, topic, value):
            return {0: value, 1: other.record()["data_files" if "files" in topic else "data"]}

    with pytest.raises(ConfigError, match=f"processes 0 and 1 .* b.{suffix} differs"):
        first.check_hosts_agree(TwoHosts())


def test_documents_start_at_the_start_token_and_older_checkpoints_still_match(tmp_path):
    make_tokenizer(tmp_path / "t", "sentencepiece")
    ids = np.uint16([0, 5, 0, 6, 7])
    ids.tofile(tmp_path / "a.bin")
    data = dataset(tmp_path / "a.bin", f"data.tokenizer={tmp_path}/t")
    assert everything(data.training)["segments"].tolist() == [[1, 1, 2, 2]]
    ends = 2 * (ids.tobytes() + bytes([1, 0, 0, 0, 0]))
    assert data.identity.change_since({"data": f"5:{zlib.crc32(ends):08x}"}) is None
    assert "not the one" in data.identity.change_since({"data": "5:00000000"})


def test_a_later_start_reads_only_the_changed_shard_and_packs_nothing(tmp_path, monkeypatch):
    json_lines(shards(tmp_path, "npy") / "d.jsonl", *[{"prompt": "a", "completion": "bc"}] * 3)
    before = everything(dataset(tmp_path).training)
    np.save(tmp_path / "b.npy", np.full(9, 2))
    read, summarize = [], token_files.summarize
    monkeypatch.setattr(token_files, "summarize", lambda blocks: read.append(1) or summarize(blocks))
    monkeypatch.setattr("zerojax.data.rows._pack", None)
    np.testing.assert_equal(everything(dataset(tmp_path).training), before)
    assert len(read) == 1


def replace(path):
    np.full(400, 7, np.uint16).tofile(path.with_name("new"))
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda path: path.write_bytes(b""), "truncated"), (replace, "replaced"), (lambda path: path.unlink(), "removed")],
)
def test_a_token_file_that_changes_during_a_run_raises_through_the_prefetching(tmp_path, change, message):
    np.full(400, 5, np.uint16).tofile(path := tmp_path / "a.bin")
    stream = batches(dataset(path).training, rows=2, seed=0, first_row=0, local_rows=np.arange(2))
    next(stream)
    change(path)
    with pytest.raises(DataError, match=f"a.bin was {message}"):
        for _ in range(20):
            assert (next(stream)["tokens"] == 5).all()
    stream.close()


def test_a_cache_that_is_truncated_during_a_run_raises(tmp_path):
    (tmp_path / "a.txt").write_text("some words")
    data = dataset(tmp_path / "a.txt")
    (data.training.rows.corpus.cache / "tokens").write_bytes(b"")
    with pytest.raises(DataError, match="tokens was truncated"):
        everything(data.training)


def test_an_array_with_more_than_its_header_gives_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes() + bytes(8))
    with pytest.raises(ConfigError, match="its header gives 9 tokens"):
        dataset(tmp_path / "a.npy")


@pytest.mark.parametrize("pattern", ["", "/**/*", "/**/*.jsonl"])
@pytest.mark.parametrize("run", [".", "runs/new"])
def test_outputs_links_and_a_readme_add_nothing_to_the_data(tmp_path, pattern, run):
    names = [f"{run}/metrics.jsonl", f"{run}/checkpoints/1/manifest.json", "old/.lock-holder", "old/eval.jsonl"]
    for name in [*names, "README.md", "set/a.jsonl"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        json_lines(tmp_path / name, {"text": name})
    for link, target in {"again": "set", "set/up": "..", "set/around": ".."}.items():
        (tmp_path / link).symlink_to(target)
    data = {"path": f"{tmp_path}{pattern}", "sequence_length": 4, "cache_dir": tmp_path / "tokens"}
    config = load_config({"data": data, "run": {"dir": tmp_path / run}, "eval": {"every": 0}})
    for _ in range(2):
        with pytest.warns(UserWarning, match="each is read once|left out .*README"):
            (text,) = resolve_task(config)[1].open_data(config).training.rows.corpus.parts
        assert text.read(0, len(text))[0].tobytes() == b"set/a.jsonl"


def test_a_readme_that_is_named_or_among_plain_text_is_data(tmp_path):
    (tmp_path / "README.md").write_text("about")
    assert bytes(tokens_of(tmp_path)) == b"about"
    assert bytes(tokens_of([json_lines(tmp_path / "a.jsonl", {"text": "a"}), tmp_path / "README.md"])) == b"aabout"
