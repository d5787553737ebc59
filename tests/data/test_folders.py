"""Hugging Face's data set folders, on disk and in a bucket. The bucket is a file system in memory."""

import gzip
import io

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import ipc, parquet

from tests.data.opening import dataset, everything, json_lines, tokens_of
from zerojax import ConfigError
from zerojax.data import corpus, remote

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")


def contents_of(name):
    """A file whose one text is its own name."""
    table, file = pa.table({"text": [f"{name};"]}), io.BytesIO()
    if name.endswith(".parquet"):
        parquet.write_table(table, file)
    elif name.endswith(".arrow"):
        with ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
    else:
        text = f'{{"text": "{name};"}}' if ".json" in name else "text\n" * (".csv" in name) + f"{name};"
        file.write(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return file.getvalue()


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents_of(name))


def names_in(subset):
    return b"".join(part.read(0, len(part))[0].tobytes() for part in subset.corpus.parts).decode().split(";")[:-1]


class Bucket(MemoryFileSystem):
    """Like gcsfs, it has no leading slashes and gives each version of an object a generation."""

    root_marker, cachable = "", False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return path.strip("/")

    def ls(self, path, detail=True, **options):
        listed = super().ls(path, detail, **options)
        return [self.info(entry["name"]) for entry in listed] if detail else listed

    def info(self, path, **options):
        return super().info(path) | {"generation": hash(self.store[path].getvalue()) if path in self.store else None}


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    bucket = Bucket()
    monkeypatch.setattr(fsspec, "filesystem", {"gs": bucket}.__getitem__)
    return bucket


