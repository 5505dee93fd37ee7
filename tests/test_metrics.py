import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caem_jax import metrics
from caem_jax.data import positions
from caem_jax.evaluation.evaluator import validation_scores
from caem_jax.paper.nms import suppress
from caem_jax.readers.annotations import Query
from caem_jax.spans import span_iou


def scores(predictions, truths, duration=100.0, **conventions):
    per_query = metrics.score_queries(
        np.array(predictions, float), truths, np.full(len(truths), duration), metrics.Rules(**conventions)
    )
    return metrics.summarise(per_query)


def test_arithmetic():
    result = scores([[[12, 34]]], [[(10, 30)]])
    assert result["mIoU"] == pytest.approx(75)
    assert result["dR@1,IoU=0.7"] == pytest.approx(94.08)


def test_discount_comes_from_a_span_that_hit():
    result = scores([[[10, 29], [13, 17]]], [[(10, 20)]])
    assert result["dR@5,IoU=0.5"] == pytest.approx(91.0)
    assert result["dR@5,IoU=0.3"] == pytest.approx(94.09)


def test_a_tie_hits_only_when_inclusive():
    tie = ([[[0.1, 0.4]]], [[(0.1, 0.7)]])  # 0.5000000000000001 in floating point
    assert scores(*tie)["R@1,IoU=0.5"] == 0
    assert scores(*tie, inclusive=True)["R@1,IoU=0.5"] == 100


def test_predictions_are_clipped_unless_asked_not_to():
    assert scores([[[80, 120]]], [[(80, 100)]])["mIoU"] == pytest.approx(100)
    assert scores([[[80, 120]]], [[(80, 100)]], clip=False)["mIoU"] == pytest.approx(50)


def test_a_hit_on_any_window_counts():
    assert scores([[[50, 60]], [[50, 60]]], [[(0, 10), (50, 60)], [(0, 10)]])["R@1,IoU=0.7"] == 50


def test_rank_six_does_not_count():
    assert scores([[[0, 1]] * 5 + [[50, 60]]], [[(50, 60)]])["R@5,IoU=0.3"] == 0


def test_discount_ratio():
    assert metrics.discount_ratio(40, 30) == 0.25
    assert metrics.discount_ratio(0, 30) is None


def test_interval_resamples_whole_videos():
    hits = {"mIoU": np.repeat([0.0, 100.0], 200)}
    assert metrics.bootstrap([hits], ["a"] * 200 + ["b"] * 200).intervals["mIoU"] == [0, 100]
    # 50 ± 1.96 × 50 / √400
    assert metrics.bootstrap([hits], list(map(str, range(400)))).intervals["mIoU"] == pytest.approx(
        [45.1, 54.9], abs=0.6
    )


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=12))
def test_nms_equals_a_plain_loop(pairs):
    spans, kept = np.array(pairs, float), []
    for span in spans:
        if span[1] > span[0] and all(span_iou(span, other) <= 0.5 for other in kept):
            kept.append(span)
    top = suppress(spans[None], -np.arange(len(spans), dtype=float)[None], 0.5, 5)[0]
    np.testing.assert_array_equal(top[~np.isnan(top[:, 0]), :2], np.reshape(kept[:5], (-1, 2)))


def test_best_fixed_window_and_rarity():
    moments = np.array([[0.0, 0.3]] * 9 + [[0.6, 0.9]])
    window, recall = positions.best_fixed_window(moments, np.arange(10))
    assert recall == 90 and span_iou(np.array(window), moments[0]) > 0.5
    weights = positions.rarity(moments, positions.position_density(moments))
    assert weights[-1] > 5 * weights[0]


def test_balanced_recall_counts_a_rare_position_more():
    queries = [Query(0, "v", "common", 100, ((0, 30),)), Query(1, "v", "rare", 100, ((60, 90),))]
    density = np.zeros((20, 20))
    density[0, 6] = 2  # weights 1/2 and, at the cap, 4
    scored = validation_scores(np.array([[[60.0, 90, 1]]] * 2), queries, density, metrics.USUAL)
    assert scored["R@1,IoU=0.5"] == 50 and scored["balanced_recall"] == pytest.approx(100 * 4 / 4.5)


def test_average_precision_by_hand():
    # By score: a hit, a repeat of it, a miss, and a span with IoU 0.5 on the other window. Precision is 1, then 2/4.
    spans = np.array([[[20, 25, 0.1], [0, 10, 0.9], [0, 10, 0.8], [50, 60, 0.7], [np.nan] * 3]])
    assert metrics.average_precision(spans, [[(0, 10), (20, 30)]]).tolist() == [[75] + [50] * 9]


def test_average_precision_takes_the_first_ten_and_is_monotone():
    miss = [90, 99, 1.0]
    late = np.array([[miss] * 10 + [[0, 10, 2]], [miss, [0, 10, 0.5], [20, 30, 0.4]] + [[np.nan] * 3] * 8])
    precision = metrics.average_precision(late, [[(0, 10)], [(0, 10), (20, 30)]])
    assert precision[:, 0] == pytest.approx([0, 200 / 3])
