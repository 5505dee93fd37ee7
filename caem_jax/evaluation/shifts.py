"""DCM's out-of-distribution test (Yang et al., SIGIR 2021): noise goes in front of each video, and the labels move."""

import copy
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from caem_jax.data.corpus import Corpus
from caem_jax.errors import CaemError
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import unit_rows
from caem_jax.readers.stores import MAX_VALUES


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
    random = np.random.default_rng(list(hashlib.sha256(video.encode()).digest()))
    noise = unit_rows(random.standard_normal((count, width), np.float32)) * np.linalg.norm(rows, axis=1).mean()
    return np.concatenate([noise.astype(rows.dtype), rows])


def shift_queries(queries: Sequence[Query], *, seconds: float, drop_long: bool = False) -> list[Query]:
    """The queries of the shifted videos. `drop_long` leaves out moments of half the video or more, as DCM does on
    ActivityNet, since the whole video still answers those."""
    return [
        query._replace(
            duration=query.duration + seconds,
            windows=tuple((start + seconds, end + seconds) for start, end in query.windows),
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

    def read(video: str) -> Float[np.ndarray, "rows width"]:
        return shift_rows(corpus.features.read(video), video, durations[video], seconds=seconds)

    features = copy.copy(corpus.features)
    features.read = read  # type: ignore[method-assign]
    return dataclasses.replace(corpus, splits={split: own for split, own in moved.items() if own}, features=features)
