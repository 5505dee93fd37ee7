"""Where moments lie: blind baselines, a measure of bias, and weights that favour rare positions."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from caem_jax import metrics
from caem_jax.readers.annotations import Query
from caem_jax.spans import span_iou

WINDOW_GRID = 20
DENSITY_BINS = 20
DENSITY_FLOOR = 0.25


def fractions(queries: Sequence[Query]) -> Float[np.ndarray, "moments 2"]:
    """Each query's first window, as fractions of its video."""
    return np.array([query.windows[0] for query in queries]) / np.array([[query.duration] for query in queries])


def every_moment(queries: Sequence[Query]) -> tuple[Float[np.ndarray, "moments 2"], Int[np.ndarray, " moments"]]:
    """All true moments as fractions of their videos, and the index of each one's query."""
    moments = np.array([np.divide(window, query.duration) for query in queries for window in query.windows])
    return moments, np.repeat(np.arange(len(queries)), [len(query.windows) for query in queries])


def best_fixed_window(
    moments: Float[np.ndarray, "moments 2"], owner: Int[np.ndarray, " moments"]
) -> tuple[tuple[float, float], float]:
    """The window on a grid of 0.05 with the best R@1 at IoU 0.5, and that score. Any moment of a query is a hit."""
    windows = np.column_stack(np.triu_indices(WINDOW_GRID + 1, k=1)) / WINDOW_GRID
    hits = (np.bincount(owner, span_iou(moments, window) > 0.5 + metrics.TIE) for window in windows)
    recall = [100 * np.mean(by_query > 0) for by_query in hits]
    start, end = windows[np.argmax(recall)].tolist()
    return (start, end), float(max(recall))


def _cells(moments: Float[np.ndarray, "*shape 2"]) -> tuple[np.ndarray, np.ndarray]:
    cell = np.clip((moments * DENSITY_BINS).astype(int), 0, DENSITY_BINS - 1)
    return cell[..., 0], cell[..., 1]


def _counts(moments: Float[np.ndarray, "moments 2"]) -> Float[np.ndarray, "bins bins"]:
    counts = np.zeros((DENSITY_BINS, DENSITY_BINS))
    np.add.at(counts, _cells(moments), 1)
    return counts


def _smoothed(counts: Float[np.ndarray, "bins bins"]) -> Float[np.ndarray, "bins bins"]:
    kernel = np.exp(-0.5 * np.subtract.outer(*[np.arange(DENSITY_BINS)] * 2) ** 2)  # one bin wide
    return kernel @ counts @ kernel / counts.sum()


def position_density(moments: Float[np.ndarray, "moments 2"]) -> Float[np.ndarray, "bins bins"]:
    """A smoothed histogram over start and end, where an even spread is 1."""
    even = np.triu(np.ones((DENSITY_BINS, DENSITY_BINS)), 1) + np.eye(DENSITY_BINS) / 2
    return _smoothed(_counts(moments)) / _smoothed(even)


def overlap(first: Float[np.ndarray, "moments 2"], second: Float[np.ndarray, "others 2"]) -> float:
    """The share of their smoothed histograms that two sets of moments have in common: 1 if alike, 0 if far apart."""
    a, b = (_smoothed(_counts(moments)) for moments in (first, second))
    return float(np.minimum(a / a.sum(), b / b.sum()).sum())


def density_at(
    moments: Float[np.ndarray, "*shape 2"], density: Float[np.ndarray, "bins bins"]
) -> Float[np.ndarray, "*shape"]:
    return density[_cells(moments)]


def rarity(
    moments: Float[np.ndarray, "*shape 2"], density: Float[np.ndarray, "bins bins"]
) -> Float[np.ndarray, "*shape"]:
    """The weight that makes moments count as if spread evenly, capped so that no few take it all."""
    return 1 / np.maximum(density_at(moments, density), DENSITY_FLOOR)
