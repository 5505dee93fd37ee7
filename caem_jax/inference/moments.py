"""The zero-shot rule: from rows and a sentence's direction to a curve, to moments and their scores. NumPy alone.

The curve's peaks say where moments are, and rank them by a height that nothing rescales. Each moment's ends then
come from the footage near its peak alone. docs/recipes.md explains the terms, and how their weights were chosen.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.encoders.queries import EncodedQuery
from caem_jax.inference.ends import SpanEvidence, Steps
from caem_jax.inference.rule import RULE, Rule
from caem_jax.spans import span_iou

CONFIDENT = 0.5


class MatchScale(NamedTuple):
    """Whether a moment is there at all: a scale from 0 to 1 for similarities, on which a match begins at a half.

    Attributes:
        level: The similarity that scores a half.
        is_measured: Without this, scores only rank.
    """

    level: float = 0.0
    is_measured: bool = False

    @classmethod
    def of(cls, query: EncodedQuery, seconds: float) -> "MatchScale":
        """For a query that is looked for in so many seconds of footage."""
        if query.level is None:
            return cls()
        clips = min(max(seconds / RULE.clip_seconds, 1), RULE.most_clips)
        level = query.level + RULE.rise * math.log(clips)
        level += RULE.things_rise * math.log(query.things_named)
        if not query.is_known:
            level += RULE.unknown_words_rise
        return cls(level, is_measured=True)

    @classmethod
    def of_example(cls) -> "MatchScale":
        """For a frame's row as the query."""
        return cls(RULE.example_level, is_measured=True)

    @classmethod
    def of_speech(cls, seconds: float, is_default_encoder: bool) -> "MatchScale":
        """For so many seconds of talk. Another encoder borrows the level, so that its scores can join a list."""
        talks = min(max(seconds / RULE.talk_seconds, 1), RULE.most_talks)
        return cls(RULE.speech_level + RULE.speech_rise * math.log(talks), is_default_encoder)

    @property
    def least_similarity(self) -> float:
        """The lowest from which the curve's bonus can reach the level."""
        return self.level - RULE.most_bonus

    def score(self, similarity: Float[np.ndarray, "*shape"] | float) -> Float[np.ndarray, "*shape"]:
        """It nears its ends slowly, so that an encoder with large similarities keeps their order."""
        lead = np.asarray(similarity, np.float64) - self.level
        return np.asarray(0.5 + 0.5 * lead / np.hypot(lead, RULE.score_width))

    def is_confident(self, score: float) -> bool | None:
        return score >= CONFIDENT if self.is_measured else None


class LengthHint(NamedTuple):
    """What the user knows of a moment's length: its typical seconds, and the standard deviation of their logarithm."""

    seconds: float | None = None
    spread: float | None = None

    def rows_per_step(self, row_seconds: float) -> int:
        return max(round((self.seconds or RULE.usual_seconds) / RULE.steps_per_moment / row_seconds), 1)

    def reach_rows(self, row_seconds: float) -> int:
        return RULE.reach * self.rows_per_step(row_seconds)


NO_HINT = LengthHint()
NO_SCALE = MatchScale()


class RowSpan(NamedTuple):
    """The rows from `start` to before `end`, with the words that keep it from being a match."""

    start: int
    end: int
    height: float
    unseen: tuple[str, ...] = ()


