"""The zero-shot rule and the scale of presence, on made-up rows."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caem_jax import span_iou
from caem_jax.encoders.queries import EncodedQuery
from caem_jax.inference.moments import Curve, LengthHint, MatchScale

WIDTH = 512
QUERY = np.eye(WIDTH, dtype=np.float32)[0]


def footage(seconds, events=(), scene=1, seed=0, lift=0.1):
    """One still scene, in which the events raise the similarity."""
    rows = np.random.default_rng(seed).normal(0, 0.003, (seconds, WIDTH)).astype(np.float32)
    rows[:, scene] += 1
    for start, end in events:
        rows[start:end, 0] += lift
    return rows


def spans(rows, count=1, row_seconds=1.0, **hint):
    found = Curve.of(rows, EncodedQuery(QUERY), row_seconds, LengthHint(**hint)).moments()
    return [moment[:2] for moment in itertools.islice(found, count)]


@pytest.mark.parametrize("event", [(0, 2), (200, 208), (400, 425), (100, 190), (300, 433), (595, 600)])
def test_a_clear_event_keeps_its_own_ends(event):
    assert spans(footage(600, [event])) == [event]


def test_a_short_faint_event_is_found_to_within_a_step():
    assert spans(footage(600, [(300, 304)]))[0] == pytest.approx((300, 304), abs=1)


def test_rows_at_a_higher_rate_give_the_same_seconds():
    assert spans(footage(600, [(200, 330)]), row_seconds=0.2) == [(200, 330)]


def test_a_hint_reaches_moments_of_a_quarter_hour():
    (found,) = spans(footage(4000, [(1000, 1900)]), seconds=600)
    assert span_iou(np.array(found), np.array([1000, 1900])) > 0.85


def test_each_repeat_is_a_moment_of_its_own():
    events = [(5, 8), (16, 20), (26, 29)]
    assert sorted(spans(footage(32, events), 3)) == events


@pytest.mark.parametrize("seconds", [2, 3, 4, 5, 6])
def test_a_short_video_of_one_scene_is_one_moment(seconds):
    rows = footage(seconds, [(0, seconds)])
    rows[0, 0] += 0.003
    (found,) = spans(rows, 5)
    assert span_iou(np.array(found), np.array([0, seconds])) > 0.8


def test_distant_footage_changes_neither_span_nor_similarity():
    own = footage(400, [(200, 212)], lift=0.02)
    reel = np.concatenate([footage(1000, scene=2, seed=1), own, footage(50, scene=3, seed=2)])
    alone, among = (next(Curve.of(rows, EncodedQuery(QUERY), 1.0).moments()) for rows in (own, reel))
    assert among == (alone.start + 1000, alone.end + 1000, pytest.approx(alone.height), ())


def test_an_event_in_a_short_video_keeps_its_own_ends():
    assert spans(footage(7, [(2, 5)])) == [(2, 5)]


def test_one_clear_frame_raises_a_peak_but_only_so_much():
    def height(clearest):
        similarities = np.array([0.1] * 100 + [clearest] + [0.1] * 100)
        rows = np.column_stack([similarities, np.sqrt(1 - similarities**2)])
        return Curve.of(rows, EncodedQuery(np.array([1.0, 0.0])), 1.0).best

    assert height(0.1) == pytest.approx(0.1)
    # Smoothing keeps 39.9% of the lead of 0.05, and 70% of the rest comes back. The change adds 0.0004.
    assert height(0.15) == pytest.approx(0.1 + 0.05 * (0.399 + 0.7 * 0.601) + 0.0004, abs=1e-4)
    assert height(0.3) == pytest.approx(0.1 + 0.2 * 0.399 + 0.05, abs=1e-4)


def test_neither_static_nor_a_cut_is_an_event():
    static = np.random.default_rng(0).normal(size=(10, WIDTH)).astype(np.float32)
    static[4:7, 0] = 4  # By chance, it is closer to the sentence than the event is.
    assert spans(np.concatenate([static, footage(12, scene=2), footage(30, [(10, 19)])])) == [(32, 41)]


@settings(max_examples=40)
@given(st.integers(1, 60), st.sampled_from([0.1, 1.0, 7.5]), st.sampled_from([None, 0.5, 300.0]), st.integers(0, 9))
def test_readings_are_in_order_and_overlap_no_more_than_asked(rows, row_seconds, seconds, seed):
    vectors = np.random.default_rng(seed).normal(seed % 3, seed % 4, (rows, 4)).astype(np.float32)
    curve = Curve.of(vectors, EncodedQuery(QUERY[:4]), row_seconds, LengthHint(seconds))
    found = list(curve.moments(0.5))
    assert found[0].height == pytest.approx(curve.best) and all(0 <= a < b <= rows for a, b, *_ in found)
    for a, b in itertools.combinations(found, 2):
        assert a.height >= b.height and span_iou(np.array(a[:2]), np.array(b[:2])) <= 0.5


def test_a_spike_grows_away_from_empty_footage_on_either_side():
    """Someone is there in every other 20 seconds, and the sentence fits only as they come and go."""
    rows = footage(200, [(0, 200)])
    is_there = np.arange(200) // 20 % 2 == 1
    rows[is_there, 2] = 0.05
    rows[[*range(20, 200, 40), *range(39, 200, 40)], 0] += 0.03

    def share_inside(generic):
        found = itertools.islice(Curve.of(rows, EncodedQuery(QUERY, generic), 1.0).moments(), 10)
        return np.concatenate([is_there[start:end] for start, end, *_ in found]).mean()

    assert share_inside(None) < 0.62 and share_inside(np.eye(WIDTH, dtype=np.float32)[2]) > 0.77


def dog_on_grass(encoded):
    """Each of the two words has an axis of its own, and the sentence lies between them."""
    dog, grass = np.eye(WIDTH, dtype=np.float32)[[2, 3]]

    def counterfactuals():
        encoded.append(1)
        return np.array([[dog, grass], [grass, dog]])

    return EncodedQuery((dog + grass) / 2**0.5, things=("dog", "grass"), counterfactuals=counterfactuals)


def test_a_match_bears_out_every_word_and_the_others_name_what_is_unseen():
    rows = footage(200)
    rows[20:30, 2:4] = 0.1  # Both are there: 0.14.
    rows[100:110, 3] = 0.21  # Grass alone comes closer to the sentence: 0.145.
    rows[160:170, 2] = 0.13  # With a dog alone, the sentence stays under the level, but the rest of it matches.
    scale = MatchScale(0.11, is_measured=True)
    found = list(itertools.islice(Curve.of(rows, dog_on_grass([]), 1.0, scale=scale).moments(), 3))
    assert [(*each[:2], each.unseen) for each in found] == [(20, 30, ()), (100, 110, ("dog",)), (160, 170, ("grass",))]
    assert [scale.is_confident(float(scale.score(each.height))) for each in found] == [True, False, False]


def test_no_further_sentence_is_encoded_where_nothing_comes_near():
    encoded = []
    curve = Curve.of(footage(50), dog_on_grass(encoded), 1.0, scale=MatchScale(0.11, is_measured=True))
    assert next(curve.moments()).unseen == () and not encoded


def test_the_level_rises_with_the_footage_up_to_a_limit_with_the_things_named_and_for_nonsense():
    query = EncodedQuery(QUERY, level=0.01)
    levels = [MatchScale.of(query, seconds).level for seconds in (3, 150, 4_500, 1e7)]
    assert levels == pytest.approx([0.01, 0.0227, 0.0414, 0.0414], abs=1e-4)
    for things in [("a", "b", "c"), ("大象走过房间",)]:
        assert MatchScale.of(query._replace(things=things), 3).level == pytest.approx(0.0265, abs=1e-4)
    assert MatchScale.of(query._replace(is_known=False), 3).level == pytest.approx(0.21)
    scale = MatchScale.of(query, 3)
    assert scale.score(np.array([-0.04, 0.01, 0.06])) == pytest.approx([0.1464, 0.5, 0.8536], abs=1e-4)
    assert (scale.is_confident(0.49), scale.is_confident(0.5), MatchScale().is_confident(0.9)) == (False, True, None)
