"""Folders that earlier releases wrote must open whole. The fixtures hold made-up data, and never change."""

import json
import shutil

import numpy as np
import pytest
from helpers import FIXTURES, logged_losses, read_json, read_lines

from caem_jax import Grounder
from caem_jax.config.loading import with_overrides
from caem_jax.storage.model_folder import load_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.run import train_and_evaluate

FORMAT_1 = FIXTURES / "format_1"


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


def test_a_format_1_run_exports_reports_and_resumes(caem, run, tmp_path):
    stored = read_json(run / "metrics.json")
    caem("export", f"--model={run}", f"--step={stored['selection']['step']}", f"--output={tmp_path / 'model'}")
    np.testing.assert_equal(load_model(tmp_path / "model").weights, load_model(FORMAT_1 / "model").weights)
    assert "custom:small" in caem("report", run, f"--output={tmp_path / 'report'}").out

    (run / "metrics.json").unlink()
    shutil.rmtree(run / "checkpoints" / "4")
    data = {"data.annotations": "moments.csv", "data.features": "features", "data.word_vectors": "vectors.txt"}
    moved = with_overrides(RunFolder(run).config(), {key: FORMAT_1 / name for key, name in data.items()})
    train_and_evaluate(moved, run)
    assert read_lines(run / "log.jsonl")[:3] == read_lines(FORMAT_1 / "run" / "log.jsonl")[:3]
    assert logged_losses(run) == pytest.approx(logged_losses(FORMAT_1 / "run"), abs=1e-4)
    assert read_json(run / "metrics.json")["splits"]["test"] == pytest.approx(stored["splits"]["test"], abs=0.01)


def test_an_export_brings_format_1_to_format_2(caem, run, tmp_path):
    caem("export", f"--model={run}", f"--output={tmp_path / 'new'}")
    old, new = load_model(FORMAT_1 / "model"), load_model(tmp_path / "new")
    np.testing.assert_equal((new.weights, new.words, new.word_vectors), (old.weights, old.words, old.word_vectors))
    assert new.config == old.config and read_json(tmp_path / "new/model.json")["checksums"]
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
