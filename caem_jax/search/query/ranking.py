"""Ranks moments across videos. A scan of their summaries decides which rows the zero-shot rule gets to read."""

import bisect
import collections
import concurrent.futures
import functools
import heapq
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from caem_jax.encoders.queries import EncodedQuery
from caem_jax.inference import moments
from caem_jax.inference.moments import CONFIDENT, NO_HINT, LengthHint, MatchScale
from caem_jax.search.index.summaries import UNIT, Searchable, rows_per_chunk, stretches

_CHUNKS_PER_BLOCK = 15
_VIDEOS_AT_ONCE = 250
_MOST_THREADS = 4
_FEWEST_BLOCKS = 50
_MOST_PER_VIDEO = 3
_REPEAT = 0.98  # the factor on the score with which each further moment of one video competes for the list
_FEW_VIDEOS = 5  # The mean of so few videos says half as much about a sentence as that of many.
_DILUTION = 0.05  # how far a short event's similarity may lie above that of its chunk


class ScoredSpan(NamedTuple):
    """A span of seconds in the video of that number, with its score and the words that are unseen there."""

    video: int
    start: float
    end: float
    score: float
    unseen: tuple[str, ...] = ()

    def overlaps(self, start: float, end: float) -> bool:
        return self.start < end and start < self.end


def fair_share(top_k: int, videos: int) -> int:
    """How many results one video may have: up to a third of the list, and more only if few videos could fill it."""
    return max(min(math.ceil(top_k / 3), _MOST_PER_VIDEO), math.ceil(top_k / max(videos, 1)))


def best_first(spans: Iterable[ScoredSpan]) -> list[ScoredSpan]:
    return sorted(spans, key=lambda span: -span.score)


def drop_overlapping(spans: Iterable[ScoredSpan]) -> list[ScoredSpan]:
    """Best first, without those that overlap a better one."""
    kept: dict[int, list[ScoredSpan]] = collections.defaultdict(list)
    for span in best_first(spans):
        own = kept[span.video]  # in the order of time
        after = bisect.bisect(own, span)
        if not any(span.overlaps(other.start, other.end) for other in own[max(after - 1, 0) : after + 1]):
            own.insert(after, span)
    return best_first(itertools.chain.from_iterable(kept.values()))


def usual_scale(means: Sequence[Float[np.ndarray, " width"]], direction: Float[np.ndarray, " width"]) -> MatchScale:
    """For an encoder with no known level. Some sentences are close to all footage, which the videos' mean rows show."""
    return MatchScale(sum(float(mean @ direction) for mean in means) / (len(means) + _FEW_VIDEOS))


def shortlist(
    spans: Iterable[ScoredSpan], top_k: int, per_video: int | None, videos: int, scale: MatchScale
) -> list[ScoredSpan]:
    """The best of them. Without `per_video`, a video exceeds its fair share where the others have no match to offer."""
    share = per_video or fair_share(top_k, videos)
    counts: collections.Counter[int] = collections.Counter()
    claims = {}
    for span in best_first(spans):
        is_extra = counts[span.video] >= share
        tier, claim = _claim(counts[span.video], span, scale)
        counts[span.video] += 1
        if not (is_extra and per_video):
            claims[span] = (tier, is_extra, claim)
    return best_first(sorted(claims, key=claims.__getitem__)[:top_k])


def _claim(place: int, span: ScoredSpan, scale: MatchScale) -> tuple[int, float]:
    """Sorts the strongest claim to be listed first. `place` counts the better moments of the same video."""
    is_only_close = scale.is_confident(span.score) is False
    tier = 0 if not is_only_close else 1 if span.unseen else 2
    return tier, -span.score * _REPEAT**place


def _chunk_similarities(
    videos: Sequence[Searchable], direction: Float[np.ndarray, " width"]
) -> list[Float[np.ndarray, " chunks"]]:
    per_unit = (direction / UNIT).astype(np.float32)

    def of_part(first: int) -> list[Float[np.ndarray, " chunks"]]:
        part = videos[first : first + _VIDEOS_AT_ONCE]
        return [np.dot(video.summary.astype(np.float32), per_unit) for video in part]  # On threads it beats `@`.

    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(itertools.chain.from_iterable(pool.map(of_part, range(0, len(videos), _VIDEOS_AT_ONCE))))


