"""A URL that zerojax cannot write to is refused at once, and never becomes a local folder named after its scheme."""

import re

import pytest
from flax import nnx

import zerojax
from zerojax import CheckpointError, ConfigError
from zerojax.checkpoint.directory import resolve
from zerojax.config import load_config
from zerojax.export import export
from zerojax.models import save_pretrained
from zerojax.train.run_directory import RunDirectory


@pytest.fixture(autouse=True)
def no_object_store(monkeypatch, tmp_path):
    """A URL that gets past its check fails the test before anything connects."""
    monkeypatch.setattr("fsspec.filesystem", lambda name, **_: pytest.fail(f"opened the file system {name}"))
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.rglob("*:"))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("checkpoint.dir", "the checkpoint directory s3://bucket/a is neither a local path nor a gs:// path; use one"),
        ("run.dir", "run.dir s3://bucket/a must be a local folder; name one"),
        ("run.export", "run.export s3://bucket/a must be a local folder; name one"),
        ("data.cache_dir", "data.cache_dir s3://bucket/a must be a local folder; name one"),
    ],
)
def test_the_trainer_refuses_s3_before_anything_compiles(train, tmp_path, compilations, key, message):
    (tmp_path / "text.txt").write_text("words to train on " * 100)
    status, output = train("data.path=text.txt", f"{key}=s3://bucket/a")
    assert (status, message in output, compilations) == (1, True, []), output


@pytest.mark.parametrize("url", ["s3://bucket/a", "az://container/a", "hf://buckets/a", "gcs://bucket/a"])
@pytest.mark.parametrize("read", [zerojax.read_manifest, lambda url: export(url, "out")], ids=["manifest", "export"])
def test_checkpoints_are_read_from_no_store_but_googles(read, url):
    with pytest.raises(CheckpointError, match=f"{url} is neither a local path nor a gs:// path"):
        read(url)


@pytest.mark.parametrize("url", ["s3://bucket/a", "gs://bucket/a"])
def test_a_model_is_exported_only_to_a_local_folder(url):
    with pytest.raises(ConfigError, match=f"{url} must be a local folder"):
        export("run", url)
    with pytest.raises(ConfigError, match=f"{url} must be a local folder"):
        save_pretrained(nnx.Dict(), url)


@pytest.mark.parametrize(("path", "url"), [("/s3/bucket/a", "s3://bucket/a"), ("/gs/home/a", "gs://home/a")])
def test_a_local_path_is_never_taken_for_a_bucket(tmp_path, path, url):
    with pytest.raises(CheckpointError, match=re.escape(f"local path {path} for {url}; choose another")):
        resolve(path)
    (tmp_path / "link").symlink_to(path)
    assert str(resolve("link")) == str(tmp_path / "link")


def test_a_run_knows_which_of_its_checkpoint_urls_are_local(tmp_path):
    def written_paths(url):
        return RunDirectory(load_config({"checkpoint.dir": url})).written_paths()

    assert written_paths(f"file://{tmp_path}/saved") == [tmp_path / "saved", *written_paths("gs://bucket/saved")]
