"""Pools feature rows into tokens on the host, through running sums, so the cost does not grow with a video's length."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import Sampling
from caem_jax.data.sums import Sums
from caem_jax.inputs import tca
from caem_jax.inputs.segments import Cuts, cut, segments_of
from caem_jax.inputs.tca import WHOLE_VIDEO, Piece

_BAND = 17  # Tokens for each product. More would multiply mostly zeros.


def _terms(cuts: Cuts, sampling: Sampling) -> tuple[Int[np.ndarray, "4 n"], Float[np.ndarray, " n"]]:
    """Tokens as weighted running sums: the example, video, token and row of each term in that order, and its weight."""
    segments, pieces = segments_of(cuts, sampling), cuts.video.shape[1]
    bins = segments.token_bins[..., None]
    candidates = (bins + np.arange(pieces)).reshape(len(bins), -1)
    found = np.take_along_axis(segments.bin, candidates, axis=1).reshape(*bins.shape[:3], pieces) == bins
    example, place = np.nonzero(found.reshape(len(bins), -1))
    segment, token = candidates[example, place], place // (bins.shape[2] * pieces)

    first, between, last = segments.weights[:, example, segment] / bins.shape[2]
    low, high = segments.first_row[example, segment], segments.last_row[example, segment]
    video = segments.video[example, segment]
    shape = (len(bins), video.max() + 1, sampling.tokens, high.max() + 2)
    rows = np.stack([low, low + 1, high, high + 1])
    keys = np.ravel_multi_index((example, video, token, 0), shape) + rows
    keys, which = np.unique(keys.ravel(), return_inverse=True)
    # Neighbouring bins cancel here, before any row is read.
    weights = np.bincount(which, np.concatenate([-first, first - between, between - last, last]))
    read = np.abs(weights) > tca.NEGLIGIBLE
    return np.stack(np.unravel_index(keys[read], shape)), weights[read]


def pool_cuts(
    cuts: Cuts, sampling: Sampling, sums_of: Callable[[int], Sums], tokens: Sequence[Float[np.ndarray, "t d"]]
) -> None:
    """Fills each example's `tokens`, by one small product for each video and each band of tokens that reads it."""
    (example, video, token, row), weights = _terms(cuts, sampling)
    band, token = np.divmod(token, _BAND)
    begins = np.diff([example, video, band], prepend=-1).any(axis=0)
    product, height = np.cumsum(begins) - 1, row.max() + 1
    read, column = np.unique(product * height + row, return_inverse=True)
    bounds = np.searchsorted(read, np.arange(product[-1] + 2) * height)
    dense = np.zeros((len(bounds) - 1, min(sampling.tokens, _BAND), np.diff(bounds).max()))
    dense[product, token, column - bounds[product]] = weights
    # Running sums are large and close. Their differences are exact, where weighted sums of them would cancel.
    of_differences, read = -np.cumsum(dense, axis=2).astype(np.float32), read % height

    unfilled = set(itertools.product(range(len(tokens)), range(0, sampling.tokens, _BAND)))
    places = np.stack([example[begins], video[begins], band[begins] * _BAND, bounds[:-1], bounds[1:]], axis=1)
    for shares, (slot, source, first, low, high) in zip(of_differences, places.tolist(), strict=True):
        sums, target = sums_of(source)[read[low:high]], tokens[slot][first : first + _BAND]
        factors = shares[: len(target), : len(sums) - 1], sums[1:] - sums[:-1]
        if (slot, first) in unfilled:
            unfilled.remove((slot, first))
            np.matmul(*factors, out=target)
        else:
            target += np.matmul(*factors)
    for slot, first in unfilled:
        tokens[slot][first : first + _BAND] = 0


def pool(
    sums: Sums,
    sampling: Sampling,
    pieces: Sequence[Piece] = WHOLE_VIDEO,
    stretch: float = 1.0,
    borrowed: Float[np.ndarray, "other d"] | None = None,
) -> tuple[Float[np.ndarray, "t d"], int]:
    """The tokens of a video, or of an edit of it, and how many are not padding."""
    videos = (sums, np.zeros_like(sums[:2]) if borrowed is None else borrowed)
    edit = tca.repeated(pieces, np.zeros((1, 2)), stretch)
    cuts = cut(edit, sampling, np.array([[0, 1]]), np.array([[len(video) - 1 for video in videos]]))
    tokens = np.empty((sampling.tokens, sums.shape[1]), np.float32)
    pool_cuts(cuts, sampling, videos.__getitem__, [tokens])
    return tokens, int(cuts.length[0])