class Curve:
    """How well each step of some footage fits a sentence. Its cost is linear in the number of rows.

    Args:
        read: Gives the rows from one number to before another. It is asked again for those around each moment, so
            that a search need not hold the rows of all its videos.
        rows: How many there are.
        query: What to look for. If it names several things, a step must bear out each to be a match.
        row_seconds: How long a row lasts.
        hint: What the user knows of a moment's length.
        scale: Gives the level of a match.
        rule: The constants.

    Attributes:
        rows: As given.
        best: The height of the best moment.
    """

    def __init__(
        self,
        read: Callable[[int, int], Float[np.ndarray, "rows width"]],
        rows: int,
        query: EncodedQuery,
        row_seconds: float,
        hint: LengthHint = NO_HINT,
        scale: MatchScale = NO_SCALE,
        rule: Rule = RULE,
    ) -> None:
        self._rule = rule
        self._query = query
        self._scale = scale
        self.rows = rows
        self._read = read
        self._hint = hint
        self._size = hint.rows_per_step(row_seconds)
        self._typical_steps = (hint.seconds or rule.usual_seconds) / (row_seconds * self._size)
        vectors, scales = self._steps(0, math.ceil(rows / self._size))
        self._similarity = (vectors @ query.direction * scales).astype(np.float64)
        self._generic = np.zeros(len(scales)) if query.generic is None else vectors @ query.generic * scales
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
        self._clearest = _best_nearby(np.where(self._shows, self._similarity, -1), rule.best_step_reach)
        heights = self._lasting + self._bonus()
        self._heights = np.where(self._shows, heights, heights[self._shows].min())
        self._unseen = self._unseen_words(vectors, scales)
        just_short = scale.level - rule.unseen_drop + rule.unseen_slope * (self._heights - scale.level)
        self._heights = np.where(self._unseen.any(axis=1), np.minimum(self._heights, just_short), self._heights)
        self.best = float(self._heights.max())

    @classmethod
    def of(
        cls,
        rows: Float[np.ndarray, "rows width"],
        query: EncodedQuery,
        row_seconds: float,
        hint: LengthHint = NO_HINT,
        scale: MatchScale = NO_SCALE,
        rule: Rule = RULE,
    ) -> "Curve":
        return cls(lambda first, last: rows[first:last], len(rows), query, row_seconds, hint, scale, rule)

    def by_row(self) -> Float[np.ndarray, " rows"]:
        """The height that a moment would have if its peak lay at each row."""
        return np.repeat(self._heights, self._size)[: self.rows]

    def moments(self, overlap: float | None = None) -> Iterator[RowSpan]:
        """Best first, and apart. With `overlap`, other readings of their ends join them, up to that IoU.

        Those readings stay below the level, so that they never push out a match.
        """
        if overlap is None:
            yield from self._in_order(None)
            return
        given = np.zeros((0, 2))
        for found in self._in_order(overlap):
            if span_iou(given, np.array([found[:2]], float)).max(initial=0) <= overlap:
                given = np.vstack([given, found[:2]])
                yield found

    def _in_order(self, overlap: float | None) -> Iterator[RowSpan]:
        ceiling = self._scale.level if self._scale.is_measured else math.inf
        free = np.ones(len(self._heights), bool)
        waiting: list[tuple[float, int, int, int]] = []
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
            yield self._found(-self._heights[peak], start, end, peak)
            for loss, start, end in others:
                heapq.heappush(waiting, (loss - min(self._heights[peak], ceiling), start, end, peak))
        yield from (self._found(*reading) for reading in sorted(waiting))

    def _found(self, negated: float, start: int, end: int, peak: int) -> RowSpan:
        unseen = tuple(itertools.compress(self._query.things, self._unseen[peak]))
        return RowSpan(start * self._size, min(end * self._size, self.rows), -float(negated), unseen)

    def _unseen_words(
        self, vectors: Float[np.ndarray, "steps width"], scales: Steps
    ) -> Bool[np.ndarray, "steps things"]:
        """A word that is borne out fits by itself, and the sentence fits better with it than without.

        The further sentences are encoded only if a step comes near the level.
        """
        query = self._query
        lead = (self._heights - self._scale.level)[:, None]
        is_near = lead >= -self._rule.near
        if len(query.things) < 2 or query.counterfactuals is None or not is_near.any():
            return np.zeros((len(lead), 0), bool)
        alone, without = (
            np.column_stack([self._smoothed(vectors @ direction * scales, 1) for direction in directions])
            for directions in query.counterfactuals()
        )
        gain = self._smoothed(self._similarity, 1)[:, None] - without
        # A step has its height from the clearest one nearby, and so it has that one's words.
        rest_matches = lead >= gain[self._clearest].clip(max=0)
        support = (alone + gain)[self._clearest] + lead.clip(min=0)
        return is_near & rest_matches & (support < self._rule.support)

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
        stir = self._smoothed(self._change, 2) - self._smoothed(self._change, 15)
        bonus = rule.best_step_share * (self._similarity[self._clearest] - self._lasting) + rule.change_share * stir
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
            self._generic[near],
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


def _best_nearby(values: Steps, reach: int) -> Int[np.ndarray, " steps"]:
    """For each step, the step within reach that has the highest value."""
    nearby = np.add.outer(np.arange(len(values)), np.arange(-reach, reach + 1)).clip(0, len(values) - 1)
    return nearby[np.arange(len(values)), values[nearby].argmax(axis=1)]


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
