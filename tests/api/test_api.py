"""From Python: the examples of docs/training.md, results as objects, and callbacks."""

import importlib
import signal

import pytest
from helpers import TINY, example_blocks, logged_losses, read_json, read_lines, tiny_config

import caem_jax
from caem_jax.config import loading
from caem_jax.training.sweeps import plan_sweep


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_the_pages_examples_run(tmp_path, monkeypatch):
    importlib.import_module("caem_jax.api.training")
    read = loading.read_settings
    monkeypatch.chdir(tmp_path)
    for name in ("config.loading", "api.training", "training.sweeps"):
        monkeypatch.setattr(f"caem_jax.{name}.read_settings", lambda spec, more=None: read(spec, (more or {}) | TINY))
    exec("\n".join(example_blocks("training.md", "python")), {})
    assert (tmp_path / "report/index.html").exists()


def test_callbacks_get_the_log_and_can_stop_early(tiny_run, tmp_path):
    rows, handlers = [], set()

    def stop(row):
        handlers.add(signal.getsignal(signal.SIGTERM))
        if row.step == 6:
            raise caem_jax.StopTraining

    result = caem_jax.train(tiny_config(), tmp_path, callbacks=[rows.append, stop])
    logged = [{"step": row.step, "epoch": row.epoch, "split": row.split} | row.values for row in rows]
    assert logged == read_lines(tmp_path / "log.jsonl") and logged_losses(tmp_path) == logged_losses(tiny_run)[:8]
    assert result.metrics["selection"]["epochs_trained"] == 2 and handlers == {signal.SIG_DFL}
    assert result.scores == read_json(tmp_path / "metrics.json")["splits"] and "best fixed window" in repr(result)

    (tmp_path / "metrics.json").unlink()  # as after a kill while it was being scored
    assert caem_jax.train(tiny_config(), tmp_path).predictions == result.predictions
    assert len(logged_losses(tmp_path)) == 8
    again = caem_jax.evaluate(tmp_path, "test_ood")
    assert again.scores["test_ood"] == pytest.approx(result.scores["test_ood"])
    assert again.predictions["test_ood"][0][0] == pytest.approx(result.predictions["test_ood"][0][0])


def test_an_early_stop_ends_one_seed_only(tmp_path):
    def stop(row):
        if row.seed == 0 and row.split == "val":
            raise caem_jax.StopTraining

    results = caem_jax.train_seeds(tiny_config(), tmp_path, [0, 1], callbacks=[stop])
    assert [len(logged_losses(tmp_path / f"seed_{seed}")) for seed in (0, 1)] == [4, 12]
    assert [result.metrics["selection"]["epochs_trained"] for result in results] == [1, 3]


def test_a_grid_gives_each_combination_its_own_folder():
    grid = {"tca.probability": ["0", "0.50"], "data.features": ["a/f.h5", "b/f.h5", "a/F.h5"]}
    runs = plan_sweep("demo", {}, "sweep", None, grid, None, [0, 1])
    assert len({str(run.folder.path).lower() for run in runs}) == 12 and {
        run.folder.path.parts[-3] for run in runs
    } == {"demo"}
    assert {run.settings.batches.tca_probability for run in runs} == {0, 0.5}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seeds=0", "--study, --grid or --folds"),
        ("--grid=train.epoch=1,2", "Did you mean"),
        ("--grid=seed=1,2", "--seeds"),
        ("--grid=x", "each key once"),
    ],
)
def test_a_wrong_grid_is_refused(caem, flag, message):
    assert message in caem("sweep", "--config=demo", flag, "--list", status=2).err


def test_the_version(caem):
    assert caem("--version").out == f"caem-jax {caem_jax.__version__}\n"
