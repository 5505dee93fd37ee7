from typing import NamedTuple

import numpy as np
import pytest
from helpers import random_rows
from hypothesis import given
from hypothesis import strategies as st

from caem_jax.batch import Sampling
from caem_jax.data.augmentations import RULES, counterfactuals
from caem_jax.data.pooling import pool, running_sums
from caem_jax.paper import tca

ROWS = running_sums(np.eye(10), center=False)  # Each row is its own channel.
amounts = st.floats(0, 0.999)
short_moments = st.tuples(st.floats(0, 0.5), st.floats(0.001, 0.49)).map(lambda pair: (pair[0], pair[0] + pair[1]))


class Edit(NamedTuple):
    pieces: list
    moment: tuple
    stretch: float


def counterfactual(rule, moment, amount, other_event):
    """One example's edit, or None where the rule leaves it as it is."""
    other = np.array([other_event or (np.nan, np.nan)], float)
    edits, applies = counterfactuals(RULES[rule](), np.array([moment], float), np.array([[amount]], float), other)
    pieces = list(map(tca.Piece, *edits.pieces[0].T.tolist(), edits.borrowed[0].tolist()))
    return Edit(pieces, tuple(edits.moment[0].tolist()), float(edits.stretch[0])) if applies[0] else None


def test_a_delay_swaps_the_event_with_what_it_passes():
    edit = counterfactual("paper", (0.1, 0.3), amount=3 / 7, other_event=None)
    tokens, _ = pool(ROWS, Sampling("clips", 10), edit.pieces)
    np.testing.assert_allclose(tokens, np.eye(10)[[0, 3, 4, 5, 1, 2, 6, 7, 8, 9]], atol=1e-5)
    assert edit.moment == pytest.approx((0.4, 0.6))


def test_a_long_event_gets_another_videos_event_in_front():
    edit = counterfactual("paper", (0.2, 0.8), amount=0.4 / 1.8, other_event=(0.5, 0.7))
    tokens, _ = pool(ROWS, Sampling("clips", 14), edit.pieces, edit.stretch, borrowed=-ROWS)
    np.testing.assert_allclose(tokens, np.concatenate([-np.eye(10)[[5, 5, 6, 6]], np.eye(10)]), atol=1e-5)
    assert edit.moment == pytest.approx((0.6 / 1.4, 1.2 / 1.4))


@given(short_moments, amounts, st.sampled_from(["paper", "anywhere"]))
def test_a_shift_loses_no_row(moment, amount, rule):
    edit = counterfactual(rule, moment, amount, None)
    np.testing.assert_allclose(pool(ROWS, Sampling("clips", 7), edit.pieces)[0].mean(axis=0), 0.1, atol=1e-5)
    assert -1e-9 <= edit.moment[0] < edit.moment[1] <= 1 + 1e-9
    assert rule == "anywhere" or edit.moment[0] >= moment[0]


@given(st.integers(0, 19), st.integers(1, 20), amounts)
def test_the_events_rows_and_its_label_move_together(first, length, amount):
    last, rows = min(first + length, 20), np.tile([0.0, 1], (20, 1))
    rows[first:last] = [1, 0]
    edit = counterfactual("paper", (first / 20, last / 20), amount, (0.2, 0.4))
    other = running_sums(np.tile([0.0, 1], (5, 1)), False)
    tokens, _ = pool(running_sums(rows, False), Sampling("clips", 50), edit.pieces, edit.stretch, other)
    covered = np.diff(np.clip(np.arange(51) / 50, *edit.moment)) * 50
    np.testing.assert_allclose(tokens[:, 0], covered, atol=1e-4)


def test_the_releases_rule_is_narrower():
    assert counterfactual("release", (0.1, 0.5), 0.0, None).moment == pytest.approx((0.2, 0.6))
    assert counterfactual("release", (0.1, 0.5), 1.0, None).moment == pytest.approx((0.55, 0.95))
    assert counterfactual("release", (0.12, 0.3), 0.5, None) is None
    assert counterfactual("release", (0.0, 0.6), 0.5, (0, 1)) is None


def test_tokens_stand_for_instants():
    tokens, _ = pool(running_sums(np.eye(4), False), Sampling("instants", 3))
    np.testing.assert_allclose(tokens, [[1, 0, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 1]], atol=1e-6)


@pytest.mark.parametrize("kind", ["instants", "release", "clips", "padded"])
def test_signal_in_the_last_ten_of_a_thousand_rows_reaches_the_model(kind):
    rows = np.zeros((1000, 2))
    rows[-10:, 0] = 1
    tokens, _ = pool(running_sums(rows, False), Sampling(kind, 33))
    assert tokens[-1, 0] > 0.2 and np.abs(tokens[:-1]).max() < 1e-12


def test_short_videos_are_padded_and_centring_removes_the_mean():
    rows = random_rows(3, 4)
    tokens, count = pool(running_sums(rows + 100, center=True), Sampling("padded", 5))
    centred = rows - rows.mean(axis=0)
    assert count == 3 and not tokens[3:].any()
    np.testing.assert_allclose(tokens[:3], centred / np.linalg.norm(centred, axis=1, keepdims=True), atol=1e-4)
