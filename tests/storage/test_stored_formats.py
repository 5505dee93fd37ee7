"""Folders that earlier releases wrote must open whole. The fixtures hold made-up data, and never change."""

import json
import shutil

import h5py
import jax
import numpy as np
import pytest
from helpers import FIXTURES, contents, flags, logged_losses, read_json, read_lines
from ml_collections import ConfigDict

from caem_jax import Grounder, VideoLibrary, train
from caem_jax.encoders.towers import VisionTower
from caem_jax.storage.model_folder import read_saved_model
from caem_jax.storage.run_folder import RunFolder

FORMAT_1 = FIXTURES / "format_1"
FORMAT_2 = FIXTURES / "format_2"
RUNS_0_3 = FIXTURES / "release_0_3" / "runs"
EXPECTED = read_json(FORMAT_2 / "expected.json")
SITTING = np.load(FORMAT_1 / "features" / "v0.npy"), "a person sits", 10


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMAT_1 / "run", tmp_path / "run")


@pytest.mark.parametrize("name", ["model", "run"])
def test_format_1_answers_as_it_did(name):
    moments = Grounder.load(FORMAT_1 / name).ground(
        np.load(FORMAT_1 / "features" / "v0.npy"), "a person sits", duration=10
    )
    np.testing.assert_allclose(
        moments, [list(moment.values()) for moment in read_json(FORMAT_1 / "answer.json")], atol=1e-4
    )


@pytest.mark.usefixtures("blank_figures")
def test_a_format_1_run_exports_reports_and_resumes(caem, run, tmp_path):
    stored = read_json(run / "metrics.json")
    caem("export", f"--model={run}", f"--step={stored['selection']['step']}", f"--output={tmp_path / 'model'}")
    np.testing.assert_equal(read_saved_model(tmp_path / "model").weights, read_saved_model(FORMAT_1 / "model").weights)
    assert "custom:small" in caem("report", run, f"--output={tmp_path / 'report'}").out

    (run / "metrics.json").unlink()
    shutil.rmtree(run / "checkpoints" / "4")
    data = {"data.annotations": "moments.csv", "data.features": "features", "data.word_vectors": "vectors.txt"}
    moved = RunFolder(run).settings().changed({key: FORMAT_1 / name for key, name in data.items()})
    train(ConfigDict(moved.to_json()), run)
    assert read_lines(run / "log.jsonl")[:3] == read_lines(FORMAT_1 / "run" / "log.jsonl")[:3]
    assert logged_losses(run) == pytest.approx(logged_losses(FORMAT_1 / "run"), abs=1e-4)
    scores, before = read_json(run / "metrics.json")["splits"]["test"], stored["splits"]["test"]
    assert {name: scores[name] for name in before} == pytest.approx(before, abs=0.01)


def test_an_export_brings_format_1_to_format_2(caem, run, tmp_path):
    caem("export", f"--model={run}", f"--output={tmp_path / 'new'}")
    old, new = read_saved_model(FORMAT_1 / "model"), read_saved_model(tmp_path / "new")
    np.testing.assert_equal((new.weights, new.words, new.word_vectors), (old.weights, old.words, old.word_vectors))
    assert new.settings == old.settings and read_json(tmp_path / "new/model.json")["checksums"]
    assert old.training_videos() is None
    assert new.training_videos() == {line["vid"] for line in read_lines(run / "truth/train.jsonl")}


def test_format_2_answers_as_it_did():
    moments = Grounder.load(FIXTURES / "format_2" / "model").ground(
        np.load(FORMAT_1 / "features" / "v0.npy"), "a person sits", duration=10
    )
    expected = [list(moment.values()) for moment in read_json(FIXTURES / "format_2" / "answer.json")]
    np.testing.assert_allclose(moments, expected, atol=1e-4)


