"""Upright frames from a video file: at a steady rate, or a few that are quick to reach."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from caem_jax import files
from caem_jax.errors import import_extra
from caem_jax.video.source import SLACK, open_video

# Key frames that lie this many times further apart than was asked are too few.
_TOO_SPARSE = 1.5


class FrameReader:
    """Frame k is the one on screen at (k + 0.5) / `rate` seconds. `duration` is known once all are read.

    Args:
        path: A video file.
        rate: Frames a second.
        size: The width and height to which frames are resized.
        height: Without a `size`, the height to which they are resized, with their shape kept.

    Example:
        frames = list(caem_jax.FrameReader("clip.mp4", rate=1))
    """

    def __init__(
        self, path: files.PathLike, rate: float, size: tuple[int, int] | None = None, height: int = 90
    ) -> None:
        self._pil = import_extra("PIL.Image", "video", "Reading video")
        self.path = files.absolute(path)
        self._rate = rate
        self._size = size
        self._height = height
        self.is_fixed_camera = False
        self.duration = 0.0

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
        for image in self.pictures():
            size = self._size or (max(round(self._height * image.width / image.height), 1), self._height)
            yield np.asarray(image.resize(size, self._pil.Resampling.BICUBIC))

    def pictures(self, first: int = 0) -> Generator[Any, None, None]:
        """The same frames from number `first` on, as `PIL.Image`s of full size. A held frame is one object."""
        # Containers may report no frame count or duration, and rates vary, so only frame times are used.
        with open_video(self.path) as source:
            shown = image = None
            given = first
            self.duration = 0.0
            for time, coming in source.frames(first / self._rate):
                self.duration = max(self.duration, time)
                while (given + 0.5) / self._rate < self.duration:
                    given += 1
                    if image is None:
                        image = source.upright(shown or coming)
                        if shown is None and time > SLACK:  # The picture starts late.
                            image = self._pil.new("RGB", image.size)
                    yield image
                shown = coming
                image = None
            self.duration = source.end(self.duration + source.shown_for(shown))
            while (given + 0.5) / self._rate < self.duration or given == 0:
                given += 1
                image = image or source.upright(shown)
                yield image

    def sparse_pictures(self, spacing: float) -> Generator[tuple[int, Any], None, None]:
        """About one picture in `spacing` seconds, with the number of the nearest frame.

        Afterwards `duration` is close, and `is_fixed_camera` is known.
        """
        last = None
        same_views = []
        for number, picture in self._key_pictures(spacing):
            if last is not None:
                same_views.append(_is_same_view(last, picture))
            last = picture
            yield number, picture
        self.is_fixed_camera = bool(same_views) and all(same_views)

    def _key_pictures(self, spacing: float) -> Generator[tuple[int, Any], None, None]:
        with open_video(self.path) as source:
            found = 0
            for time, frame in source.key_frames(spacing):
                found += 1
                self.duration = time + source.shown_for(frame)
                yield int(time * self._rate), source.upright(frame)
            self.duration = source.end(self.duration)
        if not found or found * spacing * _TOO_SPARSE < self.duration:
            slow = FrameReader(self.path, 1 / spacing)
            for number, picture in enumerate(slow.pictures()):
                yield int((number + 0.5) * spacing * self._rate), picture
            self.duration = slow.duration


# A change is a square of this side whose mean colour moves by this many of 255 levels. Noise averages out in it.
_SIDE = 8
_LEVELS = 12
_MOST_EXPOSURE = 40  # levels by which a camera makes up for what comes into view
_GLIMPSE = (28, 28)


class ChangeDetector:
    """Compares each frame with the last one that had changed, so a slow drift adds up."""

    def __init__(self) -> None:
        self._last: np.ndarray | None = None

    def has_changed(self, frame: UInt8[np.ndarray, "height width 3"]) -> bool:
        down = frame.shape[0] // _SIDE
        across = frame.shape[1] // _SIDE
        squares = frame[: down * _SIDE, : across * _SIDE].reshape(down, _SIDE, across, _SIDE, 3).mean(axis=(1, 3))
        if self._last is not None and np.abs(squares - self._last).max() < _LEVELS:
            return False
        self._last = squares
        return True


def _is_same_view(a: Any, b: Any) -> bool:
    """Whether most of two `PIL.Image`s is alike but for its exposure, as at a fixed camera whoever walks past."""
    change = np.asarray(a.resize(_GLIMPSE), float) - np.asarray(b.resize(_GLIMPSE), float)
    change -= np.median(change).clip(-_MOST_EXPOSURE, _MOST_EXPOSURE)
    return bool(np.median(np.abs(change).max(axis=2)) < _LEVELS)
