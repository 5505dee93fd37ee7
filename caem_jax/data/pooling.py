"""Pools feature rows into tokens through running sums, so the cost does not grow with a video's length.

Time in the edited video is counted in whole *units*, and time in its footage in whole *ticks*. NumPy and JAX run the
same integer arithmetic on them, so the host and any device cut at the same places. In float32, a cut late in a long
video would be off by more than pooling may err.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import Sampling
from caem_jax.paper.tca import NEGLIGIBLE, WHOLE_VIDEO, Edits, Piece
from caem_jax.readers.features import unit_rows

RELEASE_BINS_PER_TOKEN = 8
_MOST_TICKS = 2**30


class Cuts(NamedTuple):
    """Edits in whole numbers. Each piece has its own size of tick, and counts them from the start of its `row`."""

    units: Int[Any, " batch"]  # the edited video's length
    length: Int[Any, " batch"]  # how many of its tokens are not padding
    video: Int[Any, "batch pieces"]
    row: Int[Any, "batch pieces"]
    ticks_per_row: Int[Any, "batch pieces"]
    ticks_per_unit: Int[Any, "batch pieces"]
    start: Int[Any, "batch pieces"]
    end: Int[Any, "batch pieces"]
    first_unit: Int[Any, "batch pieces"]  # the first at or after the piece's start
    first_tick: Int[Any, "batch pieces"]  # the footage that is shown there


class Segments(NamedTuple):
    """The stretches between neighbouring cuts and bin edges. Segment s lies in bin s - p, if it is of piece p."""

    video: Int[Any, "batch segments"]
    first_row: Int[Any, "batch segments"]
    last_row: Int[Any, "batch segments"]
    weights: Float[Any, "3 batch segments"]  # of the first row, of the sum of those between, and of the last
    bin: Int[Any, "batch segments"]
    token_bins: Int[Any, "batch tokens group"]  # a token is the mean of these bins, where -1 counts as zeros


def token_counts(sampling: Sampling, rows: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
    """How many of the tokens are not padding."""
    return np.minimum(rows, sampling.tokens) if sampling.kind == "padded" else np.full(len(rows), sampling.tokens)


def cut(edits: Edits, sampling: Sampling, videos: Int[np.ndarray, "batch 2"], rows: Int[np.ndarray, "batch 2"]) -> Cuts:
    """`videos` numbers each example's own video and the one that it borrows from, and `rows` gives their lengths."""
    edited_rows = np.maximum(np.round(rows[:, 0] * edits.stretch), 1).astype(int)
    length = token_counts(sampling, edited_rows)
    units = {"instants": 2 * (length - 1), "release": edited_rows}.get(sampling.kind, length)[:, None]
    video, available = (np.where(edits.borrowed, pair[:, 1:], pair[:, :1]) for pair in (videos, rows))

    start, end, share = np.moveaxis(np.clip(edits.pieces, 0, 1), 2, 0)
    is_used = share > NEGLIGIBLE
    start, end = start * available, np.where(is_used, end, start) * available
    row = np.minimum(np.floor(start), available - 1)
    rows_per_unit = (end - start) / (np.where(is_used, share, 1) * units)
    ticks = np.maximum(np.floor(_MOST_TICKS / np.maximum(end - row + 1, rows_per_unit)), 1)
    # With a multiple of the units, footage that is not stretched advances by a whole number of ticks.
    ticks = np.where(ticks < units, ticks, np.floor(ticks / units) * units)
    place = (np.cumsum(share, axis=1) - share) * units
    first_unit = np.minimum(np.ceil(place), units)
    first = np.clip(start + (first_unit - place) * rows_per_unit, start, end)
    start, end, first = ((position - row) * ticks for position in (start, end, first))
    ticks_per_unit = np.clip(rows_per_unit * ticks, 1, _MOST_TICKS)
    fields = (units[:, 0], length, video, row, ticks, ticks_per_unit, start, end, first_unit, first)
    return Cuts(*(np.rint(field).astype(np.int32) for field in fields))


def _release_bins(
    xp: Any, tokens: int, rows: Int[Any, "batch 1"]
) -> tuple[Int[Any, "batch edges"], Int[Any, "batch tokens group"]]:
    """The authors' bins begin at rounded rows, and an empty one takes the row at its start."""
    count = RELEASE_BINS_PER_TOKEN * (tokens - 1)
    half = RELEASE_BINS_PER_TOKEN // 2
    number = xp.arange(count + 1)[None]
    whole, rest = xp.divmod(number * rows, count)
    rounded = whole + (2 * rest + whole % 2 > count)  # Halves go to even.
    edges = xp.concatenate([xp.minimum(rounded, rows - 1), rows], axis=1)
    filled = xp.where(edges[:, 1:] > edges[:, :-1], number, count)
    next_filled = xp.minimum.accumulate(filled[:, ::-1], axis=1)[:, ::-1]
    token_bins = xp.pad(next_filled[:, :count], ((0, 0), (half, half)), constant_values=-1)
    return edges, token_bins.reshape(len(rows), tokens, RELEASE_BINS_PER_TOKEN)


