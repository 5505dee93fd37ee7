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


def test_a_newer_run_folder_is_refused(caem, run, tmp_path):
    (run / "config.json").write_text(json.dumps(read_json(run / "config.json") | {"format_version": 2}))
    assert "has format 2" in caem("report", run, f"--output={tmp_path / 'report'}", status=2).err
