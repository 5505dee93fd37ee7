"""Streams upright frames from a video file at a steady rate. The only module that imports PyAV."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from caem_jax import files
from caem_jax.errors import CaemError, import_extra

FALLBACK_RATE = 25


class FrameReader:
    """Frame k is the one on screen at (k + 0.5) / `rate` seconds. `duration` is known once all are read."""

    def __init__(
        self, path: files.PathLike, rate: float, size: tuple[int, int] | None = None, height: int = 90
    ) -> None:
        """Frames are resized to `size` (width, height), or else to `height` with their shape kept."""
        self._av = import_extra("av", "video", "Reading video")
        self._pil = import_extra("PIL.Image", "video", "Reading video")
        self.path, self._rate, self._size, self._height = files.absolute(path), rate, size, height
        self.duration = 0.0

    def __iter__(self) -> Iterator[UInt8[np.ndarray, "h w 3"]]:
        try:
            # As a file object, so that a name is never taken for a URL or a pattern.
            with self.path.open("rb") as file, self._av.open(file, options={"protocol_whitelist": "none"}) as container:
                if not container.streams.video:
                    raise ValueError("it has no video stream")
                yield from self._sample(container)
        except (self._av.FFmpegError, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise CaemError(
                f"{self.path} cannot be decoded ({reason}). Check that it plays, or get it again."
            ) from error

    def _sample(self, container: Any) -> Iterator[UInt8[np.ndarray, "h w 3"]]:
        # Containers may report no frame count or duration, and rates vary, so only frame times are used.
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        usual = 1 / float(stream.average_rate or FALLBACK_RATE)
        frames = container.decode(stream)
        shown: Any = next(frames, None)
        if shown is None:
            raise ValueError("it has no frames")
        origin, given = shown.time or 0.0, 0
        for coming in itertools.chain(frames, [None]):
            if coming is not None and coming.time is not None:
                self.duration = max(self.duration, coming.time - origin)
            else:
                self.duration += (
                    float(shown.duration * shown.time_base) if shown.duration and shown.time_base else usual
                )
            while (given + 0.5) / self._rate < self.duration or (coming is None and given == 0):
                given += 1
                yield self._picture(shown)
            shown = coming
        if stream.duration and self.duration < 0.9 * (stated := float(stream.duration * stream.time_base)) - 1:
            raise ValueError(f"it ends after {self.duration:.1f} of {stated:.1f} s")

    def _picture(self, frame: Any) -> UInt8[np.ndarray, "h w 3"]:
        image = frame.to_image().rotate(frame.rotation, expand=True)
        size = self._size or (max(round(self._height * image.width / image.height), 1), self._height)
        return np.asarray(image.resize(size, self._pil.Resampling.BICUBIC))
