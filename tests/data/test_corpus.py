"""Checking and preparing a user's data."""

import json
import os

import numpy as np
import pytest
from helpers import flags, own_data, random_rows, write_hdf5

from caem_jax.config.loading import read_settings
from caem_jax.data import builders
from caem_jax.data.corpus import load_corpus
from caem_jax.data.pooling import running_sums


@pytest.fixture
def data(tmp_path):
    return own_data(tmp_path / "own")


def videos_of(corpus):
    return {split: {query.video for query in queries} for split, queries in corpus.splits.items()}


def test_one_file_is_split_by_video_whatever_the_seed(data):
    first, second = (videos_of(load_corpus(read_settings("custom", data | {"seed": seed}).data)) for seed in (0, 1))
    assert first == second and {split: len(videos) for split, videos in first.items()} == {
        "train": 8,
        "val": 1,
        "test": 1,
    }
    assert len(set.union(*first.values())) == 10


def test_a_split_column_is_followed(data, write):
    table = write("s.csv", "video,start,end,query,duration,split\nv0,1,2,a,9,Training\nv1,1,2,a,9,dev\nv2,1,2,a,9,test")
    assert videos_of(load_corpus(read_settings("custom", data | {"data.annotations": table}).data)) == {
        "train": {"v0"},
        "val": {"v1"},
        "test": {"v2"},
    }


def test_check_reports_on_every_split(caem, data, write, tmp_path):
    write("splits/my_train.csv", data["data.annotations"].read_text() + "v0,2,11,a,10\nv0,5,4,a,10\ngone,1,2,a,10\n")
    write(
        "splits/my_test.csv",
        "video,start,end,query,duration\n" + "".join(f"v{n},0,3,a person runs,10\n" for n in range(10)),
    )
    write("splits/README.md", "stray")
    command = ["check", "--config=custom", *flags(data | {"data.annotations": tmp_path / "splits"})]
    report = json.loads(caem(*command, "--json").out)
    train, test = report["files"]["train"], report["splits"]["test"]
    assert (train["rows"], train["clipped"], train["dropped"][0]["reason"], train["videos_without_features"]) == (
        23,
        1,
        "reversed",
        ["gone"],
    )
    assert (test["queries"], test["rows_per_second"]["median"], test["words_without_vectors"]) == (10, 2, ["runs"])
    assert test["videos_shared"] == {"train": 9, "val": 1} and test["position_bias"]["midpoints_by_third"] == [
        100,
        0,
        0,
    ]
    assert report["features"]["width"] == 6
    assert "val was carved from train by video" in caem(*command).out


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "0 of 10 videos found"),
        ({n: np.ones((3, 6)) for n in range(9)}, "9 of 10 videos found; missing v9. Add them"),
        ({n: np.full((3, 6), np.nan if n == 4 else 0) for n in range(10)}, "v4.npy has NaN"),
        ({n: np.ones((3, 5 if n == 4 else 6)) for n in range(10)}, "v4 has shape (3, 5)"),
    ],
)
def test_bad_features_stop_training_before_anything_is_written(caem, data, tmp_path, monkeypatch, arrays, message):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    (folder := tmp_path / "features").mkdir()
    for index, array in arrays.items():
        np.save(folder / f"v{index}.npy", array)
    assert (
        message
        in caem(
            "--config=custom", *flags(data | {"data.features": folder}), f"--workdir={tmp_path / 'run'}", status=2
        ).err
    )
    assert not (tmp_path / "run").exists() and not (tmp_path / "data").exists()


def test_time_never_comes_from_a_guess(caem, data, write):
    table = write("a.csv", "video,start,end,query\nv0,1,2,a\n")
    assert (
        "no duration for v0"
        in caem("check", "--config=custom", *flags(data | {"data.annotations": table}), status=2).err
    )


def test_replaced_files_are_prepared_again(caem, data):
    def prepared():
        corpus = load_corpus(read_settings("custom", data).data)
        with corpus.features:
            return str(builders.prepare(corpus)), builders.open_prepared(corpus)("v3")

    folder, sums = prepared()
    np.testing.assert_array_equal(sums, running_sums(random_rows(20, 6, 3), False))
    again = caem("prepare", "--config=custom", *flags(data))
    assert again.out.strip() == folder and "Preparing" not in again.err

    before = os.stat(data["data.features"])
    write_hdf5(data["data.features"], {f"v{n}": -random_rows(20, 6, n) for n in range(10)})
    os.utime(data["data.features"], ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date
    newer, newer_sums = prepared()
    np.testing.assert_array_equal(newer_sums, -sums)
    data["data.annotations"].write_text(data["data.annotations"].read_text().replace("runs", "sits"))
    assert len({folder, newer, prepared()[0]}) == 3


@pytest.mark.parametrize("source", ["data.annotations", "data.features"])
@pytest.mark.parametrize("mode, prepared", [(0o644, 0o755), (0o640, 0o750), (0o600, 0o700)])
def test_prepared_data_and_caches_are_no_more_open_than_their_sources(
    data, tmp_path, monkeypatch, source, mode, prepared
):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    os.chmod(data[source], mode)
    folder = builders.prepare(load_corpus(read_settings("custom", data).data))
    assert os.stat(folder.parent).st_mode & 0o777 == prepared & os.stat(tmp_path / "tfds").st_mode
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "tfds" / "caem_cache").iterdir()} == {0o600}
