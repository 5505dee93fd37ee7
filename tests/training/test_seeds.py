"""Several seeds in one step, and the loop that runs it."""

import shutil

import jax
import numpy as np
import pytest
from helpers import (
    TINY,
    flags,
    log_without_times,
    logged_losses,
    mixed_batches,
    predictions_of,
    read_json,
    read_lines,
    tiny_config,
)

import caem_jax
from caem_jax import devices
from caem_jax.data.feeds import HostFeed
from caem_jax.errors import DoesNotFit
from caem_jax.training import run as run_module
from caem_jax.training import sweeps
from caem_jax.training.logs import Tally
from caem_jax.training.step import SeedGroup, Trainer

pytestmark = pytest.mark.slow
SEEDS = (0, 1)


def losses_at(steps, trainer, seeds):
    group, feed = SeedGroup(trainer, seeds, log_every=1), HostFeed(seeds, trainer.placement)
    blank = devices.put(Tally.from_record(trainer.metric_names, {}), trainer.placement.replicated)
    progress, losses = group.stack([(trainer.init(batches.settings.seed), blank) for batches in seeds]), []
    for step in steps:
        progress = group.step(progress, *feed.send(step), None)
        losses.append([tally.means(trainer.metric_names)["loss"] for tally in group.fetch(progress[1])])
    return np.transpose(losses)


@pytest.mark.parametrize("variant", ["", "release", "tan2d", "vslnet"])
def test_a_seed_follows_its_solo_run_with_mixed_query_lengths(variant):
    # One branch compiles sooner. The mapping over branches is tested with the matcher.
    config, sizes, own = mixed_batches(variant, {"caf.enabled": not variant})
    other = mixed_batches(variant, {"caf.enabled": not variant, "seed": 4})[2]
    padded_further = np.flatnonzero(own.padded_lengths(range(10)) < other.padded_lengths(range(10))).tolist()
    assert padded_further
    # Each length is compiled anew, so only the matcher also meets those that need no further padding.
    steps = 3 * padded_further if variant else range(10)
    trainer = Trainer(config, sizes, own.steps_per_epoch, devices.Placement(8))
    together = losses_at(steps, trainer, [other, own])
    (alone,) = losses_at(steps, trainer, [own])
    np.testing.assert_allclose(together[1], alone, rtol=0, atol=1e-3)
    assert np.abs(together[0] - alone).max() > 0.01


def command(folder, seeds="0,1", overrides=None):
    return ["--config=demo", *flags(TINY | (overrides or {})), f"--workdir={folder}", f"--seeds={seeds}"]


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    caem_jax.train_seeds(tiny_config(), folder, SEEDS)
    return folder


def cut_back(together, folder, steps):
    """A copy in which each seed's newest checkpoint is of its step in `steps`."""
    shutil.copytree(together, folder, dirs_exist_ok=True)
    for seed, step in zip(SEEDS, steps, strict=True):
        (folder / f"seed_{seed}" / "metrics.json").unlink()
        shutil.rmtree(folder / f"seed_{seed}" / "predictions")
        for checkpoint in list((folder / f"seed_{seed}" / "checkpoints").iterdir()):
            if int(checkpoint.name) > step:
                shutil.rmtree(checkpoint)


def test_each_seed_is_an_ordinary_run(caem, together, tiny_run):
    np.testing.assert_allclose(logged_losses(together / "seed_0"), logged_losses(tiny_run), atol=1e-3)
    for seed in SEEDS:
        run = together / f"seed_{seed}"
        assert {path.name for path in run.iterdir()} == {path.name for path in tiny_run.iterdir()} - {"report"}
        val = [row["mIoU"] for row in read_lines(run / "log.jsonl") if row["split"] == "val"]
        metrics = read_json(run / "metrics.json")
        assert metrics["seed"] == read_json(run / "model/model.json")["config"]["seed"] == seed
        assert metrics["splits"]["val"]["mIoU"] == metrics["selection"]["score"] == max(val)
    scores = [read_json(together / f"seed_{seed}/metrics.json")["splits"]["test_ood"]["mIoU"] for seed in SEEDS]
    means = [line for line in caem(*command(together)).out.splitlines() if "mean of 2 seeds" in line]
    assert means[1].split()[-2] == f"{np.mean(scores):.2f}"


@pytest.mark.parametrize("steps", [(8, 4), (0, 12)])
def test_seeds_resume_together_from_different_steps(caem, together, tmp_path, steps):
    cut_back(together, tmp_path, steps)
    caem(*command(tmp_path))
    for run in ("seed_0", "seed_1"):
        assert predictions_of(tmp_path / run) == predictions_of(together / run)
        assert log_without_times(tmp_path / run) == log_without_times(together / run)


