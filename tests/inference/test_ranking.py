import itertools
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caem_jax.search.ranking import fair_share, rank, summarise

QUERY = np.array([1, 0], np.float32)


def video(curve, rate=1.0, short_by=0.0):
    """Unit rows whose similarity with QUERY is the curve."""
    rows = np.column_stack([curve, np.sqrt(1 - np.square(curve))]).astype(np.float32)
    return types.SimpleNamespace(rows=rows, summary=summarise(rows, rate), duration=(len(rows) - short_by) / rate)


@pytest.mark.parametrize(("start", "end"), [(0, 2), (1801, 1802), (1000, 1008), (2000, 2025), (3595, 3600)])
def test_a_clear_event_keeps_its_own_ends_in_a_long_video(start, end):
    curve = np.random.default_rng(0).normal(0, 0.002, 3600)
    curve[start:end] += 0.1
    (found,) = rank([video(np.zeros(30)), video(curve)], QUERY, 1.0, 1, per_video=3)
    similarity = 0.1 - 0.3 * 0.1 * (end - start) / 40
    assert found == (1, start, end, pytest.approx(1 / (1 + np.exp(-20 * similarity)), abs=0.015))


def test_a_video_that_matches_throughout_beats_a_weak_bump():
    weak_bump, all_good = video(np.repeat([0, 0.02, 0], 10)), video(np.full(30, 0.08))
    assert [span.video for span in rank([weak_bump, all_good], QUERY, 1.0, 2, per_video=1)] == [1, 0]


def test_the_best_span_is_the_same_in_a_shorter_list():
    curve = np.zeros(120)
    curve[8:16], curve[90:94] = 0.1, 0.15  # The scan's chunks of four rows cut the better event in half.
    best = [rank([video(curve)], QUERY, 1.0, count, per_video=count)[0] for count in (1, 3)]
    assert best[0] == best[1] and (best[0].start, best[0].end) == (90, 94)


def test_one_video_does_not_fill_the_list():
    videos = [video(np.full(600, 0.1))] + [video(np.zeros(20))] * 9
    for top_k, share in ((3, 1), (10, 3)):
        found = rank(videos, QUERY, 1.0, top_k, per_video=fair_share(top_k, len(videos)))
        assert len(found) == top_k and sum(span.video == 0 for span in found) == share
    assert len(rank(videos[:1], QUERY, 1.0, 10, per_video=fair_share(10, 1))) == 10


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.floats(-0.3, 0.3), min_size=1, max_size=90), min_size=1, max_size=3),
    st.sampled_from([0.1, 1.0, 7.5]),
    st.sampled_from([0.5, 8.0, 300.0]),
)
def test_spans_are_in_order_inside_their_videos_and_apart(curves, rate, length):
    videos = [video(np.array(curve), rate, short_by=0.4) for curve in curves]
    found = rank(videos, QUERY, rate, 20, per_video=4, length=length)
    assert {span.video for span in found} == set(range(len(videos)))
    assert all(0 <= span.start < span.end <= videos[span.video].duration and 0 < span.score < 1 for span in found)
    for a, b in itertools.combinations(found, 2):
        assert a.score >= b.score and (a.video != b.video or a.end <= b.start or b.end <= a.start)
