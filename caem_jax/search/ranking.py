"""Ranks moments across videos, from rows and a query's direction in their space. It is NumPy alone.

A scan of each video's summary finds the promising places. Around each, the curve's shape decides where the moment
starts and ends. Its score is then taken from the raw similarity, which is never scaled to the video it is in.
The constants were chosen on the train and val queries of Charades-CD.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from caem_jax.spans import span_iou

TYPICAL_SECONDS = 8.0
SUMMARY_SECONDS = 4.0
_LENGTH_SPREAD, _MOST_DOUBT = 0.4, 8.0  # of the log-normal prior on a moment's length, and the most that it can cost
_PEAK_STRESS = 0.7  # how much more a curve's high values count than its low ones
_SURROUNDINGS = 0.3  # the share of their similarity that a moment's score loses
_REPEAT = 0.9  # the factor on the score of each further moment of one video
_EVIDENCE = 4.0  # the weight of the curve's shape against that prior
_CONTEXT = 5  # the typical lengths around a promising place that are looked at
_MOST_EDGES = 64
_VOTERS, _AGREEMENT = 60, 0.55
_SHARPNESS = 20.0
_FEWEST_CANDIDATES = 50
_MOST_PER_VIDEO = 3


class Searchable(Protocol):
    @property
    def duration(self) -> float: ...

    @property
    def summary(self) -> Float[np.ndarray, "c d"]: ...

    @property
    def rows(self) -> Float[np.ndarray, "n d"]: ...


class HeldVideo(NamedTuple):
    """A `Searchable` in memory."""

    duration: float
    summary: Float[np.ndarray, "c d"]
    rows: Float[np.ndarray, "n d"]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "n d"], duration: float, rate: float) -> "HeldVideo":
        return cls(duration, summarise(rows, rate), rows)


class Span(NamedTuple):
    """Seconds in the video of that number."""

    video: int
    start: float
    end: float
    score: float


def unit(x: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def rows_per_chunk(rate: float) -> int:
    return max(round(SUMMARY_SECONDS * rate), 1)


def summarise(rows: Float[np.ndarray, "n d"], rate: float) -> Float[np.ndarray, "c d"]:
    """The mean unit row of every few seconds. Its product with a query is their mean similarity."""
    size = rows_per_chunk(rate)
    return np.stack([unit(rows[first : first + size]).mean(axis=0) for first in range(0, len(rows), size)])


def as_score(similarity: Float[np.ndarray, "*n"] | float) -> Float[np.ndarray, "*n"]:
    """Maps a similarity to the range from 0 to 1, in the same way for every video."""
    return np.asarray(1 / (1 + np.exp(-_SHARPNESS * similarity)))


def span_score(curve: Float[np.ndarray, " n"], start: int, end: int, rate: float) -> float:
    """Halfway between the span's best few seconds and its best row, less a little of what surrounds it."""
    size = min(rows_per_chunk(rate), end - start)
    lasting = np.convolve(curve[start:end], np.ones(size) / size, "valid").max()
    return float(as_score(float((lasting + curve[start:end].max()) / 2 - _SURROUNDINGS * curve.mean())))


def rank(
    videos: Sequence[Searchable],
    direction: Float[np.ndarray, " d"],
    rate: float,
    top_k: int,
    *,
    per_video: int,
    length: float = TYPICAL_SECONDS,
    is_there: Callable[[int], bool] = lambda _: True,
) -> list[Span]:
    """The best spans, best first. They never overlap.

    Args:
        videos: What to search.
        direction: The query, at unit length.
        rate: Rows a second.
        top_k: How many spans to give at most.
        per_video: How many of them one video may have.
        length: A typical moment's seconds.
        is_there: Asked of a video's number before its rows are read.
    """
    if not videos:
        return []
    coarse = [video.summary @ direction for video in videos]
    firsts = np.cumsum([0, *map(len, coarse[:-1])])
    best = np.maximum.reduceat(np.concatenate(coarse), firsts)
    wanted = max(_FEWEST_CANDIDATES, 2 * top_k)
    chosen = list(itertools.islice(filter(is_there, np.argsort(-best, kind="stable").tolist()), wanted))
    # A video's second place is looked at only if it promises as much as the first of the last video chosen.
    floor = best[chosen[-1]] if len(chosen) == wanted else -np.inf
    found = []
    for number in chosen:
        chunks = np.argsort(-coarse[number], kind="stable")[: np.count_nonzero(coarse[number] >= floor)].tolist()
        # The scan is coarse, so a video's best span may lie at its second or third place.
        spans = _spans_in(videos[number], chunks, direction, rate, max(per_video, _MOST_PER_VIDEO), length)
        found += [Span(number, *span) for span in spans[:per_video]]
    return sorted(found, key=lambda span: -span.score)[:top_k]


