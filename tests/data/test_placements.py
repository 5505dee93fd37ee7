"""The host and the device build the same batch from one plan."""

import functools

import jax
import numpy as np
import pytest
from helpers import TINY, flags, logged_losses, mixed_batches, read_json
from hypothesis import example, given, settings
from hypothesis import strategies as st

from caem_jax import devices
from caem_jax.batch import Sampling
from caem_jax.data import feeds
from caem_jax.data.augmentations import RULES, counterfactuals
from caem_jax.data.feeds import DeviceFeed, DeviceStore
from caem_jax.data.pooling import cut, pool_cuts, running_sums
from caem_jax.data.vocabulary import TextTable
from caem_jax.errors import DoesNotFit
from caem_jax.paper import tca
from caem_jax.training.data import choose_feed
from caem_jax.training.step import SeedGroup, Trainer

SAMPLINGS = [Sampling("instants", 33), Sampling("release", 33), Sampling("clips", 256), Sampling("padded", 128)]
ROWS = np.array([1, 2, 7, 48, 255, 257, 2000, 20_000])
pool_on_device = jax.jit(DeviceStore.pool)


@functools.cache
def videos():
    """The worst case: one channel whose sum grows with every row, and one that jumps between rows."""
    random = np.random.default_rng(0)
    return [running_sums(np.column_stack([np.ones(n), 3 * random.choice([-1, 0, 0, 1], n)]), False) for n in ROWS]


def both_placements(sampling, edits, pair):
    cuts = cut(edits, sampling, np.array([pair]), ROWS[[pair]])
    on_host = np.full((1, sampling.tokens, 2), np.nan, np.float32)
    pool_cuts(cuts, sampling, videos().__getitem__, list(on_host))
    store = DeviceStore(np.concatenate(videos()), np.cumsum(ROWS + 1) - (ROWS + 1), TextTable(None, None), sampling)
    return on_host[0], np.asarray(pool_on_device(store, cuts))[0]


fractions, pairs = st.floats(0, 1), st.tuples(*[st.integers(0, len(ROWS) - 1)] * 2)
moments = st.tuples(fractions, fractions).map(sorted).filter(lambda moment: moment[1] - moment[0] > 1e-6)


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=lambda sampling: sampling.kind)
@given(st.sampled_from(["paper", "anywhere", "release"]), moments, fractions, moments, pairs)
@example("paper", [0.1, 0.9], 0.999, [0.99994, 0.99996], (7, 7))  # a fraction of a row, stretched over most tokens
@example("paper", [0.0, 1.0], 1e-9, [0.0, 1.0], (0, 7))  # a long video, squeezed into no time
@example("release", [0.1, 0.3], 0.5, [0.0, 1.0], (6, 0))
def test_both_placements_pool_the_same_tokens(sampling, rule, moment, amount, other, pair):
    edits, applies = counterfactuals(RULES[rule](), np.array([moment]), np.array([[amount]]), np.array([other]))
    on_host, on_device = both_placements(sampling, tca.where(applies, edits, tca.unedited(np.array([moment]))), pair)
    np.testing.assert_allclose(on_device, on_host, rtol=0, atol=1e-5, equal_nan=False)


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 499), st.integers(0, 500))
def test_a_shift_in_a_long_video_equals_moving_its_rows(first, length, by):
    rows = np.diff(videos()[6], axis=0)
    moved = np.concatenate(
        [rows[:first], rows[first + length :][:by], rows[first:][:length], rows[first + length + by :]]
    )
    edits = tca.shifted(np.array([[first, first + length]]) / 2000, np.array([by / 2000]))
    for tokens in both_placements(Sampling("clips", 250), edits, (6, 6)):
        np.testing.assert_allclose(tokens, moved.reshape(250, 8, 2).mean(axis=1), atol=1e-5)


def device_feed(seeds):
    rows = np.array([len(seeds[0].store.sums(video)) - 1 for video in seeds[0].videos])
    return DeviceFeed(seeds, devices.Placement(seeds[0].settings.batch_size), rows)


@pytest.mark.parametrize(("variant", "branches"), [("", True), ("release", True), ("tan2d", False), ("vslnet", True)])
def test_a_step_builds_the_hosts_batch(variant, branches, monkeypatch):
    monkeypatch.setattr(feeds, "UPLOAD_BYTES", 1000)  # parts that end inside videos
    batches = mixed_batches(variant, {"caf.enabled": branches})[2]
    feed, build = device_feed([batches]), jax.jit(DeviceStore.build)
    step_input = list(feed.steps(3, 40))
    assert len(step_input) == 37 and len({each.words.shape for each in step_input}) > 1
    for step in (3, 4, 5, 34, 35, 39):
        close = functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True)
        jax.tree.map(close, jax.device_get(build(feed.store, step_input[step - 3])), batches.batch(step))


def test_a_step_is_sent_under_64_kb_even_with_the_longest_queries():
    batches = mixed_batches("", {"train.batch_size": 64, "data.max_words": 96}, longest=96)[2]
    assert 0 < device_feed([batches]).make(range(1), slice(None), 96)[0].words.nbytes <= 64_000


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_run_says_what_auto_picked_and_both_placements_train_alike(caem, tiny_run, tmp_path):
    command = ["--config=demo", *flags(TINY | {"data.cache_gb": 1e-4}), f"--workdir={tmp_path}"]
    refusal = caem(*command, "--config.data.placement=device", status=2).err.splitlines()[-1]
    assert "takes 1" in refusal and "room for 100.0 kB" in refusal and not (tmp_path / "config.json").exists()
    assert "auto picked host" in caem(*command).err
    assert [read_json(run / "metrics.json")["placement"] for run in (tmp_path, tiny_run)] == ["host", "device"]
    np.testing.assert_allclose(logged_losses(tmp_path), logged_losses(tiny_run), atol=1e-4)


@pytest.mark.slow
def test_on_an_accelerator_the_data_must_fit_beside_the_model(monkeypatch):
    config, sizes, batches = mixed_batches("", {"caf.enabled": False})
    trainer, rows = Trainer(config, sizes, 6, devices.Placement(8)), dict.fromkeys(batches.videos, 1_000_000)

    def picked(limit, group):
        monkeypatch.setattr(devices, "memory_limit", lambda: limit)
        return choose_feed(group, [batches] * group.size, rows, val_bytes=0).name

    alone, barely = SeedGroup(trainer, [batches], 1), 6 * 12e6 / 0.9 + 10_000  # room for the data alone
    assert [picked(limit, alone) for limit in (1e9, barely, 1e6)] == ["device", "host", "host"]
    with pytest.raises(DoesNotFit, match=r"2 seeds together need .*B on a device that has 1\.0 kB"):
        picked(1000, SeedGroup(trainer, [batches] * 2, 1))
