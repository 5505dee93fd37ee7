"""The zero-shot rule: from rows and a sentence's direction to a curve, and from the curve to moments. NumPy alone.

The curve's peaks say where moments are, and rank them by a similarity that nothing rescales. Each moment's ends then
come from the footage near its peak alone. docs/method.md explains the terms, and how their weights were chosen.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.models.evidence import agreement
from caem_jax.spans import span_iou, suppress

USUAL_SECONDS = 9.0
_STEPS_PER_MOMENT = 9
_REACH = 150  # the steps on each side of a peak that are looked at
_SHORTEST_REST = 3  # Fewer steps than this beside a moment are only its fringe.

_STATIC = 1.32  # Unit rows so far apart have next to nothing in common.
_CUT_RATIO = 1.4  # of a change to the changes around it
_CUT_NEIGHBOURS = 5
_FLICKER_STEPS = 21
_STEADY = 0.1  # the mean squared change within one shot

_LEAST_SPREAD = 0.008  # of similarities. Smaller differences are no evidence.
_FAINT_SPREAD = 0.025
_FAINT_LEAD = 0.04
_LEVEL_SPREADS = 1.4
_LEVEL_MARGIN = 0.035
_LIKENESS_LEVEL = 0.27
_LENGTH_SPREAD = 0.2  # of the prior, where the curve is faint
_MOST_DOUBT = 5.0  # the most that an unusual length can cost

# The weights of a span's evidence.
_HEIGHT = 0.08
_FIT = 3.4
_LIKENESS = 0.65
_CHANGE = 0.4
_CUT = 2.6
_IN_STATIC = 2.0

_VOTERS = 100
_OTHER_READINGS = 3

Steps = Float[np.ndarray, " steps"]
Edges = Int[np.ndarray, " edges"]


def _offsets() -> Edges:
    """How far from its peak a span may end: at every step nearby, and ever more sparsely beyond."""
    offsets = [0]
    while offsets[-1] < _REACH:
        offsets.append(offsets[-1] + max(int(0.15 * offsets[-1] + 0.3), 1))
    return np.array(offsets)


_OFFSETS = _offsets()


class Hint(NamedTuple):
    """What the user knows of a moment's length: its typical seconds, and the standard deviation of their logarithm."""

    seconds: float | None = None
    spread: float | None = None

    def rows_per_step(self, row_seconds: float) -> int:
        return max(round((self.seconds or USUAL_SECONDS) / _STEPS_PER_MOMENT / row_seconds), 1)

    def reach_rows(self, row_seconds: float) -> int:
        return _REACH * self.rows_per_step(row_seconds)


NO_HINT = Hint()


class Found(NamedTuple):
    """The rows from `start` to before `end`."""

    start: int
    end: int
    similarity: float


