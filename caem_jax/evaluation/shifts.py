"""Tests with other footage: DCM's noise in front (Yang et al., 2021), other videos around, another video, or all."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from caem_jax.data.corpus import Corpus
from caem_jax.data.footage import Rows
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation.answers import Answers
from caem_jax.evaluation.run_metrics import RunMetrics
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows
from caem_jax.readers.stores import MAX_VALUES

Answerer = Callable[[Sequence[Query]], Answers]


class Shift(NamedTuple):
    """What is done to each test video. Train stays as it is, for the blind baselines."""

    seconds: float = 0.0  # of noise in front
    among: int = 1  # videos, of which it is one
    corpus: bool = False  # whether each query is put to every video of its split

    def applied(self, corpus: Corpus) -> Corpus:
        if self.among < 1:
            raise CaemError(f"{argument('among')} counts the test video too, so give 1 or more, not {self.among}.")
        if self.corpus and self.among > 1:
            raise CaemError(
                f"{argument('corpus', True)} searches every video of the split already. Leave out {argument('among')}."
            )
        if self != NO_SHIFT:
            corpus = dataclasses.replace(corpus, absent=[])
        corpus = shifted(corpus, self.seconds) if self.seconds else corpus
        return hide_among_others(corpus, self.among) if self.among > 1 else corpus

    def notes(self) -> list[str]:
        notes = []
        if self.seconds:
            notes.append(f"Each video has {self.seconds:g} s of noise in front, as in DCM's test.")
        if self.among > 1:
            notes.append(
                f"Each video is hidden among others of its split, {self.among} in a row as far as the split has them."
            )
        if self.corpus:
            notes.append("Each query is put to every video of its split, and a hit must be in the right one.")
        return notes

    def recorded_in(self, result: RunMetrics) -> RunMetrics:
        return result._replace(shift=self.seconds, among=self.among, corpus=self.corpus)


NO_SHIFT = Shift()


def _random(name: str) -> np.random.Generator:
    return np.random.default_rng(list(hashlib.sha256(name.encode(errors="replace")).digest()))


def shift_rows(
    rows: Float[np.ndarray, "rows width"], video: str, duration: float, *, seconds: float
) -> Float[np.ndarray, "shifted width"]:
    """A video's raw rows, with `seconds` of noise in front. `duration` is the video's own, before the shift.

    The noise depends only on the video's id. DCM scales all rows to unit length after joining them. Here the noise
    takes the mean length of the real rows instead, which is the same to a model that scales its rows, and keeps the
    noise from outweighing the video in a model that first subtracts the mean row.
    """
    count = round(seconds * len(rows) / duration)
    width = rows.shape[1]
    if seconds < 0 or (count + len(rows)) * width > MAX_VALUES:
        raise CaemError(f"{video} cannot be shifted by {seconds:g} s. Give a shift from 0 to about a video's length.")
    random = _random(video)
    noise = unit_rows(random.standard_normal((count, width), np.float32)) * np.linalg.norm(rows, axis=1).mean()
    return np.concatenate([noise.astype(rows.dtype), rows])


def shift_queries(queries: Sequence[Query], *, seconds: float, drop_long: bool = False) -> list[Query]:
    """The queries of the shifted videos. `drop_long` leaves out moments of half the video or more, as DCM does on
    ActivityNet, since the whole video still answers those."""
    return [
        query._replace(
            duration=query.duration + seconds,
            windows=tuple((start + seconds, end + seconds) for start, end in query.windows),
            saliency=(),
        )
        for query in queries
        if not (drop_long and any(end - start >= query.duration / 2 for start, end in query.windows))
    ]


def shifted(corpus: Corpus, seconds: float) -> Corpus:
    drop_long = corpus.settings.benchmark.has_long_moments
    moved = {
        split: queries if split == "train" else shift_queries(queries, seconds=seconds, drop_long=drop_long)
        for split, queries in corpus.splits.items()
    }
    durations = {query.video: query.duration for query in corpus.queries()}

    def read(video: str) -> Rows:
        return shift_rows(corpus.features.read(video), video, durations[video], seconds=seconds)

    rows = {
        video: count + round(seconds * count / durations.get(video, np.inf))
        for video, count in corpus.scan.rows.items()
    }
    return _with_videos(corpus, {split: own for split, own in moved.items() if own}, read, rows)


def hide_among_others(corpus: Corpus, among: int) -> Corpus:
    """Each video becomes a reel of `among` videos of its split, which follow from its id, as their order does.

    The reel plays at the video's own rate of rows, so a label moves by exactly what its rows moved.
    """
    rows = corpus.scan.rows
    reels: dict[str, list[str]] = {}

    def moved(query: Query) -> Query:
        reel = reels[query.video]
        row_seconds = query.duration / rows[query.video]
        offset = row_seconds * sum(rows[video] for video in reel[: reel.index(query.video)])
        windows = tuple((start + offset, end + offset) for start, end in query.windows)
        return query._replace(duration=row_seconds * sum(rows[video] for video in reel), windows=windows, saliency=())

    splits = dict(corpus.splits)
    for split in (split for split in splits if split != "train"):
        videos = sorted({query.video for query in splits[split]})
        for number, video in enumerate(videos):
            random = _random(video)
            others = random.choice(len(videos) - 1, min(among, len(videos)) - 1, replace=False)
            order = random.permutation([number, *(others + (others >= number))])
            reels.setdefault(video, [videos[place] for place in order])
        splits[split] = [moved(query) for query in splits[split]]

    def read(video: str) -> Rows:
        return np.concatenate([corpus.features.read(part) for part in reels[video]])

    joined = {video: sum(rows[part] for part in reel) for video, reel in reels.items()}
    return _with_videos(corpus, splits, read, rows | joined)


def _with_videos(
    corpus: Corpus, splits: dict[str, list[Query]], read: Callable[[str], Rows], rows: dict[str, int]
) -> Corpus:
    features = copy.copy(corpus.features)
    features.read = read  # type: ignore[method-assign,assignment]
    return dataclasses.replace(
        corpus, splits=splits, features=features, scan=dataclasses.replace(corpus.scan, rows=rows)
    )


def put_to_other_videos(queries: Sequence[Query]) -> list[Query]:
    """Each query, put to another of these videos, which follows from its own video and its sentence."""
    durations = {query.video: query.duration for query in queries}
    videos = sorted(durations)
    if len(videos) < 2:
        return []
    numbers = {video: number for number, video in enumerate(videos)}
    moved = []
    for query in queries:
        step = _random(query.video + query.sentence).integers(1, len(videos))
        other = videos[(numbers[query.video] + step) % len(videos)]
        moved.append(query._replace(video=other, duration=durations[other], windows=(), saliency=()))
    return moved


def across_videos(
    answer: Answerer, queries: Sequence[Query], weigh: Callable[[np.ndarray], np.ndarray] = np.ones_like
) -> Answers:
    """Each query's best moments in all of these videos. `weigh` turns presence into a factor of the scores."""
    durations = {query.video: query.duration for query in queries}
    videos = np.array(sorted(durations))
    distinct = {query.sentence: query for query in queries}
    best = np.empty((len(distinct), 0, 4))  # start, end, score and the video's number
    peaks = []
    for number, video in enumerate(tqdm(videos.tolist(), "Searching videos", delay=2, disable=None, leave=False)):
        found = answer([query._replace(video=video, duration=durations[video]) for query in distinct.values()])
        assert found.presence is not None
        own = np.dstack([found.ranked, np.full(found.ranked.shape[:2], number)])
        own[..., 2] *= weigh(found.presence)[:, None]
        peaks.append(own[:, 0, 2])
        best = np.concatenate([best, own], axis=1)
        order = np.argsort(-best[..., 2], axis=1, kind="stable")[:, : own.shape[1]]
        best = np.take_along_axis(best, order[..., None], axis=1)
    by_peak = np.argsort(-np.column_stack(peaks), axis=1, kind="stable")[:, : best.shape[1]]
    row_of = {sentence: row for row, sentence in enumerate(distinct)}
    rows = [row_of[query.sentence] for query in queries]
    return Answers(
        best[rows, :, :3],
        videos=[videos[top[~np.isnan(top[:, 0]), 3].astype(int)].tolist() for top in best[rows]],
        ranked_videos=videos[by_peak[rows]].tolist(),
    )
