import numpy as np
import pytest
from helpers import own_data, random_rows

from caem_jax import metrics
from caem_jax.config.loading import read_settings
from caem_jax.data.corpus import load_corpus
from caem_jax.errors import CaemError
from caem_jax.evaluation.shifts import Shift, put_to_other_videos, shift_queries, shift_rows
from caem_jax.readers.annotations import Query


def test_noise_goes_in_front_at_the_videos_own_rate_and_scale():
    rows = np.tile(np.float32([3, 4]), (60, 1))
    shifted = shift_rows(rows, "a", 30, seconds=10)
    assert len(shifted) == 80 and shifted.dtype == np.float32
    np.testing.assert_array_equal(shifted[20:], rows)
    np.testing.assert_allclose(np.linalg.norm(shifted[:20], axis=1), 5, rtol=1e-6)


def test_the_noise_is_fixed_for_a_video():
    first, again, other = (shift_rows(random_rows(9), video, 9, seconds=3) for video in "aab")
    assert (first == again).all() and (first[:3] != other[:3]).all()


def test_an_absurd_shift_is_refused():
    with pytest.raises(CaemError, match="cannot be shifted"):
        shift_rows(random_rows(9), "a", 9, seconds=1e8)


def test_labels_move_with_the_video():
    queries = [Query(0, "a", "x", 30, ((1, 4), (6, 8))), Query(1, "a", "y", 30, ((0, 15),))]
    short, long = shift_queries(queries, seconds=10)
    assert (short.duration, short.windows, long.windows) == (40, ((11, 14), (16, 18)), ((10, 25),))
    assert shift_queries(queries, seconds=10, drop_long=True) == [short]


@pytest.fixture
def corpus(tmp_path):
    corpus = load_corpus(read_settings("custom", own_data(tmp_path) | {"data.test_fraction": 0.5}).data)
    with corpus.features:
        yield corpus


def test_a_hidden_video_keeps_its_labels_on_its_rows(corpus):
    among = Shift(among=3).applied(corpus)
    assert among.splits["train"] == corpus.splits["train"]
    tests = [corpus.features.read(video).tobytes() for video in {query.video for query in corpus.splits["test"]}]
    offsets = set()
    for before, after in zip(corpus.splits["test"], among.splits["test"], strict=True):
        offset, reel = after.windows[0][0] - before.windows[0][0], among.features.read(after.video)
        assert after.duration == 30 and len({part.tobytes() for part in np.split(reel, 3)} & set(tests)) == 3
        np.testing.assert_array_equal(reel[round(2 * offset) :][:20], corpus.features.read(before.video))
        offsets.add(offset)
    assert len(offsets) > 1 and Shift(among=3).applied(corpus).splits == among.splits


def test_a_reel_has_no_more_videos_than_its_split(corpus):
    assert {query.duration for query in Shift(among=99).applied(corpus).splits["test"]} == {50}


def test_each_query_is_put_to_another_video(corpus):
    queries = corpus.splits["test"]
    assert all(
        a.video != b.video and a.sentence == b.sentence
        for a, b in zip(queries, put_to_other_videos(queries), strict=True)
    )
    assert put_to_other_videos(queries[:1]) == []


def test_auroc_by_hand():
    assert metrics.auroc(np.array([0.9, 0.5, 0.5, 0.1, 0.7, 0.95]), np.arange(6) < 2).mean() == pytest.approx(450 / 8)


def test_evaluate_hides_videos_and_says_so(caem, tiny_run):
    plain = caem("evaluate", f"--model={tiny_run}", "--split=test_ood").out
    assert "AUROC" not in plain and "mAP" in plain
    among = caem("evaluate", f"--model={tiny_run}", "--split=test_ood", "--among=2", "--json").out
    assert "hidden among others" in among and "AUROC" not in among
    assert "leave train" in caem("evaluate", f"--model={tiny_run}", "--split=train", "--among=2", status=2).err
