"""Pools feature rows into tokens on the host, through running sums, so the cost does not grow with a video's length."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from caem_jax.batch import Sampling
from caem_jax.data.sums import Sums
from caem_jax.inputs import tca
from caem_jax.inputs.segments import Cuts, cut, segments_of
from caem_jax.inputs.tca import WHOLE_VIDEO, Piece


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
    keys = np.ravel_multi_index((example, video, token, low), shape) + np.stack(
        [0 * low, 0 * low + 1, high - low, high - low + 1]
    )
    keys, which = np.unique(keys.ravel(), return_inverse=True)
    # Neighbouring bins cancel here, before any row is read.
    weights = np.bincount(which, np.concatenate([-first, first - between, between - last, last]))
    read = np.abs(weights) > tca.NEGLIGIBLE
    return np.stack(np.unravel_index(keys[read], shape)), weights[read]


def pool_cuts(
    cuts: Cuts, sampling: Sampling, sums_of: Callable[[int], Sums]
) -> Iterator[tuple[int, Float[np.ndarray, "t d"]]]:
    """Yields an example's number with what one video adds to its tokens. Sums cancel, so this works in float64."""
    (example, video, token, row), weights = _terms(cuts, sampling)
    begins = (np.diff(example, prepend=-1) != 0) | (np.diff(video, prepend=-1) != 0)
    for low, high in itertools.pairwise([*np.flatnonzero(begins).tolist(), len(row)]):
        sums = sums_of(video[low])
        is_read = np.zeros(len(sums), bool)
        is_read[row[low:high]] = True
        read = sums[is_read].astype(np.float64)
        column = (np.cumsum(is_read) - 1)[row[low:high]]
        firsts = np.searchsorted(token[low:high], np.arange(sampling.tokens + 1))
        yield (
            example[low],
            scipy.sparse.csr_array((weights[low:high], column, firsts), (sampling.tokens, len(read))) @ read,
        )


def pool(
    sums: Sums,
    sampling: Sampling,
    pieces: Sequence[Piece] = WHOLE_VIDEO,
    stretch: float = 1.0,
    borrowed: Sums | None = None,
) -> tuple[Float[np.ndarray, "t d"], int]:
    """The tokens of a video, or of an edit of it, and how many are not padding."""
    videos = (sums, np.zeros_like(sums[:2]) if borrowed is None else borrowed)
    edit = tca.repeated(pieces, np.zeros((1, 2)), stretch)
    cuts = cut(edit, sampling, np.array([[0, 1]]), np.array([[len(video) - 1 for video in videos]]))
    tokens = np.zeros((sampling.tokens, sums.shape[1]), np.float32)
    for _, added in pool_cuts(cuts, sampling, videos.__getitem__):
        tokens += added
    return tokens, int(cuts.length[0])
