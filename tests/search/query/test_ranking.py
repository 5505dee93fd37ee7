import itertools
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caem_jax.encoders.queries import EncodedQuery
from caem_jax.inference.moments import LengthHint, MatchScale
from caem_jax.search.index.summaries import summarise
from caem_jax.search.query.ranking import ScoredSpan, SummaryScan, shortlist, usual_scale
from caem_jax.search.query.reranking import combined

QUERY = np.array([1, 0], np.float32)
LEVEL = MatchScale(0.03, is_measured=True)


def video(curve, rate=1.0, short_by=0.0):
    """Unit rows whose similarity with QUERY is the curve."""
    rows = np.column_stack([curve, np.sqrt(1 - np.square(curve))]).astype(np.float32)
    return types.SimpleNamespace(rows=rows, summary=summarise(rows, rate), duration=(len(rows) - short_by) / rate)


def rank(videos, top_k, per_video=None, scale=LEVEL):
    return SummaryScan(videos, EncodedQuery(QUERY), 1.0, scale).best(top_k, per_video)


def with_events(seconds, starts, height=0.1):
    curve = np.random.default_rng(0).normal(0, 0.001, seconds)
    for start in starts:
        curve[start : start + 5] += height
    return video(curve)


@pytest.mark.parametrize(("start", "end"), [(0, 2), (1801, 1802), (1000, 1008), (2000, 2090), (3595, 3600)])
def test_a_clear_event_keeps_its_own_ends_in_a_long_video(start, end):
    curve = np.random.default_rng(0).normal(0, 0.002, 3600)
    curve[start:end] += 0.1
    (found,) = rank([video(np.zeros(30)), video(curve)], 1)
    assert found[:3] == (1, start, end) and found.score > 0.5


def test_a_video_that_matches_throughout_beats_a_weak_bump():
    weak_bump, all_good = video(np.repeat([0, 0.02, 0], 10)), video(np.full(30, 0.08))
    assert [span.video for span in rank([weak_bump, all_good], 2, per_video=1)] == [1, 0]


def test_the_best_span_is_the_same_in_a_shorter_list():
    curve = np.zeros(1200)
    curve[8:16], curve[990:994] = 0.1, 0.15  # The scan's chunks of four rows cut the better event in half.
    best = [rank([video(curve)], count, per_video=count)[0] for count in (1, 3)]
    assert best[0] == best[1] and (best[0].start, best[0].end) == (990, 994)


def test_one_video_fills_the_list_only_where_the_others_have_no_match():
    def own(others, top_k, **given):
        found = rank([with_events(600, range(50, 600, 100), 0.2), *[others] * 9], top_k, **given)
        assert len(found) == top_k
        return sum(span.video == 0 and span.score > 0.9 for span in found)

    matching, empty = with_events(20, [5], 0.05), with_events(20, [])
    assert (own(matching, 3), own(matching, 10), own(empty, 10, scale=MatchScale())) == (1, 3, 3)
    assert (own(empty, 3), own(empty, 10), own(empty, 10, per_video=2)) == (3, 6, 2)


def test_every_match_is_found_however_many_there_are():
    starts = list(range(10, 7_000, 97))
    videos = [with_events(7_100, starts), with_events(50, []), *[with_events(30, [9])] * 60]
    found = SummaryScan(videos, EncodedQuery(QUERY), 1.0, LEVEL).matches()
    expected = [(0, start, start + 5) for start in starts] + [(number, 9, 14) for number in range(2, 62)]
    assert sorted(span[:3] for span in found) == expected
    assert [span for span in rank(videos, 140) if span.score >= 0.5] == found


def test_without_a_level_scores_are_measured_from_the_librarys_mean():
    assert usual_scale([np.array([0.2, 0.5])] * 15, QUERY) == (pytest.approx(0.15), False)


def test_a_model_keeps_every_repeat():
    cars = [ScoredSpan(0, 4, 8, 0.9), ScoredSpan(0, 15, 19, 0.8), ScoredSpan(0, 25, 29, 0.7)]
    trained = [
        ScoredSpan(0, 3, 20, 0.6),
        ScoredSpan(1, 0, 5, 0.5),
        ScoredSpan(0, 5, 9, 0.4),
        ScoredSpan(0, 3, 5, 0.3),
        ScoredSpan(0, 14, 18, 0.2),
    ]
    found = combined(trained, [*cars, ScoredSpan(1, 2, 9, 0.3)], LEVEL)
    assert [span[:4] for span in found] == [(0, 5, 9, 0.7), (0, 14, 18, 0.6), (0, 25, 29, 0.5), (1, 0, 5, 0.25)]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.floats(-0.3, 0.3), min_size=1, max_size=90), min_size=1, max_size=3),
    st.sampled_from([0.1, 1.0, 7.5]),
    st.sampled_from([0.5, None, 300.0]),
)
def test_spans_are_in_order_inside_their_videos_and_apart(curves, rate, length):
    videos = [video(np.array(curve), rate, short_by=0.4) for curve in curves]
    found = SummaryScan(videos, EncodedQuery(QUERY), rate, LEVEL, LengthHint(length)).best(20, 4)
    assert {span.video for span in found} == set(range(len(videos)))
    assert all(0 <= span.start < span.end <= videos[span.video].duration and 0 < span.score < 1 for span in found)
    for a, b in itertools.combinations(found, 2):
        assert a.score >= b.score and (a.video != b.video or a.end <= b.start or b.end <= a.start)


def test_a_models_moment_keeps_the_unseen_words_of_the_candidate_that_it_meets():
    candidates = [ScoredSpan(0, 4, 8, 0.9), ScoredSpan(0, 20, 28, 0.48, ("elephant",))]
    found = combined([ScoredSpan(0, 19, 26, 0.9), ScoredSpan(0, 3, 8, 0.2)], candidates, LEVEL)
    assert found == [(0, 3, 8, 0.6, ()), (0, 19, 26, 0.45, ("elephant",))]


def test_a_moment_with_an_unseen_word_is_listed_before_another_videos_unrelated_one():
    spans = [ScoredSpan(0, 5, 9, 0.9), ScoredSpan(0, 14, 19, 0.48, ("white",)), ScoredSpan(1, 0, 8, 0.1)]
    assert shortlist(spans, 2, None, 2, LEVEL) == spans[:2]
