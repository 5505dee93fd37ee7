"""Whole runs in this process, and the commands that read them."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from helpers import (
    TINY,
    flags,
    logged_losses,
    own_data,
    predictions_of,
    random_rows,
    read_json,
    read_lines,
    tiny_config,
)

import caem_jax
from caem_jax.errors import Stopped
from caem_jax.storage.model_folder import read_saved_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training import run as run_module


def train_flags(folder, overrides=None):
    return ["--config=demo", *flags(TINY | (overrides or {})), f"--workdir={folder}"]


@pytest.fixture
def unfinished(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    (folder / "metrics.json").unlink()
    shutil.rmtree(folder / "predictions")
    return folder


@pytest.mark.usefixtures("blank_figures")
def test_a_run_folder_holds_what_is_promised(caem, tiny_run, tmp_path):
    metrics = read_json(tiny_run / "metrics.json")
    assert (
        list(metrics["splits"]) == ["val", "test_iid", "test_ood"]
        and metrics["features"]["name"] == "made_up_features.hdf5"
    )
    assert list(read_lines(tiny_run / "predictions" / "test_ood.jsonl")[0]) == [
        "qid",
        "vid",
        "query",
        "pred_relevant_windows",
        "presence",
    ]
    assert (
        read_json(tiny_run / "checkpoints/12/record/metadata")["config"]["model"]
        == read_json(tiny_run / "config.json")["model"]
    )
    assert list(tiny_run.glob("tensorboard/events.*")) and len(logged_losses(tiny_run)) == 12
    again = caem(*train_flags(shutil.copytree(tiny_run, tmp_path / "run")))
    assert "already finished" in again.err
    assert all(
        part in again.out for part in ("whole video", "best fixed window", "made up", "Answer:", "report/index.html")
    )


def test_train_evaluate_and_score_agree(caem, tiny_run):
    trained = read_json(tiny_run / "metrics.json")["splits"]["test_ood"]
    evaluated = json.loads(caem("evaluate", f"--model={tiny_run}", "--split=test_ood", "--json").out)["splits"]
    files = [f"--annotations={tiny_run}/truth/test_ood.jsonl", f"--predictions={tiny_run}/predictions/test_ood.jsonl"]
    scored = json.loads(caem("score", *files, "--json").out)
    assert evaluated == {"test_ood": pytest.approx(trained)}
    del trained["presence AUROC"]  # It takes answers for other videos too.
    assert "mAP" in trained and {name: scored[name] for name in trained} == pytest.approx(trained)


def test_lambda_changes_without_retraining_but_sizes_do_not(caem, tiny_run):
    curve = read_json(tiny_run / "metrics.json")["by_lambda"]["test_iid"]
    changed = json.loads(caem("evaluate", f"--model={tiny_run}", "--config.caf.weight=2", "--json").out)["splits"][
        "test_iid"
    ]
    del changed["presence AUROC"]
    assert changed == pytest.approx(curve["2.0"]) and changed != curve["0.6"]
    assert "fixed by training" in caem("evaluate", f"--model={tiny_run}", "--config.model.hidden=32", status=2).err


def test_scores_average_over_queries_not_batches(caem, tiny_run, write, tmp_path):
    np.save(tmp_path / "v.npy", random_rows(20))
    where = [f"--model={tiny_run}", f"--features={tmp_path / 'v.npy'}"]
    best = json.loads(caem("predict", *where, "--duration=20", "--query=the door", "--json").out)[0]
    miss = (0, 1e-9) if best["start"] > 0 else (20 - 1e-9, 20)
    rows = (f"v,{start!r},{end!r},the door,20\n" for start, end in [(best["start"], best["end"])] * 2 + [miss])
    data = {
        "data.annotations": write("three.csv", "video,start,end,query,duration\n" + "".join(rows)),
        "data.features": tmp_path,
    }
    result = json.loads(caem("evaluate", where[0], *flags(data | {"train.batch_size": 2}), "--json").out)
    assert result["splits"]["all"]["n"] == 3 and result["splits"]["all"]["mIoU"] == pytest.approx(66.67, abs=0.01)


def test_another_seed_differs_and_the_checkpoint_is_chosen_on_val(caem, tiny_run, tmp_path, monkeypatch):
    val_scores = iter([30.0, 40.0, 35.0])
    monkeypatch.setattr(run_module, "validation_scores", lambda *_: {"mIoU": next(val_scores)})
    metrics = caem_jax.train(tiny_config("", {"seed": 1}), tmp_path / "run").metrics
    assert logged_losses(tmp_path / "run")[:5] != logged_losses(tiny_run)[:5]
    assert (metrics["selection"]["step"], metrics["selection"]["score"]) == (8, 40)
    caem("export", f"--model={tmp_path / 'run'}", "--step=8", f"--output={tmp_path / 'second'}")
    np.testing.assert_equal(read_saved_model(tmp_path / "second").weights, read_saved_model(tmp_path / "run").weights)
    second = json.loads(caem("evaluate", f"--model={tmp_path / 'second'}", "--json").out)
    assert second["splits"]["test_ood"] == pytest.approx(metrics["splits"]["test_ood"])


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_resumes_exactly(tiny_run, tmp_path):
    def interrupt(row):
        if row.step == 5:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Stopped, match="step 7 of 12"):
        caem_jax.train(tiny_config(), tmp_path, callbacks=[interrupt], save_on_signal=True)
    caem_jax.train(tiny_config(), tmp_path)
    assert logged_losses(tmp_path) == logged_losses(tiny_run) and predictions_of(tmp_path) == predictions_of(tiny_run)


def flip_a_bit(checkpoint):
    """Through the store, since much of its files is dead space, where a flip harms nothing."""
    import tensorstore

    store = {"driver": "ocdbt", "base": f"file://{checkpoint}/arrays/", "path": "state.key"}
    key = tensorstore.open({"driver": "zarr", "kvstore": store}).result()
    key[0] = key[0].read().result() ^ 1


def cut_every_file(checkpoint):
    for path in filter(os.path.isfile, checkpoint.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [flip_a_bit, cut_every_file])
@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_damaged_newest_checkpoint_falls_back(caem, tiny_run, unfinished, damage):
    damage(unfinished / "checkpoints" / "12")
    assert "step 12 is damaged" in caem(*train_flags(unfinished)).err
    assert predictions_of(unfinished) == predictions_of(tiny_run) and logged_losses(unfinished) == logged_losses(
        tiny_run
    )


def test_another_config_never_overwrites_a_run(caem, unfinished):
    before = (unfinished / "config.json").read_bytes()
    message = caem(*train_flags(unfinished, {"seed": 3, "caf.weight": 1}), status=2).err
    assert "seed (0 there, 3 here)" in message and "caf.weight" in message
    assert (unfinished / "config.json").read_bytes() == before


def test_two_runs_cannot_share_a_folder(caem, unfinished):
    with RunFolder(unfinished).lock():
        assert "Another process" in caem(*train_flags(unfinished), status=2).err


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(caem, tmp_path):
    message = caem(*train_flags(tmp_path, {"train.learning_rate": 1e9, "train.checkpoint_every": 1}), status=3).err
    last = max(int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert f"not finite at step {last + 1}" in message and not (tmp_path / "metrics.json").exists()
    caem("export", f"--model={tmp_path}", f"--step={last}", f"--output={tmp_path / 'kept'}")
    assert all(np.isfinite(array).all() for array in read_saved_model(tmp_path / "kept").weights.values())


def test_a_users_own_files_train_with_no_code(caem, tmp_path):
    data = own_data(tmp_path / "own")
    recipe = {
        "caf.enabled": False,
        "loss.as_printed": True,
        "train.average_epochs": 1,
        "train.rarity": 1,
        "train.epochs": 1,
    }
    command = ["--config=custom:small", *flags(TINY | data | recipe), f"--workdir={tmp_path / 'run'}"]
    assert "val was carved from train by video" in caem(*command).out
    evaluated = json.loads(caem("evaluate", f"--model={tmp_path / 'run'}", "--json").out)
    assert evaluated["splits"] == {"test": pytest.approx(read_json(tmp_path / "run/metrics.json")["splits"]["test"])}
    data["data.annotations"].write_text(data["data.annotations"].read_text().replace("runs", "sits"))
    assert "the content of data.annotations" in caem(*command, status=2).err


@pytest.mark.slow
def test_benchmark(caem):
    result = json.loads(caem("benchmark", "--config=charades_cd:small", *flags(TINY), "--repeats=1", "--json").out)
    measured = (
        "train_step_seconds inference_step_seconds compile_seconds peak_memory_gb pipeline_examples_per_second "
        "matmul_gflops host_examples_per_second host_bytes_per_step loop_examples_per_second"
    )
    assert all(result[name] > 0 for name in measured.split()) and (result["feature_width"], result["words"]) == (
        1024,
        11,
    )
    assert 2 < result["train_step_gflop"] / result["inference_step_gflop"] < 5  # The step pools too.