SAVED = ["data-00000-of-00001.arrow", "dataset_info.json", "state.json", "cache-0123456789abcdef.arrow"]
SHARDS = ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"]
FOLDERS = {  # the files to train on, those to evaluate on, and the others
    "dataset": (SAVED[:1], None, SAVED[1:]),
    "dataset dict": (
        [f"train/{SAVED[0]}"],
        [f"test/{SAVED[0]}"],
        ["dataset_dict.json", *(f"{split}/{name}" for split in ("train", "test") for name in SAVED[1:])],
    ),
    "hub": (
        SHARDS,
        ["data/validation-00000-of-00001.parquet"],
        ["README.md", ".gitattributes", ".cache/a.lock", "load.py", "stats.json", "data/test-00000-of-00001.parquet"],
    ),
    "hub without splits": (["a.parquet"], None, ["README.md", "figure.svg"]),
    "hub of json": (["train.jsonl.gz"], ["test.jsonl"], ["README.md"]),
    "json lines": (["train.jsonl"], ["test.jsonl"], []),
    "text": (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
    "languages": (["train.de", "train.en"], ["test.de", "test.en"], []),
    "folders of text": (["train/the-test-of-time.txt"], ["test/train-journeys.txt"], []),
    "prefixes": (["ChatsTrain.csv", "more.jsonl"], ["ChatsTest.csv"], []),
    "suffixes": (["train_sft-00000.parquet"], ["test_gen-00000.parquet", "test_sft-00000.parquet"], ["README.md"]),
    "no training split": (["data.jsonl"], None, ["held-out.jsonl", "testset.jsonl"]),
    "topics": (["cooking.jsonl", "dog-training.jsonl"], None, ["README.md"]),
    "more data": (["book.txt", "extra.csv", "train.csv"], None, ["README.md", "load.py"]),
    "source code": (["a/test/notes.txt", "test.py", "train.py"], None, []),
    "tables": (["latest.csv", "train.csv"], ["dev.csv"], []),
}


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("layout", FOLDERS)
def test_a_data_set_folder_gives_its_training_split_and_to_evaluation_another(tmp_path, bucket, layout, is_remote):
    training, held_out, others = FOLDERS[layout]
    make(tmp_path, names := [*training, *(held_out or []), *others])
    bucket.pipe({f"bucket/test/{name}": contents_of(name) for name in names})
    folder = "gs://bucket/test" if is_remote else tmp_path
    assert names_in(dataset(folder).training) == names_in(dataset(f"{folder}/**").training) == training
    if held_out:
        with pytest.warns(UserWarning, match=f"took the train split, and left out .*{held_out[0][:8]}"):
            dataset(folder)
        data = dataset(folder, "eval.every=1", f"eval.path={folder}")
        assert (names_in(data.training), names_in(data.held_out)) == (training, held_out)


@pytest.mark.parametrize(
    ("names", "doubtful", "message"),
    [
        (["README.md"], "test.parquet", "only what looks like a test"),
        (["cooking.jsonl"], "blood-test.jsonl", "may be a test or validation split"),
        (["story.txt"], "story_test.txt", "may be a test or validation split"),
        (["train.jsonl", "test.jsonl"], "all.jsonl", "may repeat the held-out rows"),
        (["README.md", "train.csv", "test.csv"], "extra.csv", "may repeat the held-out rows"),
    ],
)
def test_a_file_that_may_have_held_out_rows_is_trained_on_only_if_it_is_named(tmp_path, names, doubtful, message):
    make(tmp_path, [*names, doubtful])
    with pytest.raises(ConfigError, match=f"{message}.*/{doubtful}; to train on"):
        dataset(tmp_path)
    assert doubtful in names_in(dataset([tmp_path, tmp_path / doubtful]).training)


def test_a_split_is_trained_on_if_the_path_asks_for_it(tmp_path):
    make(tmp_path, ["train/train-0.jsonl", "test/test-0.jsonl"])
    for pattern in ("test", "*/test-*"):
        assert names_in(dataset(f"{tmp_path}/{pattern}").training) == ["test/test-0.jsonl"]


def test_records_in_a_json_file_are_not_taken_for_statistics(tmp_path):
    make(tmp_path, ["README.md", "train.jsonl", "stats.json"])
    (tmp_path / "more.json").write_text('[\n  {"text": "more;"}\n]')
    assert names_in(dataset(tmp_path).training) == ["more", "train.jsonl"]


@pytest.mark.hub
def test_what_the_datasets_library_saves_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")
    records = [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(30)]
    splits = {"train": datasets.Dataset.from_list(records), "test": datasets.Dataset.from_list(records[:9])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "set").map(lambda record: {"prompt": "changed"})  # which leaves cache files
    expected = tokens_of(json_lines(tmp_path / "a.jsonl", *records), "data.sequence_length=9")
    for folder in ("set", "set/train"):
        assert tokens_of(tmp_path / folder, "data.sequence_length=9") == expected


def test_files_folders_and_globs_in_a_bucket_are_the_same_data_as_on_disk(tmp_path, bucket):
    make(tmp_path, ["a/1.parquet", "a/2.jsonl.gz", "a-b/3.csv", "a/.hidden", "c[1].arrow"])
    np.save(tmp_path / "a/4.npy", np.arange(50))
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        bucket.pipe(f"bucket/set/{file.relative_to(tmp_path)}", file.read_bytes())
    bucket.pipe({f"bucket/set/run/10/{name}": b"{}" for name in ("manifest.json", "arrays/0")})
    for pattern in ("", "/", "/a", "/a*", "/**/*.csv", "/a/*.gz", "/a/4.npy", "/c[1].arrow"):
        local, stored = dataset(f"{tmp_path}{pattern}"), dataset(f"gs://bucket/set{pattern}")
        np.testing.assert_equal(everything(stored.training), everything(local.training))
        assert stored.identity.record() == local.identity.record()
    both = dataset([tmp_path / "a-b", "gs://bucket/set/a/1.parquet"])
    assert names_in(both.training) == ["a-b/3.csv", "a/1.parquet"] and len(both.identity.record()["data_files"]) == 2


def test_an_object_is_read_in_ranges_and_refused_if_it_has_shrunk(bucket, monkeypatch):
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 16)
    contents, requests, cat_file = bytes(range(100)), [], bucket.cat_file
    monkeypatch.setattr(bucket, "cat_file", lambda key, **ends: requests.append(ends) or cat_file(key, **ends))
    bucket.pipe("bucket/a.bin", contents)
    with remote.list_files("gs://bucket/a.bin")[1][0].open("rb") as file:
        file.seek(-10, 2)
        assert (file.read(4), file.read(), file.read(1), file.tell()) == (contents[90:94], contents[94:], b"", 100)
        assert requests == [{"start": 90, "end": 100}]
        bucket.pipe("bucket/a.bin", contents[:5])
        file.seek(0)
        with pytest.raises(OSError, match="its size is no longer"):
            file.read(8)


def test_an_object_is_read_again_only_when_it_has_changed(bucket, monkeypatch):
    builds, build = [], corpus._build
    monkeypatch.setattr(corpus, "_build", lambda *arguments: builds.append(1) or build(*arguments))
    bucket.pipe("bucket/changing.txt", b"the first text")
    record = dataset("gs://bucket/changing.txt").identity.record()
    assert dataset("gs://bucket/changing.txt").identity.change_since(record) is None and len(builds) == 1
    bucket.pipe("bucket/changing.txt", b"the other text")
    assert dataset("gs://bucket/changing.txt").identity.change_since(record).endswith("changing.txt differs")


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.bin"])
def test_a_bucket_that_refuses_is_named(bucket, monkeypatch, name):
    def refuse(*arguments, **options):
        raise RuntimeError("403 Forbidden")

    bucket.pipe(f"bucket/{name}", contents_of(name))
    monkeypatch.setattr(bucket, "cat_file", refuse)
    with pytest.raises(ConfigError, match=f"cannot read gs://bucket/{name}.*403 Forbidden"):
        dataset(f"gs://bucket/{name}")


@pytest.mark.parametrize(
    ("path", "message"),
    [("gs://bucket/none", "nothing matches"), ("gs://", "names no bucket"), ("s3://a/b", "only local and gs://")],
)
def test_a_remote_path_that_leads_nowhere_is_refused(path, message):
    with pytest.raises(ConfigError, match=f"cannot read data.path {path}: .*{message}"):
        dataset(path)