def test_a_newer_run_folder_is_refused(caem, run, tmp_path):
    (run / "config.json").write_text(json.dumps(read_json(run / "config.json") | {"format_version": 99}))
    assert "has format 99" in caem("report", run, f"--output={tmp_path / 'report'}", status=2).err


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what version 0.2 wrote in the folder /fixture, as if it had been written here."""
    folder = shutil.copytree(FORMAT_2, tmp_path / "stored")
    shutil.copytree(FORMAT_1, folder / "f1", ignore=shutil.ignore_patterns("run", "model"))
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace('"/fixture/', f'"{folder}/'))
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder / "prepared"))
    return folder


@pytest.fixture
def no_frame_is_encoded(monkeypatch):
    monkeypatch.setattr(VisionTower, "encode", lambda *_: pytest.fail("a stored row was made again"))


@pytest.mark.parametrize("name", ["matcher", "aligned"])
def test_a_run_that_stopped_in_mid_training_resumes_exactly(stored, name):
    run = stored / f"stopped_{name}"
    result = train(ConfigDict(RunFolder(run).settings().to_json()), run)
    assert logged_losses(run) == pytest.approx(EXPECTED["losses"][name], abs=1e-4)
    assert result.scores["test"]["mIoU"] == pytest.approx(EXPECTED["scores"][name], abs=0.01)


def test_the_command_that_began_a_run_resumes_it(caem, stored):
    sizes = {"model.hidden": 8, "model.layers": 1, "model.clips": 8, "train.batch_size": 4, "train.epochs": 3}
    data = {"data.annotations": "training.csv", "data.features": "features.hdf5", "data.text_encoder": "encoder"}
    given = sizes | {key: stored / name for key, name in data.items()}
    given |= {"train.keep_initial": False, "train.log_every": 1}
    run = stored / "stopped_aligned"
    assert "Resuming from step 3" in caem("--config=custom:small,aligned", *flags(given), f"--workdir={run}").err
    assert logged_losses(run) == pytest.approx(EXPECTED["losses"]["aligned"], abs=1e-4)


def test_stored_prepared_data_is_not_built_again(caem, stored):
    before = contents(stored / "prepared" / "caem_custom")
    data = {"data.annotations": "training.csv", "data.features": "features.hdf5", "data.text_encoder": "encoder"}
    caem("prepare", "--config=custom:small,aligned", *flags({key: stored / name for key, name in data.items()}))
    assert contents(stored / "prepared" / "caem_custom") == before


def test_stored_curves_answer_as_they_did(stored):
    moments = Grounder.load(stored / "curves_model").ground(*SITTING)
    np.testing.assert_allclose(moments, EXPECTED["answers"]["curves"], atol=1e-4)
    with h5py.File(stored / "features.hdf5") as features:
        moments = Grounder.load(stored / "aligned_model").ground(features["0"][:], "blue", duration=13)
    np.testing.assert_allclose(moments, EXPECTED["answers"]["aligned"], atol=1e-4)


def arrays_of(path):
    with np.load(path) if path.suffix == ".npz" else h5py.File(path) as file:
        return {name: file[name][()] for name in file if name != "description"}


@pytest.mark.parametrize(("kind", "name"), [("npz", "weights.npz"), ("analysis", "analysis.hdf5")])
def test_an_export_replaces_the_stored_one_and_keeps_its_arrays(caem, stored, kind, name):
    old = arrays_of(stored / "exports" / name)
    caem("export", f"--model={stored / 'curves_model'}", f"--format={kind}", f"--output={stored / 'exports' / name}")
    new = arrays_of(stored / "exports" / name)
    for key, array in old.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(new[key], array, atol=1e-4, err_msg=key)
        else:
            np.testing.assert_array_equal(new[key], array, err_msg=key)


def test_the_stored_function_runs_and_a_new_export_agrees(caem, stored):
    path = stored / "exports" / "function.stablehlo"
    old = path.read_bytes()
    caem("export", f"--model={stored / 'curves_model'}", "--format=stablehlo", f"--output={path}")
    for content in (old, path.read_bytes()):
        function = jax.export.deserialize(bytearray(content))
        _, scores = function.call(*(np.ones((1, *x.shape[1:]), x.dtype) for x in function.in_avals))
        np.testing.assert_allclose(scores[0], EXPECTED["stablehlo_scores"], atol=1e-4)


def test_stored_pytorch_weights_import_and_answer_as_their_model_did(caem, stored):
    pytest.importorskip("torch", reason="needs the torch extra")
    given = {"model.heads": 2, "model.clips": 8, "data.word_vectors": FORMAT_1 / "vectors.txt"}
    source, output = stored / "exports" / "release.pt", stored / "imported"
    caem("import", f"--checkpoint={source}", "--config=custom:small,release", *flags(given), f"--output={output}")
    np.testing.assert_allclose(Grounder.load(output).ground(*SITTING), EXPECTED["answers"]["release"], atol=1e-4)


def test_a_stored_index_and_feature_file_need_no_encoding(caem, stored, no_frame_is_encoded):
    pytest.importorskip("av", reason="needs the video extra")
    library = VideoLibrary(stored / "videos", index=stored / "index")
    library.update()
    best = library.search("blue", top_k=6)
    assert {match.video for match in best} == {f"{number}.mp4" for number in range(6)}

    where = [f"--videos={stored / 'videos'}", f"--encoder={stored / 'encoder'}"]
    assert "6 already there" in caem("extract", *where, f"--output={stored / 'features.hdf5'}").out


def test_stored_labels_keep_their_history_and_their_chosen_model(stored, no_frame_is_encoded):
    pytest.importorskip("fastapi", reason="needs the web extra")
    from serving import serving

    before = (stored / "moments.csv").read_bytes()
    with serving(stored, str(stored / "encoder")) as client:
        listed = client.get("/api/labels").json()
        assert len(listed["labels"]) == 13 and all(label["video_id"] for label in listed["labels"])
        assert listed["labels"][-1]["query"] == "grey, at the café"
        assert (stored / "moments.csv").read_bytes() == before

        (removed,) = listed["removed"]
        restored = client.post(f"/api/labels/{removed['id']}/restore").json()
        assert (restored["video"], restored["start"], restored["query"]) == ("0.mp4", 5, "a deleted label")

        model = client.get("/api/status").json()["model"]
        assert model["id"] == "model_1" and model["comparison"]["held_out_labels"] == 5
        assert client.get("/api/search?q=blue").json()


@pytest.mark.parametrize(
    ("name", "own_flags", "runs"),
    [
        ("detr", "--config=custom:small,detr", ["detr"]),
        (
            "seeds",
            "--config=custom:small --seeds=0,1 --config.model.head_hidden=8 --config.model.embedding=4",
            ["seeds/seed_0", "seeds/seed_1"],
        ),
    ],
    ids=["detr", "seeds"],
)
def test_a_run_of_0_3_resumes_to_what_that_release_reached(caem, tmp_path, name, own_flags, runs):
    """They stopped in their second epoch. Their data lay in /tmp/caem/runs, and has moved."""
    shutil.copytree(RUNS_0_3 / name, tmp_path / name)
    given = {"model.hidden": 8, "model.layers": 1, "model.heads": 2, "model.feed_forward": 8, "model.clips": 8}
    given |= {"train.batch_size": 4, "train.epochs": 3, "train.log_every": 1}
    given |= {"data.annotations": RUNS_0_3 / "moments.jsonl", "data.features": FORMAT_1 / "features"}
    given |= {"data.word_vectors": FORMAT_1 / "vectors.txt"}
    messages = caem(*own_flags.split(), *flags(given), f"--workdir={tmp_path / name}").err
    assert messages.count("Resuming from step 5 of 12") == len(runs) and "other code" not in messages
    for run in runs:
        expected = read_json(RUNS_0_3 / "expected.json")[run]
        assert logged_losses(tmp_path / run) == pytest.approx(expected["losses"], abs=1e-4)
        scores = read_json(tmp_path / run / "metrics.json")["splits"]["test"]
        assert scores["mIoU"] == pytest.approx(expected["mIoU"], abs=0.01)
        best = [line["pred_relevant_windows"][0] for line in read_lines(tmp_path / run / "predictions/test.jsonl")]
        np.testing.assert_allclose(best, expected["best_moments"], atol=1e-3)