class Curve:
    """How well each step of some footage fits a sentence. Its cost is linear in the number of rows.

    Args:
        read: Gives the rows from one number to before another. It is asked again for those around each moment, so
            that a search need not hold the rows of all its videos.
        rows: How many there are.
        direction: The sentence, at unit length.
        row_seconds: How long a row lasts.
        hint: What the user knows of a moment's length.

    Attributes:
        rows: As given.
        best: The similarity of the best moment.
    """

    def __init__(
        self,
        read: Callable[[int, int], Float[np.ndarray, "rows width"]],
        rows: int,
        direction: Float[np.ndarray, " width"],
        row_seconds: float,
        hint: Hint = NO_HINT,
    ) -> None:
        self.rows = rows
        self._read = read
        self._hint = hint
        self._size = hint.rows_per_step(row_seconds)
        self._typical_steps = (hint.seconds or USUAL_SECONDS) / (row_seconds * self._size)
        vectors, scales = self._steps(0, math.ceil(rows / self._size))
        self._similarity = (vectors @ direction * scales).astype(np.float64)
        squares = np.einsum("nd,nd->n", vectors, vectors) * scales**2 if self._size > 1 else np.ones(rows)
        products = np.einsum("nd,nd->n", vectors[1:], vectors[:-1]) * scales[1:] * scales[:-1]
        gaps = np.sqrt(np.maximum(squares[1:] + squares[:-1] - 2 * products, 0))
        # A cut parts a step from one neighbour, and an event from both.
        around = np.concatenate([gaps[:1], gaps, gaps[-1:]]) if len(gaps) else np.zeros(2)
        self._change = np.minimum(around[1:], around[:-1])
        self._shows = _shows_something(self._change)
        self._cuts = _cuts(gaps, self._shows)
        # Where the rows flicker, as captions do, a single one is worth less, so a peak must last longer.
        flicker = _mean_around(around[1:] ** 2, self._shows, np.ones(_FLICKER_STEPS))
        share = np.clip(flicker - _STEADY, 0, 0.5)
        lasting = (1 - share) * self._smoothed(1) + share * self._smoothed(3)
        self._lasting = np.where(self._shows, lasting, lasting[self._shows].min())
        self.best = float(self._lasting.max())

    @classmethod
    def of(
        cls,
        rows: Float[np.ndarray, "rows width"],
        direction: Float[np.ndarray, " width"],
        row_seconds: float,
        hint: Hint = NO_HINT,
    ) -> "Curve":
        return cls(lambda first, last: rows[first:last], len(rows), direction, row_seconds, hint)

    def by_row(self) -> Float[np.ndarray, " rows"]:
        """The similarity that a moment would have if its peak lay at each row."""
        return np.repeat(self._lasting, self._size)[: self.rows]

    def moments(self, overlap: float | None = None) -> Iterator[Found]:
        """Best first, and apart. With `overlap`, other readings of their ends join them, up to that IoU."""
        free = np.ones(len(self._lasting), bool)
        waiting: list[tuple[float, int, int]] = []
        for peak in self._peaks():
            if not free[peak]:
                continue
            while waiting and -waiting[0][0] > self._lasting[peak]:
                yield self._found(*heapq.heappop(waiting))
            near = slice(max(peak - _REACH, 0), min(peak + _REACH + 1, len(free)))
            room = _room(free[near], peak - near.start)
            if room[1] - room[0] < _SHORTEST_REST and not free[near].all():
                continue
            readings = self._readings(near, peak - near.start, room, overlap)
            _, start, end = readings[0]
            free[start:end] = False
            yield self._found(*readings[0])
            for reading in readings[1:]:
                heapq.heappush(waiting, reading)
        yield from (self._found(*reading) for reading in sorted(waiting))

    def _found(self, negated: float, start: int, end: int) -> Found:
        return Found(start * self._size, min(end * self._size, self.rows), -negated)

    def _steps(self, first: int, last: int) -> tuple[Float[np.ndarray, "steps width"], Steps]:
        """Vectors, and the factors that make each the mean of its unit rows. Scaling them here would copy them."""
        rows = self._read(first * self._size, min(last * self._size, self.rows))
        scales = 1 / np.maximum(np.sqrt(np.einsum("nd,nd->n", rows, rows)), 1e-12)
        if self._size == 1:
            return rows, scales
        firsts = np.arange(0, len(rows), self._size)
        return np.add.reduceat(rows * scales[:, None], firsts), 1 / np.diff(firsts, append=len(rows))

    def _bell(self, distances: Float[np.ndarray, " steps"], width: float) -> Steps:
        return np.exp(-0.5 * (distances / (width * max(self._typical_steps / _STEPS_PER_MOMENT, 1))) ** 2)

    def _smoothed(self, width: int) -> Steps:
        bell = self._bell(np.arange(-4 * width, 4 * width + 1), width)
        return _mean_around(self._similarity, self._shows, bell)

    def _peaks(self) -> list[int]:
        padded = np.concatenate([[-np.inf], self._lasting, [-np.inf]])
        peaks = np.flatnonzero((self._lasting >= np.maximum(padded[2:], padded[:-2]) - 1e-9) & self._shows)
        return peaks[np.argsort(-self._lasting[peaks], kind="stable")].tolist()

    def _readings(
        self, near: slice, peak: int, room: tuple[int, int], overlap: float | None
    ) -> list[tuple[float, int, int]]:
        """Spans over the peak, best first, each after its negated similarity. `peak` and `room` count within `near`."""
        height = float(self._lasting[near][peak])
        evidence = _Evidence(
            self._similarity[near],
            self._change[near],
            self._likeness(near, peak),
            self._shows[near],
            self._cuts[near.start : near.stop + 1],
            peak,
            height,
            self._typical_steps,
            self._hint.spread,
        )
        spans = evidence.voted(room, overlap)
        return [
            (-(height - (1 - share) * evidence.lead), near.start + start, near.start + end)
            for start, end, share in spans
        ]

    def _likeness(self, near: slice, peak: int) -> Steps:
        """How much each step looks like those at the peak."""
        vectors, scales = self._steps(near.start, near.stop)
        weights = self._bell(np.arange(len(vectors)) - peak, 2.5) * self._shows[near] * scales
        look = np.where(weights > 1e-6 * weights.max(), weights, 0).astype(vectors.dtype) @ vectors
        return vectors @ look * scales / max(np.linalg.norm(look), 1e-12)


