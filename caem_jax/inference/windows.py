"""Lays windows over a video of any length, so that a model sees no more at once than it saw in training."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import AnyVideo, Footage, Sampling, Video
from caem_jax.data import pooling
from caem_jax.data.footage import GROWTH, Rows, jumps, window_sizes
from caem_jax.errors import CaemError
from caem_jax.storage.model_folder import SavedModel

FEWEST_ROWS = 4  # between two cuts. Less is a flicker or noise, and is passed over.
EDGE_TOKENS = 1.5  # A span that ends so near a window's edge may go on beyond it.
ANY_SPAN = (0.0, 1.0, 0.0)


@dataclasses.dataclass(frozen=True)
class EncodedVideo:
    """A video pooled for one model by `Grounder.encode`: whole, or in w windows, which may overlap.

    Attributes:
        duration: The video's length in seconds.
        windows: [w, 2], each window's start and end in seconds.
        inputs: The windows' tokens, as a `Video` of batch w.
        limits: [w, 3], the earliest start, the latest end and the least length of a window's answers, as fractions
            of it. Other windows see the other spans better.
    """

    duration: float
    windows: Float[np.ndarray, "windows 2"]
    inputs: Video
    limits: Float[np.ndarray, "windows 3"] = dataclasses.field(default_factory=lambda: np.array([ANY_SPAN]))


class WindowLayout(NamedTuple):
    rows: Int[np.ndarray, "windows 2"]
    windows: Float[np.ndarray, "windows 2"]  # in seconds
    limits: Float[np.ndarray, "windows 3"]


@dataclasses.dataclass(frozen=True)
class Windowing:
    """A model that trained on excerpts has a `footage.window`. Any other takes up to its `longest_video` whole."""

    sampling: Sampling
    center: bool
    footage: Footage
    longest_video: float | None

    @classmethod
    def of(cls, saved: SavedModel, sampling: Sampling) -> "Windowing":
        return cls(sampling, saved.settings.data.center, saved.sizes.footage, saved.features.get("longest_video"))

    @property
    def seconds(self) -> float:
        """The most that the model sees at once."""
        return window_sizes(self.footage)[-1] if self.footage.window else self.longest_video or math.inf

    def layout(self, rows: Rows, duration: float, window: float | None = None) -> WindowLayout:
        """With a `window`, all have that many seconds."""
        rate = len(rows) / duration
        if window is not None and window < min(2 / rate, duration):
            raise CaemError(f"A window of {window:g} s holds under two feature rows. Give {2 / rate:.3g} s or more.")
        if window is not None or not self.footage.window:
            spans = _overlapping(0, len(rows), min(window or self.seconds, duration) * rate)
            limits = np.tile(ANY_SPAN, (len(spans), 1))
        else:
            found = (each for first, last in self._shots(rows) for each in self._of_shot(first, last, rate))
            spans, limits = map(np.concatenate, zip(*found, strict=True))
        return WindowLayout(spans, spans / len(rows) * duration, limits)

    def _shots(self, rows: Rows) -> list[tuple[int, int]]:
        cuts = (np.flatnonzero(jumps(rows) > self.footage.cut) + 1).tolist()
        shots = itertools.pairwise([0, *cuts, len(rows)])
        return [(first, last) for first, last in shots if last - first >= FEWEST_ROWS] or [(0, len(rows))]

    def _of_shot(self, first: int, last: int, rate: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows and the limits of the windows of each size."""
        margin = EDGE_TOKENS / self.sampling.tokens
        least_rows = 0.0
        for seconds in window_sizes(self.footage):
            spans = _overlapping(first, last, seconds * rate)
            start, end = spans.T
            limits = [margin * (start > first), 1 - margin * (end < last), least_rows / (end - start)]
            yield spans, np.column_stack(limits)
            if len(spans) == 1:
                break
            least_rows = seconds * rate / GROWTH

    def encode(self, rows: Rows, duration: float, layout: WindowLayout) -> EncodedVideo:
        center = self.center
        if center and self.footage.window:  # Its excerpts were cut from centred videos.
            rows = rows - rows.mean(axis=0)
            center = False
        sums = (pooling.running_sums(rows[first:last], center) for first, last in layout.rows)
        tokens, lengths = zip(*(pooling.pool(part, self.sampling) for part in sums), strict=True)
        inputs = Video(np.stack(tokens), np.array(lengths, np.int32))
        return EncodedVideo(duration, layout.windows, inputs, layout.limits)


def batch_of(
    sampling: Sampling, places: Sequence[tuple[EncodedVideo, int]]
) -> tuple[AnyVideo, Float[np.ndarray, "batch 3"]]:
    """The model's input and the limits, for windows that are each given as a video and a number."""
    fields = [
        (video.inputs.tokens[at], video.inputs.length[at], np.float32(np.ptp(video.windows[at])), video.limits[at])
        for video, at in places
    ]
    tokens, length, seconds, limits = map(np.array, zip(*fields, strict=True))
    return sampling.video(tokens, length, seconds), limits.astype(np.float32)


def _overlapping(first: int, last: int, rows: float) -> Int[np.ndarray, "windows 2"]:
    """Windows of so many `rows`, which overlap by half or more."""
    size = min(max(round(rows), 2), last - first)
    starts = np.linspace(first, last - size, math.ceil((last - first - size) / (size / 2)) + 1).round().astype(int)
    return np.column_stack([starts, starts + size])
