"""Run folders and prepared data in a stand-in for a bucket, and under a user who has no name."""

import grp
import pwd
import shutil

import bucket
import numpy as np
import pytest
from helpers import TINY, flags, logged_losses, own_data, predictions_of, write_hdf5

from caem_jax import files
from caem_jax.config.loading import read_settings
from caem_jax.data import builders, downloads
from caem_jax.data.corpus import load_corpus
from caem_jax.readers.stores import open_store


@pytest.fixture
def objects(tmp_path, monkeypatch):
    """The folder that holds the objects of gs://bucket."""
    bucket.install(tmp_path / "cloud", monkeypatch)
    return tmp_path / "cloud" / "bucket"


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    corpus = load_corpus(read_settings("custom", own_data(tmp_path / "own")).data)
    with corpus.features:
        yield corpus


def test_what_another_host_writes_to_a_bucket_is_seen(objects):
    folder = files.absolute("gs://bucket/run")
    files.write_text(folder / "ours", "1")
    assert [path.name for path in folder.iterdir()] == ["ours"]
    (objects / "run" / "theirs").write_text("22")
    assert files.size(folder / "theirs") == 2 and len(list(folder.iterdir())) == 2


def test_features_in_a_bucket_are_copied_once_and_follow_its_changes(objects):
    (objects / "rows" / "more").mkdir(parents=True)
    for name in ("a", "b", "more/c"):
        np.save(objects / "rows" / f"{name}.npy", np.ones((2, 3)))

    def read():
        bucket.Bucket.asked.clear()
        store = open_store(files.absolute("gs://bucket/rows"), [])
        with store.stack as stack:
            return {name: store.open(name, stack)[0].shape for name in store.names}

    assert read() == read() == dict.fromkeys(["a", "b", "more/c"], (2, 3))
    assert not [name for name in bucket.Bucket.asked if name.endswith(".npy")]
    (objects / "rows" / "a.npy").unlink()
    np.save(objects / "rows" / "b.npy", np.ones((5, 3)))
    assert read() == {"b": (5, 3), "more/c": (2, 3)}
    write_hdf5(objects / "all.h5", {"v": np.ones((2, 3))})
    store = open_store(files.absolute("gs://bucket/all.h5"), [])
    with store.stack:
        assert store.names == ["v"]


def test_preparing_data_locally_asks_no_bucket(objects, corpus):
    builders.open_prepared(corpus)("v3")
    assert bucket.Bucket.asked == []


def test_data_is_prepared_into_a_bucket_even_after_a_broken_upload(objects, corpus, monkeypatch):
    monkeypatch.setattr(builders, "SHARD_BYTES", 1000)
    expected = builders.open_prepared(corpus)
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
    upload = bucket.Bucket._open

    def lose_the_connection(self, path, mode="rb", **_):
        if "-val." in path:
            raise ConnectionError
        return upload(self, path, mode)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(bucket.Bucket, "_open", lose_the_connection)
        builders.prepare(corpus)
    read = builders.open_prepared(corpus)
    assert len(list(objects.glob("tfds/caem_custom/*/*/*-train.array_record-*"))) > 1
    for video in corpus.scan.rows:
        np.testing.assert_array_equal(read(video), expected(video))


@pytest.mark.slow
def test_a_run_in_a_bucket_recovers_from_a_damaged_checkpoint(caem, objects, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
    settings = TINY | own_data(tmp_path / "own") | {"train.epochs": 3, "train.keep_checkpoints": 2}
    command, run = ["--config=custom:small", *flags(settings), "--workdir=gs://bucket/run"], objects / "run"
    caem(*command)
    whole = shutil.copytree(run, tmp_path / "whole")
    steps = sorted(int(path.parent.parent.name) for path in run.glob("checkpoints/*/record/metadata"))
    assert len(steps) == 2

    (run / "metrics.json").unlink()
    (run / f"checkpoints/{steps[1]}/record/metadata").write_text("{")
    messages = caem(*command).err
    assert f"step {steps[1]} is damaged" in messages and f"Resuming from step {steps[0]}" in messages
    assert [path.read_text() for path in run.glob("damaged_checkpoints/*/record/metadata")] == ["{"]
    assert predictions_of(run) == predictions_of(whole) != {} and logged_losses(run) == logged_losses(whole)


@pytest.fixture
def nameless(monkeypatch):
    """As for a container's user who has no entry in /etc/passwd."""

    def no_entry(number):
        raise KeyError(number)

    monkeypatch.setattr(pwd, "getpwuid", no_entry)
    monkeypatch.setattr(grp, "getgrgid", no_entry)


def test_a_user_without_a_name_checks_downloads_trains_and_resumes(caem, nameless, write, tmp_path, monkeypatch):
    blob = "ce013625030ba8dba906f756967f9e9ca394464a"
    assert downloads.checksum(downloads.RemoteFile("", git_blob=blob), files.Path(write("a.txt", "hello\n"))) == blob
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    settings = TINY | own_data(tmp_path / "own") | {"caf.enabled": False, "train.epochs": 2}
    caem(*(command := ["--config=custom:small", *flags(settings), f"--workdir={tmp_path / 'run'}"]))
    (tmp_path / "run" / "metrics.json").unlink()
    assert "Resuming" in caem(*command).err