class _Evidence:
    """For the spans over one peak, from the steps near it."""

    def __init__(
        self,
        similarity: Steps,
        change: Steps,
        likeness: Steps,
        shows: Bool[np.ndarray, " steps"],
        cuts: Float[np.ndarray, " edges"],
        peak: int,
        height: float,
        typical_steps: float,
        length_spread: float | None,
    ) -> None:
        self._peak = peak
        self._cuts = cuts
        self._typical_steps = typical_steps
        self._step_weight = _STEPS_PER_MOMENT / typical_steps
        mean = similarity[shows].mean()
        variance = similarity[shows].var()
        spread = math.sqrt(variance + _LEAST_SPREAD**2)
        self.lead = max(height - mean, _LEAST_SPREAD)
        # A curve that swings widely has long plateaus, unless all its swing is this one peak's.
        breadth = max(spread / _FAINT_SPREAD, 1) ** 2.6 / max(self.lead / _FAINT_LEAD, 1) ** 1.2
        self._length_spread = length_spread or _LENGTH_SPREAD * max(breadth, 1)

        level = height - _LEVEL_SPREADS * spread + _LEVEL_MARGIN
        likeness = likeness - likeness[shows].mean()
        gains = _HEIGHT * (similarity - level) / spread + _LIKENESS * (likeness - _LIKENESS_LEVEL * likeness[peak])
        activity = (change - change[shows].mean()) / math.sqrt(change[shows].var() + 1e-3)
        deviations = (similarity - mean) / math.sqrt(variance + 1e-5)
        terms = [
            np.where(shows, gains * self._step_weight, -_IN_STATIC),
            activity.clip(-3, 3) * shows,
            deviations * shows,
            shows,
        ]
        self._sums = np.zeros((len(terms), len(shows) + 1))
        np.cumsum(terms, axis=1, out=self._sums[:, 1:])

    def logits(self, starts: Edges, ends: Edges) -> Float[np.ndarray, "starts ends"]:
        gains, activity, deviations, inside = self._sums[:, None, ends] - self._sums[:, starts, None]
        steps = ends[None] - starts[:, None]
        # How well a step of this shape correlates with the curve. A clear event thereby keeps its own length.
        correlation = deviations / np.sqrt(np.maximum(inside * (self._sums[-1, -1] - inside), 1))
        fit = -np.log1p(-(correlation.clip(0, 0.999) ** 2))
        unusual = np.log(steps / self._typical_steps) / self._length_spread
        prior = np.logaddexp(-(unusual**2) / 2, -_MOST_DOUBT)
        at_cuts = self._cuts[starts, None] + self._cuts[None, ends]
        return gains + _FIT * fit + _CHANGE * activity * np.sqrt(self._step_weight / steps) + _CUT * at_cuts + prior

    def voted(self, room: tuple[int, int], overlap: float | None) -> list[tuple[int, int, float]]:
        """The span that agrees best with the likely ones, and with `overlap` others, each with its share of votes."""
        starts = np.unique(np.maximum(self._peak - _OFFSETS, room[0]))
        ends = np.unique(np.minimum(self._peak + 1 + _OFFSETS, room[1]))
        logits = self.logits(starts, ends)
        chances = (np.exp(logits - logits.max()) * _widths(starts)[:, None] * _widths(ends)[None]).ravel()
        voters = np.argsort(-chances, kind="stable")[:_VOTERS]
        spans = np.column_stack([starts[voters // len(ends)], ends[voters % len(ends)]])
        votes = chances[voters] @ agreement(span_iou(spans[:, None], spans[None]))
        start, end = spans[votes.argmax()]
        between = _between(starts, start)
        start = between[self.logits(between, end[None]).argmax()]
        between = _between(ends, end)
        end = between[self.logits(start[None], between).argmax()]
        if overlap is None:
            return [(int(start), int(end), 1.0)]
        spans[votes.argmax()] = start, end
        kept = suppress(spans[None], votes[None] / votes.max(), overlap, 1 + _OTHER_READINGS)[0]
        return [(int(start), int(end), share) for start, end, share in kept[~np.isnan(kept[:, 0])].tolist()]


def _filtered(values: np.ndarray, weights: Float[np.ndarray, " odd"]) -> Steps:
    """As long as `values`, even where the `weights` are longer."""
    return np.convolve(values, weights)[len(weights) // 2 :][: len(values)]


def _mean_around(values: Steps, counts: Bool[np.ndarray, " steps"], weights: Float[np.ndarray, " odd"]) -> Steps:
    return _filtered(values * counts, weights) / np.maximum(_filtered(counts, weights), 1e-12)


def _shows_something(change: Steps) -> Bool[np.ndarray, " steps"]:
    """False in static, where step after step resembles neither neighbour. Its similarity is mere chance."""
    alone = change > _STATIC
    is_static = alone & (_filtered(alone, np.ones(3)) > 1)
    return ~is_static if not is_static.all() else is_static


def _cuts(gaps: Float[np.ndarray, " gaps"], shows: Bool[np.ndarray, " steps"]) -> Float[np.ndarray, " edges"]:
    """From 0 to 1 for each edge of a step: whether the picture jumps there. The footage's own ends count as cuts."""
    if not len(gaps):
        return np.ones(2)
    others = np.ones(2 * _CUT_NEIGHBOURS + 1)
    others[_CUT_NEIGHBOURS] = 0
    usual = np.sqrt(_mean_around(gaps**2, shows[1:] & shows[:-1], others))
    return np.concatenate([[1], 1 / (1 + np.exp(5 * (_CUT_RATIO - gaps / (usual + 0.02)))), [1]])


def _room(free: Bool[np.ndarray, " steps"], peak: int) -> tuple[int, int]:
    """The free steps around the peak."""
    taken = np.flatnonzero(~free)
    return int(taken[taken < peak].max(initial=-1)) + 1, int(taken[taken > peak].min(initial=len(free)))


def _widths(edges: Edges) -> Float[np.ndarray, " edges"]:
    """How many steps each of the sparse edges stands for."""
    return np.gradient(edges) if len(edges) > 1 else np.ones(1)


def _between(edges: Edges, edge: int) -> Edges:
    """Every step that lies between the edge's neighbours."""
    return np.arange(edges[edges < edge].max(initial=edges[0] - 1) + 1, edges[edges > edge].min(initial=edges[-1] + 1))
