"""Which rows each token of an edited video reads, and with what weights.

Time in the edited video is counted in whole *units*, and time in its footage in whole *ticks*. NumPy and JAX run the
same integer arithmetic on them, so the host and any device cut at the same places. In float32, a cut late in a long
video would be off by more than pooling may err.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import Sampling
from caem_jax.inputs.tca import NEGLIGIBLE, Edits

RELEASE_BINS_PER_TOKEN = 8
_MOST_TICKS = 2**30


class Cuts(NamedTuple):
    """Edits in whole numbers. Each piece has its own size of tick, and counts them from the start of its `row`."""

    units: Int[Any, " b"]  # the edited video's length
    length: Int[Any, " b"]  # how many of its tokens are not padding
    video: Int[Any, "b p"]
    row: Int[Any, "b p"]
    ticks_per_row: Int[Any, "b p"]
    ticks_per_unit: Int[Any, "b p"]
    start: Int[Any, "b p"]
    end: Int[Any, "b p"]
    first_unit: Int[Any, "b p"]  # the first at or after the piece's start
    first_tick: Int[Any, "b p"]  # the footage that is shown there


class Segments(NamedTuple):
    """The stretches between neighbouring cuts and bin edges. Segment s lies in bin s - p, if it is of piece p."""

    video: Int[Any, "b s"]
    first_row: Int[Any, "b s"]
    last_row: Int[Any, "b s"]
    weights: Float[Any, "3 b s"]  # of the first row, of the sum of those between, and of the last
    bin: Int[Any, "b s"]
    token_bins: Int[Any, "b t g"]  # a token is the mean of these bins, where -1 counts as zeros


def token_counts(sampling: Sampling, rows: Int[np.ndarray, " b"]) -> Int[np.ndarray, " b"]:
    """How many of the tokens are not padding."""
    return np.minimum(rows, sampling.tokens) if sampling.kind == "padded" else np.full(len(rows), sampling.tokens)


def cut(edits: Edits, sampling: Sampling, videos: Int[np.ndarray, "b 2"], rows: Int[np.ndarray, "b 2"]) -> Cuts:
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


def _release_bins(xp: Any, tokens: int, rows: Int[Any, "b 1"]) -> tuple[Int[Any, "b e"], Int[Any, "b t g"]]:
    """The authors' bins begin at rounded rows, and an empty one takes the row at its start."""
    count, half = RELEASE_BINS_PER_TOKEN * (tokens - 1), RELEASE_BINS_PER_TOKEN // 2
    number = xp.arange(count + 1)[None]
    whole, rest = xp.divmod(number * rows, count)
    rounded = whole + (2 * rest + whole % 2 > count)  # Halves go to even.
    edges = xp.concatenate([xp.minimum(rounded, rows - 1), rows], axis=1)
    filled = xp.where(edges[:, 1:] > edges[:, :-1], number, count)
    next_filled = xp.minimum.accumulate(filled[:, ::-1], axis=1)[:, ::-1]
    token_bins = xp.pad(next_filled[:, :count], ((0, 0), (half, half)), constant_values=-1)
    return edges, token_bins.reshape(len(rows), tokens, RELEASE_BINS_PER_TOKEN)


def _bins(xp: Any, sampling: Sampling, units: Int[Any, "b 1"]) -> tuple[Int[Any, "b e"], Int[Any, "b t g"]]:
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

    def tick(unit: Int[Any, "b s"]) -> Int[Any, "b s"]:
        inside = xp.minimum(first_tick + (unit - first_unit) * per_unit, end)
        return xp.where(unit >= next_unit, end, xp.where(unit < first_unit, start, inside))

    left, right = (xp.take_along_axis(edges, bin_ + side, axis=1) for side in (0, 1))
    low, high = tick(left), tick(right)
    last = xp.maximum(high - 1, 0) // per_row
    first = xp.minimum(low // per_row, last)
    has_two = last > first
    ticks = xp.stack(
        [xp.minimum(high, (first + 1) * per_row) - low, has_two * per_row, has_two * (high - last * per_row)]
    )
    weights = ticks / per_unit[None] / xp.maximum(right - left, 1)[None]
    return Segments(video, row + first, row + last, weights, bin_, token_bins)
