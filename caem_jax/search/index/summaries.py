"""A video's rows in brief, as a byte for each number of every few seconds, and stretches of its rows."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Float, Int8

from caem_jax.readers.features import unit_rows

SUMMARY_SECONDS = 4.0
_CHUNKS_AT_ONCE = 256
UNIT = 127  # stands for 1 in a summary. Rounding moves a similarity by about 0.002, and the rows are read afterwards.

Edge = TypeVar("Edge", int, float)
Summary = Int8[np.ndarray, "chunks width"]


class Searchable(Protocol):
    """What ranking reads of a video."""

    @property
    def duration(self) -> float: ...

    @property
    def summary(self) -> Summary: ...

    @property
    def rows(self) -> Float[np.ndarray, "rows width"]: ...


class InMemoryVideo(NamedTuple):
    """A `Searchable` in memory."""

    duration: float
    summary: Summary
    rows: Float[np.ndarray, "rows width"]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "rows width"], duration: float, rate: float) -> "InMemoryVideo":
        return cls(duration, summarise(rows, rate), rows)


def rows_per_chunk(rate: float) -> int:
    return max(round(SUMMARY_SECONDS * rate), 1)


def summarise(rows: Float[np.ndarray, "rows width"], rate: float) -> Summary:
    """The mean unit row of every few seconds. Its product with a query is their mean similarity."""
    size = rows_per_chunk(rate)
    parts = []
    for first in range(0, len(rows), size * _CHUNKS_AT_ONCE):
        units = unit_rows(rows[first : first + size * _CHUNKS_AT_ONCE])
        firsts = np.arange(0, len(units), size)
        parts.append(as_summary(np.add.reduceat(units, firsts) / np.diff(firsts, append=len(units))[:, None]))
    return np.concatenate(parts)


def as_summary(means: Float[np.ndarray, "*shape"]) -> Int8[np.ndarray, "*shape"]:
    """A byte for each number, since reading the summaries is most of a search's time."""
    return np.rint(means * UNIT).astype(np.int8)


def mean_row(summary: Summary) -> Float[np.ndarray, " width"]:
    return summary.mean(axis=0, dtype=np.float32) / UNIT


def stretches(places: Iterable[tuple[Edge, Edge]], rows: Edge) -> list[tuple[Edge, Edge]]:
    """Cuts ranges of rows to their video, and joins those that touch."""
    joined: list[tuple[Edge, Edge]] = []
    for first, last in sorted(places):
        if joined and first <= joined[-1][1]:
            joined[-1] = (joined[-1][0], min(max(last, joined[-1][1]), rows))
        else:
            joined.append((max(first, 0), min(last, rows)))
    return joined
