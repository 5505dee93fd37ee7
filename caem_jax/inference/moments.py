"""The zero-shot rule: from rows and a sentence's direction to a curve, to moments and their scores. NumPy alone.

The curve's peaks say where moments are, and rank them by a height that nothing rescales. Each moment's ends then
come from the footage near its peak alone. docs/recipes.md explains the terms, and how their weights were chosen.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.inference.ends import SpanEvidence, Steps
from caem_jax.inference.rule import RULE, Rule
from caem_jax.spans import span_iou


class LengthHint(NamedTuple):
    """What the user knows of a moment's length: its typical seconds, and the standard deviation of their logarithm."""

    seconds: float | None = None
    spread: float | None = None

    def rows_per_step(self, row_seconds: float) -> int:
        return max(round((self.seconds or RULE.usual_seconds) / RULE.steps_per_moment / row_seconds), 1)

    def reach_rows(self, row_seconds: float) -> int:
        return RULE.reach * self.rows_per_step(row_seconds)


NO_HINT = LengthHint()


class RowSpan(NamedTuple):
    """The rows from `start` to before `end`."""

    start: int
    end: int
    height: float


class Curve:
    """How well each step of some footage fits a sentence. Its cost is linear in the number of rows.

    Args:
        read: Gives the rows from one number to before another. It is asked again for those around each moment, so
            that a search need not hold the rows of all its videos.
        rows: How many there are.
        direction: The sentence, at unit length.
        row_seconds: How long a row lasts.
        hint: What the user knows of a moment's length.
        rule: The constants.

    Attributes:
        rows: As given.
        best: The height of the best moment.
    """

    def __init__(
        self,
        read: Callable[[int, int], Float[np.ndarray, "rows width"]],
        rows: int,
        direction: Float[np.ndarray, " width"],
        row_seconds: float,
        hint: LengthHint = NO_HINT,
        rule: Rule = RULE,
    ) -> None:
        self._rule = rule
        self.rows = rows
        self._read = read
        self._hint = hint
        self._size = hint.rows_per_step(row_seconds)
        self._typical_steps = (hint.seconds or rule.usual_seconds) / (row_seconds * self._size)
        vectors, scales = self._steps(0, math.ceil(rows / self._size))
        self._similarity = (vectors @ direction * scales).astype(np.float64)
        squares = np.einsum("nd,nd->n", vectors, vectors) * scales**2 if self._size > 1 else np.ones(rows)
        products = np.einsum("nd,nd->n", vectors[1:], vectors[:-1]) * scales[1:] * scales[:-1]
        gaps = np.sqrt(np.maximum(squares[1:] + squares[:-1] - 2 * products, 0))
        # A cut parts a step from one neighbour, and an event from both.
        around = np.concatenate([gaps[:1], gaps, gaps[-1:]]) if len(gaps) else np.zeros(2)
        self._change = np.minimum(around[1:], around[:-1])
        self._shows = _shows_something(self._change, rule)
        self._cuts = _cuts(gaps, self._shows, rule)
        # Where the rows flicker, as captions do, a single one is worth less, so a peak must last longer.
        flicker = _mean_around(around[1:] ** 2, self._shows, np.ones(rule.flicker_steps))
        share = rule.flicker_share * np.clip(flicker - rule.steady, 0, 0.5)
        lasting = (1 - share) * self._smoothed(self._similarity, 1) + share * self._smoothed(self._similarity, 3)
        self._lasting = np.where(self._shows, lasting, lasting[self._shows].min())
        heights = self._lasting + self._bonus()
        self._heights = np.where(self._shows, heights, heights[self._shows].min())
        self.best = float(self._heights.max())

    @classmethod
    def of(
        cls,
        rows: Float[np.ndarray, "rows width"],
        direction: Float[np.ndarray, " width"],
        row_seconds: float,
        hint: LengthHint = NO_HINT,
        rule: Rule = RULE,
    ) -> "Curve":
        return cls(lambda first, last: rows[first:last], len(rows), direction, row_seconds, hint, rule)

    def by_row(self) -> Float[np.ndarray, " rows"]:
        """The height that a moment would have if its peak lay at each row."""
        return np.repeat(self._heights, self._size)[: self.rows]

    def moments(self, overlap: float | None = None, ceiling: float = math.inf) -> Iterator[RowSpan]:
        """Best first, and apart. With `overlap`, other readings of their ends join them, up to that IoU.

        Those readings stay below the `ceiling`, so that they never push out a moment above it.
        """
        if overlap is None:
            yield from self._in_order(None, ceiling)
            return
        given = np.zeros((0, 2))
        for found in self._in_order(overlap, ceiling):
            if span_iou(given, np.array([found[:2]], float)).max(initial=0) <= overlap:
                given = np.vstack([given, found[:2]])
                yield found

    def _in_order(self, overlap: float | None, ceiling: float) -> Iterator[RowSpan]:
        free = np.ones(len(self._heights), bool)
        waiting: list[tuple[float, int, int]] = []
        for peak in self._peaks():
            if not free[peak]:
                continue
            while waiting and -waiting[0][0] > self._heights[peak]:
                yield self._found(*heapq.heappop(waiting))
            near = slice(max(peak - self._rule.reach, 0), min(peak + self._rule.reach + 1, len(free)))
            room = _room(free[near], peak - near.start)
            if room[1] - room[0] < self._rule.shortest_rest and not free[near].all():
                continue
            (_, start, end), *others = self._readings(near, peak - near.start, room, overlap)
            free[start:end] = False
            yield self._found(-self._heights[peak], start, end)
            for loss, start, end in others:
                heapq.heappush(waiting, (loss - min(self._heights[peak], ceiling), start, end))
        yield from (self._found(*reading) for reading in sorted(waiting))

    def _found(self, negated: float, start: int, end: int) -> RowSpan:
        return RowSpan(start * self._size, min(end * self._size, self.rows), -float(negated))

    def _steps(self, first: int, last: int) -> tuple[Float[np.ndarray, "steps width"], Steps]:
        """Vectors, and the factors that make each the mean of its unit rows. Scaling them here would copy them."""
        rows = self._read(first * self._size, min(last * self._size, self.rows))
        scales = 1 / np.maximum(np.sqrt(np.einsum("nd,nd->n", rows, rows)), 1e-12)
        if self._size == 1:
            return rows, scales
        firsts = np.arange(0, len(rows), self._size)
        return np.add.reduceat(rows * scales[:, None], firsts), 1 / np.diff(firsts, append=len(rows))

    def _bell(self, distances: Int[np.ndarray, " steps"], width: float) -> Steps:
        return np.exp(-0.5 * (distances / (width * max(self._typical_steps / self._rule.steps_per_moment, 1))) ** 2)

    def _smoothed(self, values: Steps, width: int) -> Steps:
        bell = self._bell(np.arange(-4 * width, 4 * width + 1), width)
        return _mean_around(values, self._shows, bell)

    def _bonus(self) -> Steps:
        """An action often shows clearly in one frame only, and where more moves than before and after."""
        rule = self._rule
        shown = np.pad(np.where(self._shows, self._similarity, -1), rule.best_step_reach, mode="edge")
        best_step = np.max(
            [shown[first : first + len(self._shows)] for first in range(2 * rule.best_step_reach + 1)], 0
        )
        stir = self._smoothed(self._change, 2) - self._smoothed(self._change, 15)
        bonus = rule.best_step_share * (best_step - self._lasting) + rule.change_share * stir
        return bonus.clip(-rule.most_bonus, rule.most_bonus)

    def _peaks(self) -> list[int]:
        padded = np.concatenate([[-np.inf], self._heights, [-np.inf]])
        peaks = np.flatnonzero((self._heights >= np.maximum(padded[2:], padded[:-2]) - 1e-9) & self._shows)
        return peaks[np.argsort(-self._heights[peaks], kind="stable")].tolist()

    def _readings(
        self, near: slice, peak: int, room: tuple[int, int], overlap: float | None
    ) -> list[tuple[float, int, int]]:
        """Spans over the peak, best first, each after the height that it loses. `peak` and `room` count in `near`."""
        evidence = SpanEvidence(
            self._similarity[near],
            self._change[near],
            self._likeness(near, peak),
            self._shows[near],
            self._cuts[near.start : near.stop + 1],
            peak,
            float(self._lasting[near][peak]),
            self._typical_steps,
            self._hint.spread,
            self._rule,
        )
        spans = evidence.voted(room, overlap)
        return [((1 - share) * evidence.lead, near.start + start, near.start + end) for start, end, share in spans]

    def _likeness(self, near: slice, peak: int) -> Steps:
        """How much each step looks like those at the peak."""
        vectors, scales = self._steps(near.start, near.stop)
        weights = self._bell(np.arange(len(vectors)) - peak, self._rule.look_steps) * self._shows[near] * scales
        look = np.where(weights > 1e-6 * weights.max(), weights, 0).astype(vectors.dtype) @ vectors
        return vectors @ look * scales / max(np.linalg.norm(look), 1e-12)


