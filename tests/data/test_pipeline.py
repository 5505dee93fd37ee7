import dataclasses

import jax
import numpy as np
import pytest

from caem_jax.batch import Sampling, Sizes
from caem_jax.config.loading import read_settings
from caem_jax.data.batches import TrainBatches
from caem_jax.data.feeds import prefetch
from caem_jax.data.pooling import VideoStore, running_sums
from caem_jax.data.recipes import RecipeBatches
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.paper.layers import keep_mask
from caem_jax.paper.transformer import masked_places
from caem_jax.readers.annotations import Query


def own_channel(video, rows=20):
    return running_sums(np.tile(np.eye(4)[int(video)], (rows, 1)), False)


def make_batches(queries, read=own_channel, kind=TrainBatches, **settings):
    sentences = Vocabulary(["a"], np.ones((1, 2), np.float32), 96).sentences(query.sentence for query in queries)
    store = VideoStore(read, Sampling("instants", 9), width=4, videos=4, budget_gb=1)
    if "branches" in settings:
        settings["has_two_branches"] = settings.pop("branches") == 2
    usual = read_settings("custom", {"train.batch_size": 8, "tca.rule": settings.pop("tca_rule", "paper")}).batches
    return kind(queries, sentences, store, dataclasses.replace(usual, **settings), Sizes(4, 4, 5))


def queries_at(window, count=64, words=lambda n: 3):
    return [Query(n, str(n % 4), "a " * words(n), 30.0, (window,)) for n in range(count)]


def test_a_batch_depends_only_on_seed_and_step():
    first, again, other = (make_batches(queries_at((3, 9)), seed=seed) for seed in (0, 0, 1))
    first.batch(20)
    jax.tree.map(np.testing.assert_array_equal, first.batch(3), again.batch(3))
    assert not np.array_equal(first.batch(3).labels.moment, other.batch(3).labels.moment)


def test_recipes_that_are_off_leave_the_papers_batch_as_it_is():
    queries = queries_at((3, 9)) + queries_at((2, 28))
    plain, ours = (make_batches(queries, kind=kind).batch(3) for kind in (TrainBatches, RecipeBatches))
    jax.tree.map(np.testing.assert_array_equal, plain, ours)


def test_a_host_loads_only_its_share():
    whole, loaded = make_batches(queries_at((3, 9))).batch(1), []
    share = make_batches(queries_at((3, 9)), lambda video: loaded.append(video) or own_channel(video)).batch(
        1, slice(6, 7)
    )
    np.testing.assert_array_equal(share.video.tokens, whole.video.tokens[:, 6:7])
    np.testing.assert_array_equal(share.text.masked, whole.text.masked[6:7])
    assert len(loaded) == 1


def test_an_epoch_shows_each_query_once():
    batches = make_batches(queries_at((3, 9)))
    assert sorted(batches.epoch_order(0).ravel()) == list(range(64))
    assert not np.array_equal(batches.epoch_order(0), batches.epoch_order(1))


@pytest.mark.parametrize("chance", [0, 0.3, 1])
def test_only_the_second_view_is_edited_and_with_chance_phi(chance):
    moment = make_batches(queries_at((3, 9), 1024), batch_size=1024, tca_probability=chance).batch(0).labels.moment
    np.testing.assert_allclose(moment[0], [[0.1, 0.3]] * 1024)
    assert np.mean(moment[1, :, 0] > moment[0, :, 0]) == pytest.approx(chance, abs=0.04)


def test_borrowed_footage_is_of_another_video():
    tokens = make_batches(queries_at((0, 30)), batch_size=64, tca_probability=1).batch(0).video.tokens
    own = tokens[0, :, 0].argmax(axis=1)
    assert (tokens[1, np.arange(64), 0, own] < 0.999).all()


def test_the_target_does_not_depend_on_rows_per_second():
    slow, fast = (make_batches(queries_at((3, 9)), lambda v, n=n: own_channel(v, n)).batch(0) for n in (15, 60))
    np.testing.assert_array_equal(slow.labels.moment, fast.labels.moment)


def test_one_long_query_pads_only_its_own_batch():
    batches = make_batches(queries_at((3, 9), words=lambda n: 82 if n == 5 else 7))
    assert sorted(batches.batch(step).text.vectors.shape[1] for step in range(8)) == [12] * 7 + [82]


def test_masking_hides_at_least_one_word_and_never_all():
    lengths = np.repeat([1, 2, 40], 500)
    places = masked_places(np.random.default_rng(0).random((1500, 40)), lengths, 0.15)
    counts = (places >= 0).sum(axis=1).reshape(3, 500)
    assert (places < lengths[:, None]).all()
    assert (counts[0] == 0).all() and (counts[1] == 1).all() and counts[2].mean() == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize("budget", [0, 1000])
def test_the_cache_keeps_to_its_budget(budget):
    store = VideoStore(own_channel, Sampling("instants", 9), width=4, videos=4, budget_gb=budget / 1e9)
    np.testing.assert_allclose(
        [store.tokens(video)[0][0] for video in "01230123"], np.tile(np.eye(4), (2, 1)), atol=1e-6
    )
    assert budget / 2 <= store.sums_cache.currsize + store.tokens_cache.currsize <= budget


def test_prefetching_keeps_the_order():
    assert list(prefetch(lambda step: step * 2, 3, 40, threads=4)) == list(range(6, 80, 2))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_and_no_correlation(rate):
    index = np.arange(64 * 33 * 512, dtype=np.uint32).reshape(64, 33, 512)
    first, second = (np.asarray(keep_mask(jax.random.fold_in(jax.random.key(0), n), index, rate)) for n in (0, 1))
    assert 1 - first.mean() == pytest.approx(rate, abs=0.002)
    for other in (second, *(np.roll(first, by, axis) for axis in range(3) for by in (1, 2, 16))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.004  # four standard errors
