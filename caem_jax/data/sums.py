"""Running sums of feature rows, from which any stretch of a video is pooled by reading its two ends."""

import numpy as np
from jaxtyping import Float

from caem_jax.readers.features import unit_rows

Sums = Float[np.ndarray, "sums d"]


def running_sums(rows: Float[np.ndarray, "n d"], center: bool) -> Sums:
    """Row k is the sum of the first k unit-length rows."""
    exact = rows.astype(np.float64)
    if center:
        exact -= exact.mean(axis=0)
    sums = np.zeros((len(rows) + 1, rows.shape[1]), np.float32)
    sums[1:] = np.cumsum(unit_rows(exact), axis=0)
    return sums
