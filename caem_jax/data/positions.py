"""Where moments lie: blind baselines, a measure of bias, and weights that favour rare positions."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from caem_jax import metrics
from caem_jax.data.annotations import Query
from caem_jax.spans import span_iou

WINDOW_GRID = 20
DENSITY_BINS = 20
DENSITY_BANDWIDTH = 0.05
DENSITY_FLOOR = 0.25


def fractions(queries: Sequence[Query]) -> Float[np.ndarray, "n 2"]:
    """Each query's first window, as fractions of its video."""
    return np.array([query.windows[0] for query in queries]) / np.array(
        [[query.duration] for query in queries]
    )


def best_fixed_window(moments: Float[np.ndarray, "n 2"]) -> tuple[tuple[float, float], float]:
    """The window on a grid of 0.05 with the best R@1 at IoU 0.5, and that score."""
    windows = np.column_stack(np.triu_indices(WINDOW_GRID + 1, k=1)) / WINDOW_GRID
    recall = [100 * np.mean(span_iou(moments, window) > 0.5 + metrics.TIE) for window in windows]
    start, end = windows[np.argmax(recall)].tolist()
    return (start, end), float(max(recall))


def rarity(
    moments: Float[np.ndarray, "*n 2"], density: Float[np.ndarray, " bins"]
) -> Float[np.ndarray, "*n"]:
    """The weight that makes moments' midpoints count as if they were spread evenly."""
    return 1 / np.interp(moments.mean(axis=-1), _bin_centres(), density)


def midpoint_density(moments: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, " bins"]:
    """A smoothed histogram of midpoints with mean 1, floored so that no few queries take all the weight."""
    counts, _ = np.histogram(moments.mean(axis=1), DENSITY_BINS, (0, 1))
    kernel = np.exp(-0.5 * ((_bin_centres()[:, None] - _bin_centres()) / DENSITY_BANDWIDTH) ** 2)
    density = kernel @ counts / kernel.sum(axis=1)
    return np.maximum(density / density.mean(), DENSITY_FLOOR)


def _bin_centres() -> Float[np.ndarray, " bins"]:
    return (np.arange(DENSITY_BINS) + 0.5) / DENSITY_BINS
