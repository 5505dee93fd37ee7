"""Carries a query's further moments and its saliency through the pieces of an edit. Times are fractions.

An augmentation places one moment. Everything else that is known about the footage follows from the edit's pieces.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from caem_jax.metrics import CLIP_SECONDS
from caem_jax.paper.tca import NEGLIGIBLE, Edits
from caem_jax.readers.annotations import Query

LEAST_PART = 0.25  # of a moment. What a cut leaves of it is no moment if it is less.
TOP_RATING = 4
_TOUCHING = 1e-9


def _own_pieces(edits: Edits) -> Float[np.ndarray, "4 batch 1 pieces"]:
    """Each piece's start and end in the footage, its place in the edit, and its scale, which is 0 if it is borrowed."""
    start, end, share = np.moveaxis(edits.pieces, 2, 0)
    scale = np.where(edits.borrowed, 0, share / np.maximum(end - start, NEGLIGIBLE))
    return np.stack([start, end, np.cumsum(share, axis=1) - share, scale])[:, :, None]


def moved_moments(
    edits: Edits, moments: Float[np.ndarray, "batch moments 2"], most: int
) -> Float[np.ndarray, "batch most 2"]:
    """Where the moments' footage lies in each edit, longest first, and (0, 0) beyond. A cut may part one in two."""
    start, end, place, scale = _own_pieces(edits)
    low, high = (np.clip(moments[..., side, None], start, end) for side in (0, 1))
    first = place + (low - start) * scale
    last = place + (high - start) * scale
    footage = np.where(last > first, high - low, 0)
    for later in range(1, footage.shape[2]):
        for earlier in range(later):
            touches = np.abs(first[..., later] - last[..., earlier]) < _TOUCHING
            joins = touches & (footage[..., earlier] > 0) & (footage[..., later] > 0)
            first[joins, later] = first[joins, earlier]
            footage[joins, later] += footage[joins, earlier]
            footage[joins, earlier] = 0
    counts = footage > LEAST_PART * np.diff(moments, axis=2)
    parts = np.where(counts[..., None], np.stack([first, last], axis=-1), 0).reshape(len(moments), -1, 2)
    longest = np.argsort(parts[..., 0] - parts[..., 1], axis=1, kind="stable")[:, :most]
    return np.take_along_axis(parts, longest[..., None], axis=1).clip(0, 1)


class SaliencyLabels:
    """Each query's level from 0 to 1, which is constant within a clip. An unrated query's is 0 throughout."""

    def __init__(self, queries: Sequence[Query]) -> None:
        times = []
        areas = []
        for row, query in enumerate(queries):
            levels = query.clip_ratings().mean(axis=1) / TOP_RATING if query.saliency else np.zeros(0)
            edges = np.minimum(np.arange(len(levels) + 1) * CLIP_SECONDS / query.duration, 1)
            area = np.r_[0, np.cumsum(np.diff(edges) * levels)]
            # All queries lie on one axis, each from twice its number on, so that one call reads a whole batch.
            times.append(2 * row + np.r_[edges, 1.5])
            areas.append(np.r_[area, area[-1]])
        self._times = np.concatenate(times)
        self._areas = np.concatenate(areas)

    def moved(self, edits: Edits, rows: Int[np.ndarray, " batch"], parts: int) -> Float[np.ndarray, "batch parts"]:
        """The mean level in equal parts of each edit of the queries `rows`. Borrowed footage has level 0."""
        start, end, place, scale = _own_pieces(edits)
        edges = np.linspace(0, 1, parts + 1)[None, :, None]
        shown = np.clip(start + (edges - place) / np.maximum(scale, NEGLIGIBLE), start, end).clip(0, 1)
        areas = np.interp(2 * rows[:, None, None] + shown, self._times, self._areas)
        return parts * np.sum(np.diff(areas, axis=1) * scale, axis=2)
