"""The footage that a training example shows: an excerpt around its label, with other footage, or without its moment.

Times are seconds here, and fractions in the `Edits` that come out.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.paper.tca import Edits, Moments, Piece
from caem_jax.readers.annotations import Query

Values = Float[np.ndarray, " batch"]


class Excerpts(NamedTuple):
    """A stretch of each example's video, and its label, which may reach beyond it."""

    first: Values
    last: Values
    moment: Moments
    duration: Values  # of the video
    size: Values  # of the window, which a short video does not fill

    @classmethod
    def around(cls, moment: Moments, duration: Values, size: Values, draw: Values) -> "Excerpts":
        """The moment lies anywhere in its excerpt. One that is too long for it fills it."""
        length = np.minimum(size, duration)
        bounds = np.sort([moment[:, 1] - length, moment[:, 0]], axis=0)
        low, high = np.clip(bounds, 0, duration - length)
        first = low + draw * (high - low)
        return cls(first, first + length, moment, duration, size)

    @property
    def seconds(self) -> Values:
        return self.last - self.first

    @property
    def label(self) -> Moments:
        """As fractions of the excerpt."""
        return np.clip((self.moment - self.first[:, None]) / self.seconds[:, None], 0, 1)

    def of_video(self, edits: Edits) -> Edits:
        """Edits of the excerpts, as edits of their videos."""
        share = self.seconds / self.duration
        ends = (self.first / self.duration)[:, None, None] + edits.pieces[..., :2] * share[:, None, None]
        ends = np.where(edits.borrowed[..., None], edits.pieces[..., :2], ends)
        pieces = np.concatenate([ends, edits.pieces[..., 2:]], axis=2)
        return edits._replace(pieces=pieces, stretch=edits.stretch * share)

    def piece(self, start: Values, end: Values, total: Values, borrowed: bool = False) -> Piece:
        """Footage at its own speed, in an edit of `total` seconds."""
        return Piece(start / self.duration, end / self.duration, (end - start) / total, borrowed)


def sizes_for(moment: Moments, sizes: Sequence[float], draw: Values) -> Values:
    """Half the time the smallest window that suits the moment, and else any, since an answer consults them all."""
    suited = np.minimum(np.searchsorted(sizes, 2 * (moment[:, 1] - moment[:, 0])), len(sizes) - 1)
    return np.array(sizes, float)[np.where(draw < 0.5, (2 * draw * len(sizes)).astype(int), suited)]


def surrounded(own: Excerpts, other: Excerpts, draws: Float[np.ndarray, "batch 4"]) -> Edits:
    """Another video's footage before and after the excerpt, of which it may also replace some. The moment stays."""
    start, end = np.clip(own.moment.T, own.first, own.last)
    lost_before, lost_after = np.maximum(2 * draws[:, :2].T - 1, 0)
    first = own.first + lost_before * (start - own.first)
    last = own.last - lost_after * (own.last - end)
    room = np.minimum(own.size, 2 * own.seconds) - (last - first)
    added = draws[:, 2] * np.clip(room, 0, other.seconds)
    before = added * np.clip(3 * draws[:, 3] - 1, 0, 1)
    total = last - first + added
    pieces = [
        other.piece(other.first, other.first + before, total, borrowed=True),
        own.piece(first, last, total),
        other.piece(other.last - (added - before), other.last, total, borrowed=True),
    ]
    moment = np.column_stack([start, end]) + (before - first)[:, None]
    return Edits.of(pieces, moment / total[:, None], total / own.duration)


def without_moment(shown: Excerpts, duration: Values, borrowed: bool) -> Edits:
    """`shown` in place of videos of this `duration`. The label is empty."""
    piece = shown.piece(shown.first, shown.last, shown.seconds, borrowed)
    return Edits.of([piece], np.zeros_like(shown.moment), shown.seconds / duration)


class KnownMoments:
    """Where each sentence is known to happen."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self._windows: dict[tuple[str, str], list[tuple[float, float]]] = collections.defaultdict(list)
        for query in queries:
            self._windows[query.video, query.sentence] += query.windows

    def lacks(self, videos: Sequence[str], sentences: Sequence[str], shown: Excerpts) -> Bool[np.ndarray, " batch"]:
        return np.array(
            [
                all(end <= first or last <= start for start, end in self._windows.get((video, sentence), ()))
                for video, sentence, first, last in zip(videos, sentences, shown.first, shown.last, strict=True)
            ]
        )