def _filtered(values: np.ndarray, weights: Float[np.ndarray, " odd"]) -> Steps:
    """As long as `values`, even where the `weights` are longer."""
    return np.convolve(values, weights)[len(weights) // 2 :][: len(values)]


def _mean_around(values: Steps, counts: Bool[np.ndarray, " steps"], weights: Float[np.ndarray, " odd"]) -> Steps:
    return _filtered(values * counts, weights) / np.maximum(_filtered(counts, weights), 1e-12)


def _shows_something(change: Steps, rule: Rule) -> Bool[np.ndarray, " steps"]:
    """False in static, where step after step resembles neither neighbour. Its similarity is mere chance."""
    alone = change > rule.static
    is_static = alone & (_filtered(alone, np.ones(3)) > 1)
    return ~is_static if not is_static.all() else is_static


def _cuts(
    gaps: Float[np.ndarray, " gaps"], shows: Bool[np.ndarray, " steps"], rule: Rule
) -> Float[np.ndarray, " edges"]:
    """From 0 to 1 for each edge of a step: whether the picture jumps there. The footage's own ends count as cuts."""
    if not len(gaps):
        return np.ones(2)
    others = np.ones(2 * rule.cut_neighbours + 1)
    others[rule.cut_neighbours] = 0
    usual = np.sqrt(_mean_around(gaps**2, shows[1:] & shows[:-1], others))
    return np.concatenate([[1], 1 / (1 + np.exp(5 * (rule.cut_ratio - gaps / (usual + 0.02)))), [1]])


def _room(free: Bool[np.ndarray, " steps"], peak: int) -> tuple[int, int]:
    """The free steps around the peak."""
    taken = np.flatnonzero(~free)
    return int(taken[taken < peak].max(initial=-1)) + 1, int(taken[taken > peak].min(initial=len(free)))


# Whether a moment is there at all: one scale from 0 to 1 for similarities, on which a match begins at a half.
CONFIDENT = 0.5
_WIDTH = 0.05  # the lead in similarity that scores 0.85
_SHORT_CLIP_SECONDS = 15
# The best of more frames is higher by chance. The rise stops at the most footage on which it was checked.
_RISE = 0.01
_MOST_CLIPS = 300
_UNKNOWN_WORDS_RISE = 0.2  # Nonsense lies close to the generic sentences, so its direction points anywhere.
# For the default encoders. docs/search_method.md says how these were chosen.
_EXAMPLE_LEVEL = 0.82
_SPEECH_LEVEL = 0.48  # in five minutes of talk
_SPEECH_RISE = 0.02
_MOST_TALKS = 120


class MatchScale(NamedTuple):
    """`level` is the similarity that scores a half. Unless it `is_measured`, scores only rank."""

    level: float = 0.0
    is_measured: bool = False

    @classmethod
    def of(cls, encoder: SentenceEncoder, query: str, seconds: float) -> "MatchScale":
        """For a query that is looked for in so many seconds of footage."""
        if encoder.match_level is None:
            return cls()
        clips = min(max(seconds / _SHORT_CLIP_SECONDS, 1), _MOST_CLIPS)
        doubt = 0 if encoder.knows_words(query) else _UNKNOWN_WORDS_RISE
        return cls(encoder.match_level + _RISE * math.log(clips) + doubt, is_measured=True)

    @classmethod
    def of_example(cls) -> "MatchScale":
        """For a frame's row as the query."""
        return cls(_EXAMPLE_LEVEL, is_measured=True)

    @classmethod
    def of_speech(cls, seconds: float, is_default_encoder: bool) -> "MatchScale":
        """For so many seconds of talk. Another encoder borrows the level, so that its scores can join a list."""
        talks = min(max(seconds / 300, 1), _MOST_TALKS)
        return cls(_SPEECH_LEVEL + _SPEECH_RISE * math.log(talks), is_default_encoder)

    def score(self, similarity: Float[np.ndarray, "*shape"] | float) -> Float[np.ndarray, "*shape"]:
        """It nears its ends slowly, so that an encoder with large similarities keeps their order."""
        lead = np.asarray(similarity, np.float64) - self.level
        return np.asarray(0.5 + 0.5 * lead / np.hypot(lead, _WIDTH))

    def is_confident(self, score: float) -> bool | None:
        return score >= CONFIDENT if self.is_measured else None