class SummaryScan:
    """One query's pass over the summaries. The spans that it gives never overlap.

    Args:
        videos: What to search.
        query: What to look for.
        rate: Rows a second.
        scale: Turns similarities into scores.
        hint: What the user knows of a moment's length.
        is_there: Asked of a video's number before its rows are read.
    """

    def __init__(
        self,
        videos: Sequence[Searchable],
        query: EncodedQuery,
        rate: float,
        scale: MatchScale,
        hint: LengthHint = NO_HINT,
        is_there: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self._videos = videos
        self._query = query
        self._rate = rate
        self._scale = scale
        self._hint = hint
        self._is_there = is_there
        self._coarse = _chunk_similarities(videos, query.direction)

    def best(self, top_k: int, per_video: int | None = None) -> list[ScoredSpan]:
        """The `shortlist` of all moments. Only those that could be on it have their ends worked out."""
        share = per_video or fair_share(top_k, len(self._videos))
        wanted = max(_FEWEST_BLOCKS, 2 * top_k)
        blocks = {number: self._blocks(number) for number in itertools.islice(self._promising(), wanted)}
        leading = sorted(value for own in blocks.values() for value in np.sort(own)[-share:])
        floor = leading[-wanted] if len(leading) >= wanted else -np.inf
        curves = {}
        for number, own in blocks.items():
            # The scan is coarse, so a video's best moment may lie in its second or third block.
            most = max(per_video or top_k, _MOST_PER_VIDEO)
            chosen = own >= floor
            chosen[np.argsort(-own, kind="stable")[most:]] = False
            if chosen.any():
                curves[number] = self._curves(number, chosen)
        leaders = heapq.nlargest(top_k, curves, lambda number: max(curve.best for curve in curves[number].values()))
        streams = {number: enumerate(self._spans(number, curves[number])) for number in leaders}
        found = self._strongest([itertools.islice(stream, share) for stream in streams.values()], top_k)
        if not per_video:
            matches = [span for span in found if self._scale.is_confident(span.score)]
            fitting = collections.Counter(span.video for span in found if span.unseen)
            fitting.update(span.video for span in matches)
            # A full list only takes further moments that fit, and those come from a video that has its share of them.
            others = [streams[number] for number in leaders if len(found) < top_k or fitting[number] == share]
            found += self._strongest(others, top_k - len(matches))
        return shortlist(found, top_k, per_video, len(self._videos), self._scale)

    def matches(self) -> list[ScoredSpan]:
        """Every span that reaches the scale's level."""
        found: list[ScoredSpan] = []
        floor = self._scale.least_similarity - _DILUTION
        for number in self._promising(floor):
            spans = self._spans(number, self._curves(number, self._blocks(number) >= floor))
            found += itertools.takewhile(lambda span: span.score >= CONFIDENT, spans)
        return best_first(found)

    def _promising(self, floor: float = -math.inf) -> Iterator[int]:
        """The numbers of the videos, in the order of their best chunks."""
        if not self._videos:
            return iter(())
        firsts = np.cumsum([0, *map(len, self._coarse[:-1])])
        best = np.maximum.reduceat(np.concatenate(self._coarse), firsts)
        order = np.argsort(-best, kind="stable")
        return filter(self._is_there, order[best[order] >= floor].tolist())

    def _blocks(self, number: int) -> Float[np.ndarray, " blocks"]:
        """The best chunk of every minute."""
        coarse = self._coarse[number]
        return np.maximum.reduceat(coarse, np.arange(0, len(coarse), _CHUNKS_PER_BLOCK))

    def _curves(self, number: int, blocks: Bool[np.ndarray, " blocks"]) -> dict[int, moments.Curve]:
        """Of the stretches around those blocks, by their first rows."""
        video = self._videos[number]
        size = _CHUNKS_PER_BLOCK * rows_per_chunk(self._rate)
        reach = self._hint.reach_rows(1 / self._rate)
        places = [(block * size - reach, (block + 1) * size + reach) for block in np.flatnonzero(blocks).tolist()]

        def read(first: int, start: int, end: int) -> Float[np.ndarray, "rows width"]:
            return video.rows[first + start : first + end]  # Rows that were kept would each keep a file open.

        return {
            first: moments.Curve(
                functools.partial(read, first), last - first, self._query, 1 / self._rate, self._hint, self._scale
            )
            for first, last in stretches(places, len(video.rows))
        }

    def _spans(self, number: int, curves: dict[int, moments.Curve]) -> Iterator[ScoredSpan]:
        """A video's moments, best first."""
        video = self._videos[number]

        def in_seconds(first: int, curve: moments.Curve) -> Iterator[ScoredSpan]:
            for start, end, height, unseen in curve.moments():
                is_last = (first + end + 0.5) / self._rate >= video.duration
                until = video.duration if is_last else (first + end) / self._rate
                yield ScoredSpan(number, (first + start) / self._rate, until, float(self._scale.score(height)), unseen)

        return heapq.merge(*itertools.starmap(in_seconds, curves.items()), key=lambda span: -span.score)

    def _strongest(self, streams: Sequence[Iterable[tuple[int, ScoredSpan]]], count: int) -> list[ScoredSpan]:
        merged = heapq.merge(*streams, key=lambda placed: _claim(placed[0], placed[1], self._scale))
        return [span for _, span in itertools.islice(merged, count)]
