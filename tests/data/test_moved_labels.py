"""Further moments and saliency stay on their footage, whatever the edit."""

import jax
import numpy as np
import pytest
from helpers import mixed_batches, tiny_settings

from caem_jax import devices
from caem_jax.batch import Footage, Sizes
from caem_jax.config.settings import Settings
from caem_jax.data.feeds import DeviceFeed, DeviceStore
from caem_jax.data.moved_labels import moved_moments
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.paper import tca
from caem_jax.readers.annotations import Query
from caem_jax.spans import covered_shares
from caem_jax.training.data import make_batches

DRAWN = np.array([[0.1, 0.2]])
LATER = tca.shifted(DRAWN, np.array([0.4]))  # The footage from 0.2 to 0.6 comes 0.1 earlier.


@pytest.mark.parametrize(
    ("edits", "moment", "expected"),
    [
        (LATER, (0.3, 0.4), [(0.2, 0.3)]),
        (LATER, (0.7, 0.9), [(0.7, 0.9)]),
        (LATER, (0.5, 0.8), [(0.6, 0.8), (0.4, 0.5)]),  # The drawn moment lands inside it.
        (LATER, (0.58, 0.8), [(0.6, 0.8)]),  # A sliver is no moment.
        (tca.shifted(DRAWN, np.array([0.0])), (0.15, 0.3), [(0.15, 0.3)]),  # Pieces that follow on join again.
        (tca.prepended(DRAWN, np.array([[0.5, 0.9]]), np.array([1.0])), (0.6, 0.8), [(0.8, 0.9)]),
        (tca.Edits.of([tca.Piece(0, 0.5, 1)], 2 * DRAWN), (0.4, 0.6), [(0.8, 1.0)]),
        (tca.Edits.of([tca.Piece(0, 0.5, 1)], 2 * DRAWN), (0.6, 0.8), []),
    ],
)
def test_a_moment_follows_the_pieces(edits, moment, expected):
    padded = [*expected, (0, 0), (0, 0)][:2]
    np.testing.assert_allclose(moved_moments(edits, np.array([[moment]]), 2)[0], padded, atol=1e-9)


SECONDS, TOKENS = 120, 40
WINDOWS = (((10, 20), (30, 46), (90, 100)), ((4, 80), (100, 116)), ((50, 60),))
RATINGS = [[(clip, (clip % 5, 4)) for start, end in own for clip in range(start // 2, end // 2)] for own in WINDOWS]
QUERIES = [Query(n, str(n), "abc"[n], SECONDS, WINDOWS[n], saliency=tuple(RATINGS[n])) for n in range(3)]


def batches_with(changes):
    """Channel n is 1 in the moments of video n, and channel 3 + n is their level."""

    def sums(video):
        rows = np.zeros((SECONDS // 2, 6))
        for clip, ratings in RATINGS[int(video)]:
            rows[clip, int(video) :: 3] = 1, np.mean(ratings) / 4
        return np.cumsum(np.pad(rows, ((1, 0), (0, 0))), axis=0).astype(np.float32)

    settings = tiny_settings("curves", {"model.clips": TOKENS, "train.batch_size": 64} | changes)
    sentences = Vocabulary(list("abc"), np.eye(3, dtype=np.float32), 8).sentences(q.sentence for q in QUERIES)
    return make_batches(settings, Sizes(6, 3, 4, Footage(longest_moment=76, window=60)), QUERIES, sentences, sums, 3)


@pytest.mark.parametrize("rule", ["paper", "anywhere"])
def test_the_labels_of_a_batch_lie_on_their_footage(rule):
    video, _, labels = batches_with({"tca.rule": rule, "tca.probability": 1}).batch(0)
    own = (labels.video_id + np.array([[0], [3]])).T[None, :, None]
    inside, level = np.moveaxis(np.take_along_axis(video.tokens, own, axis=3), 3, 0)
    np.testing.assert_allclose(labels.saliency, level, atol=1e-4)
    unlabelled = inside - covered_shares(labels.moments, TOKENS).sum(axis=2)
    assert unlabelled.min() > -1e-4 and unlabelled.sum() < 0.03 * inside.sum(), "only slivers lose their label"
    assert set(labels.is_moment[1].sum(axis=1)) == {0, 1, 2, 3}


def test_the_device_builds_the_hosts_labels():
    batches = batches_with({})
    feed = DeviceFeed([batches], devices.Placement(64), np.full(3, SECONDS // 2))
    built = jax.device_get(jax.jit(DeviceStore.build)(feed.store, feed.send(0)[1]))
    jax.tree.map(np.testing.assert_array_equal, built.labels, batches.batch(1).labels)


def test_further_moments_change_nothing_else_in_a_batch():
    several, one = (mixed_batches("", {"train.moments": most})[2].batch(1) for most in (10, 1))
    assert several.labels.is_moment[..., 1].any() and one.labels.moments.shape == (2, 8, 1, 2)
    jax.tree.map(np.testing.assert_array_equal, several._replace(labels=several.labels._replace(further=None)), one)


def test_a_run_from_before_several_moments_goes_on_with_one():
    stored = Settings.defaults().to_json()
    del stored["train"]["moments"]
    assert Settings.from_stored(stored).batches.moments == 1