def _bins(
    xp: Any, sampling: Sampling, units: Int[Any, "batch 1"]
) -> tuple[Int[Any, "batch edges"], Int[Any, "batch tokens group"]]:
    """The bins' edges in units, and each token's bins."""
    if sampling.kind == "release":
        return _release_bins(xp, sampling.tokens, units)
    number = xp.arange(sampling.tokens + 1)[None]
    edges = xp.clip(2 * number - 1 if sampling.kind == "instants" else number, 0, units)
    return edges, xp.broadcast_to(number[:, :-1, None], (len(units), sampling.tokens, 1))


def segments_of(cuts: Cuts, sampling: Sampling) -> Segments:
    """On NumPy arrays the weights are float64, and on JAX arrays float32."""
    xp = cuts.units.__array_namespace__()
    edges, token_bins = _bins(xp, sampling, cuts.units[:, None])
    pieces = cuts.video.shape[1]
    first_bin = (edges[:, None, 1:] < cuts.first_unit[:, 1:, None]).sum(axis=2)
    number = xp.arange(edges.shape[1] + pieces - 2)[None]
    piece = ((first_bin + xp.arange(1, pieces)[None])[..., None] <= number[:, None]).sum(axis=1)
    bin_ = number - piece

    next_unit = xp.concatenate([cuts.first_unit[:, 1:], cuts.units[:, None]], axis=1)
    by_piece = xp.stack([*cuts[2:], next_unit])
    video, row, per_row, per_unit, start, end, first_unit, first_tick, next_unit = xp.take_along_axis(
        by_piece, piece[None], axis=2
    )

    def tick(unit: Int[Any, "batch segments"]) -> Int[Any, "batch segments"]:
        inside = xp.minimum(first_tick + (unit - first_unit) * per_unit, end)
        return xp.where(unit >= next_unit, end, xp.where(unit < first_unit, start, inside))

    left, right = (xp.take_along_axis(edges, bin_ + side, axis=1) for side in (0, 1))
    low = tick(left)
    high = tick(right)
    last = xp.maximum(high - 1, 0) // per_row
    first = xp.minimum(low // per_row, last)
    has_two = last > first
    ticks = xp.stack(
        [xp.minimum(high, (first + 1) * per_row) - low, has_two * per_row, has_two * (high - last * per_row)]
    )
    weights = ticks / per_unit[None] / xp.maximum(right - left, 1)[None]
    return Segments(video, row + first, row + last, weights, bin_, token_bins)


Sums = Float[np.ndarray, "sums width"]


def running_sums(rows: Float[np.ndarray, "rows width"], center: bool) -> Sums:
    """Row k is the sum of the first k unit-length rows."""
    exact = rows.astype(np.float64)
    if center:
        exact -= exact.mean(axis=0)
    sums = np.zeros((len(rows) + 1, rows.shape[1]), np.float32)
    sums[1:] = np.cumsum(unit_rows(exact), axis=0)
    return sums


_BAND = 17  # Tokens for each matrix multiplication. More would multiply mostly zeros.


def _terms(cuts: Cuts, sampling: Sampling) -> tuple[Int[np.ndarray, "4 terms"], Float[np.ndarray, " terms"]]:
    """Tokens as weighted running sums: the example, video, token and row of each term in that order, and its weight."""
    segments = segments_of(cuts, sampling)
    pieces = cuts.video.shape[1]
    bins = segments.token_bins[..., None]
    candidates = (bins + np.arange(pieces)).reshape(len(bins), -1)
    found = np.take_along_axis(segments.bin, candidates, axis=1).reshape(*bins.shape[:3], pieces) == bins
    example, place = np.nonzero(found.reshape(len(bins), -1))
    segment = candidates[example, place]
    token = place // (bins.shape[2] * pieces)

    first, between, last = segments.weights[:, example, segment] / bins.shape[2]
    low = segments.first_row[example, segment]
    high = segments.last_row[example, segment]
    video = segments.video[example, segment]
    shape = (len(bins), video.max() + 1, sampling.tokens, high.max() + 2)
    rows = np.stack([low, low + 1, high, high + 1])
    keys = np.ravel_multi_index((example, video, token, 0), shape) + rows
    keys, which = np.unique(keys.ravel(), return_inverse=True)
    # Neighbouring bins cancel here, before any row is read.
    weights = np.bincount(which, np.concatenate([-first, first - between, between - last, last]))
    read = np.abs(weights) > NEGLIGIBLE
    return np.stack(np.unravel_index(keys[read], shape)), weights[read]


def pool_cuts(
    cuts: Cuts, sampling: Sampling, sums_of: Callable[[int], Sums], tokens: Sequence[Float[np.ndarray, "tokens width"]]
) -> None:
    """Fills each example's `tokens`, by one small matrix multiplication for each video and each band that reads it."""
    (example, video, token, row), weights = _terms(cuts, sampling)
    band, token = np.divmod(token, _BAND)
    begins = np.diff([example, video, band], prepend=-1).any(axis=0)
    product = np.cumsum(begins) - 1
    height = row.max() + 1
    read, column = np.unique(product * height + row, return_inverse=True)
    bounds = np.searchsorted(read, np.arange(product[-1] + 2) * height)
    dense = np.zeros((len(bounds) - 1, min(sampling.tokens, _BAND), np.diff(bounds).max()))
    dense[product, token, column - bounds[product]] = weights
    # Running sums are large and close. Their differences are exact, where weighted sums of them would cancel.
    of_differences = -np.cumsum(dense, axis=2).astype(np.float32)
    read = read % height

    unfilled = set(itertools.product(range(len(tokens)), range(0, sampling.tokens, _BAND)))
    places = np.stack([example[begins], video[begins], band[begins] * _BAND, bounds[:-1], bounds[1:]], axis=1)
    for shares, (slot, source, first, low, high) in zip(of_differences, places.tolist(), strict=True):
        sums = sums_of(source)[read[low:high]]
        target = tokens[slot][first : first + _BAND]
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
    borrowed: Float[np.ndarray, "other width"] | None = None,
) -> tuple[Float[np.ndarray, "tokens width"], int]:
    """The tokens of a video, or of an edit of it, and how many are not padding."""
    videos = (sums, np.zeros_like(sums[:2]) if borrowed is None else borrowed)
    edit = Edits.of(pieces, np.zeros((1, 2)), stretch)
    cuts = cut(edit, sampling, np.array([[0, 1]]), np.array([[len(video) - 1 for video in videos]]))
    tokens = np.empty((sampling.tokens, sums.shape[1]), np.float32)
    pool_cuts(cuts, sampling, videos.__getitem__, [tokens])
    return tokens, int(cuts.length[0])


