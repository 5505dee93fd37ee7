from math import e, log
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mixed_batches

from caem_jax.backbones import event_map
from caem_jax.backbones.build import Objective, build_model
from caem_jax.backbones.event_map import pooling_matrix
from caem_jax.backbones.losses import choice_loss
from caem_jax.paper import losses
from caem_jax.paper.caf import fuse
from caem_jax.paper.event_map import best_cell, fill_map, instant_pairs
from caem_jax.paper.heads import MapOutputs, Proposals
from caem_jax.spans import span_iou

array = jnp.array


def test_score_loss_skips_reversed_spans_and_zeroes_low_iou():
    moved = array([[[0.0, 4], [0, 3], [0, 1], [3, 2]]])  # IoU 1, 0.75, 0.25, reversed
    expected = log(2) * (0.5**2 + 0.25**2 + 0.5**2) / 3
    assert losses.score_loss(jnp.zeros((1, 4)), moved, span_iou(moved, array([[[0.0, 4]]])))[0] == pytest.approx(
        expected
    )


def test_score_loss_does_not_move_spans():
    gradient = jax.grad(
        lambda moved: losses.score_loss(jnp.ones((1, 1)), moved, span_iou(moved, array([[[0.0, 4]]])))[0]
    )
    assert not gradient(array([[[0.5, 3.5]]])).any()


def test_choice_loss_shares_the_target_by_iou():
    logits, iou = jnp.log(array([[0.5, 0.25, 0.25]])), array([[0.8, 0.4, 0.0]])  # shares of 64, 1 and 0 in 65
    assert choice_loss(logits, iou)[0] == pytest.approx((64 * log(2) + log(4)) / 65)


def test_a_pooled_cell_weighs_its_ends_by_half():
    starts, ends, means = pooling_matrix(np.array([[0, 1], [1, 4]]), 5).swapaxes(1, 2)
    assert starts.argmax(axis=1).tolist() == [0, 1] and ends.argmax(axis=1).tolist() == [1, 4]
    np.testing.assert_allclose(means, [[1 / 2, 1 / 2, 0, 0, 0], [0, 1 / 6, 1 / 3, 1 / 3, 1 / 6]], atol=1e-7)


def test_offset_losses():
    moved, moment = array([[[1.0, 6], [2, 4], [9, 9]]]), array([[2.0, 4]])
    assert losses.offset_loss(moved, moment[:, None], array([[True, True, False]]))[0] == pytest.approx(0.75)
    assert losses.printed_offset_loss(moved, moment[:, None])[0] == pytest.approx((3 + 0 + 12) / 3)


def test_printed_score_loss():
    expected = -(0.5 * log(0.75) + 0.5 * log(0.25))
    assert losses.printed_score_loss(array([[log(3)]]), array([[0.5]]))[0] == pytest.approx(expected, rel=1e-5)


def test_boundary_targets_and_loss():
    targets = losses.boundary_targets(array([[2.0, 10.0]]), 12)  # σ = 2
    np.testing.assert_allclose(targets[0, 0, :8], [1, 1, 1, 1, 1, e**-1.125, e**-2, 0], atol=1e-6)
    short = losses.boundary_targets(array([[3.3, 3.31]]), 6)
    assert short[0].tolist() == [[0, 0, 0, 1, 0, 0]] * 3
    assert losses.boundary_loss(jnp.zeros((1, 3, 6)), short)[0] == pytest.approx(6 * log(2) / 4)


def test_word_loss_is_per_query_with_a_masked_word():
    assert losses.word_loss(jnp.zeros((3, 2, 4)), array([[1, 2], [3, -1], [-1, -1]])) == pytest.approx(3 * log(4) / 2)


def test_contrast_negatives_are_far_cells_and_other_videos():
    query = event = array([[1.0, 0], [1, 0], [0, 1]])
    own, iou = array([[1.0, 0.9, -1]] * 3), array([[0.9, 0.3, 0.05]] * 3)
    outputs = MapOutputs(None, None, None, own, event, query, None)
    loss = losses.contrast_loss(outputs, best_cell(iou), iou, array([0, 0, 1]), temperature=0.5)
    assert loss[0] == pytest.approx(log(e**2 + e**-2 + e**0) - 2, rel=1e-5)
    assert loss[2] == pytest.approx(log(e**2 + e**-2 + 2 * e**0) - 2, rel=1e-5)


def test_the_same_event_is_no_negative_for_consistency():
    events = array([[2.0, 0], [2, 0], [0, 3]])
    loss = losses.consistency_loss(events, events, array([7, 7, 8]), temperature=1)
    np.testing.assert_allclose(loss, [log(e + 1) - 1, log(e + 1) - 1, log(e + 2) - 1], rtol=1e-5)


def test_the_objective_sums_branches_and_drops_weight_zero():
    settings, sizes, batches = mixed_batches("", {"loss.word": 0, "loss.score": 3})
    terms = {"score": array([1.0, 2]), "word": array([jnp.nan, 1])}
    model = build_model(settings.model, sizes)
    with mock.patch.object(type(model), "apply", return_value=terms):
        total, used = Objective(settings.model, model)({}, batches.batch(0), jax.random.key(0))
    assert total == 9 and list(used) == ["score"]


def test_fusion():
    branches = Proposals(np.array([[[0.0, 0.8]], [[0.16, 0.8]]]), np.array([[0.2], [1.0]]))
    spans, scores = fuse(branches, 0.6)
    np.testing.assert_allclose([*spans[0], scores[0]], [0.06, 0.8, 0.5])
    assert fuse(branches, 0.6, "factual").spans.tolist() == [[0, 0.8]]


def test_candidate_counts():
    assert len(instant_pairs(32)) == 428
    assert [len(event_map.sparse_clip_pairs(clips)) for clips in (16, 64)] == [136, 1104]


def test_map_and_its_gradient_equal_a_plain_loop():
    cells, random = instant_pairs(32), np.random.default_rng(0)
    parts, upstream = random.standard_normal((3, 33, 2, 4), np.float32), random.standard_normal((428, 2, 4), np.float32)
    expected, gradient = np.zeros_like(upstream), np.zeros_like(parts)
    for cell, (i, j) in enumerate(cells):
        for part, token in enumerate((i, j, (i + j) // 2)):
            expected[cell] += parts[part, token]
            gradient[part, token] += upstream[cell]
    in_training, backward = jax.vjp(lambda x: fill_map(x, cells), parts)
    np.testing.assert_allclose(jax.jit(lambda x: fill_map(x, cells))(parts), expected, atol=1e-5)
    np.testing.assert_allclose(in_training, expected, atol=1e-5)
    np.testing.assert_allclose(backward(upstream)[0], gradient, atol=1e-4)
