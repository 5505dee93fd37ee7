"""Each made-up row holds its own time and its video, so a batch's tokens show which footage an edit took."""

import jax
import numpy as np
import pytest
from helpers import tiny_settings

from caem_jax import devices
from caem_jax.batch import Footage, Sizes
from caem_jax.data.feeds import DeviceFeed, DeviceStore
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.readers.annotations import Query
from caem_jax.training.data import make_batches

SECONDS, TOKENS = (600, 600, 20), 64
WINDOWS = (((100, 105), (300, 304)), ((200, 319),), ((2, 9),))
QUERIES = [Query(n, str(n), "abc"[n], SECONDS[n], WINDOWS[n]) for n in range(3)]


def batches_with(**chances):
    """Channel n is 1 in the moments of video n, channel 3 + n in all of it, and the last one is the time."""

    def sums(video):
        number = int(video)
        rows = np.zeros((SECONDS[number], 7))
        rows[:, 3 + number], rows[:, 6] = 1, np.arange(len(rows)) + 0.5
        for start, end in WINDOWS[number]:
            rows[start:end, number] = 1
        return np.cumsum(np.pad(rows, ((1, 0), (0, 0))), axis=0).astype(np.float32)

    given = {f"tca.{name}": chances.get(name, 0) for name in ("probability", "surround", "absent")}
    settings = tiny_settings("curves", given | {"model.clips": TOKENS, "train.batch_size": 96})
    sentences = Vocabulary(list("abc"), np.eye(3, dtype=np.float32), 8).sentences(q.sentence for q in QUERIES)
    sizes = Sizes(7, 3, 4, Footage(longest_moment=119, window=50))
    return make_batches(settings, sizes, QUERIES, sentences, sums, 3)


def own_channel(batch, first):
    return np.take_along_axis(batch.video.tokens, (first + batch.labels.video_id)[None, :, None, None], axis=3)[..., 0]


def test_excerpts_hold_their_labels_at_varying_places_and_long_ones_whole():
    batch = batches_with().batch(0)
    seconds, moment, video = batch.video.seconds[0], batch.labels.moment[0], batch.labels.video_id
    assert set(seconds.round()) == {20, 50, 150, 450}
    first = batch.video.tokens[0, :, :, 6].mean(axis=1) - seconds / 2
    labels = first[:, None] + moment * seconds[:, None]
    is_whole = (video != 1) | (seconds > 119)
    assert {tuple(label) for label in labels[is_whole].round().tolist()} == {each for own in WINDOWS for each in own}
    np.testing.assert_allclose(moment[~is_whole], [[0, 1]] * (~is_whole).sum(), atol=1e-6)
    assert moment[video == 0, 0].std() > 0.15


@pytest.mark.parametrize("chances", [{"probability": 1}, {"surround": 0.5}])
def test_an_edit_keeps_the_label_on_its_footage(chances):
    batch = batches_with(**chances).batch(0)
    start, end = batch.labels.moment[1].T[..., None] * TOKENS
    inside = (np.arange(TOKENS) >= start) & (np.arange(TOKENS) + 1 <= end)
    np.testing.assert_allclose(own_channel(batch, 0)[1][inside], 1, atol=1e-3)
    has_other_footage = own_channel(batch, 3).min(axis=2) < 0.5
    assert not has_other_footage[0].any() and has_other_footage[1].sum() > 10


def test_an_absent_example_shows_none_of_its_sentences_moments_and_has_no_weight():
    batch = batches_with(absent=0.5).batch(0)
    absent = ~batch.labels.present[1]
    assert batch.labels.present[0].all() and 25 < absent.sum() < 70
    assert np.abs(own_channel(batch, 0)[1, absent]).max() < 1e-3
    np.testing.assert_array_equal(batch.labels.weight[1], ~absent)
    assert set(own_channel(batch, 3)[1, absent].mean(axis=1).round()) == {0, 1}, "of another video, and of its own"


def test_the_device_builds_the_hosts_excerpts():
    batches = batches_with(probability=0.5, surround=0.3, absent=0.3)
    feed = DeviceFeed([batches], devices.Placement(96), np.array(SECONDS))
    built = jax.device_get(jax.jit(DeviceStore.build)(feed.store, feed.send(0)[1]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), built, batches.batch(1))
