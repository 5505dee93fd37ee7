"""Checking and preparing a user's data."""

import json
import os

import numpy as np
import pytest
from helpers import flags, json_lines, own_data, random_rows, room_for, write_hdf5

import caem_jax
from caem_jax import CaemError, files
from caem_jax.config.loading import read_settings
from caem_jax.config.settings import Settings, flatten
from caem_jax.data import benchmarks, builders
from caem_jax.data.corpus import load_corpus
from caem_jax.data.pooling import running_sums
from caem_jax.data.text import load_text, restore_text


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


def test_the_position_bias_counts_every_moment_and_a_hit_on_any(data, write):
    rows = "a,v0,0,3,a,10\na,v0,7,10,a,10\nb,v0,4,5,b,10\nb,v0,7,10,b,10\n"
    for split in ("train", "val"):
        table = write(f"splits/{split}.csv", "qid,video,start,end,query,duration\n" + rows)
    report = caem_jax.check(caem_jax.load_config("custom", data | {"data.annotations": table.parent}))
    bias = report["splits"]["train"]["position_bias"]
    assert bias["midpoints_by_third"] == [25, 25, 50] and bias["R@1,IoU=0.5"] == 100


@pytest.mark.parametrize(
    ("config", "page", "name"),
    [
        ("anet_cd", "2D-TAN", "activitynet_c3d_fc6_stride_1s"),
        ("tacos", "2D-TAN", "tacos_c3d_fc6_nonoverlap"),
        ("tacos", "2D-TAN", "tall_c3d_64_features"),
        ("charades_cd", "MS-2D-TAN", "i3d_features"),
        ("charades_cg", "MS-2D-TAN", "i3d_charades_features"),
    ],
)
def test_missing_features_name_their_page_and_found_ones_their_file(
    caem, data, write, tmp_path, monkeypatch, config, page, name
):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    command = ["check", f"--config={config}", *flags(data | {"data.features": ""})]
    assert f"/master/{page}\n" in caem(*command, status=2).err
    path = write(f"tfds/downloads/manual/{name}.hdf5", data["data.features"].read_bytes())
    assert f"Found the features {path}" in caem(*command).err


def qvhighlights(folder, lengths, duration=150):
    """The config of one made-up video in Moment-DETR's layout, with streams of these lengths."""
    for name, rows in zip(("slowfast_features", "clip_features"), lengths, strict=True):
        (folder / name).mkdir()
        np.savez(folder / name / "v", features=np.tile([3.0, 4.0], (rows, 1)))
    (folder / "clip_text_features").mkdir()
    np.savez(folder / "clip_text_features/qid1", last_hidden_state=[[3.0, 4.0]], pooler_output=[0.0, 2.0])
    line = {"qid": 1, "vid": "v", "query": "event", "duration": duration, "relevant_windows": [[2, 6]], "split": "val"}
    (folder / "labels.jsonl").write_text(json_lines(line))
    return caem_jax.load_config("qvhighlights", {"data.annotations": folder / "labels.jsonl", "data.features": folder})


def as_stored_by_0_3(config):
    values = flatten(config.to_dict())
    del values["data.as_moment_detr"]
    return Settings.from_stored(values)


@pytest.mark.parametrize(("lengths", "rows"), [((75, 70), 70), ((77, 76), 75)])
def test_qvhighlights_streams_are_cut_as_moment_detr_cuts_them(tmp_path, lengths, rows):
    config = qvhighlights(tmp_path, lengths)
    joined = load_corpus(read_settings(config).data).features.read("v")
    np.testing.assert_allclose(joined, np.tile([0.6, 0.8], (rows, 2)), rtol=1e-6)
    notes = " ".join(caem_jax.check(config)["notes"])
    assert "1 videos (v) are cut to their shortest stream" in notes and "scaled to unit length" in notes


def test_a_longer_video_is_never_cut_to_qvhighlights_length(tmp_path):
    assert load_corpus(read_settings(qvhighlights(tmp_path, (100, 100), 200)).data).scan.rows == {"v": 100}


def test_new_models_scale_text_features_and_stored_ones_keep_their_rows_and_vectors(tmp_path):
    config = qvhighlights(tmp_path, (77, 76))
    ways = [(read_settings(config), 75, [[0, 1], [0.6, 0.8]]), (as_stored_by_0_3(config), 76, [[0, 2], [3, 4]])]
    for settings, rows, vectors in ways:
        corpus = load_corpus(settings.data)
        assert corpus.scan.rows == {"v": rows}
        trained, description = load_text(settings.text, corpus.queries())
        restored = restore_text(settings.text, [], trained.vectors, description, corpus.queries())
        for text in (trained, restored):
            np.testing.assert_allclose(text.sentences(["event"]).table.vectors[1:], vectors, rtol=1e-6)


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json", "*train.array_record*"])
def test_damaged_prepared_data_is_named(data, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    corpus = load_corpus(read_settings("custom", data).data)
    os.truncate(next(builders.prepare(corpus).glob(name)), 90)
    with pytest.raises(CaemError, match="Delete that folder"):
        builders.open_prepared(corpus)(corpus.splits["train"][0].video)


def test_prepared_data_that_met_a_full_disk_is_built_again(data, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    corpus = load_corpus(read_settings("custom", data).data)
    with pytest.raises(CaemError, match="Free some space"), room_for(100_000):
        builders.prepare(corpus)
    np.testing.assert_array_equal(builders.open_prepared(corpus)("v3"), running_sums(random_rows(20, 6, 3), False))


def test_a_demo_that_met_a_full_disk_leaves_no_features(tmp_path):
    with pytest.raises(OSError, match=benchmarks.FEATURES), room_for(50_000):
        benchmarks.write_demo(files.Path(tmp_path), 8, 0.8)
    assert os.listdir(tmp_path) == [benchmarks.ANNOTATIONS]


@pytest.mark.parametrize(("config", "name"), [("charades_cd", "caem_charades_cd"), ("tacos", "caem_custom")])
def test_prepared_data_lies_where_earlier_releases_put_it(tmp_path, config, name):
    folder = builders.prepare(load_corpus(read_settings(config, own_data(tmp_path)).data))
    assert folder.parts[-3] == name and any(folder.glob(f"{name}-train.array_record-*"))