def fair_share(top_k: int, videos: int) -> int:
    """How many results one video may have: up to a third of the list, and more only if few videos could fill it."""
    return max(min(math.ceil(top_k / 3), _MOST_PER_VIDEO), math.ceil(top_k / max(videos, 1)))


def _spans_in(
    video: Searchable,
    chunks: list[int],
    direction: Float[np.ndarray, " d"],
    rate: float,
    count: int,
    length: float,
) -> list[tuple[float, float, float]]:
    rows, size, typical = video.rows, rows_per_chunk(rate), max(length * rate, 1.0)
    reach = max(round(_CONTEXT * typical), 2 * size)
    free = np.ones(len(rows), bool)
    found: list[tuple[float, float, float]] = []
    for chunk in chunks:
        place = min(chunk * size + size // 2, len(rows) - 1)
        while free[place] and len(found) < count:
            first, last = _free_stretch(free, place, reach)
            if found and last - first < typical / 2:
                break  # It is only the fringe of a span already found.
            curve = unit(np.asarray(rows[first:last])) @ direction
            start, end = best_span(curve, typical)
            until = video.duration if first + end == len(rows) else (first + end) / rate
            found.append(((first + start) / rate, until, span_score(curve, start, end, rate)))
            margin = math.ceil(typical / 4)
            free[max(first + start - margin, 0) : first + end + margin] = False
        if len(found) == count:
            break
    found.sort(key=lambda span: -span[2])
    return [(start, end, score * _REPEAT**place) for place, (start, end, score) in enumerate(found)]


def _free_stretch(free: np.ndarray, place: int, reach: int) -> tuple[int, int]:
    """Up to `reach` rows around `place`, none of them taken."""
    first = max(min(place - reach // 2, len(free) - reach), 0)
    taken = first + np.flatnonzero(~free[first : first + reach])
    last = min(first + reach, len(free))
    return int(taken[taken < place].max(initial=first - 1)) + 1, int(taken[taken > place].min(initial=last))


@functools.lru_cache(maxsize=256)
def _every_span(rows: int) -> Int[np.ndarray, "s 2"]:
    edges = np.unique(np.linspace(0, rows, _MOST_EDGES).round().astype(int))
    return edges[np.column_stack(np.triu_indices(len(edges), 1))]


def _standard(curve: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """A curve that is flat but for rounding stays flat."""
    return (curve - curve.mean()) / spread if (spread := curve.std()) > 1e-5 else np.zeros_like(curve)


def best_span(curve: Float[np.ndarray, " n"], typical: float) -> tuple[int, int]:
    """The rows from `start` to before `end` where the curve is raised.

    The evidence for a span is how well a step of that shape correlates with the curve. It grows without bound as
    the fit becomes exact, so a clear event keeps its own length, while a noisy curve leans on the typical one.
    """
    spans, rows = _every_span(len(curve)), len(curve)
    lengths = spans[:, 1] - spans[:, 0]
    sums = np.concatenate([[0], np.cumsum(_standard(np.exp(_PEAK_STRESS * _standard(curve))))])
    correlation = (sums[spans[:, 1]] - sums[spans[:, 0]]) / np.sqrt(np.maximum(lengths * (rows - lengths), 1))
    prior = -np.minimum((np.log(lengths / typical) / _LENGTH_SPREAD) ** 2 / 2, _MOST_DOUBT)
    logits = _EVIDENCE * np.arctanh(np.clip(correlation, -0.999, 0.999)) + prior
    # The likeliest spans vote for the one that agrees best with them all.
    top = np.argsort(-logits, kind="stable")[:_VOTERS]
    overlap = span_iou(spans[top, None], spans[None, top])
    start, end = spans[top[(np.exp(logits[top] - logits.max()) @ (overlap + (overlap >= _AGREEMENT))).argmax()]]
    return int(start), int(end)