def test_a_seed_resumes_alone(together, tmp_path):
    cut_back(together, tmp_path, (4, 4))
    caem_jax.train(tiny_config("", {"seed": 1}), tmp_path / "seed_1")
    np.testing.assert_allclose(logged_losses(tmp_path / "seed_1"), logged_losses(together / "seed_1"), atol=1e-3)


def test_a_seed_that_diverges_does_not_stop_the_others(caem, together, tmp_path, monkeypatch):
    make = HostFeed.make

    def spoilt(feed, steps, *rest):
        made = make(feed, steps, *rest)
        made[0].video.tokens[0] *= np.nan if 5 in steps else 1
        return made

    monkeypatch.setattr(HostFeed, "make", spoilt)
    output = caem(*command(tmp_path, overrides={"data.placement": "host"}), status=3)
    assert "Seed 0: The loss or its gradient is not finite at step 6. The checkpoint of step 4 is kept" in output.err
    assert "seed 1" in output.out and not (tmp_path / "seed_0" / "metrics.json").exists()
    np.testing.assert_allclose(logged_losses(tmp_path / "seed_1"), logged_losses(together / "seed_1"), atol=1e-3)


def test_mistaken_seeds_and_folders_are_refused(caem, together, tiny_run, tmp_path):
    for argv, message in [
        (command(tmp_path, "0,1,00"), "has 0 more than once"),
        (command(tmp_path, "0,-1"), "whole numbers"),
        (command(tmp_path, "0,9999999999"), "seed must be from 0"),
        (command(tmp_path, overrides={"seed": 1}), "Give one of them"),
        (command(tiny_run), "holds a single run"),
        (command(together / "seed_1"), f"give {together} as --workdir"),
        (["evaluate", f"--model={together}"], f"such as {together / 'seed_0'}"),
        (command(together)[:-1], "Add --seeds=0,1"),
        (command(together, "2,1", {"train.epochs": 4}), "train.epochs (3 there, 4 here)"),
    ]:
        assert message in caem(*argv, status=2).err
    assert not list(tmp_path.iterdir()) and not (together / "seed_2").exists()


@pytest.mark.parametrize(("limit", "fit", "expected"), [(None, 2, [1] * 4), (1e9, 2, [2, 2]), (1e9, 1, [1] * 4)])
def test_a_sweep_trains_seeds_together_on_an_accelerator_where_they_fit(monkeypatch, tmp_path, limit, fit, expected):
    trained = []

    def train(config, folders, options):
        if len(folders) > fit:
            raise DoesNotFit
        trained.append(folders)
        return dict.fromkeys(folders, config)

    monkeypatch.setattr(devices, "memory_limit", lambda: limit)
    monkeypatch.setattr(sweeps, "train_runs", train)
    runs = sweeps.plan_sweep("demo", {}, tmp_path, "lambda", {}, None, SEEDS)
    sweeps.train_sweep(runs, None, run_module.RunOptions())
    assert [len(folders) for folders in trained] == expected
    assert {pair for folders in trained for pair in folders.items()} == {(r.settings.seed, r.folder.path) for r in runs}


@pytest.mark.parametrize(("placement", "seeds"), [("device", SEEDS), ("device", (0,)), ("host", (0,))])
def test_the_loop_makes_no_transfer_that_it_did_not_ask_for(tmp_path, monkeypatch, placement, seeds):
    fit = run_module.fit

    def guarded(*arguments, **options):
        jax.config.update("jax_transfer_guard", "disallow")  # Unlike the context manager, this covers every thread.
        try:
            fit(*arguments, **options)
        finally:
            jax.config.update("jax_transfer_guard", "allow")

    monkeypatch.setattr(run_module, "fit", guarded)
    caem_jax.train_seeds(tiny_config("", {"data.placement": placement}), tmp_path, seeds)
    assert len(logged_losses(tmp_path / "seed_0")) == 12


def test_a_log_row_is_the_mean_of_its_steps_and_only_rows_and_saves_fetch(tiny_run, tmp_path, monkeypatch):
    fetch, fetched = SeedGroup.fetch, []
    monkeypatch.setattr(SeedGroup, "fetch", lambda *given: fetched.append(1) or fetch(*given))
    config, each = tiny_config("", {"train.log_every": 6}), logged_losses(tiny_run)
    caem_jax.train(config, tmp_path)
    rows = logged_losses(tmp_path)
    assert rows == pytest.approx([each[0], np.mean(each[1:6]), np.mean(each[6:])], rel=1e-5)
    assert len(fetched) == len({1, 6, 12} | {4, 8, 12})

    (tmp_path / "metrics.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints" / "12")
    caem_jax.train(config, tmp_path)
    assert logged_losses(tmp_path) == rows