class VideoStore:
    """Caches videos' tokens, and the running sums that `read` gives. Threads may share one store."""

    def __init__(
        self,
        read: Callable[[str], Sums],
        sampling: Sampling,
        width: int,
        videos: int,
        budget_gb: float,
    ) -> None:
        self.read = read
        self.sampling = sampling
        self.width = width
        budget = int(budget_gb * 1e9)
        each = 4 * sampling.tokens * width
        # Every example reads its tokens and only an edited one its sums, so tokens get their room first.
        for_tokens = min(videos * each, budget // 2)
        self.sums_cache: cachetools.LRUCache = cachetools.LRUCache(budget - for_tokens, lambda sums: sums.nbytes)
        self.tokens_cache: cachetools.LRUCache = cachetools.LRUCache(for_tokens, lambda _: each)
        self.sums = cachetools.cached(self.sums_cache, key=str, lock=threading.Lock())(read)
        self.tokens = cachetools.cached(self.tokens_cache, key=str, lock=threading.Lock())(self._pool)

    def _pool(self, video: str) -> tuple[Float[np.ndarray, "tokens width"], int]:
        return pool(self.sums(video), self.sampling)

    def pool_edits(
        self, edits: Edits, videos: Sequence[Sequence[str]], tokens: Sequence[Float[np.ndarray, "tokens width"]]
    ) -> Int[np.ndarray, " batch"]:
        """Fills `tokens`, and returns how many are not padding. Each edit has its own video and one to borrow from."""
        sums = [self.sums(video) for pair in videos for video in pair]
        rows = np.array([len(video) - 1 for video in sums]).reshape(-1, 2)
        cuts = cut(edits, self.sampling, np.arange(rows.size).reshape(-1, 2), rows)
        pool_cuts(cuts, self.sampling, sums.__getitem__, tokens)
        return cuts.length
