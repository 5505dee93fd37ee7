import numpy as np
import pytest
from helpers import random_rows

from caem_jax.errors import CaemError
from caem_jax.evaluation.shifts import shift_queries, shift_rows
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
