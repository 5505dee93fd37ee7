"""Pools feature rows into tokens through running sums, so the cost does not grow with a video's length."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from caem_jax.batch import Sampling
from caem_jax.data.features import unit_rows
from caem_jax.data.tca import WHOLE_VIDEO, Piece

RELEASE_BINS_PER_TOKEN = 8

Sums = Float[np.ndarray, "n+1 d"]


def running_sums(rows: Float[np.ndarray, "n d"], center: bool) -> Sums:
    """Row k is the sum of the first k unit-length rows."""
    exact = rows.astype(np.float64)
    if center:
        exact -= exact.mean(axis=0)
    sums = np.zeros((len(rows) + 1, rows.shape[1]), np.float32)
    sums[1:] = np.cumsum(unit_rows(exact), axis=0)
    return sums


class _Bins(NamedTuple):
    """Stretches of a video, in token order. A token is the weighted sum of its bins' integrals."""

    edges: Float[np.ndarray, "i 2"]
    weight: Float[np.ndarray, " i"]
    token: Int[np.ndarray, " i"]


@functools.lru_cache(maxsize=1024)
def _bins(kind: str, tokens: int, rows: int) -> _Bins:
    token, share = np.arange(tokens), 1.0
    if kind == "instants":
        edges = np.clip((token[:, None] + np.array([-0.5, 0.5])) / (tokens - 1), 0, 1)
    elif kind == "release":
        count = RELEASE_BINS_PER_TOKEN * (tokens - 1)
        cuts = np.minimum(np.round(np.arange(count + 1) * rows / count), rows - 1)
        edges = np.column_stack([cuts[:-1], np.maximum(cuts[1:], cuts[:-1] + 1)]) / rows
        token = (np.arange(count) + RELEASE_BINS_PER_TOKEN // 2) // RELEASE_BINS_PER_TOKEN
        share = 1 / RELEASE_BINS_PER_TOKEN
    else:
        edges = (token[:, None] + np.array([0, 1])) / tokens
    return _Bins(edges, share / (edges[:, 1] - edges[:, 0]), token)


def token_count(sampling: Sampling, rows: int) -> int:
    """How many of the tokens are not padding."""
    return min(rows, sampling.tokens) if sampling.kind == "padded" else sampling.tokens


def _integrate(sums: Sums, bins: _Bins, tokens: int, pieces: np.ndarray) -> Float[np.ndarray, "t d"]:
    """What one video adds to each token. A row of `pieces` is (start, end, share, place in the edit)."""
    rows = len(sums) - 1
    start, end, share, place = pieces.T
    inside = np.clip((bins.edges[:, None] - place[:, None]) / share[:, None], 0, 1)
    bin_, piece = np.nonzero(inside[..., 1] > inside[..., 0])
    at = rows * (start[piece, None] + inside[bin_, piece] * (end - start)[piece, None])
    # The integral up to a point is a blend of the two running sums around it.
    below = np.clip(at.astype(np.int32), 0, rows - 1)
    past = at - below
    scale = (bins.weight[bin_] * (share / (end - start))[piece] / rows)[:, None] * (-1, 1)
    cell = bins.token[bin_, None] * (rows + 1) + below
    cells, which = np.unique(np.concatenate([cell, cell + 1], axis=None), return_inverse=True)
    # Neighbouring bins cancel here, in float64, before any row is read.
    weights = np.bincount(which, np.concatenate([scale * (1 - past), scale * past], axis=None))
    read = np.abs(weights) > 1e-12
    token, row = np.divmod(cells[read], rows + 1)
    firsts = np.searchsorted(token, np.arange(tokens + 1))
    return scipy.sparse.csr_array((weights[read].astype(np.float32), row, firsts), (tokens, rows + 1)) @ sums


def pool(
    sums: Sums,
    sampling: Sampling,
    pieces: Sequence[Piece] = WHOLE_VIDEO,
    stretch: float = 1.0,
    borrowed: Sums | None = None,
) -> tuple[Float[np.ndarray, "t d"], int]:
    """The tokens of a video, or of an edit of it, and how many are not padding."""
    rows = round((len(sums) - 1) * stretch)
    count = token_count(sampling, rows)
    bins = _bins(sampling.kind, count, rows if sampling.kind == "release" else 0)
    table = np.array(pieces, np.float64)
    is_borrowed = table[:, 3] > 0
    table[:, 3] = np.cumsum(table[:, 2]) - table[:, 2]
    tokens = _integrate(sums, bins, sampling.tokens, table[~is_borrowed])
    if borrowed is not None and is_borrowed.any():
        tokens += _integrate(borrowed, bins, sampling.tokens, table[is_borrowed])
    return tokens, count
