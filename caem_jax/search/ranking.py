"""Ranks moments across videos, from rows and a query's direction in their space. It is NumPy alone.

A scan of each video's summary finds the promising places. Around each, the curve's shape decides where the moment
starts and ends. Its score is then taken from the raw similarity, which is never scaled to the video it is in.
The constants were chosen on the train and val queries of Charades-CD.
"""

import collections
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from caem_jax.encoders.towers import TextTower
from caem_jax.errors import CaemError, quoted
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
_VOTERS = 60
_AGREEMENT = 0.55
_SHARPNESS = 20.0
_FEWEST_CANDIDATES = 50
_MOST_PER_VIDEO = 3


class Searchable(Protocol):
    @property
    def duration(self) -> float: ...

    @property
    def summary(self) -> Float[np.ndarray, "chunks width"]: ...

    @property
    def rows(self) -> Float[np.ndarray, "rows width"]: ...


class HeldVideo(NamedTuple):
    """A `Searchable` in memory."""

    duration: float
    summary: Float[np.ndarray, "chunks width"]
    rows: Float[np.ndarray, "rows width"]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "rows width"], duration: float, rate: float) -> "HeldVideo":
        return cls(duration, summarise(rows, rate), rows)


class Span(NamedTuple):
    """Seconds in the video of that number."""

    video: int
    start: float
    end: float
    score: float


def unit(x: Float[np.ndarray, "*shape width"]) -> Float[np.ndarray, "*shape width"]:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def rows_per_chunk(rate: float) -> int:
    return max(round(SUMMARY_SECONDS * rate), 1)


def summarise(rows: Float[np.ndarray, "rows width"], rate: float) -> Float[np.ndarray, "chunks width"]:
    """The mean unit row of every few seconds. Its product with a query is their mean similarity."""
    size = rows_per_chunk(rate)
    return np.stack([unit(rows[first : first + size]).mean(axis=0) for first in range(0, len(rows), size)])


def as_score(similarity: Float[np.ndarray, "*shape"] | float) -> Float[np.ndarray, "*shape"]:
    """Maps a similarity to the range from 0 to 1, in the same way for every video."""
    return np.asarray(1 / (1 + np.exp(-_SHARPNESS * similarity)))


def span_score(curve: Float[np.ndarray, " rows"], start: int, end: int, rate: float) -> float:
    """Halfway between the span's best few seconds and its best row, less a little of what surrounds it."""
    size = min(rows_per_chunk(rate), end - start)
    lasting = np.convolve(curve[start:end], np.ones(size) / size, "valid").max()
    return float(as_score(float((lasting + curve[start:end].max()) / 2 - _SURROUNDINGS * curve.mean())))


def rank(
    videos: Sequence[Searchable],
    direction: Float[np.ndarray, " width"],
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
    direction: Float[np.ndarray, " width"],
    rate: float,
    count: int,
    length: float,
) -> list[tuple[float, float, float]]:
    rows = video.rows
    size = rows_per_chunk(rate)
    typical = max(length * rate, 1.0)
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
def _every_span(rows: int) -> Int[np.ndarray, "spans 2"]:
    edges = np.unique(np.linspace(0, rows, _MOST_EDGES).round().astype(int))
    return edges[np.column_stack(np.triu_indices(len(edges), 1))]


def _standard(curve: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """A curve that is flat but for rounding stays flat."""
    spread = curve.std()
    return (curve - curve.mean()) / spread if spread > 1e-5 else np.zeros_like(curve)


def best_span(curve: Float[np.ndarray, " rows"], typical: float) -> tuple[int, int]:
    """The rows from `start` to before `end` where the curve is raised.

    The evidence for a span is how well a step of that shape correlates with the curve. It grows without bound as
    the fit becomes exact, so a clear event keeps its own length, while a noisy curve leans on the typical one.
    """
    spans = _every_span(len(curve))
    rows = len(curve)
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


if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

FEWEST_CANDIDATES = 20
_UNKNOWN_LONGEST = 60.0


def rerank(
    model: "Grounder",
    query: str,
    direction: Float[np.ndarray, " width"],
    videos: Sequence[Searchable],
    candidates: Sequence[Span],
    rate: float,
    per_video: int,
) -> list[Span]:
    """The model's moments around the candidates, best first and without overlaps.

    A model has only learnt to compare the moments of one video. So it ranks those, and the index's score for the
    best of them places them among other videos'.
    """
    # The model sees no more at once than it saw in training.
    reach = max(math.ceil((model.saved.features.get("longest_video") or _UNKNOWN_LONGEST) * rate), 1)
    seen: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    found = []
    for number, start, end, _ in candidates:
        if any(
            first <= start * rate and min(end * rate, len(videos[number].rows)) <= last for first, last in seen[number]
        ):
            continue
        video = videos[number]
        first = max(min(round((start + end) / 2 * rate - reach / 2), len(video.rows) - reach), 0)
        rows = np.array(video.rows[first : first + reach])
        seen[number].append((first, first + len(rows)))
        until = video.duration if first + len(rows) == len(video.rows) else (first + len(rows)) / rate
        moments = model.ground(rows, query, until - first / rate, top_k=2 * per_video)
        lead = min(int(moments[0].start * rate), len(rows) - 1)
        until_row = min(max(math.ceil(moments[0].end * rate), lead + 1), len(rows))
        level = span_score(unit(rows) @ direction, lead, until_row, rate)
        for moment in moments:
            share = moment.score / moments[0].score if moments[0].score > 0 else 1.0
            found.append(Span(number, first / rate + moment.start, first / rate + moment.end, level * share))
    return _apart(found, per_video)


def _apart(spans: Sequence[Span], per_video: int) -> list[Span]:
    kept: dict[int, list[Span]] = collections.defaultdict(list)
    for span in sorted(spans, key=lambda span: -span.score):
        others = kept[span.video]
        if len(others) < per_video and all(span.end <= other.start or other.end <= span.start for other in others):
            others.append(span)
    return sorted((span for others in kept.values() for span in others), key=lambda span: -span.score)


MAX_CHARACTERS = 10_000
# Some frames are close to every sentence. Subtracting the mean of sentences that say nothing takes that lead away.
GENERIC_SENTENCES = (
    "someone does something",
    "someone holds something",
    "someone goes somewhere",
    "a person is there",
    "a person uses something",
    "a person looks at something",
    "something happens",
    "something moves",
    "something is there",
    "a thing is in a place",
    "a place is seen",
    "a view of something",
)


def check_queries(queries: Sequence[str]) -> None:
    if isinstance(queries, str):
        raise CaemError("Give a list of queries, not one string.")
    for query in queries:
        if not isinstance(query, str) or not any(character.isalnum() for character in query):
            raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
        if len(query) > MAX_CHARACTERS:
            raise CaemError(f"The query {quoted(query)} has over {MAX_CHARACTERS:,} characters. Give one sentence.")


def generic_vector(encoder: TextTower) -> Float[np.ndarray, " width"]:
    return unit(encoder.sentence_vectors(GENERIC_SENTENCES)).mean(axis=0)


def directions(
    encoder: TextTower, queries: Sequence[str], generic: Float[np.ndarray, " width"]
) -> Float[np.ndarray, "queries width"]:
    for query in encoder.too_long(queries):
        warnings.warn(f"The query {quoted(query)} was cut to the encoder's {encoder.length} tokens.", stacklevel=2)
    return centred(encoder.sentence_vectors(queries), generic)


def centred(
    sentences: Float[np.ndarray, "queries width"], generic: Float[np.ndarray, " width"]
) -> Float[np.ndarray, "queries width"]:
    return unit(unit(sentences) - generic)
