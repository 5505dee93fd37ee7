"""Upright frames from a video file: all of it at a steady rate, or the one on screen at a time."""

import io
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from caem_jax import files
from caem_jax.errors import import_extra
from caem_jax.video.source import FALLBACK_RATE, open_video

__all__ = ["FALLBACK_RATE", "FrameReader", "thumbnail"]

# A picture that starts later than this many seconds is black until then. A shorter wait is only the codec's delay.
_LATE_START = 0.5


class FrameReader:
    """Frame k is the one on screen at (k + 0.5) / `rate` seconds. `duration` is known once all are read."""

    def __init__(
        self, path: files.PathLike, rate: float, size: tuple[int, int] | None = None, height: int = 90
    ) -> None:
        """Frames are resized to `size` (width, height), or else to `height` with their shape kept."""
        self._pil = import_extra("PIL.Image", "video", "Reading video")
        self.path, self._rate, self._size, self._height = files.absolute(path), rate, size, height
        self.duration = 0.0

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "h w 3"]]:
        for image in self.pictures():
            size = self._size or (max(round(self._height * image.width / image.height), 1), self._height)
            yield np.asarray(image.resize(size, self._pil.Resampling.BICUBIC))

    def pictures(self) -> Generator[Any, None, None]:
        """The same frames at their full size, as `PIL.Image`s."""
        # Containers may report no frame count or duration, and rates vary, so only frame times are used.
        with open_video(self.path) as source:
            shown, given, self.duration = None, 0, 0.0
            for time, coming in source.frames():
                self.duration = max(self.duration, time)
                while (given + 0.5) / self._rate < self.duration:
                    given += 1
                    image = source.upright(shown or coming)
                    yield self._pil.new("RGB", image.size) if shown is None and time > _LATE_START else image
                shown = coming
            self.duration += source.shown_for(shown)
            while (given + 0.5) / self._rate < self.duration or given == 0:
                given += 1
                yield source.upright(shown)


def thumbnail(path: files.PathLike, seconds: float, height: int = 180) -> bytes:
    """The frame on screen at `seconds`, as a JPEG."""
    with open_video(path) as source:
        shown = None
        for time, frame in source.frames(seconds):
            if time > seconds and shown is not None:
                break
            shown = frame
        full_width, full_height = source.shape(shown)
        image = source.upright(shown).resize((max(round(height * full_width / full_height), 1), height))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()
